"""Rounds weights to integer codes, each to the nearest."""

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.quantisation.formats import SCALE_TYPE, Quantised

# With 16 codes, it pays to try other steps than the one that just holds the block's extremes. With 256 it does not.
_STRETCHES = {4: (0.9, 0.95, 1.06)}
_SLAB = 1 << 16  # weights that are searched at a time, so that they stay in cache


def quantise(matrix: Array, bits: int, block_size: int) -> Quantised:
    """Rounds [N,K] values, without zero points."""
    blocks = as_blocks(matrix, block_size)
    scales = choose_scales(blocks, bits)
    codes = nearest(blocks, reciprocal(scales)[:, None], bits) + 2 ** (bits - 1)
    codes = codes.astype(np.uint8).reshape(-1, len(matrix))[: matrix.shape[1]]
    return Quantised(codes.T, scales.T, None, bits, block_size)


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
    if bits in _STRETCHES:
        step = max(1, _SLAB // blocks[0].size)
        for part in (slice(start, start + step) for start in range(0, len(blocks), step)):
            steps = blocks[part] * reciprocal(scales[part])[:, None]
            scales[part] *= _best_stretch(steps, bits, None if importance is None else importance[part])
    return np.asarray(scales.astype(SCALE_TYPE), FLOAT32)


def _best_stretch(values: Array, bits: int, importance: Array | None) -> Array:
    """Each trial gives codes, and least squares give the step that suits those codes best."""
    best, explained = np.ones_like(values[:, 0]), np.zeros_like(values[:, 0])
    for stretch in (1.0, *_STRETCHES[bits]):
        codes = nearest(values, np.array(1 / stretch, FLOAT32), bits)
        weighted = codes if importance is None else codes * importance
        overlap = np.einsum("bin,bin->bn", weighted, values)
        fitted = overlap * reciprocal(np.einsum("bin,bin->bn", weighted, codes))
        better = fitted * overlap > explained
        best, explained = np.where(better, fitted, best), np.where(better, fitted * overlap, explained)
    return best
