"""Replaces the attention of every layer with CachedAttention, which can write its cache in place."""

import json

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.for_cpu.attention import Attention, AttentionReader
from moe_fuse.for_cpu.sizes import Unproven
from moe_fuse.generating import interface
from moe_fuse.graph import edit
from moe_fuse.graph.facts import attributes_of, opset_of
from moe_fuse.graph.index import Index, ReadTensor, is_standard
from moe_fuse.graph.names import free_prefixes
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, CachedAttention, operator_of

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_OLDEST_OPSET = 18  # from here on, every operator that is read takes its axes as an input


def is_in_place(model: ModelProto) -> bool:
    return any(entry.key == interface.IN_PLACE for entry in model.metadata_props)


def put_cache_in_place(model: ModelProto, read: ReadTensor) -> None:
    """For all layers or, raising `Unproven`, for none: the graph learns the length of the past in one way."""
    graph = GraphProto()
    graph.CopyFrom(model.graph)
    reader = AttentionReader(Index(graph, read))
    caches = [value for value in graph.input if interface.holds_positions(value.name)]
    if opset_of(model) < _OLDEST_OPSET or any(v.type.tensor_type.elem_type != TensorProto.FLOAT for v in caches):
        raise Unproven(f"it needs a float32 export of opset {_OLDEST_OPSET} or later")
    layers = _read_layers(reader, [value.name for value in caches])

    rewriter = _Rewriter(reader, Builder(opset_of(model), next(free_prefixes(model, f"{DOMAIN}.attention"))))
    for layer in layers:
        rewriter.attend(layer)
    for node in graph.node:
        if is_standard(node, "Shape") and interface.holds_positions(node.input[0]):
            rewriter.measure_past(node)
    edit.replace_nodes(graph, rewriter.builder.nodes)
    _require_no_other_reader(Index(graph, read), [value.name for value in caches])

    for value in (*graph.input, *graph.output):
        if interface.holds_positions(value.name):
            axis = value.type.tensor_type.shape.dim[2]
            axis.dim_param = "room" if value.name.startswith(interface.PAST) else "max(room, positions)"
    model.graph.CopyFrom(graph)
    bodies.attach(model, rewriter.builder.functions.values())
    windows = {name: layer.window for layer in layers for name in (layer.past_keys, layer.past_values)}
    model.metadata_props.add(key=interface.IN_PLACE, value=json.dumps(windows))


def set_cache_type(model: ModelProto, dtype: DType) -> None:
    """Of a cache that is in place."""
    builder = Builder(opset_of(model), "")
    for node in model.graph.node:
        if operator_of(node) is CachedAttention:
            inputs = dict(zip(CachedAttention.inputs, node.input, strict=False))
            bodies.call(builder, CachedAttention.from_node(node), **_typed(inputs, dtype))
            node.op_type, node.overload = builder.nodes[-1].op_type, builder.nodes[-1].overload
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if interface.holds_positions(value.name):
            value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
    edit.drop_uncalled_functions(model, DOMAIN)
    bodies.attach(model, builder.functions.values())


def _typed(inputs: dict[str, str], cache: DType) -> dict[str, tuple[str, DType]]:
    types = {"past_keys": cache, "past_values": cache, "visible": np.dtype(np.bool_)}
    return {slot: (name, types.get(slot, FLOAT32)) for slot, name in inputs.items() if name}


def _read_layers(reader: AttentionReader, caches: list[str]) -> list[Attention]:
    layers, failures = [], []
    for node in reader.index.graph.node:
        if is_standard(node, "Softmax"):
            try:
                layers.append(reader.read(node))
            except Unproven as failure:  # a router that was not fused has a Softmax too
                failures.append(failure)
    if sorted(name for layer in layers for name in (layer.past_keys, layer.past_values)) != sorted(caches):
        raise failures[0] if failures else Unproven("the layers do not each have one Softmax and a cache of their own")
    return layers


def _require_no_other_reader(index: Index, caches: list[str]) -> None:
    """Anything else would take the spare room for positions."""
    for past in caches:
        own = index.producers[interface.present_of(past)]
        for node in (*index.readers[past], *index.readers[interface.present_of(past)]):
            if node.output != own.output:
                raise Unproven(f"the {node.op_type} that makes {node.output[0]} reads the cache too")


class _Rewriter:
    """A new node that writes an old name replaces the node that wrote it."""

    def __init__(self, reader: AttentionReader, builder: Builder) -> None:
        self.reader, self.index, self.builder = reader, reader.index, builder
        self._widened: dict[str, str] = {}
        ids, mask = (builder.op("Shape", name) for name in (interface.IDS, interface.MASK))
        self._batch = builder.op("Gather", ids, [0])
        self._past = builder.op("Gather", builder.op("Sub", mask, ids), [1])

    def attend(self, layer: Attention) -> None:
        inputs = {slot: self._tokens_first(getattr(layer, slot)) for slot in ("query", "key", "value")}
        inputs |= {"past_keys": layer.past_keys, "past_values": layer.past_values, "visible": layer.visible}
        if rotation := layer.rotation:
            inputs |= {slot: self._angles(getattr(rotation, slot), rotation.halved) for slot in ("cos", "sin")}
        if layer.sinks is not None:
            inputs["sinks"] = self.builder.constant(layer.sinks)
        op = CachedAttention(float(np.float32(layer.scale)), layer.window)
        y, _, _ = bodies.call(self.builder, op, **_typed(inputs, FLOAT32))
        node, readers = self.builder.nodes[-1], self.index.readers[layer.output]
        node.output[1:] = map(interface.present_of, (layer.past_keys, layer.past_values))
        if len(readers) == 1 and _swaps(readers[0]) and layer.output not in self.index.outputs:
            node.output[0] = readers[0].output[0]
        else:
            self.builder.node("Transpose", [y], [layer.output], perm=_SWAP_HEADS_AND_TOKENS)

    def measure_past(self, shape: NodeProto) -> None:
        """A cache may now be longer than the past, so the length comes from the mask."""
        _, heads, _, width = self.reader.inputs[shape.input[0]]
        options = attributes_of(shape)
        sizes = [self._batch, [heads], self._past, [width]][options.get("start") : options.get("end")]
        self.builder.node("Concat", sizes, shape.output, axis=0)

    def _tokens_first(self, name: str) -> str:
        node = self.index.producers.get(name)
        if node is not None and _swaps(node):
            return node.input[0]
        return self.builder.op("Transpose", name, perm=_SWAP_HEADS_AND_TOKENS)

    def _angles(self, unsqueezed: str, halved: bool) -> str:
        name = self.index.producers[unsqueezed].input[0]
        if halved and name not in self._widened:
            self._widened[name] = self.builder.op("Concat", name, name, axis=-1)
        return self._widened[name] if halved else name


def _swaps(node: NodeProto) -> bool:
    return is_standard(node, "Transpose") and attributes_of(node).get("perm") == _SWAP_HEADS_AND_TOKENS
