"""The operators that move a traced tensor's elements: those of `layout`, and gathers and scatters."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moe_fuse.arrays import Array, DType
from moe_fuse.passes import quantised
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import algebra, folding, indexing, layout, rows, selections
from moe_fuse.passes.tracing.alignment import align, checked, elementwise, lift
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.sizes import Size, Sizes, divide, never_negative, product_of
from moe_fuse.passes.tracing.terms import BOOL, const
from moe_fuse.passes.tracing.traced import Factor, Kind, Traced, each, factor_of, uniform

_BY_POSITION = "treats tokens differently by their position"


@dataclass(frozen=True)
class Movable:
    """A traced tensor with the methods that `layout` asks for."""

    value: Traced
    context: Context

    @property
    def shape(self) -> Sizes:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def reshape(self, shape: Sizes) -> Movable:
        return self if shape == self.shape else self._with(self.value.reshape(shape))

    def transpose(self, order: Sequence[int]) -> Movable:
        return self._with(self.value.transpose(order))

    def broadcast(self, shape: Sizes) -> Movable:
        if not all(map(never_negative, shape)) or 0 in shape:
            raise Declined("expands to a shape that is not understood")
        return self._with(elementwise(self.context, lambda cell, _: cell, self.value, uniform(const(0, BOOL), shape)))

    def filled(self, filler: Array, shape: Sizes) -> Movable:
        return self._with(uniform(const(filler, self.dtype), shape))

    def take(self, indices: Any, axis: int) -> Movable:
        is_one_number = isinstance(indices, np.ndarray) and indices.size == 1 and indices.dtype != object
        if is_one_number and isinstance(length := self.shape[axis], int):
            position = range(length)[indices.item()]
            taken = self.narrow(axis, range(position, position + 1))
            return taken.reshape((*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :]))
        return self._with(gather(self.context, self.value, indices, axis))

    def narrow(self, axis: int, kept: range) -> Movable:
        value = self.value
        if not kept:
            raise Declined("takes nothing of an axis")
        if not value.axes[axis]:
            return self
        if {factor.kind for factor in value.axes[axis]} == {Kind.FEATURES} and len(value.axes[axis]) > 1:
            value = value.in_feature_order().merged()
        factors, dim = value.axes[axis], value.dims_of(axis)[0]
        if len(factors) > 1 or factors[0].kind not in (Kind.LANES, Kind.FEATURES):
            return self.cut(axis, kept.start, kept.stop, kept.step)
        return self._with(_narrow_factor(value, dim, kept))

    def cut(self, axis: int, start: Size, stop: Size, step: int) -> Movable:
        value, length = self.value.merged(), self.shape[axis]
        factors, dims = value.axes[axis], value.dims_of(axis)
        is_open = stop == length or (isinstance(stop, int) and stop >= layout.MOST_ROWS)
        if not factors:
            raise Declined("has bounds that depend on a size")
        if factors[0].selection and len(factors) == step == 1:
            return self._with(selections.cut(self.context, value, dims[0], start, None if is_open else stop))
        inner = product_of(factor.size for factor in factors[1:])
        first, last = divide(start, inner), divide(length if is_open else stop, inner)
        takes_outer_lanes = step == 1 and _has_fixed_lanes(factors[0])
        if (
            takes_outer_lanes
            and isinstance(first, int)
            and isinstance(last, int)
            and 0 <= first < last <= factors[0].count
        ):
            return self._with(_narrow_factor(value, dims[0], range(first, last)))
        takes_one_inner_lane = is_open and _has_fixed_lanes(factors[-1]) and step == factors[-1].size
        if takes_one_inner_lane and isinstance(start, int) and 0 <= start < step:
            return self._with(_narrow_factor(value, dims[-1], range(start, start + 1)))
        if (
            len(factors) > 1
            and all(map(_has_fixed_lanes, factors))
            and isinstance(start, int)
            and isinstance(stop, int)
        ):
            spelled = self._with(value.without_features(dims).merged(lanes=True))
            return spelled.narrow(axis, range(spelled.value.axes[axis][0].count)[start:stop:step])
        raise Declined(_BY_POSITION)

    def split(self, axis: int, sizes: Sequence[Size]) -> list[Movable]:
        whole, factors = self, self.value.axes[axis]
        is_found = len(factors) == 1 and factors[0].selection and not factors[0].selection.keys
        if is_found and all(isinstance(size, int) for size in sizes):
            dim = self.value.dims_of(axis)[0]
            whole = self._with(selections.assume_all_found(self.context, self.value, dim, sum(sizes)))
        bounds = [0, *itertools.accumulate(sizes)]
        parts = [layout.cut(whole, axis, *ends) for ends in itertools.pairwise(bounds)]
        if not (factors and factors[0].selection) and bounds[-1] != whole.shape[axis]:
            raise Declined("splits an axis into parts that do not add up to it at every size")
        return parts

    def concatenate(self, values: Sequence[Any], axis: int) -> Movable:
        parts = [unwrapped(value) for value in values if 0 not in value.shape]
        return self._with(checked(self.context, _concatenate(self.context, [lift(part) for part in parts], axis)))

    def _with(self, value: Traced) -> Movable:
        return Movable(value, self.context)


def _has_fixed_lanes(factor: Factor) -> bool:
    return factor.kind in (Kind.LANES, Kind.FEATURES) and isinstance(factor.size, int)


def _narrow_factor(value: Traced, dim: int, kept: range) -> Traced:
    if value.factors[dim].kind is Kind.FEATURES:
        return value.select_features(dim, kept)
    cells = value.cells.take(kept, dim) if value.cells.shape[dim] > 1 else value.cells
    return value.replace_factor(dim, factor_of(Kind.LANES, len(kept)), cells if len(kept) > 1 else cells.squeeze(dim))


def _concatenate(context: Context, parts: list[Traced], axis: int) -> Traced:
    if len(parts) == 1:
        return parts[0]
    if any(factor.selection for part in parts for factor in part.axes[axis]):
        return selections.join_runs(context, parts, axis)
    lengths, has_rows = {part.shape[axis] for part in parts}, any(part.first.layers for part in parts)
    kinds = {factor.kind for part in parts for factor in part.axes[axis]}
    if len(lengths) == 1 and (kinds - {Kind.LANES, Kind.FEATURES} or (has_rows and kinds == {Kind.FEATURES})):
        stacked = [replace(part, axes=(*part.axes[:axis], (), *part.axes[axis:])) for part in parts]
        result = _concatenate(context, stacked, axis)
        axes = result.axes
        return replace(result, axes=(*axes[:axis], axes[axis] + axes[axis + 1], *axes[axis + 2 :]))
    if kinds - {Kind.LANES, Kind.FEATURES}:
        raise Declined(_BY_POSITION)
    if has_rows and kinds == {Kind.FEATURES}:
        return _join_rows(context, parts, axis)
    parts = [part.without_features(part.dims_of(axis)) for part in parts]
    parts = align(context, parts, apart=[axis])
    dim, columns = parts[0].dims_of(axis).start, []
    for part in parts:
        cells = part.spelled_out(part.dims_of(axis))
        columns.append(cells.reshape((*cells.shape[:dim], -1, *cells.shape[part.dims_of(axis).stop :])))
    others = np.broadcast_shapes(*{(*c.shape[:dim], 1, *c.shape[dim + 1 :]) for c in columns})
    cells = np.concatenate(
        [np.broadcast_to(c, (*others[:dim], c.shape[dim], *others[dim + 1 :])) for c in columns], dim
    )
    axes = (*parts[0].axes[:axis], factor_of(Kind.LANES, cells.shape[dim]), *parts[0].axes[axis + 1 :])
    return Traced(axes, cells, parts[0].dtype)


def _join_rows(context: Context, parts: list[Traced], axis: int) -> Traced:
    parts = [p.without_features(d for d in p.dims(Kind.FEATURES) if d not in p.dims_of(axis)) for p in parts]
    parts = align(context, [part.in_feature_order().merged() for part in parts], apart=[axis])
    if any(cell.width != part.width for part in parts for cell in part.cells.flat):
        raise Declined("joins a row whose numbers are all the same")
    dim = parts[0].dims_of(axis).start
    columns = (part.cells if part.axes[axis] else np.expand_dims(part.cells, dim) for part in parts)
    cells = each(lambda *row: rows.joined(row), *columns)
    joined = factor_of(Kind.FEATURES, sum(part.width for part in parts))
    return Traced((*parts[0].axes[:axis], joined, *parts[0].axes[axis + 1 :]), cells, parts[0].dtype)


def wrapped(context: Context, value: Any) -> Any:
    if isinstance(value, list):
        return [wrapped(context, entry) for entry in value]
    return Movable(value, context) if isinstance(value, Traced) else value


def unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(unwrapped, value))
    return value.value if isinstance(value, Movable) else value


def as_sizes(context: Context, value: Any) -> Any:
    """An operand that gives sizes or bounds, as an array."""
    if not isinstance(value, Traced):
        return folding.elements(value)
    value = value.without_features(value.dims(Kind.FEATURES))
    if len(value.dims(Kind.LANES)) < len(value.factors):
        raise Declined("takes a size or a bound from data")
    cells = value.spelled_out(value.dims(Kind.LANES)).ravel()
    found = [algebra.size_of(cell) for cell in cells]
    if None in found and context.tokens != 1:
        raise Declined("takes a size or a bound from data")
    # A single token's choices are all the choices, so a sum over its slots is a count.
    sizes = [context.count([cell]) if size is None else size for cell, size in zip(cells, found, strict=True)]
    return folding.size_array(sizes).reshape(value.shape)


def _move(context: Context, node: Node, data: Any, *operands: Any) -> Any:
    data = data if isinstance(data, list) else lift(data)
    return unwrapped(layout.MOVES[node.op](node, wrapped(context, data), *(as_sizes(context, o) for o in operands)))


def _join(context: Context, node: Node, *values: Any) -> Any:
    return unwrapped(layout.JOINS[node.op](node, *wrapped(context, list(values))))


def _to_front(value: Any, axes: Sequence[int]) -> Any:
    return value.transpose([*axes, *(axis for axis in range(len(value.shape)) if axis not in axes)])


def _padded(value: Any, before: int, count: int) -> Any:
    """With `count` axes of size 1 after the first `before`."""
    if layout.is_constant(value):
        return value.reshape((*value.shape[:before], *(1,) * count, *value.shape[before:]))
    return replace(value, axes=(*value.axes[:before], *((),) * count, *value.axes[before:]))


def _gather_leading(context: Context, data: Any, coordinates: Sequence[Any]) -> Traced:
    """The coordinates' axes, followed by those of `data` that they do not index."""
    depth, rank = len(coordinates), len(coordinates[0].shape)
    may_be_weights = depth == 1 and layout.is_constant(data) and isinstance(coordinates[0], Traced)
    if may_be_weights and (result := indexing.gather_weights(data, coordinates[0])):
        return result
    spread = [_padded(coordinate, rank, len(data.shape) - depth) for coordinate in coordinates]
    return indexing.gather(context, _padded(data, depth, rank), spread)


def gather(context: Context, data: Any, indices: Any, axis: int) -> Traced:
    result, rank = _gather_leading(context, _to_front(data, [axis]), [indices]), len(indices.shape)
    return result.transpose([*range(rank, rank + axis), *range(rank), *range(rank + axis, len(result.axes))])


def _gather(context: Context, node: Node, data: Any, indices: Any) -> Any:
    axis = layout.axis_index(node.attributes.get("axis", 0), len(data.shape))
    is_small = isinstance(indices, Traced) and all(
        f.kind is Kind.LANES and _has_fixed_lanes(f) for f in indices.factors
    )
    if is_small and all(cell.op == "const" for cell in indices.cells.flat):
        indices = as_sizes(context, indices)
    if layout.is_constant(data) and layout.is_constant(indices):
        return folding.fold(node, [data, indices], context.opset)
    if isinstance(indices, np.ndarray):
        return Movable(data, context).take(indices, axis).value
    return gather(context, data, indices, axis)


def _gather_quantised(context: Context, node: Node, codes: Any, indices: Any, *scales_and_zeros: Any) -> Any:
    if isinstance(indices, Traced) and any(cell.op == "given" and not cell.domain for cell in indices.cells.flat):
        raise Declined("gives zeros for an id that is out of range, and the ids' range is not known")
    table = quantised.gathered_blocks(node, codes, *scales_and_zeros)
    return gather(context, table, indices, layout.axis_index(node.attributes.get("gather_axis", 0), table.ndim))


def _gather_nd(context: Context, node: Node, data: Any, indices: Any) -> Traced:
    batch, coordinates = node.attributes.get("batch_dims", 0), indexing.coordinates_of(indices)
    if len(coordinates) == len(data.shape) and (of_rows := indexing.without_columns(coordinates, data.shape[-1])):
        return _gather_leading(context, data, of_rows).reshape(indices.shape[:-1])
    if not batch:
        return _gather_leading(context, data, coordinates)
    depth, rank = len(coordinates), len(coordinates[0].shape)
    _require_same(data.shape[:batch], indices.shape[:batch])
    spread = [_padded(coordinate, rank, len(data.shape) - depth - batch) for coordinate in coordinates]
    return indexing.gather(
        context, _padded(_to_front(data, range(batch, batch + depth)), depth + batch, rank - batch), spread
    )


def _require_same(a: Sizes, b: Sizes) -> None:
    if a != b:
        raise Declined("has operands whose shapes are not the same at every size")


def _along(node: Node, data: Any, indices: Any) -> tuple[int, Any]:
    """The axis, and `data` with that axis in front and an axis of size 1 in its place."""
    axis = layout.axis_index(node.attributes.get("axis", 0), len(data.shape))
    _require_same(*((*value.shape[:axis], *value.shape[axis + 1 :]) for value in (data, indices)))
    return axis, _padded(_to_front(data, [axis]), axis + 1, 1)


def _gather_elements(context: Context, node: Node, data: Any, indices: Any) -> Traced:
    return indexing.gather(context, _along(node, data, indices)[1], [indices])


def _scatter_elements(context: Context, node: Node, data: Any, indices: Any, updates: Any) -> Traced:
    _require_same(indices.shape, updates.shape)
    axis, moved = _along(node, data, indices)
    result = indexing.scatter(context, moved, [indices], updates, node.attributes.get("reduction", "none"))
    order = [*range(1, axis + 1), 0, *range(axis + 2, len(result.axes)), axis + 1]
    result = result.transpose(order)
    return replace(result, axes=result.axes[:-1])


def _scatter_nd(context: Context, node: Node, data: Any, indices: Any, updates: Any) -> Traced:
    coordinates = indexing.coordinates_of(indices)
    if len(coordinates) == len(data.shape) and (of_rows := indexing.without_columns(coordinates, data.shape[-1])):
        coordinates, updates = of_rows, lift(updates).reshape((*of_rows[0].shape, data.shape[-1]))
    depth, rank = len(coordinates), len(coordinates[0].shape)
    _require_same(updates.shape, (*coordinates[0].shape, *data.shape[depth:]))
    spread = [_padded(coordinate, rank, len(data.shape) - depth) for coordinate in coordinates]
    reduction = node.attributes.get("reduction", "none")
    result = indexing.scatter(context, _padded(data, depth, rank), spread, updates, reduction)
    return replace(result, axes=result.axes[:depth] + result.axes[depth + rank :])


def _compress(context: Context, node: Node, data: Any, condition: Any) -> Traced:
    if "axis" not in node.attributes:
        raise Declined("picks single numbers")
    axis = layout.axis_index(node.attributes["axis"], len(data.shape))
    _require_same(condition.shape, data.shape[axis : axis + 1])
    found = selections.non_zero(context, lift(condition))
    return gather(context, data, replace(found, axes=found.axes[1:]), axis)


def _constant_of_shape(context: Context, node: Node, shape: Any) -> Traced:
    value = folding.fill_value(node)
    return (
        Movable(uniform(const(value, value.dtype), ()), context)
        .broadcast(tuple(as_sizes(context, shape).tolist()))
        .value
    )


def _range(context: Context, _: Node, *operands: Any) -> Traced:
    start, stop, step = (as_sizes(context, operand).item() for operand in operands)
    if step != 1 or folding.type_of(operands[0]) not in folding.INDEX_TYPES:
        raise Declined("counts in steps other than 1")
    return selections.counting(context, start, stop)


RULES: dict[str, Callable[..., Any]] = (dict.fromkeys(layout.MOVES, _move) | dict.fromkeys(layout.JOINS, _join)) | {
    "Compress": _compress,
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "NonZero": lambda context, _, mask: selections.non_zero(context, mask),
    "Range": _range,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "com.microsoft.GatherBlockQuantized": _gather_quantised,
}
