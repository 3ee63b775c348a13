"""From a fused model to the one that ATC parses."""

import onnx

from moe_fuse.arrays import BFLOAT16, FLOAT16
from moe_fuse.ascend import graphs, names
from moe_fuse.ascend.draft import ATC_DOMAIN, Draft
from moe_fuse.ascend.experts import lower_fused_nodes
from moe_fuse.ascend.opset import NEWEST_OPSET, lower_operators, lower_opset
from moe_fuse.ascend.precision import narrow
from moe_fuse.choices import ChipType
from moe_fuse.files import ModelFile
from moe_fuse.passes.functions import all_nodes, subgraphs

_HALF_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}
_IR_VERSION = 10  # the first with overloads; ATC does not read it


def lower(fused: ModelFile, dtype: ChipType | None = None) -> Draft:
    """No weight is read yet. What ATC cannot take and has no equivalent stays, for the preflight to name."""
    draft = Draft(fused)
    lower_operators(draft)
    types = graphs.infer_types(draft.proto)
    if dtype is not None:
        narrow(draft, types, _HALF_TYPES[dtype])
    lower_fused_nodes(draft, types, min(graphs.opset_of(draft.proto), NEWEST_OPSET))
    for graph in draft.graphs():
        graph.ClearField("value_info")
    graphs.prune(draft.proto.graph)
    lower_opset(draft)
    names.name_nodes(draft.proto.graph)
    names.name_unused_outputs(draft.proto.graph)
    _import_only_used_domains(draft.proto)
    draft.proto.ir_version = _IR_VERSION
    if any(map(subgraphs, draft.proto.graph.node)):
        draft.notes.append(
            f"onnxruntime will not open this file: ATC needs the domain {ATC_DOMAIN} inside If nodes too."
        )
    if dtype == "bf16":
        draft.notes.append("onnxruntime will not open this file: its CPU provider has no bfloat16 MatMul.")
    draft.notes = list(dict.fromkeys(draft.notes))
    return draft


def for_atc(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that spells out the standard domain. onnx.checker refuses that, and onnxruntime does in subgraphs."""
    return graphs.with_domain_renamed(model, "", ATC_DOMAIN)


def _import_only_used_domains(model: onnx.ModelProto) -> None:
    used = {"", *(node.domain for node in all_nodes(model.graph))}
    versions = {entry.domain: entry.version for entry in model.opset_import if entry.domain in used}
    model.ClearField("opset_import")
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
