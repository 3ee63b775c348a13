"""Reads what a model declares: its opset, inputs, attributes, types and shapes."""

import copy
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper

from moe_fuse.arrays import DType
from moe_fuse.graph import walk

Types = dict[str, onnx.TypeProto]


def opset_of(model: ModelProto) -> int:
    """The version of the standard operators; 0 if the model imports none."""
    return max((entry.version for entry in model.opset_import if entry.domain in walk.STANDARD_DOMAINS), default=0)


def fed_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """Those that have no initializer as their default."""
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def infer_types(model: ModelProto) -> Types:
    """The type of every value for which one is declared or follows. Names must be unique across subgraphs."""
    model = copy.deepcopy(model)
    # Inference stops at an output without a type, and fails on a constant whose declared shape is wrong.
    constants = {tensor.name for tensor in model.graph.initializer}
    declared = [*model.graph.value_info, *model.graph.output]
    model.graph.ClearField("output")
    model.graph.ClearField("value_info")
    model.graph.value_info.extend(v for v in declared if v.type.WhichOneof("value") and v.name not in constants)
    types: Types = {}
    for graph in walk.graphs(onnx.shape_inference.infer_shapes(model).graph):
        types |= {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}
        types |= {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    return types


def dtype_of(types: Types, name: str) -> DType | None:
    """None unless `name` is a tensor of a known type."""
    kind = types[name].tensor_type.elem_type if name in types else 0
    return helper.tensor_dtype_to_np_dtype(kind) if kind else None


def shape_of(types: Types, name: str) -> list[int | None] | None:
    if name not in types or not types[name].tensor_type.HasField("shape"):
        return None
    return [axis.dim_value if axis.HasField("dim_value") else None for axis in types[name].tensor_type.shape.dim]
