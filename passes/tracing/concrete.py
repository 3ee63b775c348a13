"""Operators on plain arrays: shapes, indices and masks."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from moe_fuse.arrays import Array, Shape
from moe_fuse.errors import MoeFuseError
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.weights import Lazy

EXPANSION_LIMIT = 1 << 33  # elements that an expression may stand for
_MEMORY_LIMIT = 1 << 28  # elements that may be held at once


class ExpansionError(MoeFuseError):
    pass


def bounded(shape: Shape) -> Shape:
    if math.prod(shape) > EXPANSION_LIMIT:
        raise ExpansionError(f"would expand to {math.prod(shape):,} elements, past the limit of {EXPANSION_LIMIT:,}")
    return shape


def _held(shape: Shape) -> None:
    if math.prod(bounded(shape)) > _MEMORY_LIMIT:
        raise Declined(f"needs a constant of {math.prod(shape):,} elements in memory at once")


def array(value: Any) -> Any:
    """The elements of a constant. None, for an absent input, stays None."""
    if isinstance(value, Lazy):
        _held(value.shape)
        return value.read()
    if value is None or isinstance(value, np.ndarray):
        return value
    raise Declined("takes an index, a size or a bound from floating-point data")


def axes_of(node: Node, axes: Array | None) -> list[int]:
    """Opsets differ in whether the axes are an input or an attribute."""
    return list(node.attributes.get("axes", [])) if axes is None else axes.ravel().tolist()


def _divide(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b)


def _constant_of_shape(node: Node, shape: Array) -> Array:
    value = onnx.numpy_helper.to_array(node.attributes["value"]) if node.attributes else np.float32(0)
    return np.broadcast_to(np.asarray(value).reshape(()), bounded(tuple(shape.tolist())))


def _range(_: Node, start: Array, limit: Array, delta: Array) -> Array:
    _held((math.ceil((limit.item() - start.item()) / delta.item()),))
    return np.arange(start.item(), limit.item(), delta.item()).astype(start.dtype)


def _one_hot(node: Node, indices: Array, depth: Array, values: Array) -> Array:
    count = int(depth.item())
    _held((indices.size, count))
    hot = np.where(indices < 0, indices + count, indices).astype(np.int64)[..., None] == np.arange(count)
    return np.asarray(np.moveaxis(values[hot.astype(np.intp)], -1, node.attributes.get("axis", -1)))


def _top_k(node: Node, keys: Array, count: Array) -> tuple[Array, Array]:
    axis = node.attributes.get("axis", -1)
    if count.item() > keys.shape[axis]:
        raise ValueError(f"cannot take {count.item()} of {keys.shape[axis]}")
    signed = keys.astype(np.float64) * (-1 if node.attributes.get("largest", 1) else 1)
    indices = np.argsort(signed, axis, kind="stable").take(np.arange(count.item()), axis)
    return np.take_along_axis(keys, indices, axis), indices


COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": _divide,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sub": np.subtract,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = (ARITHMETIC | COMPARISONS) | {
    "And": np.logical_and,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Where": np.where,
}
# Run for every expert, or able to exhaust memory. The rest is left to onnx's reference implementation.
_DIRECT: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": _constant_of_shape,
    "NonZero": lambda _, value: np.argwhere(value).T,
    "OneHot": _one_hot,
    "Range": _range,
    "TopK": _top_k,
}


def evaluate(node: Node, values: list[Any], opset: int) -> Any:
    arrays = [array(value) for value in values]
    if node.op in _ELEMENTWISE:
        _held(np.broadcast_shapes(*(value.shape for value in arrays)))
        return _ELEMENTWISE[node.op](*arrays)
    if node.op in _DIRECT:
        return _DIRECT[node.op](node, *arrays)
    if node.branch_outputs or not onnx.defs.has(node.op, opset):
        raise Declined("is an operator that is not known here")
    feeds = {name: value for name, value in zip(node.inputs, arrays, strict=True) if name}
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    graph = onnx.GraphProto(node=[node.proto], input=[onnx.ValueInfoProto(name=n) for n in feeds], output=outputs)
    graph.node[0].domain = ""
    return tuple(ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds))
