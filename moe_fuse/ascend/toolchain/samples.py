"""Small inputs for one node of each operator in the vocabulary, and of each kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moe_fuse.arrays import FLOAT32, Array, DType, Shape
from moe_fuse.ascend import operators, vendor, vendor_layers

_SIZES = (3, 4, 5, 2, 2, 2, 2, 2)
_TOKENS, _EXPERTS, _CHOICES, _DEPTH, _WIDTH = 37, 5, 2, 72, 48  # off the cube's multiples of 16
_PADDED_DEPTH = 128
_EVEN_DEPTH, _EVEN_WIDTH = 96, 64  # for CANN's operators, which take only such on the 310P
_QUERIES, _HEAD_WIDTH = 5, 64
_INT32 = np.dtype(np.int32)
_OFFSETS = np.array([0, 1, 1, 20, 21, _TOKENS], _INT32)  # experts with one row, none and many


class Fixed(NamedTuple):
    """An input that is a constant of the tiny model. The others are fed."""

    values: Array


Inputs = Sequence[Array | Fixed]


def _distinct(shape: Shape, dtype: DType, seed: int = 0) -> Array:
    """Of both signs, and up to 256 of them differ in every type, so that no tie decides a result."""
    count = math.prod(shape)
    order = np.random.default_rng(seed).permutation(count).reshape(shape) % 256
    if dtype.kind in "bu":
        return np.asarray(order % 2 if dtype.kind == "b" else order).astype(dtype)
    centred = order - min(count, 256) // 2
    return np.asarray(centred if dtype.kind == "i" else centred / 32).astype(dtype)


def _rank(attributes: dict[str, Any]) -> int:
    axes = [*attributes.get("axes", ()), attributes.get("axis", 0)]
    return len(attributes.get("perm", ())) or max(3, *(axis + 1 if axis >= 0 else -axis for axis in axes))


def standard_inputs(kind: str, attributes: dict[str, Any], dtypes: list[DType]) -> Inputs:
    """`dtypes` are those of the inputs that the node has."""
    shape, axis = _SIZES[: _rank(attributes)], attributes.get("axis", 0)
    x, second, last = _distinct(shape, dtypes[0]), dtypes[min(1, len(dtypes) - 1)], dtypes[-1]

    def fixed(*lists: Any) -> list[Fixed]:
        return [Fixed(np.array(values).astype(dtype)) for values, dtype in zip(lists, dtypes[1:], strict=False)]

    def scaled(values: Array, factor: float, shift: float = 0) -> Array:
        return np.asarray(values.astype(np.float64) * factor + shift).astype(values.dtype)

    # Two different indices along the axis, for every position of the others.
    places = np.take(np.argsort(_distinct(shape, FLOAT32, 1), axis), [0, 1], axis)
    rows = np.array([[2, 1], [0, 3], [1, 0]]).astype(second)
    match kind:
        case "Acos" | "Asin" | "Atanh" | "Tan":
            return [scaled(x, 0.9)]
        case "Acosh" | "Log" | "Reciprocal" | "Sqrt":
            return [scaled(x, 1, 2.5)]
        case "Ceil" | "Floor" | "Round":
            return [scaled(x, 8)]
        case "Cast":
            return [scaled(np.abs(x), 1 if x.dtype.kind in "biu" else 8)]
        case "IsNaN":
            return [np.where(x > 0, np.nan, x).astype(x.dtype)]
        case "Div" | "Mod":
            return [np.abs(x), np.array([2, 3, 4, 5, 7]).astype(second)]
        case "Pow":
            return [scaled(np.abs(x), 1, 1), np.array([2, 1, 3, 2, 0]).astype(second)]
        case "Clip":
            return [x, *fixed(*np.sort(x.astype(np.float64), None)[[10, -10]])]
        case "Concat":
            return [x, np.take(_distinct(shape, second, 1), [0], axis)][: len(dtypes)]
        case "ConstantOfShape":
            return [np.array([2, 3], np.int64)]
        case "CumSum":
            return [x, *fixed(1)]
        case "Expand":
            return [x[:, :1], *fixed([2, 1, 4, 5])]
        case "Gather":
            return [x, np.array([[1, 0], [-1, 1]]).astype(second)]
        case "GatherElements":
            return [x, places.astype(second)]
        case "GatherND":
            return [x, rows]
        case "If":
            return [np.array(True), _distinct(shape, FLOAT32)]
        case "MatMul":
            return [_distinct((2, _TOKENS, _DEPTH), last), Fixed(_distinct((_DEPTH, _WIDTH), last, 1))]
        case "Pad":
            return [x, *fixed([0, 1, 2, 0, 2, 1], 1)]
        case "Range":
            return [np.array(value).astype(last) for value in (1, 12, 3)]
        case "ReduceSum" | "Unsqueeze":
            return [x, *fixed([1])]
        case "Reshape":
            return [x, *fixed([3 if attributes.get("allowzero") else 0, -1, 2])]
        case "ScatterElements":
            return [x, places.astype(second), _distinct(places.shape, last, 2)]
        case "ScatterND":
            return [x, rows, _distinct((3, 5), last, 2)]
        case "Slice":
            return [x, *fixed([1, -4], [3, 1000], [2, 1], [1, 2])]
        case "Split":
            return [x, *fixed([1, shape[axis] - 1])]
        case "Squeeze":
            return [x[:, :1], *fixed([1])]
        case "Tile":
            return [x, *fixed([2, 1, 3])]
        case "TopK":
            return [x, *fixed([2])]
        case "Trilu":
            return [x, *fixed(1)]
        case "Where":
            return [x, _distinct(shape, last, 1), _distinct(shape[1:], last, 2)]
    # The second operand is broadcast, and equals the first in places.
    return [x, x[1].astype(second)][: len(dtypes)]


def kernel_inputs(op: operators.Kernel, dtypes: list[DType]) -> Inputs:
    random = np.random.default_rng(0)

    def normal(position: int, *shape: int) -> Array:
        return random.standard_normal(shape).astype(dtypes[position] if position < len(dtypes) else FLOAT32)

    def order(k: int) -> Array:
        return random.permutation(_TOKENS * k).astype(_INT32)

    inputs: list[Array | Fixed]
    match op:
        case operators.MoeFuseRouter():
            inputs = [normal(0, _TOKENS, op.experts), Fixed(normal(1, op.experts) / 16), Fixed(normal(2, op.experts))]
            if op.scoring == "none":  # these are scores already, whose sum may be divided by
                inputs[0] = np.abs(normal(0, _TOKENS, op.experts))
        case operators.MoeFuseDispatch():
            inputs = [random.integers(op.experts, size=(_TOKENS, _CHOICES)).astype(_INT32)]
        case operators.MoeFuseGather():
            inputs = [normal(0, _TOKENS, _DEPTH), order(op.k), normal(2, _TOKENS, op.k)]
        case operators.MoeFuseGroupedMatmul():
            weights, bias = normal(1, _EXPERTS, _WIDTH, _DEPTH), normal(3, _EXPERTS, _WIDTH)
            inputs = [normal(0, _TOKENS, _DEPTH), Fixed(weights), _OFFSETS, Fixed(bias)]
        case operators.MoeFuseNarrowMatmul():
            codes = random.integers(-128, 128, (_EXPERTS, _WIDTH, _PADDED_DEPTH * op.bits // 8), np.int8)
            scales = normal(2, _EXPERTS, op.scale_terms + op.has_zero_points, _WIDTH, _PADDED_DEPTH // op.block_size)
            inputs = [
                (normal(0, _TOKENS, _DEPTH) / 64).astype(dtypes[0]),
                Fixed(codes),
                Fixed(scales),
                _OFFSETS,
                Fixed(normal(4, _EXPERTS, _WIDTH)),
            ]
        case vendor.MoeFuseCannGating():
            inputs = [normal(0, _TOKENS, op.experts)]
        case vendor.MoeFuseCannRouting():
            inputs = [
                normal(0, _TOKENS, _EVEN_DEPTH),
                random.integers(op.experts, size=(_TOKENS, _CHOICES)).astype(_INT32),
            ]
        case vendor.MoeFuseCannGroupedMatmul():
            weights, bias = normal(1, _EXPERTS, _EVEN_DEPTH, _EVEN_WIDTH), normal(3, _EXPERTS, _EVEN_WIDTH)
            inputs = [normal(0, _TOKENS, _EVEN_DEPTH), Fixed(weights), _OFFSETS[1:].astype(np.int64), Fixed(bias)]
        case vendor.MoeFuseCannCombine():
            inputs = [normal(0, _TOKENS * _CHOICES, _EVEN_WIDTH), order(_CHOICES), normal(2, _TOKENS, _CHOICES)]
        case vendor_layers.MoeFuseCannRmsNorm():  # rows so small that epsilon counts
            inputs = [
                (normal(0, 2, _TOKENS, _WIDTH) * (op.epsilon**0.5 or 1)).astype(dtypes[0]),
                Fixed(normal(1, _WIDTH)),
            ]
        case vendor_layers.MoeFuseCannRotary():
            batch = 1 if op.interleaved else 2
            inputs = [normal(0, batch, heads, _TOKENS, _HEAD_WIDTH) for heads in (3, 1, 1)]
        case vendor_layers.MoeFuseCannAttention():
            query = normal(0, 2, op.heads, _QUERIES, _HEAD_WIDTH) / (op.scale * _HEAD_WIDTH**0.5)
            hidden = random.random((2, 1, _QUERIES, _TOKENS)) < np.linspace(0, 1, _TOKENS)
            inputs = [query.astype(dtypes[0]), *normal(1, 2, 2, op.key_heads, _TOKENS, _HEAD_WIDTH), hidden]
        case operators.MoeFuseActivation() | vendor.MoeFuseCannSwiGlu():
            inputs = [
                (4 * normal(0, _TOKENS, _EVEN_WIDTH if isinstance(op, vendor.BuiltIn) else _WIDTH)).astype(dtypes[0])
            ]
        case _:
            inverse = order(_CHOICES).reshape(_TOKENS, _CHOICES)
            inputs = [normal(0, _TOKENS * _CHOICES, _WIDTH), inverse, normal(2, _TOKENS, _CHOICES)]
    return inputs[: len(dtypes)]
