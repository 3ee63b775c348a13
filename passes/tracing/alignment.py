"""Turns constants into traced tensors, and gives tensors that broadcast against each other the same factors."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing import algebra, folding
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.sizes import Size, divide
from moe_fuse.passes.tracing.terms import INT64, Term, const, term
from moe_fuse.passes.tracing.traced import Axis, Factor, Kind, Selection, Traced, cell_array, each, factor_of, uniform
from moe_fuse.passes.weights import Lazy, lazy

_MIXES_TOKENS = "combines values of different tokens"


def lift(value: Any) -> Traced:
    """A constant's axes become features, but for those along which it does not change."""
    if isinstance(value, Traced):
        return value
    array = folding.elements(value)
    if not array.size:
        raise Declined("reads an empty constant")
    if array.size == 1 and array.dtype != object:
        return uniform(const(array.ravel()[0], array.dtype), array.shape)
    if array.dtype == object:
        axes = tuple(factor_of(Kind.LANES, size) for size in array.shape)
        return Traced(axes, cell_array([*map(algebra.amount, array.ravel().tolist())], array.squeeze().shape), INT64)
    core = array
    for axis in range(array.ndim):
        first = core[(slice(None),) * axis + (slice(1),)]
        core = first if not core.strides[axis] or (core == first).all() else core
    varying = as_weights(lazy(np.ascontiguousarray(core).reshape(core.shape)))
    axes = tuple(own or factor_of(Kind.LANES, size) for own, size in zip(varying.axes, array.shape, strict=True))
    return Traced(axes, varying.cells.reshape([1] * sum(map(len, axes))), array.dtype)


def as_weights(value: Lazy) -> Traced:
    """A constant as one long row, without reading it."""
    cell = algebra.weights(value.reshape((1, value.size)))
    axes = feature_axes(value.shape)
    return Traced(axes, cell_array([cell], [1] * sum(map(len, axes))), value.dtype)


def feature_axes(shape: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(factor_of(Kind.FEATURES, size, int(np.prod(shape[axis + 1 :]))) for axis, size in enumerate(shape))


def lift_positions(context: Context, value: Any) -> Traced:
    """In a static export, an array such as [0, 0, 1, 1, 2, 2] is what is left of a Range over the tokens."""
    tokens = context.tokens
    if isinstance(value, Traced) or value.dtype not in folding.INDEX_TYPES or not isinstance(tokens, int):
        return lift(value)
    array = folding.elements(value)
    if tokens > 1 and array.size % tokens == 0:
        token, lanes = Factor(Kind.TOKENS, tokens), factor_of(Kind.LANES, array.size // tokens)
        for by_token, axis in (
            (array.reshape(tokens, -1), (token, *lanes)),
            (array.reshape(-1, tokens).T, (*lanes, token)),
        ):
            starts, slopes = by_token[0], by_token[1] - by_token[0]
            if slopes.any() and (by_token == starts + np.arange(tokens)[:, None] * slopes).all():
                sizes = (context.digits[token] * a + b for a, b in zip(slopes.tolist(), starts.tolist(), strict=True))
                shape = [factor.count if factor.kind is Kind.LANES else 1 for factor in axis]
                cells = cell_array([algebra.amount(size, array.dtype) for size in sizes], shape)
                return Traced((axis,), cells, array.dtype).reshape(array.shape)
    return lift(value)


def elementwise(context: Context, function: Callable[..., Term], *values: Any) -> Traced:
    aligned = align(context, values)
    return checked(context, aligned[0].with_cells(each(function, *(value.cells for value in aligned))))


def align(context: Context, values: Sequence[Any], apart: Collection[int] = ()) -> list[Traced]:
    """Each result has the same factors, except on the axes in `apart`, which are left as they are."""
    try:
        return _align(context, [lift(value) for value in values], apart)
    except Declined:
        if all(isinstance(value, Traced) for value in values):
            raise
        return _align(context, [lift_positions(context, value) for value in values], apart)


def checked(context: Context, value: Traced) -> Traced:
    """Raises unless every element belongs to one token."""
    factors = value.factors
    selections = sum(factor.kind is Kind.SELECTION for factor in factors)
    tokens, members = (_span([f for f in factors if f.kind is kind]) for kind in (Kind.TOKENS, Kind.MEMBERS))
    if tokens not in (1, context.tokens) or members is None or selections + (tokens != 1) > 1:
        raise Declined(_MIXES_TOKENS)
    return value


def ranks(selection: Selection, shape: Sequence[int]) -> Array:
    return cell_array([term("rank", (), (selection, lane), INT64) for lane in range(len(selection.keeps))], shape)


def refine(values: list[Traced], axis: int) -> None:
    """Splits factors until those of the axis have the same sizes in all of `values` that have any."""
    present = [number for number, value in enumerate(values) if value.axes[axis]]
    if len({values[number].axes[axis] for number in present}) <= 1:
        return
    if len({values[number].shape[axis] for number in present}) > 1:
        raise Declined("combines axes whose sizes are not the same at every size of the input")
    if not _split_alike(values, present, axis):
        for number in present:
            values[number] = values[number].without_features(values[number].dims_of(axis)).merged(lanes=True)
        if not _split_alike(values, present, axis):
            raise Declined(_MIXES_TOKENS)


def _span(digits: list[Factor]) -> Size | None:
    """The number that the digits count to together, if none is missing or there twice."""
    span: Size = 1
    by_stride = {digit.stride: digit for digit in digits}
    for _ in digits:
        if span not in by_stride:
            return None
        span *= by_stride.pop(span).size
    return span


def _align(context: Context, values: list[Traced], apart: Collection[int]) -> list[Traced]:
    rank = max(len(value.axes) for value in values)
    values = [Traced(((),) * (rank - len(v.axes)) + v.axes, v.cells, v.dtype) for v in values]
    shared = [axis for axis in range(rank) if axis not in apart]
    fullest = max(values, key=lambda value: value.cells.ndim)
    if all(value.axes == fullest.axes for value in values):
        return values
    if not apart and all(value.axes == fullest.axes or not value.factors for value in values):
        ones = (1,) * fullest.cells.ndim
        return [v if v.factors else Traced(fullest.axes, v.cells.reshape(ones), v.dtype) for v in values]
    values = [value.merged() for value in values]
    for axis in shared:
        _adopt_sort(context, values, axis)
        refine(values, axis)
    _agree_on_features(values, shared)
    common = {axis: _common_factors([value.axes[axis] for value in values if value.axes[axis]]) for axis in shared}
    results = []
    for value in values:
        axes = tuple(common.get(axis, own) for axis, own in enumerate(value.axes))
        lengths = (
            [value.cells.shape[dim] for dim in value.dims_of(axis)] or [1] * len(axes[axis]) for axis in range(rank)
        )
        result = Traced(axes, value.cells.reshape([n for axis in lengths for n in axis]), value.dtype)
        differing = (factor for factor, length in zip(result.factors, result.cells.shape, strict=True) if length > 1)
        had_lanes = sum(value.cells.shape[dim] > 1 for dim in value.dims(Kind.LANES))
        if sum(factor.kind is Kind.LANES for factor in differing) != had_lanes:
            raise Declined("treats tokens differently by their position")
        results.append(result)
    return results


def _adopt_sort(context: Context, values: list[Traced], axis: int) -> None:
    """Counting from 0 along an axis is the same whatever the axis holds, so it can take on a sort's order."""
    sort = next((f.selection for value in values for f in value.axes[axis] if f.selection and f.selection.keys), None)
    for number, value in enumerate(values) if sort else ():
        own = value.axes[axis]
        may_count = own and own == value.factors and any(factor.kind is Kind.TOKENS for factor in own)
        if sort and (may_count or (context.tokens == 1 and value.first.is_static)) and value.shape[axis] == sort.size:
            counted = value.without_features(value.dims_of(axis))
            if np.array_equal(counted.cells, context.positions(counted.axes[axis])):
                axes = tuple((sort.factor,) if factors else () for factors in value.axes)
                values[number] = Traced(axes, ranks(sort, [-1]), INT64)


def _split_alike(values: list[Traced], present: list[int], axis: int) -> bool:
    position = 0
    while present and position < len(values[present[0]].axes[axis]):
        if any(position >= len(values[number].axes[axis]) for number in present):
            return False
        sizes = {values[number].axes[axis][position].size for number in present}
        smallest = next((size for size in sizes if all(divide(other, size) is not None for other in sizes)), None)
        for number in present:
            value = values[number]
            if value.axes[axis][position].size != smallest:
                split = smallest and value.split_factor(value.dims_of(axis)[position], smallest)
                if not split:
                    return False
                values[number] = split
        position += 1
    return len({len(values[number].axes[axis]) for number in present}) <= 1


def _agree_on_features(values: list[Traced], shared: list[int]) -> None:
    """Spells out digits of rows as lanes, until all rows have the same ones in the same order."""

    def spots(value: Traced, test: Callable[[Factor, int], bool]) -> dict[tuple[int, int], int]:
        dims = (((axis, n), dim) for axis in shared for n, dim in enumerate(value.dims_of(axis)))
        return {spot: dim for spot, dim in dims if test(value.factors[dim], value.cells.shape[dim])}

    def features(value: Traced) -> dict[tuple[int, int], int]:
        return spots(value, lambda factor, _: factor.kind is Kind.FEATURES)

    def spell_out(wanted: Callable[[tuple[int, int]], bool]) -> None:
        values[:] = [v.without_features(dim for spot, dim in features(v).items() if wanted(spot)) for v in values]

    if not any(value.dims(Kind.FEATURES) for value in values):
        return
    lanes = {spot for value in values for spot in spots(value, lambda f, n: f.kind is Kind.LANES and n > 1)}
    spell_out(lanes.__contains__)
    with_rows = [value for value in values if features(value)]
    # Numbers that meet an id are about experts. They are no row.
    meets_ids = any(value.first.choices and not features(value) and value.width == 1 for value in values)
    if meets_ids and all(value.first.is_static for value in with_rows) and not any(v.first.layers for v in values):
        spell_out(lambda _: True)
    elif len({frozenset(features(value)) for value in with_rows}) > 1:
        widest = max(with_rows, key=lambda value: (value.first.layers, value.width))
        of_routing = {
            s for v in with_rows if v.first.layers < widest.first.layers and v.first.choices for s in features(v)
        }
        kept = max(features(widest), key=lambda spot: (spot not in of_routing, spot))
        spell_out(lambda spot: spot != kept)
    if len({tuple(v.factors[dim] for dim in features(v).values()) for v in values if features(v)}) > 1:
        values[:] = [value.in_feature_order() for value in values]


def _common_factors(axes: list[Axis]) -> Axis:
    common = []
    for factors in zip(*axes, strict=True):
        named = {factor for factor in factors if factor.kind is not Kind.LANES}
        if len(named) > 1:
            raise Declined(_MIXES_TOKENS)
        common.append(named.pop() if named else factors[0])
    return tuple(common)
