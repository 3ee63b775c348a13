"""Finds terms, and sizes, in the values that the model already computes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Existing, Operand, Standard, standard
from moe_fuse.passes.tracing.sizes import Polynomial, Size, Sizes, coefficients_of, product_of
from moe_fuse.passes.tracing.terms import INT64, Term
from moe_fuse.passes.tracing.trace import Trace
from moe_fuse.passes.tracing.traced import Kind, Traced

_ROW_ORDER = (Kind.TOKENS, Kind.MEMBERS, Kind.LANES, Kind.FEATURES)
_MOST_AXES = 6


@dataclass(frozen=True)
class RowOrder:
    """A tensor, transposed so that it is a matrix with a row for each token."""

    axes: tuple[int, ...]
    value: Traced

    @property
    def members(self) -> Size:
        return product_of(self.value.factors[dim].size for dim in self.value.dims(Kind.MEMBERS))


def in_row_order(value: Traced) -> RowOrder | None:
    """None if no Transpose gives that order."""
    moving = [axis for axis, factors in enumerate(value.axes) if factors]
    is_open = any(f.selection or (f.kind is Kind.LANES and not isinstance(f.size, int)) for f in value.factors)
    for order in () if is_open or len(moving) > _MOST_AXES else itertools.permutations(moving):
        supply = iter(order)
        axes = tuple(next(supply) if factors else axis for axis, factors in enumerate(value.axes))
        turned = value.transpose(axes)
        kinds = [factor.kind for factor in Traced((turned.factors,), turned.cells, value.dtype).merged().factors]
        if kinds == sorted(kinds, key=_ROW_ORDER.index) and all(
            kinds.count(k) == 1 for k in kinds if k is not Kind.LANES
        ):
            return RowOrder(axes, turned)
    return None


class Sources:
    """The traced values that a replacement for `output` may read."""

    def __init__(self, trace: Trace, output: str, members: Size) -> None:
        self._trace, self._members = trace, members
        graph = trace.graph
        end, scope = graph.position(output), graph.producers[output].scope
        usable = (
            name for name in trace.values if name and graph.position(name) < end and graph.is_visible(name, scope)
        )
        self._names = sorted(usable, key=graph.position)
        self._holders: dict[Term, list[tuple[str, Traced]]] = defaultdict(list)
        for name, value in [*trace.given_ids.items(), *((name, trace.values[name]) for name in self._names)]:
            if isinstance(value, Traced) and not value.first.work and not value.dims(Kind.SELECTION):
                for cell in set(value.cells.flat):
                    self._holders[cell].append((name, value))
        inputs = [value.name for value in graph.model.graph.input if value.name not in graph.initializers]
        self._shaped = [*(name for name in self._names if name in trace.leaves), *inputs]

    def find(self, terms: Sequence[Term]) -> Operand | None:
        """The terms side by side, in a matrix with a row for each token."""
        for name, order, lanes, count in self._holding(terms):
            value, width = order.value, order.value.width
            has_rows = bool(value.dims(Kind.TOKENS, Kind.MEMBERS)) or self._trace.context.tokens == 1
            result: Operand = Existing(name, value.dtype, has_rows)
            if order.axes != tuple(range(len(order.axes))):
                result = standard("Transpose", result, perm=list(order.axes))
            if value.shape[1:] != (count * width,):
                result = standard("Reshape", result, [-1, count * width])
            if lanes != list(range(count)):
                columns = [lane * width + column for lane in lanes for column in range(width)]
                result = standard("Gather", result, columns, axis=1)
            return (
                self._for_each_member(result, len(terms) * width)
                if has_rows and order.members != self._members
                else result
            )
        return None

    def name_of(self, terms: Sequence[Term]) -> str | None:
        """A value that holds just these terms, token by token."""
        for name, order, lanes, count in self._holding(terms):
            if order.axes == tuple(range(len(order.axes))) and len(lanes) == count and order.members == self._members:
                return name
        return None

    def reshaped(self, value: Operand, shape: Sizes) -> Standard:
        symbols = [size for size in shape if isinstance(size, Polynomial)]
        if len(symbols) <= 1:
            return standard("Reshape", value, [-1 if size in symbols else size for size in shape])
        zero_is_a_size = {"allowzero": 1} if self._trace.graph.opset >= 14 else {}
        return standard("Reshape", value, self.shape(shape), **zero_is_a_size)  # type: ignore[arg-type]

    def shape(self, sizes: Sizes) -> Operand:
        """As a tensor. Raises where a size cannot be had from the values that stay."""
        if all(isinstance(size, int) for size in sizes):
            return np.array(sizes, INT64)
        for name, known in self._known_shapes():
            if known == sizes:
                return self._shape_of(name)
        return standard("Concat", *map(self._size, sizes), axis=0)

    def _holding(self, terms: Sequence[Term]) -> Iterator[tuple[str, RowOrder, list[int], int]]:
        """Each value that holds the terms, with the lanes that they are in and its number of lanes."""
        for name, value in self._holders.get(terms[0], ()):
            order = in_row_order(value)
            if order and order.members in (1, self._members) and all(t.width == order.value.width for t in terms):
                cells = order.value.spelled_out(order.value.dims(Kind.LANES)).ravel().tolist()
                lane_of = {cell: lane for lane, cell in reversed(list(enumerate(cells)))}
                if all(term in lane_of for term in terms):
                    lanes = list(range(len(cells))) if cells == list(terms) else [lane_of[term] for term in terms]
                    yield name, order, lanes, len(cells)

    def _for_each_member(self, rows: Operand, width: int) -> Operand:
        spread = standard("Expand", standard("Reshape", rows, [-1, 1, width]), self.shape((1, self._members, 1)))
        return standard("Reshape", spread, [-1, width])

    def _known_shapes(self) -> Iterator[tuple[str, Sizes]]:
        return ((name, outline.shape) for name in self._shaped if (outline := self._trace.statics.outline(name)))

    def _shape_of(self, name: str) -> Standard:
        outline = self._trace.statics.outline(name)
        assert outline
        return standard("Shape", Existing(name, outline.dtype), dtype=INT64)

    def _size(self, size: Size) -> Operand:
        if isinstance(size, int):
            return np.array([size], INT64)
        for name, known in self._known_shapes():
            if size in known:
                return standard("Gather", self._shape_of(name), [known.index(size)])
        terms = coefficients_of(size)
        if len(terms) == 1 and [(len(m), c) for m, c in terms.items()] == [(1, 1)]:
            raise Declined("a size that is needed comes from a value that does not stay")
        total: Operand | None = None
        for monomial, coefficient in terms.items():
            factors = [self._size(Polynomial({(symbol,): 1})) for symbol in monomial]
            factors += [self._size(coefficient)] * (coefficient != 1 or not monomial)
            part = factors[0]
            for factor in factors[1:]:
                part = standard("Mul", part, factor)
            total = part if total is None else standard("Add", total, part)
        assert total is not None
        return total
