"""Describes a `Block` and its replacements to `checking.block`."""

import dataclasses
import math
from pathlib import Path

import onnx

from moe_fuse.checking import block as checking
from moe_fuse.checking.subject import Candidate, Cut, Slot, Veto
from moe_fuse.checking.subject import Verdict as Verdict
from moe_fuse.files import ModelFile
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Graph
from moe_fuse.passes.rewrite import Replacement


def verify(source: ModelFile, graph: Graph, exact: Replacement, lossy: Replacement | None, folder: Path) -> Verdict:
    """Raises `Declined` if the original disagrees."""
    block = exact.block

    def inputs(tokens: int) -> dict[str, Slot]:
        fitting = [s for s in block.samples if math.prod(s[block.tokens].shape[:-1]) <= tokens] or block.samples[:1]
        return {name: Slot(outline.shape, outline.dtype) for name, outline in fitting[-1].items()}

    cut = Cut(block.output, inputs, len(block.experts), block.router.k, (block.tokens,), {block.logits: -1})
    cut = dataclasses.replace(cut, has_16_bit_steps=block.has_16_bit_steps, keeps_ties=False)
    flat = dataclasses.replace(source, proto=_flat(graph, exact))
    try:
        verdict = checking.check(flat, cut, _candidate(exact), _candidate(lossy) if lossy else None, folder)
    except Veto as veto:
        raise Declined(str(veto)) from veto
    return dataclasses.replace(verdict, notes=()) if block.notes else verdict


def _flat(graph: Graph, replacement: Replacement) -> onnx.ModelProto:
    """The block in one graph, under the pass's names."""
    block, model = replacement.block, graph.model
    scope = graph.producers[block.output].scope
    wanted = [block.output, *(name for node in replacement.builder.nodes for name in node.input)]
    inner = [name for name in wanted if name not in block.samples[0]]
    nodes = graph.ancestors(inner, lambda node: [name for name in node.reads if name not in block.samples[0]])
    read = {*wanted, *(name for node in nodes for name in node.reads)}
    stored = [tensor for outer in graph.scopes[: scope + 1] for tensor in outer.initializer if tensor.name in read]
    flat = onnx.GraphProto(node=[node.proto for node in nodes if node.scope <= scope], initializer=stored)
    return onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions, graph=flat
    )


def _candidate(replacement: Replacement) -> Candidate:
    builder = replacement.builder
    offsets = next(node.output[-1] for node in builder.nodes if node.name == replacement.router_node)
    lossy = [storage for storage in replacement.storages if storage.lossy]
    losses = ("int8" if s.keeps_codes else f"int{s.op.bits}" if s.op.bits else s.dtype.name for s in lossy)
    functions = list(builder.functions.values())
    return Candidate(builder.nodes, functions, replacement.tensors, builder.opset, offsets, tuple(losses))
