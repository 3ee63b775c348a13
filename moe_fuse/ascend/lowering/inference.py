"""What follows for a node's outputs from its inputs: types, small values, and that an index is never negative.

It goes node by node, since ONNX's inference of a whole model stops at an operator that it does not know.
"""

import math

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, TypeProto, defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from moe_fuse.arrays import Array
from moe_fuse.ascend import operators
from moe_fuse.ascend.lowering.draft import Draft
from moe_fuse.ascend.lowering.vocabulary import OPSET, VOCABULARY
from moe_fuse.graph import facts, walk
from moe_fuse.operators import definitions

_FOLDED_VALUES = 64  # enough for a list of axes or sizes
_COUNTS = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero"}
_MOVES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Transpose", "Identity", "Cast", "Slice"}
_MOVES |= {"Split", "Gather", "GatherElements", "GatherND", "CumSum", "ReduceSum", "Mod"}
_KEEP_SIGN = {"Add", "Mul", "Div", "Min", "Max", "Concat", "Range", "Clip"}


class Inference:
    def __init__(self, draft: Draft, *, trusts_shapes: bool = False) -> None:
        """Without `trusts_shapes` a Shape is never folded, since a declared size may be that of one sample."""
        self._trusts_shapes = trusts_shapes
        self._draft, self._types = draft, draft.types
        self.producers: dict[str, NodeProto] = {}
        self._natural: set[str] = set()

    def is_natural(self, name: str) -> bool:
        """Whether a value is sure to hold only integers from 0 up."""
        if constant := self._draft.constants.get(name):
            return constant.dtype.kind in "biu" and bool((constant.array() >= 0).all())
        return name in self._natural

    def declare_natural(self, name: str) -> str:
        self._natural.add(name)
        return name

    def record(self, node: NodeProto) -> None:
        """`node` is final, and its inputs are recorded."""
        self.producers |= dict.fromkeys(node.output, node)
        for name, kind in self._output_types(node).items():
            self._types[name] = _merged(kind, self._types.get(name))
        if self._gives_naturals(node):
            for name in node.output:
                if (dtype := facts.dtype_of(self._types, name)) is not None and dtype.kind in "iu":
                    self._natural.add(name)

    def folded(self, node: NodeProto) -> Array | None:
        """The value of a short integer computation on constants. Axes are often given so, and must be known."""
        dtype, shape = facts.dtype_of(self._types, node.output[0]), facts.shape_of(self._types, node.output[0])
        if node.domain or node.op_type not in VOCABULARY or node.op_type == "If" or len(node.output) != 1:
            return None
        if dtype is None or dtype.kind not in "bi" or shape is None or None in shape:
            return None
        if math.prod(size or 0 for size in shape) > _FOLDED_VALUES:
            return None
        if node.op_type in ("Shape", "Size") and node.input[0] not in self._draft.constants:
            measured, source = facts.shape_of(self._types, node.input[0]), self.producers.get(node.input[0])
            if (
                measured is None
                or None in measured
                or not (self._trusts_shapes or (source and source.op_type == "Shape"))
            ):
                return None
            return (
                np.array(measured, dtype) if node.op_type == "Shape" else np.asarray(np.array(measured, dtype).prod())
            )
        feeds = self._small_constants(node)
        if feeds.keys() != set(node.input):
            return None
        try:
            (value,) = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, feeds)
        except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):  # it may never run, in a branch
            return None
        return np.asarray(value, dtype)

    def _small_constants(self, node: NodeProto) -> dict[str, Array]:
        constants = ((name, self._draft.constants.get(name)) for name in node.input)
        return {name: constant.array() for name, constant in constants if constant and not constant.is_large}

    def _gives_naturals(self, node: NodeProto) -> bool:
        if node.domain:
            return definitions.operator_of(node) in operators.LOWERED
        if node.op_type in _COUNTS or node.op_type == "TopK":
            return node.op_type != "TopK" or self._is_float(node.input[0]) or self.is_natural(node.input[0])
        if node.op_type in _MOVES:
            return not self._is_float(node.input[0]) and self.is_natural(node.input[0])
        if node.op_type == "Where":
            return all(map(self.is_natural, node.input[1:]))
        return node.op_type in _KEEP_SIGN and all(map(self.is_natural, node.input))

    def _is_float(self, name: str) -> bool:
        return (dtype := facts.dtype_of(self._types, name)) is not None and dtype.kind not in "biu"

    def _output_types(self, node: NodeProto) -> facts.Types:
        if definitions.operator_of(node) in operators.LOWERED:
            return dict(zip(node.output, self._fused_types(node), strict=False))
        if node.op_type == "If":
            results = ([self._types.get(value.name, TypeProto()) for value in g.output] for g in walk.subgraphs(node))
            return dict(zip(node.output, map(_common, *results), strict=False))
        if node.domain or not defs.has(node.op_type, OPSET):
            return {}
        known = {name: self._types.get(name, TypeProto()) for name in node.input}
        data = {name: numpy_helper.from_array(array, name) for name, array in self._small_constants(node).items()}
        try:
            return onnx.shape_inference.infer_node_outputs(defs.get_schema(node.op_type, OPSET), node, known, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}

    def _fused_types(self, node: NodeProto) -> list[TypeProto]:
        op, tensor = definitions.OPERATORS[node.op_type].from_node(node), helper.make_tensor_type_proto
        if isinstance(op, definitions.MoERouter | definitions.MoEDispatch):
            choices = [None, op.k if isinstance(op, definitions.MoERouter) else None]
            plan = [tensor(TensorProto.INT32, shape) for shape in ([None], choices, [op.experts + 1])]
            routing = [tensor(TensorProto.FLOAT, choices), tensor(TensorProto.INT32, choices)]
            return routing + plan if isinstance(op, definitions.MoERouter) else plan
        rows = self._types.get(node.input[0], TypeProto()).tensor_type.elem_type
        width = (facts.shape_of(self._types, node.input[0]) or [None])[-1]
        return [tensor(rows, [None, op.out_features if isinstance(op, definitions.GroupedMatmul) else width])]


def _merged(inferred: TypeProto, declared: TypeProto | None) -> TypeProto:
    """What was declared fills the gaps."""
    if declared is None or not declared.tensor_type.elem_type:
        return inferred
    if not inferred.tensor_type.elem_type:
        return declared
    own, other = inferred.tensor_type, declared.tensor_type
    if not own.HasField("shape") and other.HasField("shape"):
        own.shape.CopyFrom(other.shape)
    elif len(own.shape.dim) == len(other.shape.dim):
        for axis, given in zip(own.shape.dim, other.shape.dim, strict=True):
            if not axis.HasField("dim_value") and given.dim_value > 0:
                axis.dim_value = given.dim_value
    return inferred


def _common(*branches: TypeProto) -> TypeProto:
    first, second = (facts.shape_of({"": kind}, "") for kind in branches)
    shape = None
    if first is not None and second is not None and len(first) == len(second):
        shape = [one if one == other else None for one, other in zip(first, second, strict=True)]
    return helper.make_tensor_type_proto(max(kind.tensor_type.elem_type for kind in branches), shape)
