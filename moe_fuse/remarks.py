"""What a user should hear about a rewritten model as a whole."""

from collections import Counter
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper
from rich.filesize import decimal

from moe_fuse.arrays import BFLOAT16
from moe_fuse.files import tensors
from moe_fuse.graph import walk
from moe_fuse.graph.facts import dtype_of, infer_types
from moe_fuse.operators.definitions import DOMAIN, operator_of, split_name

_NOTABLE_GROWTH = 1.05
_NOTABLE_BYTES = 256  # below this a tensor is a shape or a few literals
# The CPU provider moves bfloat16 about, but computes nothing in it.
_MOVES = {"Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Size", "Slice"}
_MOVES |= {"Split", "Squeeze", "Transpose", "Unsqueeze"}


class Stored(NamedTuple):
    name: str
    data_type: int
    size: int


def stored_weights(model: onnx.ModelProto) -> Counter[Stored]:
    """Tensors that share their bytes count once."""
    places = {
        tensors.extent_of(tensor) if tensors.is_external(tensor) else number: tensor
        for number, (tensor, _) in enumerate(walk.tensors(model))
    }
    stored = (Stored(tensor.name, tensor.data_type, tensors.byte_size(tensor)) for tensor in places.values())
    return Counter(weight for weight in stored if weight.size >= _NOTABLE_BYTES)


def notes_on(model: onnx.ModelProto, earlier: Counter[Stored]) -> list[str]:
    """`earlier` is what `stored_weights` gave before the model was rewritten."""
    return [*_growth(earlier, stored_weights(model)), *_without_kernels(model)]


def _growth(before: Counter[Stored], after: Counter[Stored]) -> list[str]:
    (old, old_types), (new, new_types) = _total(before - after), _total(after - before)
    if new <= _NOTABLE_GROWTH * old:
        return []
    if not old:
        return [f"the weights grew by {decimal(new)} ({new_types}): the originals are computed, or are still read"]
    cause = "they are widened" if old_types != new_types else "they are padded, or were shared or computed"
    sizes = f"from {decimal(old)} ({old_types}) to {decimal(new)} ({new_types})"
    return [f"the rewritten weights grew {new / old:.2f} times, {sizes}: {cause}"]


def _total(weights: Counter[Stored]) -> tuple[int, str]:
    """Their bytes, and the types that hold a tenth or more of them."""
    sizes: Counter[str] = Counter()
    for weight in weights.elements():
        sizes[helper.tensor_dtype_to_np_dtype(weight.data_type).name] += weight.size
    return sizes.total(), ", ".join(name for name, size in sizes.most_common() if 10 * size >= sizes.total())


def _without_kernels(model: onnx.ModelProto) -> list[str]:
    beyond = Counter(
        operator
        for node in walk.nodes(model)
        if (operator := operator_of(node)) and split_name(node.op_type)[1] > operator.names
    )
    return [
        f"{count} {operator.__name__} nodes run their slower function bodies even with the kernels loaded: "
        f"the library serves {operator.names} kinds of them in one model"
        for operator, count in beyond.items()
    ]


def computes_in_bfloat16(model: onnx.ModelProto) -> bool:
    """Such a model cannot be loaded by onnxruntime's CPU provider. Weights that are only stored so do not count."""
    nodes = list(walk.nodes(model.graph))
    stored = {name for node in nodes if node.domain == DOMAIN for name in node.input[1:]}
    kinds = {tensor.data_type for tensor, _ in walk.tensors(model.graph) if tensor.name not in stored}
    kinds |= {value.type.tensor_type.elem_type for value in model.graph.input}
    kinds |= {attribute.i for node in nodes for attribute in node.attribute if attribute.name == "to"}
    if TensorProto.BFLOAT16 not in kinds:
        return False
    types = infer_types(model)
    computing = (node for node in nodes if node.domain != DOMAIN and node.op_type not in _MOVES)
    return any(dtype_of(types, name) == BFLOAT16 for node in computing for name in node.input)
