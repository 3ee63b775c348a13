"""Operators that work along an axis: sums, norms, softmax, and the TopK and ArgMax that make a choice."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT32, Array
from moe_fuse.passes.declined import Declined, Diagnosed
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import algebra, folding, formulas, inference, layout, merging, rows, selections
from moe_fuse.passes.tracing.alignment import lift
from moe_fuse.passes.tracing.arithmetic import combine, settled
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.moves import as_sizes
from moe_fuse.passes.tracing.terms import BOOL, INT64, Choice, Term, chosen_id, const
from moe_fuse.passes.tracing.traced import Kind, Traced, cell_array, factor_of

SELECTIONS = frozenset({"ArgMax", "ArgMin", "TopK"})
RANKS_TOKENS = "ranks tokens against each other, as expert-choice routing does"
_LOWEST = float(folding.limits_of(BFLOAT16).min)  # no finite logit comes near the lowest number of 32 bits
_PAIRWISE = {"ReduceMax": "Max", "ReduceMin": "Min"}


def reduced_axes(node: Node, rank: int, axes: Array | None = None) -> list[int]:
    named = layout.axes_of(node, axes)
    every = [] if node.attributes.get("noop_with_empty_axes") else range(rank)
    return sorted({layout.axis_index(axis, rank) for axis in named or every})


def reduced(context: Context, op: str, value: Traced, axes: Sequence[int]) -> Traced:
    """The axes stay, with size 1."""
    value = settled(value)
    dims = [dim for axis in axes for dim in value.dims_of(axis)]
    features = value.dims(Kind.FEATURES)
    if set(features) & set(dims):
        if any(cell.layers for cell in value.cells.flat) and features[-1] not in dims:
            value = value.without_features(dim for dim in features if dim in dims)  # such as a sum over the experts
        else:
            value = value.without_features(dim for dim in features if dim not in dims)
            width = value.width
            value = value.map(lambda cell: rows.along(op, cell, width))
    factors = [value.factors[dim] for dim in dims]
    crosses_tokens = any(factor.kind not in (Kind.LANES, Kind.FEATURES) for factor in factors)
    if crosses_tokens and not _counts_tokens(op, value, dims):
        raise Declined("combines values of different tokens")
    spelled = value.spelled_out(dim for dim in dims if value.factors[dim].kind in (Kind.LANES, Kind.SELECTION))
    groups, shape = _grouped(spelled, dims)
    cells = [algebra.amount(context.count(g), value.dtype) if crosses_tokens else _of_lanes(op, g) for g in groups]
    kept = tuple(() if axis in axes else factors for axis, factors in enumerate(value.axes))
    return Traced(kept, cell_array(cells, shape), value.dtype)


def _counts_tokens(op: str, value: Traced, dims: list[int]) -> bool:
    picked = (factor.selection for factor in value.factors if factor.selection)
    every_token = set(value.dims(Kind.TOKENS, Kind.SELECTION)) <= set(dims) and all(s.keys for s in picked)
    return (
        op == "ReduceSum" and every_token and value.dtype.itemsize >= 4 and not value.dims(Kind.MEMBERS, Kind.FEATURES)
    )


def _grouped(cells: Array, dims: Sequence[int]) -> tuple[list[list[Term]], list[int]]:
    """The cells along `dims`, for each position of the other dimensions; and the shape of those."""
    others = [dim for dim in range(cells.ndim) if dim not in dims]
    shape = [cells.shape[dim] for dim in others]
    return cells.transpose([*others, *dims]).reshape(int(np.prod(shape)), -1).tolist(), shape


def _of_lanes(op: str, cells: list[Term]) -> Term:
    if op in _PAIRWISE:
        pairwise = {"Max": "Or", "Min": "And"}[_PAIRWISE[op]] if cells[0].dtype == BOOL else _PAIRWISE[op]
        if len(cells) > 16:
            return rows.along(op, rows.joined(cells), len(cells)) if cells[0].width == 1 else _too_many()
        return reduce(partial(algebra.apply, pairwise), cells)
    if op == "ReduceMean" and len(cells) > 1:
        if not folding.is_float(cells[0].dtype):
            raise Declined("takes the mean of integers")
        cells = [formulas.with_number("Div", cell, len(cells)) for cell in cells]
    return algebra.add(*cells)


def _too_many() -> Term:
    raise Declined("takes the largest or smallest of many rows")


def _reduce(context: Context, node: Node, value: Any, axes: Any = None) -> Traced:
    value = lift(value)
    named = reduced_axes(node, len(value.axes), as_sizes(context, axes))
    before, op, after = _SPELLED_OUT.get(node.op, (None, node.op, None))
    result = reduced(context, op, settled(value).map(before) if before else value, named)
    result = settled(result).map(after) if after else result
    return result if node.attributes.get("keepdims", 1) else without_axes(result, named)


def _square(cell: Term) -> Term:
    return algebra.apply("Mul", cell, cell)


_SPELLED_OUT: dict[str, tuple[Any, str, Any]] = {
    "ReduceL1": (partial(algebra.apply, "Abs"), "ReduceSum", None),
    "ReduceL2": (_square, "ReduceSum", partial(algebra.apply, "Sqrt")),
    "ReduceSumSquare": (_square, "ReduceSum", None),
}


def without_axes(value: Traced, axes: Sequence[int]) -> Traced:
    return replace(value, axes=tuple(factors for axis, factors in enumerate(value.axes) if axis not in axes))


def _cumulative_sum(context: Context, node: Node, given: Any, axis: Any) -> Traced:
    value = lift(given)
    dims = value.dims_of(layout.axis_index(as_sizes(context, axis).item(), len(value.axes)))
    value = value.without_features(dims)
    if len(dims) != 1 or value.factors[dims[0]].kind is not Kind.LANES or node.attributes.get("reverse"):
        raise Declined("adds up values of different tokens")
    groups, shape = _grouped(value.spelled_out(dims), dims)
    start = 0 if node.attributes.get("exclusive") else 1
    sums = (
        itertools.accumulate(group, partial(algebra.apply, "Add"), initial=const(0, value.dtype)) for group in groups
    )
    cells = cell_array([cell for row in sums for cell in list(row)[start : start + len(groups[0])]], [*shape, -1])
    return value.with_cells(np.moveaxis(cells, -1, dims[0]))


def _rowwise(value: Traced, axes: Sequence[int], function: Callable[[Term, int], Term]) -> Traced:
    """Applies a function of a whole row, which gives a row as wide."""
    dims = [dim for axis in axes for dim in value.dims_of(axis)]
    if dims and all(value.factors[dim].kind is Kind.FEATURES for dim in dims):
        value = value.without_features(dim for dim in value.dims(Kind.FEATURES) if dim not in dims)
        width = value.width
        return value.map(lambda cell: function(cell, width))
    value, groups, shape = _lanes_along(value, dims)
    results = [(function(rows.joined(group), len(group)), len(group)) for group in groups]
    cells = [rows.part_of(row, [lane]) for row, count in results for lane in range(count)]
    return _ungrouped(value, dims, cells, shape)


def _lanes_along(value: Traced, dims: Sequence[int]) -> tuple[Traced, list[list[Term]], list[int]]:
    value = value.without_features(value.dims(Kind.FEATURES))
    if any(value.factors[dim].kind is not Kind.LANES for dim in dims):
        raise Declined("combines values of different tokens")
    return value, *_grouped(value.spelled_out(dims), dims)


def _ungrouped(value: Traced, dims: Sequence[int], cells: list[Term], shape: list[int]) -> Traced:
    array = cell_array(cells, [*shape, *(value.factors[dim].count for dim in dims)])
    return value.with_cells(np.moveaxis(array, range(len(shape), array.ndim), dims))


def _softmax(context: Context, node: Node, value: Traced) -> Traced:
    value, rank, flattens = settled(value), len(value.axes), context.opset < 13
    axis = layout.axis_index(node.attributes.get("axis", 1 if flattens else -1), rank)
    axes = range(axis, rank if flattens else axis + 1)
    dims = [dim for axis in axes for dim in value.dims_of(axis)]
    if node.op == "Softmax" and value.first.op == "case" and not value.dims(Kind.FEATURES):
        spelled, groups, shape = _lanes_along(value, dims)
        masked = [_masked_softmax(group) for group in groups]
        if all(masked):
            return _ungrouped(spelled, dims, [cell for group in masked for cell in group], shape)
    return _rowwise(value, axes, partial(rows.along, node.op))


def _masked_softmax(cells: list[Term]) -> list[Term]:
    """Where all but the chosen are minus infinity, it is a softmax over the chosen."""
    slots = cells[0].data[1] if cells[0].op == "case" else ()
    for expert, cell in enumerate(cells):
        is_masked = cell.op == "case" and cell.args[0].op == "const"
        if not is_masked or cell.data != (expert, slots) or any(slot.domain != len(cells) for slot in slots):
            return []
    if (mask := max(cell.args[0].data for cell in cells)) > _LOWEST:
        raise Diagnosed(f"masks the other experts with {mask:g}, not minus infinity, so they can still get a share")
    ranked = sorted(slots, key=lambda slot: slot.data[1] if slot.op == "id" else 0)
    chosen = [merging.choose(slot, cells) for slot in ranked]
    shares = rows.along("Softmax", rows.joined(chosen), len(chosen))
    hits = {slot: rows.part_of(shares, [rank]) for rank, slot in enumerate(ranked)}
    return [algebra.case(expert, hits, const(0, shares.dtype)) for expert in range(len(cells))]


def _norm(context: Context, node: Node, value: Traced, scale: Any, shift: Any = None) -> Traced:
    get, rank = node.attributes.get, len(value.axes)
    stash = inference.dtype_of(get("stash_type", 1)) or FLOAT32
    centred = node.op == "LayerNormalization"

    def normalised(row: Term, width: int) -> Term:
        return formulas.normalised(row, width, get("epsilon", 1e-5), stash, centred)

    result = _rowwise(settled(value), range(layout.axis_index(get("axis", -1), rank), rank), normalised)
    result = combine(context, "Mul", result.map(lambda cell: algebra.cast(cell, scale.dtype)), scale)
    return result if shift is None else combine(context, "Add", result, shift)


def _choose(context: Context, node: Node, keys: Traced, axis: int, count: int) -> tuple[Traced, Traced]:
    """The best keys along the axis, and their positions."""
    get, dims = node.attributes.get, keys.dims_of(axis)
    if any(keys.factors[dim].kind not in (Kind.LANES, Kind.FEATURES) for dim in dims):
        raise Diagnosed(RANKS_TOKENS)
    if any(cell.work for cell in keys.cells.flat):
        raise Declined("chooses by the experts' results")
    length = keys.shape[axis]
    if dims and all(keys.factors[dim].kind is Kind.FEATURES for dim in dims):
        keys = keys.without_features(dim for dim in keys.dims(Kind.FEATURES) if dim not in dims).in_feature_order()
        groups, shape = _grouped(keys.cells, dims)
    else:
        keys, groups, shape = _lanes_along(keys, dims)
    ties_go_lower = not get("select_last_index")
    if context.lower_ties and not ties_go_lower:
        context.changes_ties = ties_go_lower = True

    ids, best = [], []
    for group in groups:
        row = rows.joined(group)
        if row.width != length or not 0 < count <= row.width:
            raise Declined("chooses among keys that are all the same, or more than there are")
        largest = node.op == "ArgMax" or (node.op == "TopK" and bool(get("largest", 1)))
        is_sorted = count == 1 or bool(get("sorted", 1))
        choice = Choice(
            row, count, node, largest, ties_go_lower, is_sorted, _avoided(group, count) if largest else frozenset()
        )
        choice = context.choices.setdefault((row, count, largest, ties_go_lower, is_sorted), choice)
        ids += [chosen_id(choice, rank) for rank in range(count)]
        best += [rows.pick(row, index) for index in ids[-count:]]
    lanes = factor_of(Kind.LANES, count)
    axes = (*keys.axes[:axis], lanes, *keys.axes[axis + 1 :])

    def tensor(cells: list[Term]) -> Traced:
        array = cell_array(cells, [*shape, count])
        return Traced(axes, np.moveaxis(array, -1, dims.start) if lanes else array[..., 0], cells[0].dtype)

    return tensor(best), tensor(ids)


def _avoided(keys: list[Term], count: int) -> frozenset[Term]:
    """The earlier ids at which every key is minus infinity, as a second round of ArgMax has them."""

    def struck_out(key: Term, expert: int) -> set[Term]:
        if key.op != "case" or key.data[0] != expert:
            return set()
        own = {slot for slot, hit in algebra.hits_of(key).items() if hit.op == "const" and hit.data == -np.inf}
        return own | struck_out(key.args[0], expert) if len(own) == len(key.data[1]) else own

    slots = set.intersection(*(struck_out(key, expert) for expert, key in enumerate(keys)))
    finite = all(_holds_no_infinity(key) for key in keys)
    return frozenset(slots if finite and len(slots) + count <= len(keys) else ())


def _holds_no_infinity(key: Term) -> bool:
    """Past its cases, a key must be a plain number of a row, not one that something else may have masked."""
    return _holds_no_infinity(key.args[0]) if key.op == "case" else key.op == "part" and not key.choices


def _top_k(context: Context, node: Node, keys: Any, count: Any) -> tuple[Traced, Traced]:
    keys, wanted = settled(lift(keys)), as_sizes(context, count).item()
    axis = layout.axis_index(node.attributes.get("axis", -1), len(keys.axes))
    holds_ids = keys.first.op in ("amount", "const") or algebra.function_of_id(keys.first)
    if holds_ids and wanted == keys.shape[axis] and keys.axes[axis] and node.attributes.get("sorted", 1):
        return selections.sort(context, keys, axis, bool(node.attributes.get("largest", 1)))
    if not folding.is_float(keys.dtype) and keys.dims(Kind.TOKENS) and wanted == keys.shape[axis]:
        raise Declined("sorts integers whose range is not known")
    if not isinstance(wanted, int):
        raise (
            Diagnosed(RANKS_TOKENS) if keys.dims(Kind.TOKENS) else Declined("takes a number of keys that is not fixed")
        )
    return _choose(context, node, keys, axis, wanted)


def _arg_best(context: Context, node: Node, keys: Traced) -> Traced:
    axis = layout.axis_index(node.attributes.get("axis", 0), len(keys.axes))
    ids = _choose(context, node, settled(keys), axis, 1)[1]
    assert ids.dtype == INT64
    return ids if node.attributes.get("keepdims", 1) else without_axes(ids, [axis])


def _unit_length(context: Context, node: Node, value: Traced) -> Traced:
    axes = [layout.axis_index(node.attributes.get("axis", -1), len(value.axes))]
    before, op, after = _SPELLED_OUT["ReduceL1" if node.attributes.get("p", 2) == 1 else "ReduceL2"]
    length = reduced(context, op, settled(value).map(before), axes)
    # onnxruntime gives zeros for a row of zeros.
    smallest = np.finfo(np.float32).smallest_subnormal if value.dtype == FLOAT32 else None
    if smallest is None:
        raise Declined(f"normalises in {value.dtype}")
    return combine(
        context, "Div", value, combine(context, "Max", length.map(after) if after else length, np.array(smallest))
    )


RULES: dict[str, Callable[..., Any]] = dict.fromkeys([*rows.REDUCTIONS, *_SPELLED_OUT], _reduce) | {
    "ArgMax": _arg_best,
    "ArgMin": _arg_best,
    "CumSum": _cumulative_sum,
    "LayerNormalization": _norm,
    "LogSoftmax": _softmax,
    "LpNormalization": _unit_length,
    "RMSNormalization": _norm,
    "SimplifiedLayerNormalization": _norm,
    "Softmax": _softmax,
    "TopK": _top_k,
}
