"""What every later step takes for granted about a model's nodes and names."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, defs

from moe_fuse.errors import MoeFuseError
from moe_fuse.graph import walk
from moe_fuse.graph.facts import opset_of
from moe_fuse.operators.definitions import DOMAIN, VERSION, operator_of

_ADVICE = "the model is damaged, so export or download it again"


def check(model: ModelProto) -> None:
    """Refuses names that are not text, and attributes that do not fit their operator."""
    _check_text(entry.domain for entry in model.opset_import)
    _check_text(entry.key for entry in model.metadata_props)
    _check_text(tensor.name for tensor, _ in walk.tensors(model))
    opset = min(max(opset_of(model), 0), defs.onnx_opset_version())
    # onnxruntime's optimiser imports every domain that it knows, at version 1000, whether or not the model uses it.
    is_newer = any(entry.domain == DOMAIN and entry.version > VERSION for entry in model.opset_import)
    if is_newer and any(node.domain == DOMAIN for node in walk.nodes(model)):
        raise MoeFuseError("the model was fused by a newer release of moe-fuse; upgrade moe-fuse")
    for scope in walk.scopes(model):
        _check_text(_declared_names(scope))
        for node in scope.node:
            _check_text([node.name, node.op_type, node.domain, node.overload, *node.input, *node.output])
            for attribute in node.attribute:
                _check_attribute(node, attribute, opset)
            if node.domain == DOMAIN:
                _check_fused(node)


def number_repeated_names(model: ModelProto) -> None:
    """onnxruntime refuses two nodes of one name, and a report could not tell them apart."""
    for scope in walk.scopes(model):
        taken = {node.name for node in scope.node}
        numbers: dict[str, Iterator[int]] = {}
        for node in scope.node:
            if (name := node.name) in numbers:
                node.name = next(new for number in numbers[name] if (new := f"{name}#{number}") not in taken)
            elif name:
                numbers[name] = itertools.count(2)


def _declared_names(scope: walk.Scope) -> list[str]:
    values = list(scope.value_info)
    if isinstance(scope, GraphProto):
        names = [scope.name]
        values += [*scope.input, *scope.output]
    else:
        names = [scope.name, scope.domain, scope.overload, *scope.input, *scope.output, *scope.attribute]
        names += [*(entry.domain for entry in scope.opset_import), *(default.name for default in scope.attribute_proto)]
    sizes = (dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim)
    return [*names, *(value.name for value in values), *sizes]


def _check_fused(node: NodeProto) -> None:
    operator = operator_of(node)
    try:
        sound = operator and operator.from_node(node) and node.input and len(node.output) <= len(operator.outputs)
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise MoeFuseError(f"node {node.name or node.op_type!r} is not a valid operator of {DOMAIN}; {_ADVICE}")


def _check_text(names: Iterable[str | bytes]) -> None:
    for name in names:
        if isinstance(name, bytes):  # how protobuf hands over text that is not UTF-8
            raise MoeFuseError(f"the name {name[:80]!r} is not UTF-8, as ONNX requires; {_ADVICE}")


def _check_attribute(node: NodeProto, attribute: AttributeProto, opset: int) -> None:
    _check_text([attribute.name, attribute.ref_attr_name])
    types = _attribute_types(node.op_type, opset) if node.domain in walk.STANDARD_DOMAINS else {}
    lacks_tensor = attribute.type == AttributeProto.TENSOR and not (attribute.HasField("t") or attribute.ref_attr_name)
    if lacks_tensor or types.get(attribute.name, attribute.type) != attribute.type:
        raise MoeFuseError(
            f"attribute {attribute.name!r} of node {node.name or node.op_type!r} has the wrong type; {_ADVICE}"
        )


@functools.cache
def _attribute_types(operator: str, opset: int) -> dict[str, int]:
    attributes = defs.get_schema(operator, opset).attributes if defs.has(operator, opset) else {}
    return {name: int(entry.type) for name, entry in attributes.items()}  # type: ignore[call-overload]
