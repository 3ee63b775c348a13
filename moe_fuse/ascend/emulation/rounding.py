"""Computes 16-bit nodes in float32 and rounds their results, as the chip does.

onnxruntime's CPU provider has almost no bfloat16 kernels, and skips the rounding between float16 nodes.
"""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto

from moe_fuse import runtime
from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, Array
from moe_fuse.ascend import operators
from moe_fuse.ascend.lowering.precision import HALF_KINDS, through_float32
from moe_fuse.errors import CheckError
from moe_fuse.files.compatibility import locate_data, separate_overloads
from moe_fuse.graph import edit, facts, names, walk
from moe_fuse.operators import definitions
from moe_fuse.operators.builder import Builder

_FATAL_ONLY = 4
_ANY_TYPE = {"Cast", "Gather", "Identity", "If", "Shape"}  # run as they are, on either type


class Reference:
    """A lowered model on a stock onnxruntime, with every 16-bit result rounded. `data_folder` holds its weights."""

    def __init__(self, model: onnx.ModelProto, data_folder: Path | None = None) -> None:
        self._model, self._data_folder = copy.deepcopy(model), data_folder
        self.outputs = [value.name for value in model.graph.output]
        types = round_explicitly(self._model)
        computed = {
            *(value.name for value in model.graph.input),
            *(o for n in walk.nodes(model.graph) for o in n.output),
        }
        self.dtypes = {dtype for name in computed if (dtype := facts.dtype_of(types, name)) is not None}

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        return run(self._model, [feeds[value.name] for value in self._model.graph.input], self._data_folder)


def round_explicitly(model: onnx.ModelProto) -> facts.Types:
    """Rewrites every standard node that touches 16-bit floats. Returns the types of the values that were there."""
    names.make_values_unique(model.graph)
    types = facts.infer_types(model)
    builder = Builder(facts.opset_of(model), "moe_fuse.rounding/")
    for graph in walk.graphs(model.graph):
        builder.nodes = []
        for node in graph.node:
            if node.domain in (definitions.DOMAIN, operators.DOMAIN) or node.op_type in _ANY_TYPE:
                builder.nodes.append(node)
            else:
                through_float32(builder, node, types)
        edit.set_nodes(graph, builder.nodes)
    return types


def run(model: onnx.ModelProto, inputs: Sequence[Any], data_folder: Path | None = None) -> list[Any]:
    """Runs a model once, exactly as written and without our kernels. 16-bit outputs come back as float32."""
    model = copy.deepcopy(model)
    _widen_boundary(model.graph)
    separate_overloads(model)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the session lives for one run
    options.enable_cpu_mem_arena = False  # each result would keep the whole arena alive
    if data_folder:
        locate_data(options, model, data_folder)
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
        if (kind := value.type.tensor_type.elem_type) in HALF_KINDS:
            inner, value.name = value.name, before.name("wide")
            before.node("Cast", [value.name], [inner], to=kind)
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for value in graph.output:
        if value.type.tensor_type.elem_type in HALF_KINDS:
            value.name = after.cast(value.name, FLOAT32)
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    edit.set_nodes(graph, [*before.nodes, *graph.node, *after.nodes])
