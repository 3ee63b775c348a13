"""Element-wise operators and reductions on cells."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import concrete
from moe_fuse.passes.tracing.algebra import Formula
from moe_fuse.passes.tracing.cells import Cells, elementwise, fold


def silu(x: Formula, alpha: float) -> Formula:
    return x * (x * alpha).apply("sigmoid")


def gelu(x: Formula) -> Formula:
    return x * 0.5 * ((x / math.sqrt(2)).apply("erf") + 1.0)


def gelu_tanh(x: Formula) -> Formula:
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1.0)


def _power(base: Formula, exponent: Formula) -> Formula:
    if exponent.number not in (-1, 1, 2, 3):
        raise Declined("raises to a power that no known activation uses")
    return base.apply("reciprocal") if exponent.number < 0 else reduce(operator.mul, [base] * int(exponent.number))


def _function(name: str, _: object, x: Formula) -> Formula:
    return x.apply(name)


def _extreme(kind: str, a: Formula, b: Formula) -> Formula:
    if a.number is not None:
        a, b = b, a
    if b.number is None:
        return a.apply(kind, b)
    return a.clip(low=b.number) if kind == "max" else a.clip(high=b.number)


# Each takes the node's attributes and one formula for each input.
FORMULAS: dict[str, Callable[..., Formula]] = {
    "Add": lambda _, a, b: a + b,
    "Div": lambda _, a, b: a / b,
    "Gelu": lambda attributes, x: gelu_tanh(x) if attributes.get("approximate") == "tanh" else gelu(x),
    "Max": lambda _, *values: reduce(partial(_extreme, "max"), values),
    "Min": lambda _, *values: reduce(partial(_extreme, "min"), values),
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, x: x * -1.0,
    "Pow": lambda _, base, exponent: _power(base, exponent),
    "Relu": lambda _, x: x.clip(low=0.0),
    "Sub": lambda _, a, b: a - b,
    "Sum": lambda _, *values: values[0].algebra.sum(values),
    "Swish": lambda attributes, x: silu(x, attributes.get("alpha", 1.0)),
    "com.microsoft.BiasGelu": lambda _, x, bias: gelu(x + bias),
    "com.microsoft.FastGelu": lambda _, x, bias=0.0: gelu_tanh(x + bias),
    "com.microsoft.Gelu": lambda _, x: gelu(x),
    "com.microsoft.QuickGelu": lambda attributes, x: silu(x, attributes.get("alpha", 1.702)),
    **{
        op: partial(_function, op.lower())
        for op in ("Abs", "Erf", "Exp", "Log", "Reciprocal", "Sigmoid", "Sqrt", "Tanh")
    },
}


def _formula_operator(node: Node, *values: Any) -> Cells:
    return elementwise(partial(FORMULAS[node.op], node.attributes), *(v for v in values if v is not None))


def _clip(_: Node, cells: Cells, low: Any = None, high: Any = None) -> Cells:
    def bound(value: Any, absent: float) -> float:
        number = absent if value is None else float(concrete.array(value).item())
        # Exporters write the type's extreme for a bound that is absent.
        largest = ml_dtypes.finfo(cells.dtype).max  # type: ignore[no-untyped-call]
        return math.copysign(math.inf, number) if abs(number) >= largest else number

    bounds = bound(low, -math.inf), bound(high, math.inf)
    return cells.map(lambda x: x.clip(*bounds))


def along(cells: Cells, axes: Sequence[int], function: Callable[..., Formula]) -> Cells:
    """Folds `axes` into one cell each, keeping them with size 1."""
    if cells.axis in axes:
        raise Declined("reduces over the features of a row")
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(cells.codes.shape))
    count = math.prod(cells.codes.shape[axis] for axis in axes)
    gathered = np.moveaxis(cells.codes, axes, range(-len(axes), 0)).reshape(*shape, count)
    return replace(cells, codes=fold(cells.algebra, function, gathered))


def total(cells: Cells, axes: Sequence[int]) -> Cells:
    return along(cells, axes, lambda *terms: cells.algebra.sum(terms))


def without(value: Any, axes: Sequence[int]) -> Any:
    return value.reshape(tuple(size for axis, size in enumerate(value.shape) if axis not in axes))


def reduced_axes(node: Node, cells: Cells, axes: Array | None = None) -> tuple[int, ...]:
    everything = [] if node.attributes.get("noop_with_empty_axes") else list(range(cells.ndim))
    return normalize_axis_tuple(concrete.axes_of(node, concrete.array(axes)) or everything, cells.ndim)


def _reduce(node: Node, cells: Cells, axes: Array | None = None) -> Any:
    reduced = reduced_axes(node, cells, axes)
    result = total(cells.map(lambda x: x.apply("abs")) if node.op == "ReduceL1" else cells, reduced)
    if node.op == "ReduceMean":
        result = result.map(lambda x: x / float(math.prod(cells.shape[axis] for axis in reduced)))
    return result if node.attributes.get("keepdims", 1) else without(result, reduced)


def _normalise(node: Node, cells: Cells) -> Cells:
    if node.attributes.get("p", 2) != 1:
        raise Declined("divides by a norm other than the sum")
    axis = normalize_axis_index(node.attributes.get("axis", -1), cells.ndim)
    return elementwise(operator.truediv, cells, total(cells.map(lambda x: x.apply("abs")), [axis]))


def softmax(cells: Cells, axis: int) -> Cells:
    if cells.axis is not None:
        raise Declined("takes a softmax of the tokens' rows")
    return elementwise(cells.algebra.softmax, cells, along(cells, [axis], lambda *members: cells.algebra.pool(members)))


def _softmax(node: Node, cells: Cells) -> Cells:
    return softmax(cells, normalize_axis_index(node.attributes.get("axis", -1), cells.ndim))


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(FORMULAS, _formula_operator),
    **dict.fromkeys(("ReduceL1", "ReduceMean", "ReduceSum"), _reduce),
    "Clip": _clip,
    "LogSoftmax": lambda node, cells: _softmax(node, cells).map(lambda x: x.apply("log")),
    "LpNormalization": _normalise,
    "Softmax": _softmax,
}
