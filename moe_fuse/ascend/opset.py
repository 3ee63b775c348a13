"""Brings a model's standard nodes down to the operators and the opset that ATC parses."""

import copy
import json
from functools import partial
from importlib import resources
from typing import Any

import onnx
import onnx.inliner
from onnx import NodeProto, defs, version_converter

from moe_fuse.ascend import graphs, names
from moe_fuse.ascend.draft import Draft
from moe_fuse.ascend.equivalents import EQUIVALENTS, Equivalent, Site
from moe_fuse.ascend.plugins import trap_for
from moe_fuse.ascend.rounding import through_float32
from moe_fuse.errors import CheckError
from moe_fuse.operators.builder import Builder
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.functions import all_nodes

NEWEST_OPSET = 18
_SET_ASIDE = "moe_fuse.set_aside"

# The opsets at which CANN's open sources register a plugin for each standard operator.
ATC_OPERATORS: dict[str, list[int]] = json.loads(
    resources.files("moe_fuse.ascend").joinpath("atc_operators.json").read_text()
)


def lower_operators(draft: Draft) -> None:
    """Replaces every node that ATC lacks or misreads and that has an equivalent. The rest are left to the preflight."""
    before = {node.op_type for node in all_nodes(draft.proto.graph)}
    # Types do not pass through a node that onnx does not know, so each round may open the way for the next.
    while _replace_by_equivalents(draft) or _expand_standard_functions(draft):
        pass
    if graphs.opset_of(draft.proto) > NEWEST_OPSET:
        draft.rewrite(partial(_widen_newer_types, graphs.infer_types(draft.proto)))
    graphs.prune(draft.proto.graph)
    if replaced := before - {node.op_type for node in all_nodes(draft.proto.graph)}:
        draft.notes.append(f"Rewrote {', '.join(sorted(replaced))} in operators that ATC has.")


def lower_opset(draft: Draft) -> None:
    opset = graphs.opset_of(draft.proto)
    if opset <= NEWEST_OPSET:
        return
    # The converter passes over other domains, and would stop at these without saying where. The preflight does say.
    for node in all_nodes(draft.proto.graph):
        if not node.domain and node.op_type not in (*ATC_OPERATORS, "Constant"):
            node.domain = _SET_ASIDE
    draft.proto.opset_import.add(domain=_SET_ASIDE, version=1)
    try:
        converted = version_converter.convert_version(draft.proto, NEWEST_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        reason = str(error).rpartition("failed: ")[2].strip().rstrip(".")
        raise CheckError(
            f"cannot lower opset {opset} to {NEWEST_OPSET}, the newest that ATC parses: {reason}; "
            f"export at opset {NEWEST_OPSET}"
        ) from error
    # Only the nodes are taken, since the converter drops functions and metadata.
    graphs.set_nodes(draft.proto.graph, converted.graph.node)
    draft.proto.opset_import.pop()
    graphs.rename_domain(draft.proto, _SET_ASIDE, "")
    for entry in draft.proto.opset_import:
        if not entry.domain:
            entry.version = NEWEST_OPSET
    draft.notes.append(f"Lowered opset {opset} to {NEWEST_OPSET}.")


def _equivalent_of(node: NodeProto) -> Equivalent | None:
    if not node.domain and (trap := trap_for(node)) and callable(trap.way_out):
        return trap.way_out
    return EQUIVALENTS.get((node.domain, node.op_type))


def _replace_by_equivalents(draft: Draft) -> bool:
    nodes = list(all_nodes(draft.proto.graph))
    if not any(map(_equivalent_of, nodes)):
        return False
    used = {name for node in nodes for name in node.input if name}
    used |= {value.name for graph in draft.graphs() for value in graph.output}
    return draft.rewrite(partial(_replace, draft, graphs.infer_types(draft.proto), used))


def _replace(draft: Draft, types: graphs.Types, used: set[str], builder: Builder, node: NodeProto) -> bool:
    if not (equivalent := _equivalent_of(node)):
        return False
    try:
        results = dict(zip(node.output, equivalent(Site(draft, types, builder, node)), strict=False))
    except Declined:
        return False
    outputs = [name for name in node.output if name in used]
    if not all(map(results.get, outputs)):
        return False
    for name in outputs:
        builder.node("Identity", [results[name]], [name])
    return True


def _widen_newer_types(types: graphs.Types, builder: Builder, node: NodeProto) -> bool:
    """Cos and Einsum, among others, took a 16-bit float only after the opset that we lower to."""
    if node.domain or node.op_type not in ATC_OPERATORS or not defs.has(node.op_type, NEWEST_OPSET):
        return False
    constraints = defs.get_schema(node.op_type, NEWEST_OPSET).type_constraints
    allowed = {kind for constraint in constraints for kind in constraint.allowed_type_strs}
    found = {f"tensor({graphs.dtype_of(types, name)})" for name in (*node.input, *node.output)}
    if found.isdisjoint({"tensor(float16)", "tensor(bfloat16)"} - allowed):
        return False
    through_float32(builder, node, types)
    return True


def _is_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _expand_standard_functions(draft: Draft) -> bool:
    """Attention and RotaryEmbedding, among others, are defined by ONNX as functions of older operators."""
    opset = graphs.opset_of(draft.proto)
    kinds = {node.op_type for node in all_nodes(draft.proto.graph) if not node.domain}
    schemas = [defs.get_schema(kind, opset) for kind in kinds - ATC_OPERATORS.keys() if defs.has(kind, opset)]
    wanted = [("", schema.name) for schema in schemas if _is_function(schema)]
    if not wanted:
        return False
    # The inliner looks up the type of every input among the value infos: of an initializer and of an absent one too.
    typed, types = copy.deepcopy(draft.proto), graphs.infer_types(draft.proto) | {"": onnx.TypeProto()}
    for graph in graphs.graphs_in(typed.graph):
        graph.ClearField("value_info")
        inputs = {name for node in graph.node for name in node.input if name in types}
        graph.value_info.extend(onnx.ValueInfoProto(name=name, type=types[name]) for name in inputs)
    try:
        expanded = onnx.inliner.inline_selected_functions(typed, wanted, inline_schema_functions=True)
    except (onnx.checker.ValidationError, RuntimeError):
        return False
    changed = expanded.graph.node != typed.graph.node
    graphs.set_nodes(draft.proto.graph, expanded.graph.node)
    names.name_values(draft.proto.graph)
    names.name_nodes(draft.proto.graph)
    return bool(changed)
