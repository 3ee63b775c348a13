"""Rounds weights to integer codes, each to the nearest."""

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.quantisation.formats import SCALE_TYPE, Quantised

# Steps to try, beside the one that just holds the block's extremes. Each fits the block's values by another luck.
_STRETCHES = (1.0, 0.9, 0.95, 1.06)
_MORE_STRETCHES = (1.0, 0.87, 0.9, 0.93, 0.965, 1.035, 1.07, 1.11)  # 2% less error, when calibrating
_FINE_STRETCHES = tuple(1 + 0.006 * step for step in range(-1, 7))  # for 8 bits: the neighbouring bfloat16 values
_MOST_GAIN = 0.05
_SLAB = 1 << 16  # weights that are searched at a time, so that they stay in cache


def quantise(matrix: Array, bits: int, block_size: int) -> Quantised:
    """Rounds [N,K] values, without zero points."""
    blocks = as_blocks(matrix, block_size)
    scales = choose_scales(blocks, bits)
    codes = nearest(blocks, reciprocal(scales)[:, None], bits)
    if bits == 4:
        scales = without_shrinkage(
            scales, *(each.reshape(-1, len(matrix)) for each in (blocks, codes * scales[:, None]))
        )
    codes = (codes + 2 ** (bits - 1)).astype(np.uint8).reshape(-1, len(matrix))[: matrix.shape[1]]
    return Quantised(codes.T, scales.T, None, bits, block_size)


def without_shrinkage(scales: Array, exact: Array, rounded: Array) -> Array:
    """Scales at which each column of `rounded` holds all of `exact`.

    The closest four-bit values are about 0.7% too small. Unlike the rest of the error, that adds up over the layers.
    """
    with np.errstate(all="ignore"):  # a column of zeros, or of values whose squares leave float32, gets no gain
        gain = np.einsum("in,in->n", exact, exact) / np.einsum("in,in->n", exact, rounded)
    return _storable(scales * np.where(np.abs(gain - 1) < _MOST_GAIN, gain, 1))


def _storable(scales: Array) -> Array:
    return np.asarray(scales.astype(SCALE_TYPE), FLOAT32)


def as_blocks(matrix: Array, block_size: int) -> Array:
    """[N,K] as float32 [blocks, block_size, N], padded with zeros. NumPy reduces a middle axis much faster."""
    rows, depth = matrix.shape
    columns = np.zeros((depth + -depth % block_size, rows), FLOAT32)
    columns[:depth] = np.ascontiguousarray(matrix.T)
    return columns.reshape(-1, block_size, rows)


def reciprocal(scales: Array) -> Array:
    """0 for a scale that is 0, or too small to have one."""
    return np.asarray(np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= np.finfo(FLOAT32).tiny))


def nearest(values: Array, per_step: Array, bits: int) -> Array:
    """Signed codes, as floats."""
    codes = values * per_step
    return np.asarray(np.rint(codes, out=codes).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=codes))


def choose_scales(blocks: Array, bits: int, importance: Array | None = None) -> Array:
    """[blocks, N]. `importance`, [blocks, block_size, 1], weighs each input's squared error."""
    highest, lowest = blocks.max(1), blocks.min(1)
    if not (np.isfinite(highest).all() and np.isfinite(lowest).all()):
        raise MoeFuseError(f"a matrix has infinite or NaN weights, which int{bits} cannot hold; keep it in floats")
    # There is one more code below zero than above it. A signed scale puts the largest magnitude on that side,
    # and is long enough that the other side is clipped by no more than it would be rounded.
    zero = 2 ** (bits - 1)
    size = np.maximum(np.maximum(highest, -lowest) / zero, np.minimum(highest, -lowest) / (zero - 0.5))
    scales = np.where(highest > -lowest, -size, size)
    step = max(1, _SLAB // blocks[0].size)
    for part in (slice(start, start + step) for start in range(0, len(blocks), step)):
        steps, weights = (
            blocks[part] * reciprocal(scales[part])[:, None],
            None if importance is None else importance[part],
        )
        if bits == 4:
            scales[part] *= _best_stretch(steps, bits, weights)
        else:
            scales[part] = _best_neighbour(steps, scales[part], bits, weights)
    return _storable(scales)


def _best_neighbour(values: Array, units: Array, bits: int, importance: Array | None) -> Array:
    """`values` count in `units`. Storing a scale moves the far codes by half a step, so stored ones are tried."""
    best, least, per_unit = units, np.full_like(units, np.inf), reciprocal(units)
    for stretch in _FINE_STRETCHES:
        scales = _storable(units * stretch)
        steps = (scales * per_unit)[:, None]
        errors = nearest(values, reciprocal(steps), bits)
        errors *= steps
        errors -= values
        loss = np.einsum("bin,bin->bn", errors if importance is None else errors * importance, errors)
        best, least = np.where(loss < least, scales, best), np.minimum(loss, least)
    return best


def _best_stretch(values: Array, bits: int, importance: Array | None) -> Array:
    """Each trial gives codes, and least squares give the step that suits those codes best."""
    best, explained = np.ones_like(values[:, 0]), np.zeros_like(values[:, 0])
    for stretch in _STRETCHES if importance is None else _MORE_STRETCHES:
        codes = nearest(values, np.array(1 / stretch, FLOAT32), bits)
        weighted = codes if importance is None else codes * importance
        overlap = np.einsum("bin,bin->bn", weighted, values)
        fitted = overlap * reciprocal(np.einsum("bin,bin->bn", weighted, codes))
        better = fitted * overlap > explained
        best, explained = np.where(better, fitted, best), np.where(better, fitted * overlap, explained)
    return best
