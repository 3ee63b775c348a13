"""What every later step takes for granted about a model's nodes and names."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, defs

from moe_fuse.errors import MoeFuseError
from moe_fuse.graph import walk

_ADVICE = "the model is damaged, so export or download it again"


def check(model: ModelProto) -> None:
    """Refuses names that are not text, and attributes that are not of their operator's type."""
    _check_text(entry.domain for entry in model.opset_import)
    opset = max((entry.version for entry in model.opset_import if entry.domain in walk.STANDARD_DOMAINS), default=0)
    opset = min(max(opset, 0), defs.onnx_opset_version())
    for scope in walk.scopes(model):
        _check_text(_declared_names(scope))
        for node in scope.node:
            _check_text([node.name, node.op_type, node.domain, *node.input, *node.output])
            for attribute in node.attribute:
                _check_attribute(node, attribute, opset)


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
    if not isinstance(scope, GraphProto):
        return [scope.name, scope.domain, *scope.input, *scope.output]
    values = [*scope.input, *scope.output, *scope.value_info]
    sizes = (dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim)
    return [*(value.name for value in values), *(tensor.name for tensor in scope.initializer), *sizes]


def _check_text(names: Iterable[str | bytes]) -> None:
    for name in names:
        if isinstance(name, bytes):  # how protobuf hands over text that is not UTF-8
            raise MoeFuseError(f"the name {name[:80]!r} is not UTF-8, as ONNX requires; {_ADVICE}")


def _check_attribute(node: NodeProto, attribute: AttributeProto, opset: int) -> None:
    _check_text([attribute.name])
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
