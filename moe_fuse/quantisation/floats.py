"""Rounds weights to FP8 or MXFP4, and says which codes and scales the kernels can take."""

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.quantisation.formats import E8M0, FP8, Format, Quantised

_SMALLEST_SCALE = np.finfo(FLOAT32).tiny  # 2 ** -126


def round_to(target: Format, matrix: Array) -> Quantised:
    """Rounds [N,K] values. Scales are powers of two, so values that were widened from such codes come back exactly."""
    assert target.element is not None
    rows, depth = matrix.shape
    blocks = np.zeros((rows, depth + -depth % target.block_size), FLOAT32)
    blocks[:, :depth] = matrix
    blocks = blocks.reshape(rows, -1, target.block_size)
    peaks = np.abs(blocks).max(-1, keepdims=True)
    if not np.isfinite(peaks).all():
        raise MoeFuseError(f"a matrix has infinite or NaN weights, which {target.name} cannot hold; keep it in floats")
    # The smallest power of two that clips nothing.
    (fraction, exponent), (top_fraction, top_exponent) = np.frexp(peaks), np.frexp(target.largest)
    scales = np.ldexp(np.float32(1), exponent - top_exponent + (fraction > top_fraction)).clip(_SMALLEST_SCALE)
    steps = blocks / scales
    levels = _nearest(target, steps)
    if target.bits == 4:  # with so few codes, clipping a block's peak often costs less than the coarser steps
        finer = _nearest(target, 2 * steps)
        better = (_energy(finer / 2 - steps) < _energy(levels - steps)) & (scales > _SMALLEST_SCALE)
        levels, scales = np.where(better, finer, levels), np.where(better, scales / 2, scales)
    codes = levels.astype(target.element).view(np.uint8).reshape(rows, -1)[:, :depth]
    return Quantised(codes, scales[..., 0], None, target.bits, target.block_size, floating=True)


def _nearest(target: Format, steps: Array) -> Array:
    assert target.element is not None
    return np.asarray(target.levels[steps.clip(-target.largest, target.largest).astype(target.element).view(np.uint8)])


def _energy(errors: Array) -> Array:
    return np.asarray(np.einsum("nbi,nbi->nb", errors, errors)[..., None])


def is_finite(matrix: Quantised) -> bool:
    """The kernels know no NaN code, and scale a block's sum, which would hide a weight that overflows."""
    if matrix.format is FP8 and ((matrix.codes | 0x80) == 0xFF).any():
        return False
    is_far_from_overflow = np.abs(matrix.scales).max() < np.finfo(FLOAT32).max / matrix.format.largest
    return bool(is_far_from_overflow or np.isfinite(matrix.values()).all())


def exponents_of(matrix: Quantised) -> Array | None:
    """The scales as E8M0 bytes from 1 to 254, if those give the same weights."""
    if matrix.format.scale_type != E8M0 or matrix.block_size != matrix.format.block_size:
        return None
    exponents, fractions = np.divmod(matrix.scales.astype(FLOAT32).view(np.uint32), 1 << 23)
    if (unfit := (fractions != 0) | (exponents < 1) | (exponents > 254)).any():
        # Checkpoints give a block of zeros the exponent 0. Any other scale does as well there.
        starts = np.arange(0, matrix.codes.shape[1], matrix.block_size)
        if np.logical_or.reduceat(matrix.format.levels[matrix.codes] != 0, starts, 1)[unfit].any():
            return None
        exponents[unfit] = 1
    return np.asarray(exponents, np.uint8)
