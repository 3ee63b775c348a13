"""Operators on values that are known: constants, and arrays of sizes. Large constants stay lazy."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from moe_fuse.arrays import FLOAT_TYPES, Array, DType, Shape
from moe_fuse.passes import quantised
from moe_fuse.passes.codes import parts_of
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import layout, sizes
from moe_fuse.passes.tracing.sizes import COMPARISONS, Polynomial, Size
from moe_fuse.passes.weights import Lazy, divide, lazy, mapped, widen

EAGER_ELEMENTS = 64  # a larger float constant is taken for weights
_MOST_ELEMENTS = 1 << 26  # that may be held at once
INDEX_TYPES = (np.dtype(np.int64), np.dtype(np.int32))


def is_float(dtype: DType) -> bool:
    return dtype in FLOAT_TYPES or dtype == np.float64


def is_widening(source: DType, target: DType) -> bool:
    return is_float(source) and is_float(target) and target.itemsize > source.itemsize


def limits_of(dtype: DType) -> Any:
    """`finfo`, for the types of ml_dtypes too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def type_of(value: Any) -> DType:
    """An array of sizes stands for integers."""
    return INDEX_TYPES[0] if value.dtype == object else np.dtype(value.dtype)


def cast_type(node: Node, like: Any = None) -> DType:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(node.attributes["to"])) if like is None else type_of(like)


def size_array(values: Any) -> Array:
    """int64 if every element is a number."""
    array = np.array(values, object)
    return array if any(isinstance(size, Polynomial) for size in array.flat) else array.astype(np.int64)


def elements(value: Any) -> Any:
    """A known value as an array. None, for an absent input, stays None."""
    if isinstance(value, Lazy):
        _check_held(value.shape)
        return value.read()
    if value is None or isinstance(value, np.ndarray):
        return value
    raise Declined("takes an index, a size or a bound from data")


def fill_value(node: Node) -> Array:
    """That of a ConstantOfShape."""
    given = node.attributes.get("value")
    return np.asarray(np.float32(0) if given is None else onnx.numpy_helper.to_array(given)).reshape(())


# Every runtime gives these the same result, bit for bit.
EXACT: dict[str, Callable[..., Any]] = COMPARISONS | {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": divide,
    "Floor": np.floor,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}
_ON_WEIGHTS = frozenset({"Abs", "Add", "Div", "Floor", "Max", "Min", "Mul", "Neg", "Sub"})


def _on_weights(node: Node, first: Any) -> Callable[..., Array] | None:
    """The operators that leave a large constant unread. The last few take packed codes and their exponents apart."""
    match node.op:
        case "BitShift":
            return np.right_shift if node.attributes.get("direction") == "RIGHT" else np.left_shift
        case "BitwiseAnd":
            return np.bitwise_and
        case "Mod":
            return np.fmod if node.attributes.get("fmod") else np.mod
        case "Pow" if is_float(first.dtype):
            return np.power
    return EXACT[node.op] if node.op in _ON_WEIGHTS else None


def fold(node: Node, inputs: list[Any], opset: int) -> Any:
    """The node's output, or a tuple of them."""
    op = node.op
    if op == "Gather" and quantised.is_table(node, *inputs):
        return quantised.looked_up(elements(inputs[0]), inputs[1])
    if op in layout.MOVES:
        data = inputs[0]
        if op in ("Expand", "Tile") and isinstance(data, np.ndarray) and is_float(data.dtype):
            data = lazy(data)
        return _settled(layout.MOVES[op](node, data, *map(elements, inputs[1:])))
    if op in layout.JOINS:
        return _settled(layout.JOINS[op](node, *inputs))
    if op in ("Cast", "CastLike"):
        return cast(inputs[0], cast_type(node, *inputs[1:]), node.attributes.get("saturate", 1))
    if op in ("DequantizeLinear", "com.microsoft.DequantizeLinear"):
        return quantised.dequantize_linear(node, *inputs)
    if any(isinstance(value, Lazy) for value in inputs) and (function := _on_weights(node, inputs[0])):
        return mapped(function, inputs[0].dtype, *inputs)
    arrays = [elements(value) for value in inputs]
    if any(array is not None and array.dtype == object for array in arrays):
        return _on_sizes(node, arrays)
    if op in EXACT:
        _check_held(np.broadcast_shapes(*(array.shape for array in arrays)))
        return np.asarray(EXACT[op](*arrays))
    if op == "ConstantOfShape":
        return np.broadcast_to(fill_value(node), tuple(arrays[0].tolist()))
    if op == "Range":
        start, limit, delta = (array.item() for array in arrays)
        count = max(math.ceil((limit - start) / delta), 0)
        _check_held((count,))
        return (start + np.arange(count) * delta).astype(arrays[0].dtype)
    return _by_reference(node, arrays, opset)


def cast(value: Any, dtype: DType, saturate: int = 1) -> Any:
    if value.dtype == object:
        if dtype not in INDEX_TYPES:
            raise Declined(f"turns a size into {dtype}")
        return value
    if value.dtype == dtype:
        return value
    convert: Callable[..., Array] = np.asarray
    if is_widening(value.dtype, dtype):
        convert = widen
    elif dtype.name in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz") and saturate:
        convert = _saturating(dtype)
    elif dtype.kind in "iu" and value.dtype.kind not in "iub":
        whole, limits = np.trunc(elements(value).astype(np.float64)), np.iinfo(dtype)
        if not ((whole >= limits.min) & (whole < float(limits.max) + 1)).all():
            raise Declined(f"turns a number into {dtype} that does not fit, which runtimes do in different ways")
    elif not is_float(dtype) and dtype.kind not in "iub":
        raise Declined(f"rounds a constant to {dtype}")
    return mapped(convert, dtype, value) if isinstance(value, Lazy) else np.asarray(convert(value)).astype(dtype)


@lru_cache  # lazy expressions compare their functions
def _saturating(dtype: DType) -> Callable[[Array], Array]:
    largest = float(limits_of(dtype).max)
    return lambda values: np.clip(values.astype(np.float32), -largest, largest)


def size_result(op: str, *operands: Size) -> Size | bool | None:
    """An integer operator's result, where one polynomial or truth value gives it at every size."""
    if op in _POLYNOMIAL:
        result: Size = _POLYNOMIAL[op](*operands)
        return result
    if op in COMPARISONS:
        return sizes.compare(op, *operands)
    if op in ("Div", "Mod"):
        parts = sizes.floor_divide(*operands)
        return None if parts is None else parts[op == "Mod"]
    if op in ("Max", "Min") and len(operands) == 2:
        for larger, smaller in (operands, operands[::-1]):
            if sizes.compare("GreaterOrEqual", larger, smaller):
                return larger if op == "Max" else smaller
    if op == "Abs" and sizes.never_negative(operands[0]):
        return operands[0]
    return 1 if op == "Sign" and sizes.compare("Greater", operands[0], 0) else None


_POLYNOMIAL: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_NO_POLYNOMIAL: dict[str, Callable[..., int]] = {"Div": operator.floordiv, "Max": max, "Min": min, "Mod": operator.mod}


@lru_cache(maxsize=4096)  # the same expression must give the same symbol
def _size_or_symbol(op: str, *operands: Size) -> Size | bool:
    result = size_result(op, *operands)
    if result is not None:
        return result
    if op not in _NO_POLYNOMIAL or not all(map(sizes.never_negative, operands)):
        raise Declined("depends on a size in a way that is not understood")
    return sizes.unknown(recipe=(_NO_POLYNOMIAL[op], operands))


def _on_sizes(node: Node, arrays: list[Any]) -> Array:
    if node.op == "Where" and arrays[0].dtype == bool:
        return size_array(np.where(*arrays))
    if node.op == "ReduceProd" and arrays[0].ndim == 1 and not node.attributes.get("noop_with_empty_axes"):
        return size_array(sizes.product_of(arrays[0].tolist())).reshape((1,) * node.attributes.get("keepdims", 1))
    if node.op == "OneHot" and arrays[0].dtype != object and arrays[1].dtype != object:
        return size_array(one_hot(arrays[0], int(arrays[1].item()), arrays[2], node.attributes.get("axis", -1)))
    if node.op not in EXACT and node.op != "Mod":
        raise Declined("depends on a size in a way that is not understood")
    spread = np.broadcast_arrays(*arrays)
    results = [_size_or_symbol(node.op, *each) for each in zip(*(a.ravel().tolist() for a in spread), strict=True)]
    return (np.array(results) if node.op in COMPARISONS else size_array(results)).reshape(spread[0].shape)


def one_hot(indices: Array, depth: int, values: Array, axis: int) -> Array:
    _check_held((indices.size, depth))
    hot = np.where(indices < 0, indices + depth, indices).astype(np.int64)[..., None] == np.arange(depth)
    return np.asarray(np.moveaxis(values[hot.astype(np.intp)], -1, axis))


def _settled(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_settled, value))
    if isinstance(value, Lazy):
        stays = value.size > EAGER_ELEMENTS or ((parts := parts_of(value)) and parts.is_defined)
        return value if stays else np.asarray(value.read())
    array = np.asarray(value, object if isinstance(value, Polynomial) else None)
    return size_array(array) if array.dtype == object else array


def _check_held(shape: Shape) -> None:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise Declined(f"needs a constant of {math.prod(shape):,} elements in memory at once")


def _by_reference(node: Node, arrays: list[Any], opset: int) -> tuple[Array, ...]:
    if node.op == "OneHot":
        return (one_hot(arrays[0], int(arrays[1].item()), arrays[2], node.attributes.get("axis", -1)),)
    # Before opset 13 these flatten their input first, which the reference implementation does not do.
    flattens = opset < 13 and node.op in ("Hardmax", "LogSoftmax", "Softmax")
    if node.branch_outputs or flattens or not onnx.defs.has(node.op, opset):
        raise Declined("is not understood")
    feeds = {name: value for name, value in zip(node.inputs, arrays, strict=True) if name}
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    graph = onnx.GraphProto(node=[node.proto], input=[onnx.ValueInfoProto(name=n) for n in feeds], output=outputs)
    graph.node[0].domain = ""
    return tuple(map(np.asarray, ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)))
