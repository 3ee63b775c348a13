"""What each quantised storage is."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT32, Array, DType
from moe_fuse.choices import Compute

# Half the size of float32 with the same range. Codes are fitted to the rounded scale, so rounding it costs nothing.
SCALE_TYPE = BFLOAT16
# A power of two, stored as the byte that is its exponent in float32. The kernels take 1 to 254.
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)


@dataclass(frozen=True)
class Format:
    """Codes, with a scale for each block of inputs."""

    bits: int
    block_size: int  # when we round; a source's codes keep their own
    name: str  # the value of --weights, and the word in a report
    layout: str = "panels"  # GroupedMatmul's weight_layout
    element: DType | None = None  # the float that a code is; None for integers, which have a zero point
    compute: Compute = "int8"  # the lossy arithmetic that can multiply it
    scale_type: DType = SCALE_TYPE  # when we round

    @property
    def floating(self) -> bool:
        return self.element is not None

    @cached_property
    def levels(self) -> Array:
        """What each code stands for, in float32, before the scale and with the implied zero point."""
        codes = np.arange(2**self.bits, dtype=np.uint8)
        if self.element is None:
            return np.asarray(codes.astype(FLOAT32) - 2 ** (self.bits - 1))
        return codes.view(self.element).astype(FLOAT32)

    @cached_property
    def largest(self) -> float:
        return float(np.nanmax(np.abs(self.levels)))


# Four bits need short blocks to stay accurate; eight do not, and long ones multiply faster.
INT8 = Format(8, 64, "int8")
INT4 = Format(4, 32, "int4")
FP8 = Format(8, 128, "fp8", "fp8_panels", np.dtype(ml_dtypes.float8_e4m3fn), "bf16")
MXFP4 = Format(4, 32, "mxfp4", "mxfp4_panels", np.dtype(ml_dtypes.float4_e2m1fn), "int8", E8M0)

FORMATS = {each.name: each for each in (INT8, INT4, FP8, MXFP4)}
INTEGER_FORMATS = {name: each for name, each in FORMATS.items() if not each.floating}


@dataclass(frozen=True)
class Quantised:
    """value = (codes - zero_points) * scales, in blocks along K. Floating codes have no zero point."""

    codes: Array  # uint8 [N,K], one code per byte
    scales: Array  # float32 [N, ceil(K / block_size)]
    zero_points: Array | None  # uint8, like scales; None means 2 ** (bits - 1)
    bits: int
    block_size: int
    floating: bool = False  # the codes are E4M3FN in 8 bits, and E2M1 in 4

    @property
    def format(self) -> Format:
        """The narrowest that holds the codes."""
        fitting = (each for each in FORMATS.values() if each.floating == self.floating and each.bits >= self.bits)
        return min(fitting, key=lambda each: each.bits)

    def values(self) -> Array:
        def spread(per_block: Array) -> Array:
            return per_block.repeat(min(self.block_size, depth), 1)[:, :depth]

        depth = self.codes.shape[1]
        if self.floating:
            steps = self.format.levels.take(self.codes)
        else:
            zero = 2 ** (self.bits - 1) if self.zero_points is None else spread(self.zero_points)
            steps = self.codes.astype(FLOAT32) - zero
        with np.errstate(all="ignore"):  # a weight that is not finite is the model's own affair
            return np.asarray(steps * spread(self.scales), FLOAT32)
