"""Gives an exported language model a cache of fixed size, so that only the number of tokens varies between calls.

The cache holds the latest positions at its end, and moves up with each call. What lies before the first token is
masked, as padding on the left is. The graph works that mask out from the positions. A hybrid model's running state
has a fixed size already, and the graph clears it for a call that starts at position 0.
"""

import copy
import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moe_fuse.arrays import DType
from moe_fuse.generating import interface
from moe_fuse.graph import edit, facts, names, walk
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import CachedAttention, operator_of

_END = int(np.iinfo(np.int64).max)
_POSITIONS_AXIS = 2


@dataclass(frozen=True)
class Decoding:
    """The model's other inputs are `input_ids` and `position_ids`, and its logits are the last token's."""

    context: int
    steps: list[int]  # the numbers of tokens that a call may have
    caches: dict[str, str]  # each input, and the output that replaces it


def has_growing_cache(model: onnx.ModelProto) -> bool:
    """Whether `with_fixed_cache` takes the model."""
    return cache_obstacle(model) is None


def cache_obstacle(model: onnx.ModelProto) -> str | None:
    types = {value.name: value.type for value in facts.fed_inputs(model.graph)}
    shapes = {name: facts.shape_of(types, name) or [] for name in types if name.startswith(interface.PAST)}
    results = {interface.LOGITS, *map(interface.present_of, shapes)}
    if any(operator_of(node) is CachedAttention for node in walk.nodes(model.graph)):
        return "its attention is for the CPU; export without --for cpu"
    if not any(map(_grows, shapes.values())):
        return "it has no cache that grows; export without --context"
    if types.keys() - shapes.keys() != {interface.IDS, interface.MASK, interface.POSITIONS}:
        return f"beside the cache, its inputs are not {interface.IDS}, {interface.MASK} and {interface.POSITIONS}"
    if missing := results - {value.name for value in model.graph.output}:
        return f"it has no output {min(missing)!r}"
    if others := [name for name, shape in shapes.items() if not _grows(shape) and None in shape[1:]]:
        return f"{others[0]!r} grows, and only keys and values can be given a fixed size"
    return None


def _grows(shape: list[int | None]) -> bool:
    return [size is None for size in shape[1:]] == [False, True, False]


def with_fixed_cache(
    model: onnx.ModelProto, context: int, steps: list[int], half: DType
) -> tuple[onnx.ModelProto, Decoding]:
    """Float32 keys and values are stored as `half`. Caches are flat: ACL takes at most 128 axes over all inputs."""
    model = copy.deepcopy(model)
    graph, types = model.graph, {value.name: copy.copy(value.type) for value in model.graph.input}
    caches = {name: interface.present_of(name) for name in types if name.startswith(interface.PAST)}
    builder = Builder(facts.opset_of(model), next(names.free_prefixes(model, "moe_fuse.cache")))
    inner = {name: builder.name("inner") for name in (*caches, *caches.values(), interface.LOGITS)}
    names.rename_values(graph, inner)
    for field in ("input", "output", "value_info"):
        graph.ClearField(field)
    for name in (interface.IDS, interface.POSITIONS):
        graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [1, "tokens"]))
    _add_mask(builder, context)
    goes_on = builder.op("Greater", builder.op("Gather", builder.op("Reshape", interface.POSITIONS, [-1]), 0), 0)
    last = builder.op("Slice", inner[interface.LOGITS], [-1], [_END], [1])
    builder.node("Cast", [last], [interface.LOGITS], to=onnx.TensorProto.FLOAT)
    graph.output.append(helper.make_tensor_value_info(interface.LOGITS, onnx.TensorProto.FLOAT, [1, 1, None]))
    shapes = {}
    for past, present in caches.items():
        declared, own = facts.shape_of(types, past) or [], types[past].tensor_type.elem_type
        shape = shapes[inner[past]] = [size or (context if axis else 1) for axis, size in enumerate(declared)]
        if _grows(declared):
            stored = helper.np_dtype_to_tensor_dtype(half) if own == onnx.TensorProto.FLOAT else own
            kept = builder.op("Cast", past, to=own)
            latest = builder.op("Slice", inner[present], [-context], [_END], [_POSITIONS_AXIS])
        else:
            stored, latest = own, inner[present]
            kept = builder.op("Where", goes_on, past, builder.op("Cast", 0.0, to=own))
        builder.node("Reshape", [kept, np.array(shape, np.int64)], [inner[past]])
        builder.node("Cast", [builder.op("Reshape", latest, [-1])], [present], to=stored)
        graph.input.append(helper.make_tensor_value_info(past, stored, [math.prod(shape)]))
        graph.output.append(helper.make_tensor_value_info(present, stored, [math.prod(shape)]))
    _fix_sizes(graph, shapes)
    graph.node.extend(builder.nodes)
    edit.prune(graph)
    return model, Decoding(context, steps, caches)


def _add_mask(builder: Builder, context: int) -> None:
    positions = builder.op("Reshape", interface.POSITIONS, [-1])
    places = builder.op("Range", -context, builder.op("Size", positions), 1)
    seen = builder.op("Greater", builder.op("Add", places, builder.op("Gather", positions, 0)), -1)
    builder.node("Reshape", [builder.cast(seen, np.dtype(np.int64)), [1, -1]], [interface.MASK])


def _fix_sizes(graph: onnx.GraphProto, shapes: dict[str, list[int]]) -> None:
    """Later layers measure the first one's cache, which may be on another device. Only the last token gets logits."""
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] in shapes:
            given = facts.attributes_of(node)
            sizes = np.array(shapes[node.input[0]][given.get("start") : given.get("end")], np.int64)
            node.CopyFrom(
                helper.make_node("Constant", [], node.output, node.name, value=numpy_helper.from_array(sizes))
            )
    for tensor in graph.initializer:
        if tensor.name == interface.FIRST_LOGIT:
            tensor.CopyFrom(numpy_helper.from_array(np.array([-1], np.int64), tensor.name))
