"""Looks inside calls of model-local functions, where some exporters put a block or its parts."""

from dataclasses import dataclass

import onnx

from moe_fuse.graph import walk
from moe_fuse.graph.facts import opset_of
from moe_fuse.graph.names import rename_values
from moe_fuse.operators.definitions import DOMAIN


@dataclass(frozen=True)
class Expansion:
    """The nodes that one call stands for. They keep their positions in the function."""

    nodes: list[onnx.NodeProto]
    local_names: dict[str, str]  # what the function calls each value that got a new name


def expandable_functions(model: onnx.ModelProto) -> dict[tuple[str, str, str], onnx.FunctionProto]:
    """Those whose nodes mean the same in the model's own opset."""
    opset = opset_of(model)

    def fits(function: onnx.FunctionProto) -> bool:
        own = next((entry.version for entry in function.opset_import if entry.domain in walk.STANDARD_DOMAINS), opset)
        standard = {node.op_type for node in walk.nodes(function) if node.domain in walk.STANDARD_DOMAINS}
        return own == opset or all(_version_of(op, own) == _version_of(op, opset) for op in standard)

    return {walk.function_key(f): f for f in model.functions if f.domain != DOMAIN and fits(f)}


def expand(call: onnx.NodeProto, function: onnx.FunctionProto, prefix: str) -> Expansion:
    """One level only: calls in the function stay calls."""
    body = onnx.GraphProto(node=function.node)
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    for node in walk.nodes(body):
        _bind_attributes(node, given)
        node.name = prefix + (node.name or node.op_type)

    names = {name: prefix + name for node in walk.nodes(body) for name in node.output if name}
    names |= dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    passed_on = []
    for inner, outer in zip(function.output, call.output, strict=False):
        if outer and names.get(inner) == prefix + inner:
            names[inner] = outer
        elif outer:
            passed_on.append((inner, outer))
    rename_values(body, names)
    body.node.extend(onnx.helper.make_node("Identity", [names.get(inner, inner)], [o]) for inner, o in passed_on)
    return Expansion(list(body.node), {new: old for old, new in names.items() if old not in function.input})


def _bind_attributes(node: onnx.NodeProto, given: dict[str, onnx.AttributeProto]) -> None:
    """A reference to an attribute with neither a value nor a default leaves the node at its own default."""
    for position in reversed(range(len(node.attribute))):
        attribute = node.attribute[position]
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[position]


def _version_of(op: str, opset: int) -> int | None:
    return onnx.defs.get_schema(op, opset).since_version if onnx.defs.has(op, opset) else None
