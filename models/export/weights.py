"""Gives a traced graph its weights, the large ones as references into the checkpoint."""

from typing import IO

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes.common import RemoveUnusedNodesPass
from transformers import PreTrainedModel
from transformers.exporters.base import ExportedModel
from transformers.exporters.onnxruntime_fusions import fuse_for_onnxruntime

from moe_fuse.models.export.deferred import as_lazy, cast
from moe_fuse.models.export.layers import weights_of
from moe_fuse.passes.weights import Lazy

_SMALL_ELEMENTS = 8192  # up to here, onnxscript folds what is computed from a weight
_PIECE_ELEMENTS = 1 << 20  # stays in the processor's cache


class Streamed(ir.LazyTensor):
    """A weight that is read from the checkpoint each time, and written a piece at a time."""

    def __init__(self, lazy: Lazy) -> None:
        super().__init__(lambda: ir.tensor(lazy.read()), ir.DataType.from_numpy(lazy.dtype), ir.Shape(lazy.shape))
        self.lazy = lazy

    def tofile(self, file: IO[bytes]) -> None:
        rows = range(self.lazy.shape[0])
        step = max(1, _PIECE_ELEMENTS * len(rows) // self.lazy.size)
        for start in rows[::step]:
            file.write(self.lazy.narrow(0, rows[start : start + step]).read().ravel().view(np.uint8).data)


def attach_weights(exported: ExportedModel, model: PreTrainedModel, ort_fusions: bool) -> None:
    """`exported` is from `trace_outline`, of this model or of its outline."""
    program, weights = exported.program, weights_of(model)
    graph = program.graph
    for value in [value for value in graph.inputs if value.name in weights]:
        graph.inputs.remove(value)
        if value.uses():
            _attach(graph, value, cast(as_lazy(weights[value.name]), value.dtype.numpy()))
    onnxscript.optimizer.fold_constants(program, onnx_shape_inference=False, should_fold=_leave_streamed)
    RemoveUnusedNodesPass()(program)
    if ort_fusions:
        fuse_for_onnxruntime(program, "cpu")
    exported.generation_config = model.generation_config


def _attach(graph: ir.Graph, value: ir.Value, lazy: Lazy) -> None:
    """A weight that is only ever transposed is stored so, or onnxruntime would make a copy of it."""
    readers = value.consumers()
    if len(readers) == 1 and readers[0].op_type == "Transpose" and "perm" in readers[0].attributes:
        lazy = lazy.transpose(readers[0].attributes["perm"].as_ints())
        readers[0].outputs[0].replace_all_uses_with(value)
        graph.remove(readers[0], safe=True)
    value.shape = ir.Shape(lazy.shape)
    value.const_value = Streamed(lazy) if lazy.size > _SMALL_ELEMENTS else ir.tensor(lazy.read().copy())
    graph.register_initializer(value)


def _leave_streamed(node: ir.Node) -> bool | None:
    return False if any(value and isinstance(value.const_value, Streamed) for value in node.inputs) else None
