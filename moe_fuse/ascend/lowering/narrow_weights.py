"""Quantised experts as `MoeFuseNarrowMatmul` reads them, with the very same values."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT32, Array, DType, Shape
from moe_fuse.ascend.bodies import product_with
from moe_fuse.ascend.lowering.draft import Constant
from moe_fuse.ascend.operators import MoeFuseNarrowMatmul
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul
from moe_fuse.quantisation.formats import Quantised

_ROW_UNIT = 64  # the values of one vector instruction, and the longest block
_SHORTEST_BLOCK = 16
_INT8 = np.dtype(np.int8)
# bfloat16 has 8 significant bits, so this many of them add up to any scale exactly.
_TERMS = {"bfloat16": 1, "float16": 2, "float32": 3}


def kernel_for(first: Quantised, scale_type: DType) -> MoeFuseNarrowMatmul | None:
    """`first` is one expert. None if the kernel does not read such weights."""
    is_whole_row = first.block_size >= first.codes.shape[1]
    block = _ROW_UNIT if is_whole_row else math.gcd(first.block_size, _ROW_UNIT)
    if first.floating or first.bits not in (4, 8) or block < _SHORTEST_BLOCK or scale_type.name not in _TERMS:
        return None
    return MoeFuseNarrowMatmul(FLOAT32, first.bits, block, _TERMS[scale_type.name], int(first.zero_points is not None))


def constants(op: MoeFuseNarrowMatmul, shape: Shape, each: Callable[[], Iterator[Quantised]]) -> list[Constant]:
    """The codes and the scales of matrices [E,N,K], which `each` yields."""
    count, rows, depth = shape
    padded = -(-depth // _ROW_UNIT) * _ROW_UNIT
    planes = op.scale_terms + op.has_zero_points
    return [
        Constant(_INT8, (count, rows, padded * op.bits // 8), lambda: (_codes(m, padded) for m in each())),
        Constant(
            BFLOAT16, (count, planes, rows, padded // op.block_size), lambda: (_planes(op, m, padded) for m in each())
        ),
    ]


def _codes(matrix: Quantised, padded: int) -> Array:
    """Signed, and with the low half of a byte first."""
    signed = np.pad(matrix.codes ^ np.uint8(1 << matrix.bits - 1), [(0, 0), (0, padded - matrix.codes.shape[1])])
    return np.asarray(signed if matrix.bits == 8 else signed[:, ::2] | signed[:, 1::2] << np.uint8(4)).view(_INT8)


def _planes(op: MoeFuseNarrowMatmul, matrix: Quantised, padded: int) -> Array:
    block = np.minimum(np.arange(0, padded, op.block_size) // matrix.block_size, matrix.scales.shape[1] - 1)
    rest, planes = matrix.scales[:, block], []
    for _ in range(op.scale_terms):
        planes.append(rest.astype(BFLOAT16))
        rest = rest - planes[-1].astype(FLOAT32)
    if matrix.zero_points is not None:
        planes.append((matrix.zero_points[:, block].astype(FLOAT32) - (1 << matrix.bits - 1)).astype(BFLOAT16))
    return np.stack(planes)


def body(builder: Builder, op: MoeFuseNarrowMatmul, types: dict[str, DType], shapes: Sequence[Shape]) -> list[str]:
    _, rows, row_bytes = shapes[1]
    inputs = {"x": op.output_type} | ({"bias": FLOAT32} if "bias" in types else {})
    plain = GroupedMatmul(row_bytes * 8 // op.bits, rows)
    return product_with(builder, plain, inputs, lambda step, expert: _widened(step, op, expert, rows))


def _widened(step: Builder, op: MoeFuseNarrowMatmul, expert: str, rows: int) -> str:
    codes = step.cast(step.op("Gather", "codes", expert), FLOAT32)
    if op.bits == 4:
        high = step.op("Floor", step.op("Div", codes, 16.0))
        low = step.op("Sub", codes, step.op("Mul", high, 16.0))
        low = step.op("Where", step.op("Less", low, 8.0), low, step.op("Sub", low, 16.0))
        codes = step.op("Concat", step.op("Unsqueeze", low, [2]), step.op("Unsqueeze", high, [2]), axis=2)
    values = step.op("Reshape", codes, [rows, -1, op.block_size])
    planes = step.op("Unsqueeze", step.cast(step.op("Gather", "scales", expert), FLOAT32), [3])
    if op.has_zero_points:
        values = step.op("Sub", values, step.op("Gather", planes, op.scale_terms))
    scales = step.op("ReduceSum", step.op("Slice", planes, [0], [op.scale_terms]), [0], keepdims=0)
    matrix = step.op("Reshape", step.op("Mul", values, scales), [rows, -1])
    return step.op("Slice", matrix, [0], step.op("Slice", step.op("Shape", "x"), [1], [2]), [1])
