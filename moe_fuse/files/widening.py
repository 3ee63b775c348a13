"""Turns a bfloat16 graph into a float32 one, since onnxruntime's CPU provider has almost no bfloat16 kernels."""

import onnx
from onnx import TensorProto, helper, numpy_helper

from moe_fuse.arrays import FLOAT32
from moe_fuse.files import tensors
from moe_fuse.graph import walk
from moe_fuse.operators.definitions import DOMAIN

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "softmax_precision")
_STORED = "{}/bfloat16"


def widen_bfloat16(model: onnx.ModelProto) -> None:
    """Edits `model` in place. The weights of fused nodes stay as they are: their layout goes with their type."""
    nodes = (node for scope in walk.scopes(model) for node in scope.node)
    packed = {name for node in nodes if node.domain == DOMAIN for name in node.input[1:2]}
    for scope in walk.scopes(model):
        values = list(scope.value_info)
        casts = []
        if isinstance(scope, onnx.GraphProto):
            values += [*scope.input, *scope.output]
            for tensor in scope.initializer:
                if tensor.name not in packed and not _widen_tensor(tensor):
                    casts.append(_cast_from_stored(tensor.name))
                    tensor.name = _STORED.format(tensor.name)
            _drop_inputs(scope, {cast.output[0] for cast in casts})
        for value in values:
            if value.name not in packed:
                _widen_type(value.type)
        _widen_nodes(scope, packed)
        for cast in casts:
            scope.node.insert(0, cast)


def _widen_nodes(scope: walk.Scope, packed: set[str]) -> None:
    for position, node in reversed(list(enumerate(scope.node))):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.BFLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.HasField("t") and packed.isdisjoint(node.output) and not _widen_tensor(attribute.t):
                scope.node.insert(position + 1, _cast_from_stored(node.output[0]))
                node.output[0] = _STORED.format(node.output[0])


def _widen_tensor(tensor: TensorProto) -> bool:
    """False for bfloat16 in external data, which needs a Cast in the graph."""
    if tensor.data_type != TensorProto.BFLOAT16:
        return True
    if tensors.is_external(tensor):
        return False
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(FLOAT32), tensor.name))
    return True


def _cast_from_stored(name: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [_STORED.format(name)], [name], to=TensorProto.FLOAT)


def _drop_inputs(graph: onnx.GraphProto, names: set[str]) -> None:
    for value in [value for value in graph.input if value.name in names]:
        graph.input.remove(value)


def _widen_type(kind: onnx.TypeProto) -> None:
    if kind.HasField("sequence_type"):
        _widen_type(kind.sequence_type.elem_type)
    elif kind.HasField("optional_type"):
        _widen_type(kind.optional_type.elem_type)
    elif kind.tensor_type.elem_type == TensorProto.BFLOAT16:
        kind.tensor_type.elem_type = TensorProto.FLOAT
