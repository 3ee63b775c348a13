"""Experts that are gathered first and dequantised after: the steps move in front of the gather, onto the weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from moe_fuse.passes import quantised
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import algebra, folding, layout
from moe_fuse.passes.tracing.alignment import feature_axes
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.terms import Term
from moe_fuse.passes.tracing.traced import Kind, Traced, each
from moe_fuse.passes.weights import Lazy, join, lazy

_STEPS = frozenset({"Add", "BitShift", "BitwiseAnd", "DequantizeLinear", "Div", "Floor", "Mod", "Mul", "Pow", "Sub"})


class _Chosen(NamedTuple):
    """`bank[ids]`, where each axis belongs to one of the two and is 1 long in the other."""

    bank: Lazy  # with a further, first axis for the experts
    ids: Traced


def on_chosen_weights(context: Context, node: Node, inputs: list[Any]) -> Traced | None:
    """The node's result, if it only combines constants with weights that the same ids have chosen."""
    if node.op == "Gather" and layout.is_constant(inputs[0]) and _has_chosen_weights(inputs[1]):
        table, codes = inputs[0], _chosen(inputs[1])
        if codes and quantised.is_table(node, table, codes.bank):
            ids = layout.unsqueeze(codes.ids, [-1] * (table.ndim - 1))
            return _traced(quantised.looked_up(folding.elements(table), codes.bank), ids)
    if node.op not in _STEPS or not any(map(_has_chosen_weights, inputs)):
        return None
    if any(isinstance(value, Traced) and not _entries(value.first) for value in inputs):
        return None
    rank = max(len(value.shape) for value in inputs if value is not None)
    operands = [_with_rank(node, value, rank) for value in inputs if value is not None]
    chosen = [_chosen(value) if isinstance(value, Traced) else None for value in operands]
    if (first := next(filter(None, chosen), None)) is None:
        return None
    ids, banks = first.ids, []
    for value, found in zip(operands, chosen, strict=True):
        if found and _are_alike(found, first):
            banks.append(found.bank)
        elif _is_alike_for_all(value, ids):
            banks.append(lazy(value).reshape((1, *value.shape)))
        else:
            return None
    if node.op != "DequantizeLinear":
        return _traced(folding.fold(node, banks, context.opset), ids)
    axis = layout.axis_index(node.attributes.get("axis", 1), rank)
    if node.attributes.get("block_size") and ids.axes[axis]:
        return None
    return _traced(quantised.dequantised(node, axis + 1, *banks), ids)


def _has_chosen_weights(value: Any) -> bool:
    return isinstance(value, Traced) and value.first.op == "weights" and bool(value.first.args)


def _are_alike(a: _Chosen, b: _Chosen) -> bool:
    return a.bank.shape[0] == b.bank.shape[0] and a.ids.axes == b.ids.axes and np.array_equal(a.ids.cells, b.ids.cells)


def _is_alike_for_all(value: Any, ids: Traced) -> bool:
    if not layout.is_constant(value) or value.dtype == object:
        return False
    return all(size == 1 for size, factors in zip(value.shape, ids.axes, strict=True) if factors)


def _with_rank(node: Node, value: Any, rank: int) -> Any:
    """A list of scales lies along the node's axis; everything else broadcasts from the last."""
    shape = tuple(value.shape)
    if node.op == "DequantizeLinear" and len(shape) == 1:
        shape += (1,) * (rank - 1 - layout.axis_index(node.attributes.get("axis", 1), rank))
    return value.reshape((1,) * (rank - len(shape)) + shape)


def _entries(cell: Term) -> tuple[Term, Lazy] | None:
    """The id, and the term's row for each of its values."""
    if cell.op == "weights" and cell.args:
        return cell.args[0], cell.data
    found = algebra.function_of_id(cell)
    return (found[0], lazy(found[1].reshape(-1, 1))) if found else None


def _chosen(value: Traced) -> _Chosen | None:
    value = value.in_feature_order()
    found = {cell: entries for cell in value.cells.flat if (entries := _entries(cell))}
    if found.keys() != set(value.cells.flat) or len({bank.shape[0] for _, bank in found.values()}) > 1:
        return None
    indices = each(lambda cell: found[cell][0], value.cells)
    own = [axis for axis in range(len(value.axes)) if _is_within_one_expert(value, indices, axis)]
    inner = [dim for axis in own for dim in value.dims_of(axis)]
    if not set(value.dims(Kind.FEATURES)) <= set(inner):
        return None
    # Every choice must meet the same banks, in the same places.
    by_choice = np.moveaxis(value.cells, inner, range(len(inner))).reshape((*(value.cells.shape[d] for d in inner), -1))
    places = by_choice.reshape(-1, by_choice.shape[-1])
    if any(found[cell][1] != found[row[0]][1] for row in places for cell in row):
        return None
    factors = [value.factors[dim] for dim in inner]
    row_shape = [factor.count if factor.kind is Kind.FEATURES else 1 for factor in factors]
    banks = [found[row[0]][1] for row in places]
    if any(bank.size != banks[0].shape[0] * math.prod(row_shape) for bank in banks):
        return None
    banks = [bank.reshape((bank.shape[0], *row_shape)) for bank in banks]
    for position, length in reversed(list(enumerate(by_choice.shape[:-1], 1))):
        banks = [join(banks[start : start + length], position) for start in range(0, len(banks), length)]
    experts = banks[0].shape[0]
    shape = [value.shape[axis] if axis in own else 1 for axis in range(len(value.axes))]
    bank = banks[0].broadcast((experts, *(factor.count for factor in factors))).reshape((experts, *shape))  # type: ignore[arg-type]
    axes = tuple(() if axis in own else factors for axis, factors in enumerate(value.axes))
    cells = indices[(*(0 if dim in inner else slice(None) for dim in range(indices.ndim)), ...)]
    return _Chosen(bank, Traced(axes, cells, cells.flat[0].dtype))


def _is_within_one_expert(value: Traced, indices: np.ndarray, axis: int) -> bool:
    return all(
        value.factors[dim].kind in (Kind.FEATURES, Kind.LANES)
        and isinstance(value.factors[dim].size, int)
        and (indices == indices.take([0], dim)).all()
        for dim in value.dims_of(axis)
    )


def _traced(bank: Lazy, ids: Traced) -> Traced:
    rows = bank.reshape((bank.shape[0], bank.size // bank.shape[0]))
    axes = tuple(outer or inner for outer, inner in zip(ids.axes, feature_axes(bank.shape[1:]), strict=True))
    lengths = (
        [ids.cells.shape[dim] for dim in ids.dims_of(axis)] or [1] * len(factors) for axis, factors in enumerate(axes)
    )
    cells = each(lambda index: algebra.weights(rows, index), ids.cells)
    return Traced(axes, cells.reshape([length for axis in lengths for length in axis]), bank.dtype)


def _only_on_weights(*_: Any) -> None:
    raise Declined("is not understood")


RULES: dict[str, Callable[..., Any]] = dict.fromkeys(("BitShift", "BitwiseAnd", "DequantizeLinear"), _only_on_weights)
