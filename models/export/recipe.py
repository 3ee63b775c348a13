"""The settings under which transformers' ONNX exporter gives a sound graph of an MoE decoder."""

import re
from typing import Any

import torch
from onnxscript import ir
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel, StaticCache, StaticLayer
from transformers.exporters.base import ExportedModel
from transformers.exporters.configs import OnnxConfig
from transformers.exporters.exporter_onnx import OnnxExporter

from moe_fuse.models.export.options import StaticShape

# torch.export freezes an axis of size 0 or 1, and may tie axes of equal size together.
_TRACED_BATCH, _TRACED_TOKENS, _TRACED_PAST = 2, 3, 4
_AXES = {
    "input_ids": {0: "batch", 1: "tokens"},
    "attention_mask": {0: "batch", 1: "positions"},
    "position_ids": {0: "batch", 1: "tokens"},
}
_CACHE_AXES = {0: "batch", 2: "past"}


def trace(model: PreTrainedModel, static: StaticShape | None = None, ort_fusions: bool = False) -> ExportedModel:
    """One graph for the prompt and for decoding, so that the weights are stored once.

    Only on request does it hold onnxruntime's own operators, which ATC does not know.
    `ort_fusions` fixes the batch at 1: only then does onnxruntime's attention take several tokens after a past.
    """
    if static is None:
        batch = 1 if ort_fusions else _TRACED_BATCH
        inputs = _sample_inputs(model, DynamicCache(), batch, _TRACED_TOKENS, _TRACED_PAST)
        axes = _dynamic_axes(len(inputs["cache"]), fixed={"batch"} if ort_fusions else set())
        config = OnnxConfig(dynamic=True, dynamic_shapes=axes, ort_fusions="cpu" if ort_fusions else None)
    else:
        inputs = _sample_inputs(model, static_cache(model.config, static.context), static.batch, static.tokens, past=1)
        inputs["attention_mask"] = torch.ones(static.batch, static.context, dtype=torch.int64)
        config = OnnxConfig()
    exported = OnnxExporter().export(model, inputs, config)  # type: ignore[no-untyped-call]
    _name_axes(exported.program.graph)
    exported.generation_config = model.generation_config
    return exported


def static_cache(config: PreTrainedConfig, context: int) -> Cache:
    """A cache of `context` positions in every layer, those with a sliding window too."""
    cache = StaticCache(config, context)
    cache.layers = [StaticLayer(context) for _ in cache.layers]
    return cache


@torch.no_grad()
def _sample_inputs(model: PreTrainedModel, cache: Cache, batch: int, tokens: int, past: int) -> dict[str, Any]:
    """A call that continues `past` cached positions.

    Every layer of `cache` keeps all positions. A sliding-window layer counts them in a Python integer, which tracing
    would freeze; here the attention mask alone applies the window.
    """
    model(torch.zeros(batch, past, dtype=torch.int64), cache=cache, use_cache=True)
    return {
        "input_ids": torch.zeros(batch, tokens, dtype=torch.int64),
        "attention_mask": torch.ones(batch, past + tokens, dtype=torch.int64),
        "position_ids": torch.arange(past, past + tokens).repeat(batch, 1),
        "cache": cache,
        "use_cache": True,
    }


def _dynamic_axes(layers: int, fixed: set[str]) -> dict[str, Any]:
    """Batch and length only: heads and widths stay fixed, which makes tracing quicker and the graph smaller."""

    def varying(axes: dict[int, str]) -> dict[int, Any]:
        return {axis: torch.export.Dim.DYNAMIC for axis, name in axes.items() if name not in fixed}

    return {name: varying(axes) for name, axes in _AXES.items()} | {"cache": [varying(_CACHE_AXES)] * (2 * layers)}


def _name_axes(graph: ir.Graph) -> None:
    """Replaces the tracer's symbols, such as `s70`, with names that a caller can use."""
    names = {
        str(value.shape[axis]): name
        for value in graph.inputs
        for axis, name in _AXES.get(str(value.name), _CACHE_AXES).items()
        if value.shape and value.shape.is_dynamic(axis)
    }

    def renamed(size: ir.SymbolicDim) -> str | None:
        return size.value and re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), size.value)

    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(size if isinstance(size, int) else renamed(size) for size in value.shape)
