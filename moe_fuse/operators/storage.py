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
from moe_fuse.quantisation import floats
from moe_fuse.quantisation.compensation import quantise_for
from moe_fuse.quantisation.formats import E8M0, FORMATS, Format, Quantised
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
_OPERANDS: dict[Compute, tuple[str, ...]] = {
    "bf16": ("bf16", *(name for name, each in FORMATS.items() if each.compute == "bf16")),
    "int8": tuple(name for name, each in FORMATS.items() if each.compute == "int8"),
}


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

    @property
    def name(self) -> str:
        """As a report gives it."""
        return self.op.format.name if self.op.format else self.dtype.name

    @property
    def losses(self) -> tuple[str, ...]:
        """Keys of `tolerances.LOSSY`. Codes that are kept lose only what the arithmetic rounds."""
        if not self.lossy:
            return ()
        return (self.name if not self.keeps_codes else _BF16.name if self.op.compute == "bf16" else self.op.compute,)

    def with_outputs(self, count: int) -> "Storage":
        """For a slab of the matrix. Slabs of whole pairs of panels pack to consecutive parts of the result."""
        return replace(self, op=replace(self.op, out_features=count))

    def pack(self, matrix: Matrix, covariance: Array | None = None) -> Packed:
        """The `covariance` of the matrix's inputs guides any rounding to integers."""
        op = self.op
        if op.format is None:
            values = _narrow(_values(matrix), self.dtype)
            if op.weight_layout == layouts.PLAIN:
                return Packed(np.ascontiguousarray(values))
            return Packed(layouts.to_panels(op, values, layouts.lane_depth(self.dtype)))
        if not (self.keeps_codes and isinstance(matrix, Quantised)):
            if op.format.floating:
                matrix = floats.round_to(op.format, _values(matrix))
            elif covariance is None:
                matrix = quantise(_values(matrix), op.bits, op.block_size)
            else:
                matrix = quantise_for(_values(matrix), covariance, op.bits, op.block_size)
        codes = matrix.codes
        if matrix.zero_points is None and matrix.bits < op.bits:  # the implied zero point moves with the width
            codes = codes + (2 ** (op.bits - 1) - 2 ** (matrix.bits - 1))
        scales = floats.exponents_of(matrix) if self.dtype == E8M0 else matrix.scales.astype(self.dtype)
        assert scales is not None
        return Packed(
            layouts.to_panels(op, layouts.join_nibbles(codes) if op.bits == 4 else codes, layouts.BYTES_PER_LANE),
            layouts.to_panels(op, scales),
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

    may_keep = isinstance(first, Quantised) and not portable and _may_keep(first.format, weights, compute)
    if may_keep and isinstance(first, Quantised):
        if kept := _keep_quantised(op, first, experts, bfloat16):
            return kept
        # Experts that are quantised in different ways, or are not finite, have only their values in common.
        if weights == "auto" and compute == "fp32":
            return Storage(op, False, _FP32)
    wanted = _OPERANDS[compute][0] if weights == "auto" and compute in _OPERANDS else weights
    if narrow := FORMATS.get(wanted):
        op = replace(op, weight_layout=narrow.layout, bits=narrow.bits, block_size=narrow.block_size)
        is_exact = compute == "fp32" and not may_keep and narrow.floating and _all_survive(experts, narrow)
        return Storage(op, not is_exact, narrow.scale_type if bfloat16 or narrow.scale_type != _BF16 else _FP32)
    if wanted in _FLOATS:
        return Storage(op, compute != "fp32" or not _all_fit(experts, _FLOATS[wanted]), _FLOATS[wanted])
    source = _values(first).dtype
    if source == _FP32 and bfloat16 and not portable and _all_fit(experts, _BF16):
        return Storage(op, False, _BF16)
    return Storage(op, False, source) if source in _FLOATS.values() else Storage(op, True, _FP32)


def _may_keep(source: Format, weights: WeightChoice, compute: Compute) -> bool:
    """Integers are never rounded again to as many bits or more."""
    if weights == "auto":
        return compute != "int8" or source.compute == compute
    wanted = FORMATS.get(weights)
    if wanted is None or wanted.floating or source.floating:
        return wanted is source
    return wanted.bits >= source.bits


def _keep_quantised(op: GroupedMatmul, first: Quantised, experts: Iterable[Matrix], bfloat16: bool) -> Storage | None:
    def scheme(matrix: Quantised) -> tuple[int, int, bool, bool]:
        return matrix.bits, matrix.block_size, matrix.zero_points is None, matrix.floating

    # Where they fit, floating codes take the scales that rounding to them would have stored.
    preferred = (E8M0, _BF16, _FP16) if first.floating else (_FP16, _BF16)
    scale_types = [dtype for dtype in (*preferred, _FP32) if bfloat16 or dtype != _BF16]
    for matrix in experts:
        if not isinstance(matrix, Quantised) or scheme(matrix) != scheme(first):
            return None
        if matrix.floating and not floats.is_finite(matrix):
            return None
        scale_types = [dtype for dtype in scale_types if _holds_scales(dtype, matrix)]
    kept = first.format
    compute: Compute = kept.compute if op.compute == kept.compute else "fp32"
    op = replace(op, weight_layout=kept.layout, bits=kept.bits, block_size=first.block_size, compute=compute)
    return Storage(op, compute != "fp32", scale_types[0], keeps_codes=True)


def _holds_scales(dtype: DType, matrix: Quantised) -> bool:
    return floats.exponents_of(matrix) is not None if dtype == E8M0 else _fits(matrix.scales, dtype)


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


def _all_survive(experts: Iterable[Matrix], target: Format) -> bool:
    """Whether rounding changes no weight."""
    return all(np.array_equal(floats.round_to(target, values).values(), values) for values in map(_values, experts))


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
    if op.format is None or scales is None:
        return layouts.from_panels(op, weights, op.in_features)
    if scales.dtype == np.uint8:
        scales = scales.view(E8M0)
    return Quantised(
        layouts.from_panels(op, layouts.split_nibbles(weights) if op.bits == 4 else weights, op.in_features),
        layouts.from_panels(op, scales, _blocks(op)).astype(np.float32),
        None if zero_points is None else layouts.from_panels(op, zero_points, _blocks(op)),
        op.bits,
        op.block_size,
        op.format.floating,
    )


def unpack(op: GroupedMatmul, packed: Packed) -> Array:
    """One expert's plain [N,K], in float32."""
    return _values(read_back(op, packed)).astype(np.float32)


def emit_unpack(
    builder: Builder,
    op: GroupedMatmul,
    weights: tuple[str, DType],
    scales: str | None,
    zero_points: str | None,
    scale_type: DType = _FP32,
) -> str:
    """`unpack` in standard nodes of any opset. Only scales of the type uint8 need their `scale_type`."""
    name, dtype = weights
    levels = op.format.levels if op.format and op.format.floating else None
    if levels is None:
        values = name if dtype == _FP32 else builder.cast(name, _FP32)
    elif op.bits == 4:
        values = builder.op("Concat", *_looked_up(builder, name, np.tile(levels, 16), levels.repeat(16)), axis=-1)
    else:
        (values,) = _looked_up(builder, name, levels)
    if op.weight_layout == layouts.PLAIN:
        return values
    if scales is None:
        return layouts.emit_from_panels(builder, op, values, op.in_features, layouts.lane_depth(dtype))

    if op.bits == 4 and levels is None:
        values = layouts.emit_split_nibbles(builder, values)
    if scale_type == np.uint8:
        (scales,) = _looked_up(builder, scales, np.arange(256, dtype=np.uint8).view(E8M0).astype(_FP32))
    codes = layouts.emit_from_panels(builder, op, values, op.in_features, layouts.BYTES_PER_LANE * 8 // op.bits)
    block = builder.op("Div", builder.op("Range", 0, op.in_features, 1), op.block_size)

    def per_weight(per_block: str) -> str:
        plain = layouts.emit_from_panels(builder, op, builder.cast(per_block, _FP32), _blocks(op))
        return builder.op("Gather", plain, block, axis=1)

    if levels is None:
        codes = builder.op("Sub", codes, float(2 ** (op.bits - 1)) if zero_points is None else per_weight(zero_points))
    return builder.op("Mul", codes, per_weight(scales))


def _looked_up(builder: Builder, codes: str, *tables: Array) -> list[str]:
    """What each table holds for the bytes. ONNX has the narrow floats only from opsets 19 and 23."""
    indices = builder.cast(codes, np.dtype(np.int32))
    return [builder.op("Gather", table, indices) for table in tables]
