"""Computes 16-bit nodes in float32 and rounds their results, as the chip does.

onnxruntime's CPU provider has almost no bfloat16 kernels, and skips the rounding between float16 nodes.
"""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import NodeProto, TensorProto, numpy_helper

from moe_fuse import runtime
from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.ascend import graphs, names, operators
from moe_fuse.errors import CheckError
from moe_fuse.operators import definitions
from moe_fuse.operators.builder import Builder

_HALF_KINDS = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_FATAL_ONLY = 4
_ANY_TYPE = {"Cast", "Constant", "Gather", "Identity", "If", "Shape"}  # run as they are, on either type


def round_explicitly(model: onnx.ModelProto) -> graphs.Types:
    """Rewrites every standard node that touches 16-bit floats. Returns the types of the values that were there."""
    names.name_values(model.graph)
    types = graphs.infer_types(model)
    builder = Builder(graphs.opset_of(model), "moe_fuse.rounding/")
    for graph in graphs.graphs_in(model.graph):
        builder.nodes = []
        for node in graph.node:
            if node.domain in (definitions.DOMAIN, operators.DOMAIN) or node.op_type in _ANY_TYPE:
                builder.nodes.append(node)
            else:
                through_float32(builder, node, types)
        graphs.set_nodes(graph, builder.nodes)
        graph.ClearField("value_info")
    return types


def run(model: onnx.ModelProto, inputs: Sequence[Any], data_folder: Path | None = None) -> list[Any]:
    """Runs a model once, exactly as written and without our kernels. 16-bit outputs come back as float32."""
    model = copy.deepcopy(model)
    _widen_boundary(model.graph)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    if data_folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
    feeds = {value.name: _widen(array) for value, array in zip(model.graph.input, inputs, strict=True)}
    try:
        return list(runtime.session(model.SerializeToString(), kernels=False, options=options).run(None, feeds))
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise CheckError(f"onnxruntime cannot run the lowered model: {' '.join(str(error).split())}") from error


def _widen(value: Any) -> Any:
    return value.astype(FLOAT32) if isinstance(value, np.ndarray) and value.dtype in (FLOAT16, BFLOAT16) else value


def _widen_boundary(graph: onnx.GraphProto) -> None:
    """NumPy cannot pass bfloat16 to onnxruntime. The order of the inputs and outputs stays, but names change."""
    before, after = Builder(0, "moe_fuse.input/"), Builder(0, "moe_fuse.output/")
    for value in graph.input:
        if (kind := value.type.tensor_type.elem_type) in _HALF_KINDS:
            inner, value.name = value.name, before.name("wide")
            before.node("Cast", [value.name], [inner], to=kind)
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for value in graph.output:
        if value.type.tensor_type.elem_type in _HALF_KINDS:
            value.name = after.cast(value.name, FLOAT32)
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    graphs.set_nodes(graph, [*before.nodes, *graph.node, *after.nodes])


def through_float32(builder: Builder, node: NodeProto, types: graphs.Types) -> None:
    """Adds `node` with casts around it."""
    inputs = [builder.cast(name, FLOAT32) if _is_half(types, name) else name for name in node.input]
    outputs = [builder.name("wide") if _is_half(types, name) else name for name in node.output]
    wide = NodeProto(name=node.name, domain=node.domain, op_type=node.op_type, input=inputs, output=outputs)
    wide.attribute.extend(node.attribute)
    for attribute in wide.attribute:
        if attribute.t.data_type in _HALF_KINDS:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(FLOAT32)))
    builder.nodes.append(wide)
    for result, name in zip(outputs, node.output, strict=True):
        if result != name:
            builder.node("Cast", [result], [name], to=types[name].tensor_type.elem_type)


def _is_half(types: graphs.Types, name: str) -> bool:
    return name in types and types[name].tensor_type.elem_type in _HALF_KINDS
