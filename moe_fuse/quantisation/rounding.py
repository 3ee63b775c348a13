"""Rounds weights to integer codes."""

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.quantisation.formats import SCALE_TYPE, Quantised


def quantise(matrix: Array, bits: int, block_size: int) -> Quantised:
    """Rounds [N,K] values to the nearest code, without zero points."""
    rows, depth = matrix.shape
    blocks = np.pad(matrix.astype(np.float32, copy=False), [(0, 0), (0, -depth % block_size)])
    blocks = blocks.reshape(rows, -1, block_size)
    highest, lowest = blocks.max(-1), blocks.min(-1)
    if not (np.isfinite(highest).all() and np.isfinite(lowest).all()):
        raise MoeFuseError(f"a matrix has infinite or NaN weights, which int{bits} cannot hold; use --weights auto")

    # There is one more code below zero than above it. A signed scale puts the largest magnitude on that side,
    # and is long enough that the other side is clipped by no more than it would be rounded.
    zero = 2 ** (bits - 1)
    size = np.maximum(np.maximum(highest, -lowest) / zero, np.minimum(highest, -lowest) / (zero - 0.5))
    scales = np.where(highest > -lowest, -size, size).astype(SCALE_TYPE).astype(np.float32)
    codes = blocks / np.where(scales == 0, 1, scales)[..., None]
    codes += zero
    np.clip(np.rint(codes, out=codes), 0, 2**bits - 1, out=codes)
    return Quantised(codes.astype(np.uint8).reshape(rows, -1)[:, :depth], scales, None, bits, block_size)
