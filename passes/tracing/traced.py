"""A tensor in a block: an array of terms, and what each of its axes runs over.

An axis is a product of factors. Only lanes are spelled out, so one array stands for every number of tokens. Every
element belongs to one token, which the token factors name together, or else one selection does.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from moe_fuse.arrays import Array, DType
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing import rows
from moe_fuse.passes.tracing.sizes import Size, Sizes, divide, product_of
from moe_fuse.passes.tracing.terms import Term, const

MOST_CELLS = 1 << 18


class Kind(str, enum.Enum):
    LANES = "lanes"  # each position has its own term, or all share one: slots, experts, copies
    TOKENS = "tokens"  # a digit of the token's number
    MEMBERS = "members"  # a digit of the number of a row, where several rows share one token's choice
    FEATURES = "features"  # a digit of a position within the term's row
    SELECTION = "selection"  # some of the tokens' lanes, in an order that depends on the data


@dataclass(eq=False)
class Selection:
    """The (token, lane) pairs that a NonZero finds or a sort orders, or a run of sorted ones."""

    keeps: tuple[Term, ...]  # for each lane, whether the token's pair is among them
    size: Size
    source: Axis = ()  # the factors that a sort has put in another order
    keys: tuple[Term, ...] = ()  # what each lane was sorted by
    whole: Selection | None = None  # the sort of which this is a run
    steps: range = range(0)  # which of the sort's distinct keys the run holds
    has_tokens: bool = True

    @property
    def factor(self) -> Factor:
        return Factor(Kind.SELECTION, self.size, 1, self)


@dataclass(frozen=True)
class Factor:
    kind: Kind
    size: Size  # never 1, but for a selection
    stride: Size = 1  # what one step of a digit counts for
    selection: Selection | None = None

    @property
    def count(self) -> int:
        """The size, of a factor whose positions are to be spelled out."""
        if self.selection:
            return len(self.selection.keeps)
        if not isinstance(self.size, int):
            raise Declined("treats the positions of an axis of open size differently")
        return self.size


Axis = tuple[Factor, ...]


@dataclass(frozen=True, eq=False)
class Traced:
    axes: tuple[Axis, ...]
    cells: Array  # of terms, with a dimension for each factor; that is 1 long unless the terms differ along it
    dtype: DType

    @cached_property
    def factors(self) -> Axis:
        return tuple(factor for axis in self.axes for factor in axis)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.axes))]

    @cached_property
    def shape(self) -> Sizes:
        return tuple(product_of(factor.size for factor in axis) for axis in self.axes)

    @property
    def width(self) -> int:
        """That of its rows. A cell of width 1 stands for a row of equal numbers."""
        return math.prod(factor.count for factor in self.factors if factor.kind is Kind.FEATURES)

    @property
    def first(self) -> Term:
        cell: Term = self.cells.flat[0]
        return cell

    def dims(self, *kinds: Kind) -> list[int]:
        return [dim for dim, factor in enumerate(self.factors) if factor.kind in kinds]

    def dims_of(self, axis: int) -> range:
        return range(self._starts[axis], self._starts[axis + 1])

    def with_cells(self, cells: Array) -> Traced:
        return Traced(self.axes, cells, cells.flat[0].dtype)

    def map(self, function: Callable[[Term], Term]) -> Traced:
        return self.with_cells(each(function, self.cells))

    def replace_factor(self, dim: int, factors: Sequence[Factor], cells: Array) -> Traced:
        position = itertools.count()
        axes = (tuple(new for f in axis for new in (factors if next(position) == dim else [f])) for axis in self.axes)
        return Traced(tuple(axes), cells, self.dtype)

    def spelled_out(self, dims: Iterable[int]) -> Array:
        """The cells, with a term for every position of those factors."""
        shape, factors = list(self.cells.shape), self.factors
        for dim in dims:
            shape[dim] = factors[dim].count
        return np.broadcast_to(self.cells, bounded(shape))

    def transpose(self, order: Sequence[int]) -> Traced:
        dims = [dim for axis in order for dim in self.dims_of(axis)]
        return Traced(tuple(self.axes[axis] for axis in order), self.cells.transpose(dims), self.dtype)

    def reshape(self, shape: Sizes) -> Traced:
        if [size for size in shape if size != 1] == [size for size in self.shape if size != 1]:
            filled = (axis for axis in self.axes if axis)
            return Traced(tuple(() if size == 1 else next(filled) for size in shape), self.cells, self.dtype)
        if product_of(shape) != product_of(self.shape):
            raise Declined("gives a shape that does not follow from its input's at every size")
        flat = Traced((self.factors,), self.cells, self.dtype).merged()
        return flat._regrouped(shape) or flat.merged(lanes=True)._regrouped(shape) or _fails_to_regroup()

    def merged(self, lanes: bool = False) -> Traced:
        """Joins neighbouring digits of one number within each axis, and on request neighbouring lanes."""
        result = self
        for axis in (axis for axis, factors in enumerate(self.axes) if len(factors) > 1):
            for dim in reversed(result.dims_of(axis)[:-1]):
                outer, inner = result.factors[dim : dim + 2]
                if outer.kind is not inner.kind or outer.kind is Kind.SELECTION:
                    continue
                cells = result.cells
                if outer.kind is Kind.LANES and cells.shape[dim : dim + 2] != (1, 1):
                    if not (lanes and isinstance(outer.size * inner.size, int)):
                        continue
                    cells = result.spelled_out((dim, dim + 1))
                elif outer.kind is not Kind.LANES and outer.stride != inner.stride * inner.size:
                    continue
                cells = cells.reshape((*cells.shape[:dim], -1, *cells.shape[dim + 2 :]))
                joined = replace(inner, size=outer.size * inner.size)
                result = result.replace_factor(dim + 1, [joined], cells).replace_factor(dim, [], cells)
        return result

    def split_factor(self, dim: int, outer_size: Size) -> Traced | None:
        factor, cells = self.factors[dim], self.cells
        inner_size = divide(factor.size, outer_size)
        if inner_size is None or factor.selection:
            return None
        stride = 1 if factor.kind is Kind.LANES else factor.stride * inner_size
        halves = [replace(factor, size=outer_size, stride=stride), replace(factor, size=inner_size)]
        lengths: Any = (outer_size, inner_size) if cells.shape[dim] > 1 else (1, 1)
        return self.replace_factor(dim, halves, cells.reshape((*cells.shape[:dim], *lengths, *cells.shape[dim + 1 :])))

    def select_features(self, dim: int, kept: Sequence[int]) -> Traced:
        """Keeps some positions of one digit of the rows."""
        digits = self._feature_digits()
        sizes = [self.factors[d].count for d in digits]
        change, width = rows.digit_change(sizes, range(len(sizes)), {digits.index(dim): kept}), self.width
        cells = each(lambda cell: rows.rearranged(cell, width, change), self.cells)
        resized = self.replace_factor(dim, [replace(self.factors[dim], size=len(kept))], cells)
        result = resized._with_feature_order(digits)
        return result if len(kept) > 1 else result.replace_factor(dim, [], cells.squeeze(dim))

    def as_lanes(self, dim: int) -> Traced:
        """Spells out one digit of the rows."""
        factor = self.factors[dim]
        bounded([self.cells.size, factor.count])
        if self.width == factor.count and (numbers := _constant_row(self)) is not None:
            return self.replace_factor(dim, [Factor(Kind.LANES, factor.size)], numbers)
        lanes = [self.select_features(dim, range(position, position + 1)) for position in range(factor.count)]
        cells = np.stack([lane.cells for lane in lanes], dim)
        factors = list(lanes[0].factors)
        factors.insert(dim, Factor(Kind.LANES, factor.size))
        return self.with_factors(factors, cells)

    def without_features(self, dims: Iterable[int]) -> Traced:
        result = self
        for dim in dims:
            result = result.as_lanes(dim) if result.factors[dim].kind is Kind.FEATURES else result
        return result

    def in_feature_order(self, digits: Sequence[int] | None = None) -> Traced:
        """The same tensor, with its rows' numbers in the order of those factors; by default in that of the axes."""
        digits = self.dims(Kind.FEATURES) if digits is None else digits
        present = self._feature_digits()
        if present == list(digits):
            return self
        sizes, width = [self.factors[d].count for d in present], self.width
        change = rows.digit_change(sizes, [present.index(d) for d in digits], {})
        return self.map(lambda cell: rows.rearranged(cell, width, change))._with_feature_order(digits)

    def with_factors(self, factors: Sequence[Factor], cells: Array) -> Traced:
        """As many to each axis as it has now."""
        supply = iter(factors)
        return Traced(tuple(tuple(next(supply) for _ in axis) for axis in self.axes), cells, cells.flat[0].dtype)

    def _feature_digits(self) -> list[int]:
        """The most significant first."""
        strides: list[Any] = [factor.stride for factor in self.factors]
        return sorted(self.dims(Kind.FEATURES), key=strides.__getitem__, reverse=True)

    def _with_feature_order(self, digits: Sequence[int]) -> Traced:
        factors, stride = list(self.factors), 1
        for dim in reversed(digits):
            factors[dim] = replace(factors[dim], stride=stride)
            stride *= factors[dim].count
        return self.with_factors(factors, self.cells)

    def _regrouped(self, shape: Sizes) -> Traced | None:
        """From a tensor of one axis."""
        flat: Traced | None = self
        lengths, dim = [], 0
        for size in shape:
            start, wanted = dim, size
            while wanted != 1:
                if flat is None or dim == len(flat.factors):
                    return None
                if (rest := divide(wanted, flat.factors[dim].size)) is None:
                    flat, rest = flat.split_factor(dim, wanted), 1
                wanted, dim = rest, dim + 1
            lengths.append(dim - start)
        if flat is None:
            return None
        supply = iter(flat.factors)
        return Traced(tuple(tuple(itertools.islice(supply, length)) for length in lengths), flat.cells, self.dtype)


def each(function: Callable[..., Term], *arrays: Array) -> Array:
    """Applies `function` to the cells of arrays that broadcast."""
    shapes = {array.shape for array in arrays}
    shape = bounded(shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))
    spread = zip(*((a if a.shape == shape else np.broadcast_to(a, shape)).flat for a in arrays), strict=True)
    done: dict[tuple[Term, ...], Term] = {}
    return cell_array([done.get(args) or done.setdefault(args, function(*args)) for args in spread], shape)


def cell_array(cells: Sequence[Term], shape: Sequence[int]) -> Array:
    result = np.empty(len(cells), object)
    result[:] = cells
    return result.reshape(shape)


def factor_of(kind: Kind, size: Size, stride: Size = 1) -> Axis:
    """An axis of one factor, or of none where the size is 1."""
    return () if size == 1 else (Factor(kind, size, stride),)


def uniform(cell: Term, shape: Sizes) -> Traced:
    axes = tuple(factor_of(Kind.LANES, size) for size in shape)
    return Traced(axes, cell_array([cell], [1] * sum(map(len, axes))), cell.dtype)


def bounded(shape: Sequence[int]) -> tuple[int, ...]:
    if math.prod(shape) > MOST_CELLS:
        raise Declined(f"treats more than {MOST_CELLS:,} positions differently")
    return tuple(shape)


def _constant_row(value: Traced) -> Array | None:
    """The numbers of a single constant row, as cells. Reading it once is quicker than slicing it for each."""
    if value.cells.size > 1 or value.first.op != "weights" or value.first.args:
        return None
    shape = [factor.count if factor.kind is Kind.FEATURES else 1 for factor in value.factors]
    return cell_array([const(number, value.dtype) for number in value.first.data.read().ravel()], shape)


def _fails_to_regroup() -> Traced:
    raise Declined("mixes the rows of different tokens, or splits an axis unevenly")
