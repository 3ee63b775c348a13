"""The shapes of one node's outputs. onnx's own inference serves wherever no arithmetic on sizes is needed."""

import string
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moe_fuse.arrays import FLOAT32, Array, DType
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch, MoERouter, Operator, operator_of
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import folding, layout
from moe_fuse.passes.tracing.outline import Outline, broadcast_shapes
from moe_fuse.passes.tracing.sizes import COMPARISONS, Size, never_negative, product_of, unknown

Contents = Callable[[int], Array | None]  # the elements of an input, by its position

_BOOL, _INT32, _INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
_BROADCASTING = folding.EXACT.keys() | {"Mean", "Mod", "Pow", "PRelu", "Sum"}
_UNARY = {"Clip", "CumSum", "Erf", "Exp", "Gelu", "Reciprocal", "Relu", "ScatterElements", "ScatterND", "Sigmoid"}
_LIKE_FIRST_INPUT = {
    *_UNARY,
    "LayerNormalization",
    "Softmax",
    "Tanh",
    "SimplifiedLayerNormalization",
    "com.microsoft.MoE",
} | {f"com.microsoft.{op}" for op in ("BiasGelu", "FastGelu", "Gelu", "QMoE", "QuickGelu", "RotaryEmbedding")}
_SKIP_NORMS = {"com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"}
_ATTENTIONS = {f"com.microsoft.{op}" for op in ("Attention", "GroupQueryAttention", "MultiHeadAttention")}


@lru_cache
def dtype_of(kind: int) -> DType | None:
    return np.dtype(helper.tensor_dtype_to_np_dtype(kind)) if kind in helper.get_all_tensor_dtypes() else None


def either(first: Outline | None, *others: Outline | None) -> Outline | None:
    """What holds whichever of them a value is."""
    if first is None or any(other is None or len(other.shape) != len(first.shape) for other in others):
        return None
    by_axis = zip(first.shape, *(other.shape for other in others if other), strict=True)
    return first.reshape(tuple(sizes[0] if len(set(sizes)) == 1 else unknown() for sizes in by_axis))


def infer(node: Node, inputs: list[Any], contents: Contents, opset: int) -> list[Any]:
    """An `Outline`, a list of them or None for each output. Raises where an operand's shape is not known."""
    op, get = node.op, node.attributes.get
    if op == "Constant" and "value" in node.attributes:
        return [Outline(tuple(node.attributes["value"].dims), np.dtype(dtype_of(node.attributes["value"].data_type)))]
    if op == "Gather":
        return [layout.MOVES[op](node, *inputs)]
    if op in layout.MOVES:
        operands = [contents(position) if name else None for position, name in enumerate(node.inputs) if position]
        if any(name and value is None for name, value in zip(node.inputs[1:], operands, strict=True)):
            return []
        result = layout.MOVES[op](node, inputs[0], *operands)
        return list(result) if isinstance(result, tuple) else [result]
    if op in layout.JOINS:
        return [layout.JOINS[op](node, *inputs)]
    if op == "Add" and None in inputs:
        return [_past_residual(inputs)]
    if op in _BROADCASTING:
        dtype = _BOOL if op in COMPARISONS else inputs[op == "Where"].dtype
        return [Outline(broadcast_shapes(*(value.shape for value in inputs)), dtype)]
    if op in _LIKE_FIRST_INPUT:
        return [inputs[0]]
    if op in ("Cast", "CastLike"):
        return [Outline(inputs[0].shape, folding.cast_type(node, *inputs[1:]))]
    if op == "Shape":
        return [Outline((len(inputs[0].shape[get("start") : get("end")]),), _INT64)]
    if op == "ConstantOfShape":
        return [Outline(tuple(map(_size, _listed(contents(0)))), folding.fill_value(node).dtype)]
    if op == "Range":
        start, limit, delta = (_listed(contents(position))[0] for position in range(3))
        if isinstance(start + limit + delta, int | float):
            return [Outline((max(int(np.ceil((limit - start) / delta)), 0),), inputs[0].dtype)]
        return [Outline((_size(limit - start) if delta == 1 else unknown(),), inputs[0].dtype)]
    if op == "TopK":
        result = inputs[0].split(layout.axis_index(get("axis", -1), len(inputs[0].shape)), _listed(contents(1)))[0]
        return [result, Outline(result.shape, _INT64)]
    if op == "MatMul" and min(len(value.shape) for value in inputs) > 1:
        return [_product(*inputs)]
    if op == "Einsum":
        return [_einsum(node, inputs)]
    if operator := operator_of(node.proto):
        return _fused(operator, node, inputs)
    return _contrib(node, inputs) if "." in op else _by_onnx(node, inputs, contents, opset)


def _listed(contents: Array | None) -> list[Any]:
    if contents is None:
        raise ValueError("the sizes are not known")
    return list(contents.ravel().tolist())


def _size(value: Size) -> Size:
    return value if never_negative(value) else unknown()


def einsum_labels(node: Node, operands: Sequence[Any]) -> tuple[list[str], str]:
    """A letter for each axis of each operand, and of the result."""
    given, arrow, wanted = node.attributes["equation"].replace(" ", "").partition("->")
    labels = given.split(",")
    counts = [len(value.shape) - len(own.replace("...", "")) for value, own in zip(operands, labels, strict=True)]
    dots = "".join(c for c in string.ascii_letters if c not in given)[: max(counts)]
    labels = [own.replace("...", dots[len(dots) - count :]) for own, count in zip(labels, counts, strict=True)]
    once = "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    return labels, wanted.replace("...", dots) if arrow else dots + once


def _einsum(node: Node, operands: list[Outline]) -> Outline:
    """onnx's inference overlooks that the operands broadcast."""
    labels, wanted = einsum_labels(node, operands)
    pairs = [pair for own, value in zip(labels, operands, strict=True) for pair in zip(own, value.shape, strict=True)]
    by_label = ([(size,) for label, size in pairs if label == letter] for letter in wanted)
    return operands[0].reshape(tuple(broadcast_shapes(*sizes)[0] for sizes in by_label))


def _product(a: Outline, b: Outline, a_turned: int = 0, b_turned: int = 0) -> Outline:
    rows, columns = a.shape[-1 if a_turned else -2], b.shape[-2 if b_turned else -1]
    return a.reshape((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns))


def _past_residual(operands: list[Outline | None]) -> Outline | None:
    """A sum of a residual and something of unknown shape is taken to keep the residual's rank and fixed sizes."""
    residual = next((value for value in operands if value and len(value.shape) > 1), None)
    return residual and residual.reshape(tuple(s if isinstance(s, int) else unknown() for s in residual.shape))


def _fused(operator: type[Operator], node: Node, inputs: list[Any]) -> list[Any]:
    """Enough to carry the shapes past a block that is already fused."""
    first, get = inputs[0], node.attributes.get
    if operator in (MoERouter, MoEDispatch):
        choices = Outline((first.shape[0], get("k") or first.shape[1]), _INT32)
        plan = [Outline((product_of(choices.shape),), _INT32), choices, None]
        return plan if operator is MoEDispatch else [Outline(choices.shape, FLOAT32), choices, *plan]
    if operator is GroupedMatmul:
        order = next(iter(inputs[3:]), None)
        return [first.reshape(((order or first).shape[0], get("out_features")))]
    return [first.reshape((inputs[1].shape[0], first.shape[1]))] if operator is MoECombine else []


def _contrib(node: Node, inputs: list[Any]) -> list[Any]:
    op, get, first = node.op, node.attributes.get, inputs[0]
    if op in _SKIP_NORMS:
        total = first or inputs[1]
        return [total, None, None, total]
    if op in _ATTENTIONS:
        return [first.reshape((*first.shape[:2], unknown()))]
    if op == "com.microsoft.MatMulNBits":
        return [first.reshape((*first.shape[:-1], node.attributes["N"]))]
    if op in ("com.microsoft.FusedMatMul", "com.microsoft.FusedGemm") and not (
        get("transBatchA") or get("transBatchB")
    ):
        return [_product(first, inputs[1], get("transA", 0), get("transB", 0))]
    if op == "com.microsoft.GatherBlockQuantized":
        packing = 8 // get("bits", 4) if first.dtype == np.uint8 else 1
        table = Outline((*first.shape[:-1], first.shape[-1] * packing), inputs[2].dtype)
        return [table.take(inputs[1], layout.axis_index(get("gather_axis", 0), len(first.shape)))]
    return []


def _by_onnx(node: Node, inputs: list[Any], contents: Contents, opset: int) -> list[Any]:
    if node.branch_outputs or not onnx.defs.has(node.op, opset):
        return []
    labels: dict[Size, str] = {}
    types, data = {}, {}
    for position, (name, outline) in enumerate(zip(node.inputs, inputs, strict=True)):
        if name:
            dims = [s if isinstance(s, int) else labels.setdefault(s, f"size {len(labels)}") for s in outline.shape]
            types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(outline.dtype), dims)
            is_operand = position and len(dims) <= 1 and (outline.dtype == _INT64 or node.op in ("OneHot", "Resize"))
            if is_operand and (values := contents(position)) is not None and values.dtype != object:
                data[name] = numpy_helper.from_array(values.astype(outline.dtype))
    try:
        schema = onnx.defs.get_schema(node.op, opset)
        imports = [helper.make_opsetid("", opset)]
        outputs = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, data, opset_imports=imports)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return []
    sizes = {label: size for size, label in labels.items()}

    def outline_of(name: str) -> Outline | None:
        tensor = outputs.get(name, onnx.TypeProto()).tensor_type
        if (dtype := dtype_of(tensor.elem_type)) is None or not tensor.HasField("shape"):
            return None
        dims = tensor.shape.dim
        return Outline(
            tuple(d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param) or unknown() for d in dims), dtype
        )

    return [outline_of(name) for name in node.outputs]
