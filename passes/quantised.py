"""Quantised weights as lazy expressions, and back to the codes and scales that they came with."""

import math
from typing import Any

import numpy as np

from moe_fuse.arrays import FLOAT32, Array, Shape
from moe_fuse.operators.storage import Matrix, Quantised
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.weights import Lazy, dequantise, lazy, mapped

_UINT8 = np.dtype(np.uint8)
_SMALLEST_BLOCK = 4  # below this, the scales outweigh what the codes save


def _per_element(blocks: Lazy, axis: int, length: int, block_size: int) -> Lazy:
    return blocks.take(np.arange(length) // block_size, axis)


def dequantize_linear(node: Node, codes: Any, scales: Any, zero_points: Any = None) -> Lazy:
    if node.attributes.get("output_dtype"):
        raise Declined("dequantises to a type other than that of its scales")

    def spread(values: Lazy) -> Lazy:
        if values.size == 1:
            return values.reshape(())
        axis = range(codes.ndim)[node.attributes.get("axis", 1)]
        if block_size := node.attributes.get("block_size"):
            return _per_element(values, axis, codes.shape[axis], block_size)
        return values.reshape((values.size,) + (1,) * (codes.ndim - axis - 1))

    zeros = np.zeros((), codes.dtype) if zero_points is None else spread(lazy(zero_points))
    return mapped(dequantise, scales.dtype, codes, spread(lazy(scales)), zeros)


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
    if codes.dtype.name not in ("int4", "uint4"):
        raise Declined(f"has codes of type {codes.dtype}")

    def spread(blocks: Any) -> Lazy:
        return _per_element(lazy(blocks), axis, codes.shape[axis], block_size)

    zeros = np.zeros((), codes.dtype) if zero_points is None else spread(zero_points)
    return mapped(dequantise, scales.dtype, codes, spread(scales), zeros)


class MatrixReader:
    """Reads each expert's [N,K] matrix: still quantised if all of them are so, in blocks along K."""

    def __init__(self, matrices: list[Lazy]) -> None:
        self._matrices = matrices
        self._bits = self._block_size = 0
        self._symmetric = True
        centres = set()
        for matrix in matrices:
            parts = _parts(matrix)
            if parts is None:
                self._block_size = 0
                return
            codes, scales, zeros = parts
            changes = (scales[:, 1:] != scales[:, :-1]).any(0) | (zeros[:, 1:] != zeros[:, :-1]).any(0)
            self._block_size = math.gcd(self._block_size, *(np.flatnonzero(changes) + 1).tolist())
            self._bits = max(self._bits, 4 if max(codes.max(), zeros.max()) < 16 else 8)
            centres |= {int(zeros.min()), int(zeros.max())}
        # Only now is the width known that all experts are stored in, and with it the zero point that is implied.
        self._symmetric = centres == {2 ** (self._bits - 1)}
        self._block_size = self._block_size or matrices[0].shape[1]

    def __call__(self, expert: int) -> Matrix:
        parts = _parts(self._matrices[expert]) if self._block_size >= _SMALLEST_BLOCK else None
        if parts is None:
            return self._matrices[expert].read()
        codes, scales, zeros = parts
        blocks = np.s_[:, :: self._block_size]
        zero_points = None if self._symmetric else zeros[blocks]
        return Quantised(codes, scales[blocks].astype(FLOAT32), zero_points, self._bits, self._block_size)


def _parts(matrix: Lazy) -> tuple[Array, Array, Array] | None:
    """Unsigned codes, scales and unsigned zero points, one of each for every element."""
    codes, scales, zeros = (matrix.part(index) for index in range(3))
    if not (codes and scales and zeros) or codes.dtype != zeros.dtype:
        return None
    offset = {"uint8": 0, "uint4": 0, "int8": 128, "int4": 8}.get(codes.dtype.name)
    if offset is None:
        return None
    unsigned = [
        part.read().astype(_UINT8 if offset == 0 else np.int8).view(_UINT8) + np.uint8(offset)
        for part in (codes, zeros)
    ]
    return unsigned[0], scales.read(), unsigned[1]
