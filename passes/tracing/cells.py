"""Tensors of formulas. A cell is one token's routing number, or its whole row along the feature axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moe_fuse.arrays import Array, DType, Shape
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing.algebra import Algebra, Formula
from moe_fuse.passes.weights import Lazy, lazy

# A code is `formula id << 32 | token + 1`, so that NumPy moves both at once. Constants have no token.
_TOKEN_BITS = 32
_TOKEN_MASK = (1 << _TOKEN_BITS) - 1
_MOST_CELLS = 1 << 24


def encode(ids: Array, tokens: Array | int = -1) -> Array:
    return np.asarray(ids.astype(np.int64) << _TOKEN_BITS | (tokens + 1))


def formula_ids(codes: Array) -> Array:
    return codes >> _TOKEN_BITS


def token_numbers(codes: Array) -> Array:
    """-1 for a constant."""
    return (codes & _TOKEN_MASK) - 1


@dataclass(frozen=True, eq=False)
class Cells:
    algebra: Algebra
    codes: Array  # of size 1 along the feature axis
    dtype: DType
    axis: int | None = None  # the feature axis; None for routing numbers
    width: int = 1

    @property
    def shape(self) -> Shape:
        return tuple(self.width if axis == self.axis else size for axis, size in enumerate(self.codes.shape))

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return self.codes.size * self.width

    def formulas(self) -> list[Formula]:
        """One for each cell, in order."""
        return [self.algebra.formulas[index] for index in formula_ids(self.codes).ravel().tolist()]

    def map(self, function: Callable[[Formula], Formula]) -> Cells:
        return replace(self, codes=fold(self.algebra, function, self.codes[..., None]))

    def transpose(self, axes: Sequence[int]) -> Cells:
        axis = None if self.axis is None else list(axes).index(self.axis)
        return replace(self, codes=self.codes.transpose(axes), axis=axis)

    def narrow(self, axis: int, kept: range) -> Cells:
        return self.take(np.arange(kept.start, kept.stop, kept.step), axis)

    def take(self, indices: Array, axis: int) -> Cells:
        if axis == self.axis:
            kept = _as_range(np.arange(self.width)[indices])
            if len(kept) == self.width:
                return self
            return replace(self.map(lambda row: self.algebra.columns(row, kept)), width=len(kept))
        moved = self.axis if self.axis is None or self.axis < axis else self.axis + indices.ndim - 1
        return replace(self, codes=np.asarray(self.codes.take(indices, axis)), axis=moved)

    def broadcast(self, shape: Shape) -> Cells:
        axis = None if self.axis is None else self.axis + len(shape) - self.ndim
        return replace(self, codes=np.broadcast_to(self.codes, _cell_shape(shape, axis)), axis=axis)

    def reshape(self, shape: Shape) -> Cells | Regrouped:
        if self.axis is None:
            return replace(self, codes=self.codes.reshape(shape))
        after = math.prod(self.shape[self.axis + 1 :])
        last = max((a for a, size in enumerate(shape) if size > 1 and math.prod(shape[a + 1 :]) == after), default=-1)
        if self.size == 0 and self.width in shape:
            last = len(shape) - 1 - shape[::-1].index(self.width)
        if last >= 0 and shape[last] == self.width:
            return replace(self, codes=self.codes.reshape(_cell_shape(shape, last)), axis=last)
        return Regrouped(self, shape, last)


@dataclass(frozen=True, eq=False)
class Regrouped:
    """Rows after a reshape that splits or merges them. The next reshape often restores them, so the work waits."""

    rows: Cells
    shape: Shape
    last: int  # the axis at which a row now ends; -1 if there is none

    @property
    def dtype(self) -> DType:
        return self.rows.dtype

    def reshape(self, shape: Shape) -> Cells | Regrouped:
        return self.rows.reshape(shape)

    def settle(self) -> Cells:
        rows, shape, last = self.rows, self.shape, self.last
        if rows.axis is not None and last >= 0:
            if shape[last] % rows.width == 0:
                return self._merge(shape[last] // rows.width)
            for first in range(last):
                if math.prod(shape[first : last + 1]) == rows.width:
                    return self._split(rows.axis, first)
        raise Declined("reshapes the tokens' rows into pieces that are not rows")

    def _merge(self, count: int) -> Cells:
        rows, shape, last = self.rows, self.shape, self.last
        pieces = np.moveaxis(rows.codes.reshape(*shape[:last], count, *shape[last + 1 :]), last, -1)
        return replace(
            rows,
            codes=np.expand_dims(side_by_side(rows.algebra, pieces, rows.width), last),
            axis=last,
            width=shape[last],
        )

    def _split(self, old_axis: int, first: int) -> Cells:
        factors = self.shape[first : self.last + 1]
        # In [E,F] and [2,F] a row is the last factor; in [F,2], gate and up interleaved, it is the one before.
        inner = max((axis for axis, size in enumerate(factors) if size > 2), default=len(factors) - 1)
        columns = np.moveaxis(np.arange(self.rows.width).reshape(factors), inner, -1).reshape(-1, factors[inner])
        codes = np.concatenate([self.rows.take(kept, old_axis).codes for kept in columns], old_axis)
        axis = first + inner
        return replace(self.rows, codes=codes.reshape(_cell_shape(self.shape, axis)), axis=axis, width=factors[inner])


def fold(algebra: Algebra, function: Callable[..., Formula], codes: Array) -> Array:
    """Calls `function` with the formulas along the last axis, once for each distinct combination."""
    owners = codes & _TOKEN_MASK
    owner = owners.max(-1, initial=0)
    if ((owners != 0) & (owners != owner[..., None])).any():
        raise Declined("mixes the values of different tokens")
    rows = list(map(tuple, formula_ids(codes).reshape(owner.size, codes.shape[-1]).tolist()))
    results = {row: function(*(algebra.formulas[index] for index in row)) for row in dict.fromkeys(rows)}
    # A constant result belongs to no token, so a masked-out row can join any other.
    ids = {row: (formula.id << _TOKEN_BITS, formula.number is None) for row, formula in results.items()}
    table = np.array([ids[row] for row in rows], np.int64).reshape(*owner.shape, 2)
    return np.asarray(table[..., 0] | owner * table[..., 1])


def side_by_side(algebra: Algebra, pieces: Array, width: int) -> Array:
    """Joins the rows along the last axis of `pieces`, each `width` wide."""
    return fold(algebra, lambda *rows: algebra.make("concat", width, *rows), pieces)


def like(model: Cells, value: Any, rank: int) -> Cells:
    """`value` as cells of `rank` axes that line up with those of `model`, as broadcasting lines them up."""
    axis = None if model.axis is None else model.axis + rank - model.ndim
    value = value if value.ndim == rank else value.reshape((1,) * (rank - value.ndim) + value.shape)
    if not isinstance(value, Cells):
        return constant_cells(model.algebra, value, axis, model.width)
    if value.axis is not None and (value.axis, value.width) != (axis, model.width):
        raise Declined("combines rows that do not line up")
    if axis is None or value.axis == axis:
        return value
    codes = np.moveaxis(value.codes, axis, -1)
    # Routing numbers that were repeated along the feature axis.
    run = math.gcd(codes.shape[-1], *(np.flatnonzero(np.diff(codes).any(tuple(range(rank - 1)))) + 1).tolist())
    codes = codes[..., 0] if run == codes.shape[-1] else side_by_side(model.algebra, codes[..., ::run], run)
    return replace(value, codes=np.expand_dims(codes, axis), axis=axis, width=model.width)


def constant_cells(algebra: Algebra, value: Lazy | Array, axis: int | None, width: int) -> Cells:
    shape = _cell_shape(value.shape, axis)
    if axis is not None and isinstance(value, np.ndarray):
        value = first_if_uniform(value, axis)
    if axis is None or value.shape[axis] == 1:
        array = value.read() if isinstance(value, Lazy) else value
        numbers, places = np.unique(array.astype(np.float64), return_inverse=True)
        ids = np.array([algebra.lift(number).id for number in numbers.tolist()], np.int64)[places]
    elif value.shape[axis] == width:
        ids = np.array([algebra.vector(row.reshape((width,))).id for row in pieces_of(lazy(value), [axis])], np.int64)
    else:
        raise ValueError("a constant does not have the width of the rows")
    return Cells(algebra, encode(ids.reshape(shape)), value.dtype, axis, width)


def pieces_of(value: Lazy, whole_axes: Sequence[int]) -> list[Lazy]:
    """The slices that span `whole_axes`, for each position along the other axes."""
    outer = tuple(1 if axis in whole_axes else size for axis, size in enumerate(value.shape))
    _cell_shape(outer, None)
    return [
        value.crop(tuple(range(value.shape[a]) if a in whole_axes else range(i, i + 1) for a, i in enumerate(index)))
        for index in np.ndindex(outer)
    ]


def first_if_uniform(array: Array, axis: int) -> Array:
    """Shrinks an axis along which nothing changes to its first element."""
    first = array[(slice(None),) * axis + (slice(1),)]
    return first if array.strides[axis] == 0 or (array == first).all() else array


def aligned(values: Sequence[Any]) -> list[Cells]:
    """Operands, of which at least one is cells, as cells with one rank and feature axis."""
    model = max((value for value in values if isinstance(value, Cells)), key=lambda cells: cells.axis is not None)
    rank = max(value.ndim for value in values)
    return [like(model, value, rank) for value in values]


def elementwise(function: Callable[..., Formula], *values: Any) -> Cells:
    operands = aligned(values)
    _cell_shape(np.broadcast_shapes(*(cells.codes.shape for cells in operands)), None)
    stacked = np.stack(np.broadcast_arrays(*(cells.codes for cells in operands)), -1)
    return replace(operands[0], codes=fold(operands[0].algebra, function, stacked))


def _cell_shape(shape: Shape, axis: int | None) -> Shape:
    result = tuple(1 if a == axis else size for a, size in enumerate(shape))
    if math.prod(result) > _MOST_CELLS:
        raise Declined("builds a tensor with too many separate parts to follow")
    return result


def _as_range(columns: Array) -> range:
    if columns.ndim == 1 and len(columns) > 1 and columns[1] > columns[0]:
        kept = range(columns[0], columns[-1] + 1, columns[1] - columns[0])
        if columns.tolist() == list(kept):
            return kept
    raise Declined("picks single features out of a row")
