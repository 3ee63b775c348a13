"""The settings under which transformers' ONNX exporter gives a sound graph of an MoE decoder, without its weights."""

import copy
import gc
import itertools
import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch._dynamo.exc import UserError, UserErrorType
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from transformers import PreTrainedModel
from transformers.exporters.base import ExportedModel
from transformers.exporters.configs import OnnxConfig
from transformers.exporters.exporter_onnx import OnnxExporter
from transformers.exporters.utils import _map_leaf_tensors, get_leaf_tensors

from moe_fuse.generating import interface
from moe_fuse.models.export import placeholders
from moe_fuse.models.export.deferred import numpy_dtype
from moe_fuse.models.export.layers import Repeat, find_repeats, weights_of
from moe_fuse.models.export.options import StaticShape
from moe_fuse.models.export.recurrences import spell_recurrences
from moe_fuse.models.export.respelling import respelled, unsqueeze_as_real
from moe_fuse.models.export.stamping import marked_layers, stamp_layers
from moe_fuse.models.export.state import dynamic_cache
from moe_fuse.models.export.state import static_cache as static_cache
from moe_fuse.models.export.weights import attach_weights

_AXES = {
    interface.IDS: {0: "batch", 1: "tokens"},
    interface.MASK: {0: "batch", 1: "positions"},
    interface.POSITIONS: {0: "batch", 1: "tokens"},
}
# Every assumption of the tracer must hold this far above the traced sizes. The probes run those below them.
_MORE_BATCH, _MORE_TOKENS, _MORE_PAST = (0, 5), (0, 1, 64, 601), (0, 1, 302, 5_000, 70_003)

Axes = dict[str, dict[int, str]]  # for each input, the names of the axes that vary


class Untraceable(Exception):
    """The message says what it is about the model."""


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
        inputs, axes, repeats = _rehearse(model, static, single)
        if static is None:
            shapes = {name: dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in axes}
            by_argument = {name: shapes.pop(name) for name in _AXES} | {"cache": list(shapes.values())}
            config = OnnxConfig(dynamic=True, dynamic_shapes=by_argument)
        else:
            config = OnnxConfig()
        with _quickly(), marked_layers(model, repeats), _weights_as_inputs(model), _for_all_sizes(model, axes):
            exported: ExportedModel = OnnxExporter().export(model, inputs, config)  # type: ignore[no-untyped-call]
    graph = exported.program.graph
    _name_axes(graph, axes)
    stamp_layers(graph, repeats)
    spell_recurrences(graph)
    graph.opset_imports.pop(placeholders.DOMAIN, None)
    RemoveUnusedNodesPass()(exported.program)
    for node in graph:
        node.metadata_props.clear()  # the tracer's stacks, which are most of the file
    return exported


def _rehearse(
    model: PreTrainedModel, static: StaticShape | None, single: bool, group: int = 1
) -> tuple[dict[str, Any], Axes, dict[int, Repeat]]:
    """Runs the model on shapes alone. Returns a call that continues a cache, its varying axes, and the repeats."""
    # torch.export freezes an axis of size 0 or 1, and may tie axes of equal size together.
    batch, tokens, past = 1 if single else 2, 2 * group + 1, 3 * group + 1
    if static:
        batch, tokens, past = static.batch, static.tokens, 1

    def call(start: int, end: int) -> dict[str, Any]:
        return {
            interface.IDS: torch.zeros(batch, end - start, dtype=torch.int64),
            interface.MASK: torch.ones(batch, static.context if static else end, dtype=torch.int64),
            interface.POSITIONS: torch.arange(start, end).repeat(batch, 1),
            "cache": cache,
            "use_cache": True,
        }

    def zeros(tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    try:
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True):
            cache = static_cache(model.config, static.context) if static else dynamic_cache(model.config)
            model(**call(0, past))
            before = {name: tensor.shape for name, tensor in get_leaf_tensors(cache).items()}
            primed, largest = (
                _copy_of(cache),
                max((before[n][1] for n in before if ".compression_tails." in n), default=1),
            )
            is_enough = static is not None or largest <= group
            repeats = find_repeats(model, call(past, past + tokens)) if is_enough else {}
    except GuardOnDataDependentSymNode as error:
        raise Untraceable("its Python code branches on the values of tensors, which a trace would freeze") from error
    if not is_enough:  # sparse attention pools its positions, and must be traced on several groups of them
        return _rehearse(model, static, single, largest)
    after, cache = get_leaf_tensors(cache), _map_leaf_tensors(primed, zeros)
    runs_on = any(".conv_states." in name or ".recurrent_states." in name for name in before)
    if static and runs_on and (batch, tokens) != (1, 1):
        raise Untraceable("padding would enter its running state, so --batch and --tokens must be 1")
    axes = _AXES | {interface.PAST + name: _cache_axes(name, before[name], after[name].shape, past) for name in before}
    axes = {
        name: {} if static else {axis: size for axis, size in axes[name].items() if axis or not single} for name in axes
    }
    return call(past, past + tokens), axes, repeats


def _copy_of(cache: Any) -> Any:
    """Another cache with the same tensors."""
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in get_leaf_tensors(cache).values()})


def _cache_axes(name: str, before: torch.Size, after: torch.Size, past: int) -> dict[int, str]:
    grown = (axis for axis, size in enumerate(before) if size != after[axis])
    axes = {axis: "past" if before[axis] == past else f"groups{before[axis]}" for axis in grown}
    return {0: "batch"} | axes if before else {}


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
        optimize(program, **options)

    with mock.patch.object(onnxscript.optimizer, "optimize_ir", optimize_outline):
        yield


@contextmanager
def _for_all_sizes(model: PreTrainedModel, axes: Axes) -> Iterator[None]:
    """Refuses a trace that took a branch for its sample's sizes. ONNX drops such assumptions without a word."""
    export = torch.export.export
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or torch.inf

    def checked_export(*args: Any, **kwargs: Any) -> torch.export.ExportedProgram:
        try:
            program = export(*args, **kwargs)
        except UserError as error:
            if error.error_type is UserErrorType.CONSTRAINT_VIOLATION:
                raise Untraceable("PyTorch's tracer fixes its batch or its length at the sample's") from error
            raise
        values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
        given = [
            values[name] for name in program.graph_signature.user_inputs if isinstance(values.get(name), FakeTensor)
        ]
        meanings = {
            tensor.shape[axis].node._expr: meaning
            for tensor, varying in zip(given, axes.values(), strict=True)
            for axis, meaning in varying.items()
        }
        ids, mask = (kwargs["kwargs"][name] for name in (interface.IDS, interface.MASK))
        traced = (*ids.shape, mask.shape[1] - ids.shape[1])
        for guard in {guard.expr for guard in given[0].fake_mode.shape_env.guards}:
            for more in itertools.product(_MORE_BATCH, _MORE_TOKENS, _MORE_PAST):
                batch, tokens, past = map(operator.add, traced, more)
                sizes = {"batch": batch, "tokens": tokens, "past": past, "positions": past + tokens}
                known = {symbol: sizes[name] for symbol, name in meanings.items() if name in sizes}
                if past + tokens <= longest and guard.xreplace(known) == False:  # noqa: E712 (it is SymPy's)
                    condition = _renamed(str(guard), {str(symbol): name for symbol, name in meanings.items()})
                    raise Untraceable(f"its Python code branches on sizes, and a trace holds only while {condition}")
        unsqueeze_as_real(program.graph)
        program.graph_module.recompile()
        return program

    with mock.patch.object(torch.export, "export", checked_export):
        yield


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
