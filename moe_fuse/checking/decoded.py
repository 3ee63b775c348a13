"""Spells stored narrow floats as float32, from the definitions of their types, for a runtime or opset that lacks them.

The tensor keeps its bytes, wherever they lie, and nodes look up what each byte stands for.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.files import tensors
from moe_fuse.graph import edit, facts, names, walk
from moe_fuse.operators.builder import Builder


def _signed_floats(exponent_bits: int, fraction_bits: int) -> Array:
    exponents, fractions = np.divmod(np.arange(2 ** (exponent_bits + fraction_bits)), 2**fraction_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = ((exponents > 0) + fractions / 2**fraction_bits) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(FLOAT32)


E2M1 = _signed_floats(2, 1)
_BYTES = np.arange(256)
_MEANINGS: dict[int, Array] = {
    TensorProto.FLOAT4E2M1: np.stack([E2M1[_BYTES % 16], E2M1[_BYTES // 16]], 1),
    TensorProto.FLOAT8E4M3FN: np.where(_BYTES % 128 == 127, np.nan, _signed_floats(4, 3)).astype(FLOAT32),
    TensorProto.FLOAT8E8M0: np.where(_BYTES == 255, np.nan, 2.0 ** (_BYTES - 127)).astype(FLOAT32),
}


def stored_types(model: onnx.ModelProto) -> dict[str, int]:
    """Of the constants that `decode` can take."""
    return {name: tensor.data_type for scope in walk.scopes(model) for name, tensor in _narrow_constants(scope)}


def _narrow_constants(scope: walk.Scope) -> Iterator[tuple[str, TensorProto]]:
    found = [(tensor.name, tensor) for tensor in getattr(scope, "initializer", ())]
    found += [(n.output[0], a.t) for n in scope.node if n.op_type == "Constant" for a in n.attribute if n.output]
    return ((name, tensor) for name, tensor in found if tensor.data_type in _MEANINGS)


def decode(model: onnx.ModelProto, wanted: Collection[str]) -> None:
    """Edits `model` in place: the `wanted` constants become float32, and so does what is rearranged from them."""
    prefixes, kinds = names.free_prefixes(model, "decoded"), set()
    for scope in reversed(list(walk.scopes(model))):
        found = {name: tensor for name, tensor in _narrow_constants(scope) if name in wanted}
        builder = Builder(facts.opset_of(model), next(prefixes))
        for name, tensor in found.items():
            kinds.add(tensor.data_type)
            bytes_ = builder.cast(builder.op("Constant", value=_as_bytes(tensor)), np.dtype(np.int32))
            values = builder.op("Reshape", builder.op("Gather", _MEANINGS[tensor.data_type], bytes_), [-1])
            if tensor.data_type == TensorProto.FLOAT4E2M1 and math.prod(tensor.dims) % 2:
                values = builder.op("Slice", values, [0], [-1])
            builder.node("Reshape", [values, np.array(tensor.dims, np.int64)], [name])
        if found:
            edit.set_nodes(
                scope, [*builder.nodes, *(node for node in scope.node if found.keys().isdisjoint(node.output))]
            )
            for role in ("initializer", "input") if isinstance(scope, onnx.GraphProto) else ():
                edit.remove_where(getattr(scope, role), lambda item: item.name in found)  # noqa: B023
    for scope in walk.scopes(model):
        edit.remove_where(scope.value_info, lambda value: value.type.tensor_type.elem_type in kinds)


def _as_bytes(tensor: TensorProto) -> TensorProto:
    if not tensors.is_external(tensor):
        return numpy_helper.from_array(tensors.inline_bytes(tensor))
    bytes_ = TensorProto(data_type=TensorProto.UINT8, dims=[tensors.byte_size(tensor)])
    tensors.set_extent(bytes_, tensors.extent_of(tensor))
    return bytes_
