"""From a matrix back to the codes and scales that it was computed from.

The expression only suggests them. Unless one operator defines the weights so, they count only if they give the matrix's
very values.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES, Array
from moe_fuse.operators.storage import Matrix, Quantised
from moe_fuse.passes.quantised import LookUp, dequantise, in_float32
from moe_fuse.passes.weights import Joined, Lazy, Mapped, Stored, Taken, View, divide, join, lazy, mapped, widen
from moe_fuse.quantisation.formats import FORMATS, MXFP4

_UINT8 = np.dtype(np.uint8)
_SMALLEST_BLOCK = 4  # below this, the scales outweigh what the codes save
_OFFSETS = {"uint8": 0, "uint4": 0, "uint2": 0, "int8": 128, "int4": 8, "int2": 8}  # that make integer codes unsigned
# The narrowest first.
_FLOATING = {each.element: each for each in sorted(FORMATS.values(), key=lambda f: f.bits) if each.element is not None}
_SAMPLE, _FEWEST_LEVELS = 256, 8


class Parts(NamedTuple):
    """Element for element, the tensor is about `(codes - zeros) * scales`."""

    codes: Lazy
    scales: Lazy
    zeros: Lazy
    is_defined: bool = False  # by one operator


def parts_of(value: Lazy) -> Parts | None:
    if isinstance(value, View) and (inner := parts_of(value.base)):
        views = [replace(value, base=part, dtype=part.dtype) for part in inner[:3]]
        return Parts(views[0], views[1], views[2], inner.is_defined)
    if isinstance(value, Joined) and (pieces := _parts_of_all(value.pieces)):
        codes, scales, zeros = zip(*(piece[:3] for piece in pieces), strict=True)
        if len({part.dtype for part in codes}) == 1:
            joined = [join(parts, value.axis) for parts in (codes, _in_one_type(scales), _in_one_type(zeros))]
            return Parts(joined[0], joined[1], joined[2], all(piece.is_defined for piece in pieces))
    return _parts_of_step(value) if isinstance(value, Mapped) and value.dtype in FLOAT_TYPES else None


def _parts_of_all(values: Sequence[Lazy]) -> list[Parts]:
    """Empty unless each has them."""
    found = [parts for parts in itertools.takewhile(bool, map(parts_of, values)) if parts]
    return found if len(found) == len(values) else []


def _in_one_type(values: Sequence[Lazy]) -> Sequence[Lazy]:
    return values if len({value.dtype for value in values}) == 1 else [in_float32(widen, value) for value in values]


def _parts_of_step(value: Mapped) -> Parts | None:
    function, first, last = value.function, value.operands[0], value.operands[-1]
    if function is dequantise:
        return Parts(first, value.operands[1], last, last.dtype == first.dtype)
    if isinstance(function, LookUp):
        return _parts_of_table(value, function.table.astype(FLOAT32))
    if function is np.asarray and (first.dtype in _FLOATING or first.dtype.name in _OFFSETS):
        return _scaled(first, 1)
    if function is np.multiply:
        orders = (first, last), (last, first)
        sides = [(inner, other) for own, other in orders if (inner := parts_of(own) or _parts_of_widened(own))]
        # Scales may be narrow floats themselves, so the narrower side holds the codes.
        for inner, factor in sorted(sides, key=lambda side: side[0].codes.dtype != MXFP4.element):
            return Parts(inner.codes, in_float32(np.multiply, inner.scales, factor), inner.zeros)
    if function not in (widen, np.asarray, divide, np.subtract) or (found := parts_of(first)) is None:
        return None
    scales = in_float32(np.divide, found.scales, last) if function is divide else found.scales
    return Parts(found.codes, scales, in_float32(np.add, found.zeros, last) if function is np.subtract else found.zeros)


def _scaled(codes: Lazy, scale: float) -> Parts:
    scales, zeros = (lazy(np.array(number, FLOAT32)).broadcast(codes.shape) for number in (scale, 0))
    return Parts(codes, scales, zeros)


def _parts_of_widened(value: Lazy) -> Parts | None:
    """Codes that a tool, or steps that are not followed, have turned into floats already. The first few tell."""
    source = value
    while isinstance(source, View) and not isinstance(source, Taken):
        source = source.base
    if not isinstance(source, Stored) or len(sample := np.unique(source.whole.flat[:_SAMPLE])) < _FEWEST_LEVELS:
        return None
    fitting = (element for element, each in _FLOATING.items() if np.isin(sample.astype(FLOAT32), each.levels).all())
    return next((_scaled(mapped(np.asarray, element, value), 1) for element in fitting), None)


def _parts_of_table(value: Mapped, table: Array) -> Parts | None:
    """A table may hold a format's values in any order, or a multiple of them."""
    for element, candidate in _FLOATING.items():
        for unit in (1.0, float(np.abs(table).max()) / candidate.largest):
            with np.errstate(all="ignore"):
                codes = (table / unit).astype(element)
                if np.array_equal(codes.astype(FLOAT32) * unit, table, equal_nan=True):
                    return _scaled(replace(value, dtype=element, function=LookUp.of(codes)), unit)
    return None


class MatrixReader:
    """Reads each expert's [N,K] matrix: still quantised if all of them are so, in blocks along K."""

    def __init__(self, matrices: list[Lazy]) -> None:
        self._matrices, self._parts = matrices, _parts_of_all(matrices)
        types = {parts.codes.dtype for parts in self._parts}
        self._floating = _FLOATING.get(self._parts[0].codes.dtype) if len(types) == 1 else None
        self._bits = self._floating.bits if self._floating else 0
        self._block_size, self._symmetric = 0, True
        are_codes = self._floating or (types and all(dtype.name in _OFFSETS for dtype in types))
        unproven = (expert for expert, parts in enumerate(self._parts) if not parts.is_defined)
        self._is_quantised = are_codes and self._find_scheme() and all(map(self._gives_the_values, unproven))

    def __call__(self, expert: int) -> Matrix:
        return self._quantised(expert) if self._is_quantised else self._matrices[expert].read()

    def _quantised(self, expert: int) -> Quantised:
        parts = self._parts[expert]
        starts = range(0, parts.codes.shape[1], self._block_size)
        zeros = None if self._symmetric else _unsigned(parts, parts.zeros.narrow(1, starts).read())
        scales = parts.scales.narrow(1, starts).read().astype(FLOAT32)
        return Quantised(self._codes(parts), scales, zeros, self._bits, self._block_size, bool(self._floating))

    def _codes(self, parts: Parts) -> Array:
        codes = parts.codes.read()
        return codes.view(_UINT8) if self._floating else _unsigned(parts, codes)

    def _find_scheme(self) -> bool:
        """Whether one holds all the experts."""
        depth, centres, has_powers_of_two = self._matrices[0].shape[1], set(), self._floating is MXFP4
        for parts in self._parts:
            scales = parts.scales.read()
            changes = _changes(scales)
            if self._floating and _distinct(parts.zeros.read()).astype(FLOAT32).any():
                return False
            if not self._floating:
                zeros = _unsigned(parts, _distinct(parts.zeros.read()))
                changes += _changes(zeros)
                self._bits = max(self._bits, 4 if max(self._codes(parts).max(), zeros.max()) < 16 else 8)
                centres |= {int(zeros.min()), int(zeros.max())}
            self._block_size = math.gcd(self._block_size, *changes)
            if has_powers_of_two:
                fractions, _ = np.frexp(scales.take([0, *changes], 1).astype(FLOAT32))
                has_powers_of_two = bool(np.isin(fractions, (0, 0.5)).all())
        # Only now is the width known that all experts are stored in, and with it the zero point that is implied.
        self._symmetric = centres <= {2 ** (self._bits - 1)}
        if has_powers_of_two and self._block_size % MXFP4.block_size == 0:
            self._block_size = MXFP4.block_size  # also where neighbouring blocks happen to have the same scales
        self._block_size = self._block_size or depth
        return self._block_size >= _SMALLEST_BLOCK

    def _gives_the_values(self, expert: int) -> bool:
        """In the type that the experts compute in: a 16-bit model's own rounding of a weight may be left out."""
        values, matrix = self._matrices[expert].read(), self._quantised(expert)
        with np.errstate(over="ignore"):
            return np.array_equal(matrix.values().astype(values.dtype, copy=False), values)


def _distinct(values: Array) -> Array:
    """Without the copies that broadcasting has made."""
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]


def _changes(values: Array) -> list[int]:
    """The columns that differ from the one before. NumPy compares bits much faster than narrow floats."""
    bits = _distinct(values).view(f"u{values.itemsize}")
    return [*map(int, np.flatnonzero((bits[:, 1:] != bits[:, :-1]).any(0)) + 1)]


def _unsigned(parts: Parts, values: Array) -> Array:
    """Integer codes, or their zero points."""
    offset = _OFFSETS[parts.codes.dtype.name]
    with np.errstate(invalid="ignore"):
        return np.asarray(values.astype(np.int8 if offset else _UINT8).view(_UINT8) + np.uint8(offset))
