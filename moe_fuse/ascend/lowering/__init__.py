"""From a fused model to the one that ATC parses: graph to graph, with no weight read and no file written."""

import copy
from collections.abc import Collection

import onnx

from moe_fuse.arrays import BFLOAT16, FLOAT16
from moe_fuse.ascend.choices import Kernels
from moe_fuse.ascend.lowering.built_in import lower_to_built_in
from moe_fuse.ascend.lowering.draft import ATC_DOMAIN, Draft, name_nodes
from moe_fuse.ascend.lowering.experts import lower_fused_nodes
from moe_fuse.ascend.lowering.fused_layers import fuse_layers
from moe_fuse.ascend.lowering.precision import narrow
from moe_fuse.ascend.lowering.rewriting import rewrite
from moe_fuse.ascend.lowering.ties import tie_constant_outputs
from moe_fuse.choices import DEFAULT_SOC, ChipType
from moe_fuse.files import ModelFile
from moe_fuse.graph import edit, walk

__all__ = ["ATC_DOMAIN", "IR_VERSION", "Draft", "for_atc", "from_atc", "lower"]

IR_VERSION = 10  # the first with overloads; ATC does not read it
_HALF_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}


def lower(
    fused: ModelFile,
    dtype: ChipType | None = None,
    allowed: Collection[str] = (),
    kernels: Kernels = "own",
    *,
    soc: str = DEFAULT_SOC,
    fused_layers: bool = True,
) -> Draft:
    """What has no equivalent in the vocabulary stays, for the preflight to name."""
    draft = Draft(fused)
    rewrite(draft, allowed)
    half = None if dtype is None else _HALF_TYPES[dtype]
    if fused_layers:
        fuse_layers(draft, soc, half)
    if half is not None:
        narrow(draft, half)
    if kernels == "own":
        lower_fused_nodes(draft)
    else:
        lower_to_built_in(draft, soc)
    edit.prune(draft.proto.graph)
    tie_constant_outputs(draft)
    name_nodes(draft.proto.graph)
    _declare_foreign_outputs(draft)
    used = {"", *(node.domain for node in walk.nodes(draft.proto.graph))}
    edit.remove_where(draft.proto.opset_import, lambda entry: entry.domain not in used)
    draft.proto.ir_version = IR_VERSION
    if any(map(walk.subgraphs, draft.proto.graph.node)):
        draft.notes.append(
            f"onnxruntime will not open this file: ATC needs the domain {ATC_DOMAIN} inside If nodes too."
        )
    if dtype == "bf16":
        draft.notes.append("onnxruntime will not open this file: its CPU provider has no bfloat16 MatMul.")
    draft.notes = list(dict.fromkeys(draft.notes))
    return draft


def for_atc(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that spells out the standard domain. onnx.checker refuses that, and onnxruntime does in subgraphs."""
    return _with_domain(model, "", ATC_DOMAIN)


def from_atc(model: onnx.ModelProto) -> onnx.ModelProto:
    return _with_domain(model, ATC_DOMAIN, "")


def _with_domain(model: onnx.ModelProto, old: str, new: str) -> onnx.ModelProto:
    renamed = copy.deepcopy(model)
    edit.rename_domain(renamed, old, new)
    return renamed


def _declare_foreign_outputs(draft: Draft) -> None:
    """ONNX's inference would otherwise lose every type after an operator that the user allowed."""
    ours = {"", *(function.domain for function in draft.proto.functions)}
    for graph in walk.graphs(draft.proto.graph):
        results = {value.name for value in graph.output}
        for name in (name for node in graph.node if node.domain not in ours for name in node.output):
            if name in draft.types and name not in results:
                graph.value_info.add(name=name, type=draft.types[name])
