"""Chooses how one GroupedMatmul stores its weights, and converts an expert's matrix to and from that form."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from moe_fuse.arrays import Array, DType
from moe_fuse.choices import DenseChoice, require_choice
from moe_fuse.errors import MoeFuseError
from moe_fuse.operators import layouts
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import Compute, GroupedMatmul, WeightChoice
from moe_fuse.quantisation.compensation import quantise_for
from moe_fuse.quantisation.formats import FORMATS, SCALE_TYPE, Quantised
from moe_fuse.quantisation.rounding import quantise

__all__ = [
    "Matrix",
    "Packed",
    "Quantised",
    "Storage",
    "check_choices",
    "choose_storage",
    "emit_unpack",
    "read_back",
    "unpack",
]

Matrix = Array | Quantised  # one expert's plain [N,K], gate rows first

_FP32, _FP16, _BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
_FLOATS: dict[str, DType] = {"fp32": _FP32, "fp16": _FP16, "bf16": _BF16}
# The weights that each lossy arithmetic multiplies. `auto` means the first.
_OPERANDS: dict[Compute, tuple[WeightChoice, ...]] = {"bf16": ("bf16",), "int8": ("int8", "int4")}


class Packed(NamedTuple):
    """One expert's slice of each of the node's weight inputs."""

    weights: Array
    scales: Array | None = None
    zero_points: Array | None = None


@dataclass(frozen=True)
class Storage:
    op: GroupedMatmul  # with weight_layout, bits, block_size and compute filled in
    lossy: bool  # the weights or the arithmetic lose precision
    dtype: DType  # of the weights, or of their scales when they are quantised
    keeps_codes: bool = False  # the matrices arrive quantised and are only rearranged

    def with_outputs(self, count: int) -> "Storage":
        """For a slab of the matrix. Slabs of whole pairs of panels pack to consecutive parts of the result."""
        return replace(self, op=replace(self.op, out_features=count))

    def pack(self, matrix: Matrix, covariance: Array | None = None) -> Packed:
        """The `covariance` of the matrix's inputs guides any rounding to codes."""
        op = self.op
        if not op.bits:
            values = _narrow(_values(matrix), self.dtype)
            if op.weight_layout == layouts.PLAIN:
                return Packed(np.ascontiguousarray(values))
            return Packed(layouts.to_panels(op, values, layouts.lane_depth(self.dtype)))
        if not (self.keeps_codes and isinstance(matrix, Quantised)):
            if covariance is None:
                matrix = quantise(_values(matrix), op.bits, op.block_size)
            else:
                matrix = quantise_for(_values(matrix), covariance, op.bits, op.block_size)
        codes = matrix.codes
        if matrix.zero_points is None and matrix.bits < op.bits:  # the implied zero point moves with the width
            codes = codes + (2 ** (op.bits - 1) - 2 ** (matrix.bits - 1))
        return Packed(
            layouts.to_panels(op, layouts.join_nibbles(codes) if op.bits == 4 else codes, layouts.BYTES_PER_LANE),
            layouts.to_panels(op, matrix.scales.astype(self.dtype)),
            None if matrix.zero_points is None else layouts.to_panels(op, matrix.zero_points),
        )


def check_choices(weights: WeightChoice, compute: Compute, portable: bool, dense: DenseChoice = "keep") -> None:
    """Refuses unknown values, and options that contradict each other."""
    require_choice("weights", weights, WeightChoice)
    require_choice("compute", compute, Compute)
    require_choice("dense", dense, DenseChoice)
    if portable and dense != "keep":
        raise MoeFuseError(f"--portable keeps plain weights, which rules out --dense {dense}; drop one of them")
    if portable and (weights in FORMATS or compute != "fp32"):
        option = f"--weights {weights}" if weights in FORMATS else f"--compute {compute}"
        raise MoeFuseError(f"--portable keeps plain floating-point weights, which rules out {option}; drop one of them")
    if compute in _OPERANDS and weights not in ("auto", *_OPERANDS[compute]):
        fitting = " or ".join(_OPERANDS[compute])
        raise MoeFuseError(f"--compute {compute} cannot multiply {weights} weights; use --weights {fitting}")


def choose_storage(
    op: GroupedMatmul,
    matrices: Iterable[Matrix],
    weights: WeightChoice,
    compute: Compute,
    portable: bool,
    bfloat16: bool = True,
) -> Storage:
    """`matrices` yields the experts once, and is read only as far as the choice needs.

    Without `bfloat16`, which opsets before 13 lack, that type is stored only when it is asked for by name.
    """
    check_choices(weights, compute, portable)
    rest = iter(matrices)
    first = next(rest)
    experts = itertools.chain([first], rest)
    op = replace(op, weight_layout=layouts.PLAIN if portable else layouts.PANELS, bits=0, block_size=0, compute=compute)

    room = FORMATS[weights].bits if weights in FORMATS else 0
    if isinstance(first, Quantised) and not portable and (weights == "auto" or room >= first.bits):
        if kept := _keep_quantised(op, first, experts, bfloat16):
            return kept
        # Experts that are quantised in different ways have only their values in common.
        if weights == "auto" and compute == "fp32":
            return Storage(op, False, _FP32)
    if weights == "auto" and compute in _OPERANDS:
        weights = _OPERANDS[compute][0]
    if narrow := FORMATS.get(weights):
        op = replace(op, bits=narrow.bits, block_size=narrow.block_size)
        return Storage(op, True, SCALE_TYPE if bfloat16 else _FP32)
    if weights in _FLOATS:
        return Storage(op, compute != "fp32" or not _all_fit(experts, _FLOATS[weights]), _FLOATS[weights])
    source = _values(first).dtype
    if source == _FP32 and bfloat16 and not portable and _all_fit(experts, _BF16):
        return Storage(op, False, _BF16)
    return Storage(op, False, source) if source in _FLOATS.values() else Storage(op, True, _FP32)


def _keep_quantised(op: GroupedMatmul, first: Quantised, experts: Iterable[Matrix], bfloat16: bool) -> Storage | None:
    def scheme(matrix: Quantised) -> tuple[int, int, bool]:
        return matrix.bits, matrix.block_size, matrix.zero_points is None

    scale_types: list[DType] = [_FP16, _BF16, _FP32] if bfloat16 else [_FP16, _FP32]
    for matrix in experts:
        if not isinstance(matrix, Quantised) or scheme(matrix) != scheme(first):
            return None
        scale_types = [dtype for dtype in scale_types if _fits(matrix.scales, dtype)]
    compute: Compute = "int8" if op.compute == "int8" else "fp32"
    op = replace(op, bits=4 if first.bits <= 4 else 8, block_size=first.block_size, compute=compute)
    return Storage(op, compute != "fp32", scale_types[0], keeps_codes=True)


def _values(matrix: Matrix) -> Array:
    return matrix.values() if isinstance(matrix, Quantised) else matrix


def _fits(values: Array, dtype: DType) -> bool:
    """Whether `dtype` holds every value exactly."""
    if np.can_cast(values.dtype, dtype) and (values.dtype == dtype or values.itemsize < dtype.itemsize):
        return True
    if (values.dtype, dtype) == (_FP32, _BF16):  # every weight of a large model passes here, so no copy is made
        return not np.bitwise_or.reduce(values.view(np.uint32), axis=None) & 0xFFFF
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(dtype).astype(values.dtype), values, equal_nan=True)


def _all_fit(experts: Iterable[Matrix], dtype: DType) -> bool:
    return all(_fits(_values(matrix), dtype) for matrix in experts)


def _narrow(values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        narrowed = values.astype(dtype, copy=False)
    if dtype == _FP16 and values.dtype != _FP16 and (overflows := np.isinf(narrowed) & np.isfinite(values)).any():
        raise MoeFuseError(f"a weight of {float(values[overflows][0]):g} overflows fp16; use --weights bf16 or auto")
    return narrowed


def _blocks(op: GroupedMatmul) -> int:
    return math.ceil(op.in_features / op.block_size)


def read_back(op: GroupedMatmul, packed: Packed) -> Matrix:
    """The inverse of `Storage.pack`: one expert's codes, or its values in the type that they are stored in."""
    weights, scales, zero_points = packed
    if op.weight_layout == layouts.PLAIN:
        return weights
    if scales is None:
        return layouts.from_panels(op, weights, op.in_features)
    return Quantised(
        layouts.from_panels(op, layouts.split_nibbles(weights) if op.bits == 4 else weights, op.in_features),
        layouts.from_panels(op, scales, _blocks(op)).astype(np.float32),
        None if zero_points is None else layouts.from_panels(op, zero_points, _blocks(op)),
        op.bits,
        op.block_size,
    )


def unpack(op: GroupedMatmul, packed: Packed) -> Array:
    """One expert's plain [N,K], in float32."""
    return _values(read_back(op, packed)).astype(np.float32)


def emit_unpack(
    builder: Builder, op: GroupedMatmul, weights: tuple[str, DType], scales: str | None, zero_points: str | None
) -> str:
    """`unpack` in standard nodes of any opset."""
    name, dtype = weights
    values = name if dtype == _FP32 else builder.cast(name, _FP32)
    if op.weight_layout == layouts.PLAIN:
        return values
    if scales is None:
        return layouts.emit_from_panels(builder, op, values, op.in_features, layouts.lane_depth(dtype))

    if op.bits == 4:
        values = layouts.emit_split_nibbles(builder, values)
    codes = layouts.emit_from_panels(builder, op, values, op.in_features, layouts.BYTES_PER_LANE * 8 // op.bits)
    block = builder.op("Div", builder.op("Range", 0, op.in_features, 1), op.block_size)

    def per_weight(per_block: str) -> str:
        plain = layouts.emit_from_panels(builder, op, builder.cast(per_block, _FP32), _blocks(op))
        return builder.op("Gather", plain, block, axis=1)

    zero = float(2 ** (op.bits - 1)) if zero_points is None else per_weight(zero_points)
    return builder.op("Mul", builder.op("Sub", codes, zero), per_weight(scales))
