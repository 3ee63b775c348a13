"""The settings under which transformers' ONNX exporter gives a sound graph of an MoE decoder, without its weights."""

import gc
import itertools
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import _matcher
from torch._dynamo.exc import UserError, UserErrorType
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from transformers import PreTrainedModel
from transformers.exporters.base import ExportedModel
from transformers.exporters.configs import OnnxConfig
from transformers.exporters.exporter_onnx import OnnxExporter

from moe_fuse.generating import interface
from moe_fuse.models.export import placeholders
from moe_fuse.models.export.checkpoint import context_of
from moe_fuse.models.export.deferred import numpy_dtype
from moe_fuse.models.export.layers import weights_of
from moe_fuse.models.export.options import StaticShape
from moe_fuse.models.export.recurrences import spell_recurrences
from moe_fuse.models.export.rehearsal import TOKEN_AXES, Axes, Rehearsal, rehearse
from moe_fuse.models.export.respelling import respelled, unsqueeze_as_real
from moe_fuse.models.export.stamping import marked_layers, stamp_layers
from moe_fuse.models.export.state import Untraceable
from moe_fuse.models.export.state import static_cache as static_cache
from moe_fuse.models.export.weights import attach_weights

# Every assumption of the tracer must hold this far above the traced sizes. The probes run those below them.
_MORE_BATCH, _MORE_TOKENS, _MORE_PAST = (0, 5), (0, 1, 64, 601), (0, 1, 302, 5_000, 70_003, 10**7)


def trace(model: PreTrainedModel, static: StaticShape | None = None, ort_fusions: bool = False) -> ExportedModel:
    """One graph for the prompt and for decoding, so that the weights are stored once.

    Only on request does it hold onnxruntime's own operators, which ATC does not know.
    `ort_fusions` fixes the batch at 1: only then does onnxruntime's attention take several tokens after a past.
    """
    exported = trace_outline(model, static, ort_fusions)
    attach_weights(exported, model, ort_fusions)
    return exported


def trace_outline(model: PreTrainedModel, static: StaticShape | None, single: bool) -> ExportedModel:
    """Reads no weight: they are inputs of the graph, until `attach_weights`. `single` means no batches."""
    # The loop over experts would be frozen on those that the sample reaches; grouped_mm takes several times as long.
    model.set_experts_implementation("batched_mm")
    with respelled(model), torch.no_grad():
        rehearsal = rehearse(model, static, single)
        inputs, axes, repeats = rehearsal.inputs, rehearsal.axes, rehearsal.repeats
        if static is None:
            shapes = {name: dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in axes}
            by_argument = {name: shapes.pop(name) for name in TOKEN_AXES} | {"cache": list(shapes.values())}
            config = OnnxConfig(dynamic=True, dynamic_shapes=by_argument)
        else:
            config = OnnxConfig()
        with _quickly(), marked_layers(model, repeats), _weights_as_inputs(model), _reviewed(model, rehearsal):
            exported: ExportedModel = OnnxExporter().export(model, inputs, config)  # type: ignore[no-untyped-call]
    graph = exported.program.graph
    _name_axes(graph, axes)
    stamp_layers(graph, repeats)
    spell_recurrences(graph)
    graph.opset_imports.pop(placeholders.DOMAIN, None)
    RemoveUnusedNodesPass()(exported.program)
    for node in graph:
        node.metadata_props.clear()  # where the tracer found it, which would be most of the file
    return exported


@contextmanager
def _quickly() -> Iterator[None]:
    """Together, these halve the time.

    An entry of the fake tensors' cache costs more than it saves when sizes are symbols, nobody reads the nodes' stack
    traces, and tracing makes millions of objects but little garbage.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with (
            torch._dynamo.config.patch(fake_tensor_cache_enabled=False),
            mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
        ):
            yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def _weights_as_inputs(model: PreTrainedModel) -> Iterator[None]:
    """The optimiser must not fold a template's weights into its nodes, nor merge two that read as 0."""
    optimize = onnxscript.optimizer.optimize_ir

    def optimize_outline(program: ir.Model, **options: Any) -> None:
        for name, weight in weights_of(model).items():
            value = program.graph.initializers.pop(name, None) or ir.Value(name=name)
            value.const_value, value.shape = None, ir.Shape(weight.shape)
            value.dtype = ir.DataType.from_numpy(numpy_dtype(weight.dtype))
            program.graph.inputs.append(value)
        # Its rules take a constant that is nearly 0 for 0, and would drop a norm's epsilon of 1e-8.
        with mock.patch.object(_matcher, "math", SimpleNamespace(isclose=lambda a, b, **_: a == b)):
            optimize(program, **options)

    with mock.patch.object(onnxscript.optimizer, "optimize_ir", optimize_outline):
        yield


@contextmanager
def _reviewed(model: PreTrainedModel, rehearsal: Rehearsal) -> Iterator[None]:
    """Steps in between PyTorch's trace and its translation to ONNX."""
    export = torch.export.export

    def export_and_review(*args: Any, **kwargs: Any) -> ExportedProgram:
        try:
            program = export(*args, **kwargs)
        except UserError as error:
            if error.error_type is UserErrorType.CONSTRAINT_VIOLATION:
                raise Untraceable("PyTorch's tracer fixes its batch or its length at the sample's") from error
            raise
        _require_all_sizes(program, rehearsal, context_of(model.config))
        unsqueeze_as_real(program.graph_module)
        return program

    with mock.patch.object(torch.export, "export", export_and_review):
        yield


def _require_all_sizes(program: ExportedProgram, rehearsal: Rehearsal, context: int | None) -> None:
    """Refuses a trace that took a branch for its sample's sizes. ONNX drops such assumptions without a word."""
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    given = [values[name] for name in program.graph_signature.user_inputs if isinstance(values.get(name), FakeTensor)]
    meanings = {
        tensor.shape[axis].node._expr: meaning
        for tensor, free in zip(given, rehearsal.axes.values(), strict=True)
        for axis, meaning in free.items()
    }
    ids, mask = rehearsal.inputs[interface.IDS], rehearsal.inputs[interface.MASK]
    guards = {guard.expr for guard in given[0].fake_mode.shape_env.guards}
    for more in itertools.product(_MORE_BATCH, _MORE_TOKENS, _MORE_PAST):
        batch, tokens, past = map(operator.add, (*ids.shape, mask.shape[1] - ids.shape[1]), more)
        if context and past + tokens > context:
            past = context - tokens
        if past < mask.shape[1] - ids.shape[1]:
            continue
        sizes = {"batch": batch, "tokens": tokens, "past": past, "positions": past + tokens}
        known = {symbol: sizes[name] for symbol, name in meanings.items() if name in sizes}
        for guard in guards:
            if guard.xreplace(known) == False:  # noqa: E712 (SymPy's answer may also be a formula)
                condition = _renamed(str(guard), {str(symbol): name for symbol, name in meanings.items()})
                raise Untraceable(f"the trace depends on sizes, and holds only while {condition}")


def _name_axes(graph: ir.Graph, axes: Axes) -> None:
    """Replaces the tracer's symbols, such as `s70`, with names that a caller can use."""
    names = {
        str(value.shape[axis]): name
        for value in graph.inputs
        for axis, name in axes.get(str(value.name), {}).items()
        if value.shape and value.shape.is_dynamic(axis)
    }
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(
                size if isinstance(size, int) else size.value and _renamed(size.value, names) for size in value.shape
            )


def _renamed(formula: str, names: dict[str, str]) -> str:
    return re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), formula)
