"""Quantised weights as lazy expressions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import float4_e2m1fn
from onnx import helper

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES, Array, DType, Shape
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.weights import Lazy, lazy, mapped

_UINT8 = np.dtype(np.uint8)
_LARGEST_TABLE = 512  # a pair of weights for each byte


def dequantise(codes: Array, scales: Array, zero_points: Array) -> Array:
    return np.asarray((codes.astype(FLOAT32) - zero_points.astype(FLOAT32)) * scales.astype(FLOAT32))


@dataclass(frozen=True)
class LookUp:
    """Gives `table[rows, columns]`. It holds the table as bytes, since lazy expressions compare their functions."""

    contents: bytes
    dtype: DType
    width: int

    @classmethod
    def of(cls, table: Array) -> "LookUp":
        return cls(table.tobytes(), table.dtype, table.size // len(table))

    @property
    def table(self) -> Array:
        return np.frombuffer(self.contents, self.dtype).reshape(-1, self.width)

    def __call__(self, rows: Array, columns: Array | None = None) -> Array:
        # The original fails on a row out of range, which the check reports.
        return self.table.take(rows if columns is None else rows.astype(np.intp) * self.width + columns, mode="wrap")


def is_table(node: Node, table: Any, codes: Any) -> bool:
    """Whether a Gather turns many codes into the few weights that they stand for."""
    if not isinstance(codes, Lazy) or not isinstance(table, Lazy | np.ndarray) or table.dtype not in FLOAT_TYPES:
        return False
    return (
        table.ndim in (1, 2) and 0 < table.size <= _LARGEST_TABLE and node.attributes.get("axis", 0) in (0, -table.ndim)
    )


def looked_up(table: Array, codes: Lazy) -> Lazy:
    if table.ndim == 1:
        return mapped(LookUp.of(table), table.dtype, codes)
    return mapped(LookUp.of(table), table.dtype, codes.reshape((*codes.shape, 1)), np.arange(table.shape[1]))


def _per_element(blocks: Lazy, axis: int, length: int, block_size: int) -> Lazy:
    return blocks.take(np.arange(length) // block_size, axis)


def dequantize_linear(node: Node, codes: Any, *scales_and_zeros: Any) -> Lazy:
    given = [lazy(values) for values in scales_and_zeros if values is not None]
    if all(values.size == 1 for values in given):
        return dequantised(node, None, lazy(codes), *(values.reshape(()) for values in given))
    axis = range(codes.ndim)[node.attributes.get("axis", 1)]
    if not node.attributes.get("block_size"):
        given = [values.reshape((values.size,) + (1,) * (codes.ndim - axis - 1)) for values in given]
    return dequantised(node, axis, lazy(codes), *given)


def dequantised(node: Node, axis: int | None, codes: Lazy, scales: Lazy, zero_points: Lazy | None = None) -> Lazy:
    """DequantizeLinear, with operands that broadcast but for any blocks along `axis`."""
    named, block_size = node.attributes.get("output_dtype"), node.attributes.get("block_size")
    dtype = helper.tensor_dtype_to_np_dtype(named) if named else scales.dtype
    if dtype not in FLOAT_TYPES:
        raise Declined(f"dequantises to {dtype}")

    def spread(values: Lazy) -> Lazy:
        if axis is None or not block_size or values.size == 1:
            return values
        return _per_element(values, axis, codes.shape[axis], block_size)

    zeros = np.zeros((), codes.dtype) if zero_points is None else spread(zero_points)
    return mapped(dequantise, dtype, codes, spread(scales), zeros)


def _field(packed: Array, shift: Array, mask: Array) -> Array:
    return np.asarray(packed >> shift & mask)


def _unpacked(packed: Lazy, rows: Shape, count: int, bits: int) -> Lazy:
    """The first `count` codes of each row, low bits first."""
    packed = packed.reshape((*rows, packed.size // math.prod(rows)))
    if packed.shape[-1] * 8 < count * bits:
        raise ValueError(f"{packed.shape[-1]} bytes cannot hold {count} codes of {bits} bits")
    if bits == 8:
        return packed.narrow(len(rows), range(count))
    shifts = (np.arange(count) * bits % 8).astype(_UINT8)
    return mapped(
        _field, _UINT8, _per_element(packed, len(rows), count, 8 // bits), shifts, np.array(2**bits - 1, _UINT8)
    )


def packed_matrices(shape: Shape, bits: int, block_size: int, codes: Any, scales: Any, zero_points: Any) -> Lazy:
    """Weights of `shape`, [..., N, K], from onnxruntime's packing for MatMulNBits and QMoE."""
    if bits not in (2, 4, 8) or codes.dtype != _UINT8:
        raise Declined(f"has {bits}-bit weights of type {codes.dtype}; 2, 4 and 8 bits in uint8 are supported")
    rows, length = shape[:-1], shape[-1]
    count = -(-length // block_size)
    if zero_points is None:
        zeros = lazy(np.array(2 ** (bits - 1), _UINT8))
    else:
        zeros = lazy(zero_points)
        if zeros.dtype == _UINT8 and zeros.size < math.prod(rows):  # one for each row, packed down the rows
            zeros = _unpacked(zeros, rows[:-1], rows[-1], bits)
        elif zeros.dtype == _UINT8:
            zeros = _unpacked(zeros, rows, count, bits)
        zeros = _per_element(zeros.reshape((*rows, count)), len(rows), length, block_size)
    spread = _per_element(lazy(scales).reshape((*rows, count)), len(rows), length, block_size)
    return mapped(dequantise, scales.dtype, _unpacked(lazy(codes), rows, length, bits), spread, zeros)


def scaled_floats(codes: Lazy, scales: Lazy, tile: tuple[int, int]) -> Lazy:
    """FP8 or FP4 `codes` [E,N,K], with a scale for each `tile`."""
    experts, *sizes = codes.shape
    needed = (experts, *(-(-size // side) for size, side in zip(sizes, tile, strict=True)))
    if scales.shape != needed:
        raise Declined(f"has scales of shape {list(scales.shape)} where {list(needed)} is expected")
    for axis in (1, 2):
        scales = _per_element(scales, axis, codes.shape[axis], tile[axis - 1])
    return mapped(dequantise, FLOAT32, codes, scales, np.zeros((), codes.dtype))


def in_float32(function: Callable[..., Array], *operands: Lazy) -> Lazy:
    return mapped(function, FLOAT32, *(mapped(np.asarray, FLOAT32, operand) for operand in operands))


def four_bit_floats(packed: Lazy, shape: Shape) -> Lazy:
    """E2M1 codes of `shape`, from bytes that hold two along the last axis."""
    return mapped(_as_e2m1, np.dtype(float4_e2m1fn), _unpacked(packed, shape[:-1], shape[-1], 4))


def _as_e2m1(codes: Array) -> Array:
    return np.asarray(codes.view(float4_e2m1fn))


def gathered_blocks(node: Node, codes: Any, scales: Any, zero_points: Any = None) -> Lazy:
    """The whole table from which a GatherBlockQuantized picks."""
    get = node.attributes.get
    axis, block_size = range(codes.ndim)[get("quantize_axis", 1)], get("block_size", 128)
    if codes.dtype == _UINT8:
        if axis != codes.ndim - 1:
            raise Declined("packs its codes along another axis than it quantises")
        bits = get("bits", 4)
        shape = (*codes.shape[:-1], codes.shape[-1] * 8 // bits)
        return packed_matrices(shape, bits, block_size, codes, scales, zero_points)
    if codes.dtype.name not in ("int4", "uint4") and not codes.dtype.name.startswith(("float4_", "float8_")):
        raise Declined(f"has codes of type {codes.dtype}")

    def spread(blocks: Any) -> Lazy:
        return _per_element(lazy(blocks), axis, codes.shape[axis], block_size or codes.shape[axis])

    zeros = np.zeros((), codes.dtype) if zero_points is None else spread(zero_points)
    return mapped(dequantise, scales.dtype, codes, spread(scales), zeros)
