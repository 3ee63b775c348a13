"""Weights as integer codes with one scale per block of inputs."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError

# By bits. Four bits need short blocks to stay accurate; eight do not, and long blocks multiply faster.
BLOCK_SIZES = {8: 64, 4: 32}
# Half the size of float32 with the same range. Codes are fitted to the rounded scale, so rounding it costs nothing.
SCALE_TYPE = np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Quantised:
    """value = (codes - zero_points) * scales, in blocks along K."""

    codes: Array  # uint8 [N,K], one code per byte
    scales: Array  # float32 [N, ceil(K / block_size)]
    zero_points: Array | None  # uint8, like scales; None means 2 ** (bits - 1)
    bits: int
    block_size: int

    def values(self) -> Array:
        block = np.arange(self.codes.shape[1]) // self.block_size
        zero = 2 ** (self.bits - 1) if self.zero_points is None else self.zero_points[:, block]
        return np.asarray((self.codes.astype(np.float32) - zero) * self.scales[:, block], np.float32)


def quantise(matrix: Array, bits: int, block_size: int) -> Quantised:
    """Rounds [N,K] values to the nearest code, without zero points."""
    rows, depth = matrix.shape
    blocks = np.pad(matrix.astype(np.float32, copy=False), [(0, 0), (0, -depth % block_size)])
    blocks = blocks.reshape(rows, -1, block_size)
    highest, lowest = blocks.max(-1), blocks.min(-1)
    if not (np.isfinite(highest).all() and np.isfinite(lowest).all()):
        raise MoeFuseError(f"an expert has infinite or NaN weights, which int{bits} cannot hold; use --weights auto")

    # There is one more code below zero than above it. A signed scale puts the largest magnitude on that side,
    # and is long enough that the other side is clipped by no more than it would be rounded.
    zero = 2 ** (bits - 1)
    size = np.maximum(np.maximum(highest, -lowest) / zero, np.minimum(highest, -lowest) / (zero - 0.5))
    scales = np.where(highest > -lowest, -size, size).astype(SCALE_TYPE).astype(np.float32)
    codes = blocks / np.where(scales == 0, 1, scales)[..., None]
    codes += zero
    np.clip(np.rint(codes, out=codes), 0, 2**bits - 1, out=codes)
    return Quantised(codes.astype(np.uint8).reshape(rows, -1)[:, :depth], scales, None, bits, block_size)
