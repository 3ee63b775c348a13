"""What each quantised storage is."""

from dataclasses import dataclass

import numpy as np

from moe_fuse.arrays import BFLOAT16, Array

# Half the size of float32 with the same range. Codes are fitted to the rounded scale, so rounding it costs nothing.
SCALE_TYPE = BFLOAT16


@dataclass(frozen=True)
class Format:
    """Integer codes, with a scale for each block of inputs."""

    bits: int
    block_size: int


# By the value of --weights. Four bits need short blocks to stay accurate; eight do not, and long ones multiply faster.
FORMATS = {"int8": Format(8, 64), "int4": Format(4, 32)}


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
