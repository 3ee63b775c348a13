"""Element-wise operators."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from moe_fuse.arrays import FLOAT16, FLOAT32
from moe_fuse.passes.declined import Declined, Diagnosed
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import algebra, folding, formulas, indexing, layout, merging
from moe_fuse.passes.tracing.alignment import elementwise, lift
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.moves import as_sizes
from moe_fuse.passes.tracing.sizes import COMPARISONS
from moe_fuse.passes.tracing.terms import BOOL, INT64, Choice, Term, chosen_id, const, term
from moe_fuse.passes.tracing.traced import Kind, Traced, cell_array, factor_of

TIES_LOWER = "`--ties lower` accepts that an exact tie goes to the lower id"
# Each number of the result depends on the same number of each operand alone.
_PLAIN = folding.EXACT.keys() - {"Max", "Min", *COMPARISONS} | {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Celu", "Cos", "Cosh", "Elu", "Erf", "Exp", "HardSigmoid"),
    *("HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Log", "Mish", "Mod", "Pow", "PRelu", "Reciprocal", "Relu", "Round"),
    *("Selu", "Shrink", "Sigmoid", "Sin", "Sinh", "Softplus", "Softsign", "Tan", "Tanh", "ThresholdedRelu"),
}
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual", "Less": "Greater", "LessOrEqual": "GreaterOrEqual"}


def settled(value: Any) -> Any:
    """Once something other than a sum is done to it, a sum over all experts becomes the sum over the slots."""
    if isinstance(value, Traced) and any(cell.op != "case" and cell.covered for cell in value.cells.flat):
        return value.map(merging.collapsed)
    return value


def combine(context: Context, op: str, *values: Any) -> Traced:
    return elementwise(
        context, partial(algebra.apply, op), *(values if op in ("Add", "Where") else map(settled, values))
    )


def _plain(context: Context, node: Node, *values: Any) -> Traced:
    if node.op in ("Add", "Where"):
        return combine(context, node.op, *values)
    attributes = tuple(sorted(node.attributes.items())) or None
    dtype = BOOL if node.op in ("IsInf", "IsNaN") else None
    return elementwise(
        context, partial(algebra.apply, node.op, dtype=dtype, attributes=attributes), *map(settled, values)
    )


def _many(op: str, context: Context, _: Node, *values: Any) -> Any:
    return reduce(partial(combine, context, op), values)


def _clip(context: Context, node: Node, value: Any, low: Any = None, high: Any = None) -> Any:
    # An absent bound is the type's largest number, which catches a float16 product that has overflowed.
    if value.dtype == FLOAT16 and isinstance(value, Traced) and value.first.layers:
        low = np.array(np.finfo(FLOAT16).min) if low is None else low
        high = np.array(np.finfo(FLOAT16).max) if high is None else high
    for op, bound in (("Max", low), ("Min", high)):
        value = value if bound is None else combine(context, op, value, bound)
    return value


def _cast(context: Context, node: Node, value: Any, like: Any = None) -> Traced:
    dtype = folding.cast_type(node, like)
    if not folding.is_float(dtype) and dtype.kind not in "iub":
        raise Declined(f"rounds to {dtype}")
    lifted: Traced = lift(value) if value.dtype == dtype else settled(lift(value))
    return lifted.map(lambda cell: algebra.cast(cell, dtype))


def _compare(context: Context, node: Node, a: Any, b: Any) -> Traced:
    for op, keys, bound in ((node.op, a, b), (_MIRRORED.get(node.op, node.op), b, a)):
        ids = _ids_down_to(context, node, keys, bound) if op in ("Equal", "GreaterOrEqual", "Less") else []
        if ids and (op != "Equal" or len(ids) == 1):
            mask = _top_k_mask(context, keys, bound, ids)
            return mask.map(partial(algebra.apply, "Not")) if op == "Less" else mask
    return combine(context, node.op, a, b)


def _ids_down_to(context: Context, node: Node, keys: Any, bound: Any) -> list[Term]:
    """The ids of the best k keys, if `bound` is the k-th best."""
    if not (isinstance(keys, Traced) and isinstance(bound, Traced)) or keys.cells.size != 1 or bound.cells.size != 1:
        return []
    row, last = keys.first, bound.first
    if last.args[:1] != (row,) or len(keys.dims(Kind.FEATURES)) != 1 or row.layers:
        return []
    if last.op == "ReduceMax":
        return [chosen_id(context.choices.setdefault((row, 1, True, True, True), Choice(row, 1, node)), 0)]
    if last.op != "pick" or last.args[1].op != "id":
        return []
    choice, rank = last.args[1].data
    is_ranking = choice.keys is row and choice.largest and choice.is_sorted
    return [chosen_id(choice, slot) for slot in range(rank + 1)] if is_ranking else []


def _top_k_mask(context: Context, keys: Traced, bound: Traced, ids: list[Term]) -> Traced:
    """`keys >= the k-th best key` marks the k best, unless that key is tied."""
    if not context.lower_ties:
        raise Diagnosed(f"lets more than the best {len(ids)} through where scores tie, unlike a top-k; {TIES_LOWER}")
    context.changes_ties = True
    lanes = keys.as_lanes(keys.dims(Kind.FEATURES)[0])
    flags = [algebra.case(e, dict.fromkeys(ids, const(True, BOOL)), const(False, BOOL)) for e in range(keys.width)]
    return elementwise(context, lambda flag, _: flag, lanes.with_cells(cell_array(flags, lanes.cells.shape)), bound)


def _one_hot(context: Context, node: Node, indices: Any, depth: Any, values: Any) -> Traced:
    count, (off, on) = int(as_sizes(context, depth).item()), folding.elements(values).reshape(2)
    indices = lift(indices)
    indices = indices.without_features(indices.dims(Kind.FEATURES))
    miss, hit = const(off, values.dtype), const(on, values.dtype)

    def flags(cell: Term) -> list[Term]:
        index = _counted_from_front(algebra.cast(cell, INT64), count)
        return [algebra.where(indexing.equals(index, position), hit, miss) for position in range(count)]

    lanes = factor_of(Kind.LANES, count)
    cells = cell_array(
        [flag for cell in indices.cells.flat for flag in flags(cell)], indices.cells.shape + (count,) * len(lanes)
    )
    rank = len(indices.axes)
    axis = layout.axis_index(node.attributes.get("axis", -1), rank + 1)
    return Traced((*indices.axes, lanes), cells, values.dtype).transpose([*range(axis), rank, *range(axis, rank)])


def _counted_from_front(index: Term, count: int) -> Term:
    if index.op == "given" and not index.domain:
        return term("given", (_counted_from_front(index.args[0], count),), None, INT64)
    return algebra.where(formulas.with_number("Less", index, 0), formulas.with_number("Add", index, count), index)


def _batch_norm(context: Context, node: Node, value: Traced, *statistics: Any) -> Traced:
    if node.attributes.get("training_mode") or len(node.outputs) > 1:
        raise Declined("is in training mode")
    shape = (-1,) + (1,) * (len(value.axes) - 2)
    scale, shift, mean, variance = (folding.elements(part).astype(np.float64).reshape(shape) for part in statistics)
    gain = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    if value.dtype != FLOAT32 and np.abs(gain).max() > float(folding.limits_of(value.dtype).max):
        raise Declined(f"scales by more than {value.dtype} holds")
    for op, operand in (("Sub", mean), ("Mul", gain), ("Add", shift)):
        value = combine(context, op, value, operand.astype(value.dtype))
    return value


def _activation(formula: Callable[[Term, Any], Term], attribute: str, default: Any) -> Callable[..., Traced]:
    def rule(context: Context, node: Node, value: Any, bias: Any = None) -> Traced:
        value = settled(lift(value) if bias is None else combine(context, "Add", value, bias))
        setting = node.attributes.get(attribute, default)
        result: Traced = value.map(lambda cell: formula(cell, setting))
        return result

    return rule


RULES: dict[str, Callable[..., Any]] = (dict.fromkeys(_PLAIN, _plain) | dict.fromkeys(COMPARISONS, _compare)) | {
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Gelu": _activation(formulas.gelu, "approximate", "none"),
    "Max": partial(_many, "Max"),
    "Min": partial(_many, "Min"),
    "OneHot": _one_hot,
    "Sum": partial(_many, "Add"),
    "Swish": _activation(formulas.silu, "alpha", 1.0),
    "com.microsoft.BiasGelu": _activation(formulas.gelu, "", "none"),
    "com.microsoft.FastGelu": _activation(formulas.gelu, "", "tanh"),
    "com.microsoft.Gelu": _activation(formulas.gelu, "", "none"),
    "com.microsoft.QuickGelu": _activation(formulas.silu, "alpha", 1.702),
}
