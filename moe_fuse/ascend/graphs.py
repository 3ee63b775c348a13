"""Reads and tidies the structure of a graph."""

import copy
import itertools
from collections.abc import Iterable, Iterator

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper

from moe_fuse.arrays import DType
from moe_fuse.passes.functions import all_nodes, subgraphs

Types = dict[str, onnx.TypeProto]


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, then its subgraphs. The caller may edit one before taking the next."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from graphs_in(subgraph)


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and every name that is read inside its subgraphs."""
    inner = (name for graph in subgraphs(node) for child in graph.node for name in reads(child))
    return [name for name in itertools.chain(node.input, inner) if name]


def fed_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """ATC takes an input with an initializer for a constant."""
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]


def attributes_of(node: NodeProto) -> dict[str, object]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """`nodes` may include the graph's own, which are copied: references to them go stale."""
    replacement = GraphProto(node=list(nodes))
    graph.ClearField("node")
    graph.MergeFrom(replacement)


def opset_of(model: ModelProto) -> int:
    return next(int(entry.version) for entry in model.opset_import if not entry.domain)


def rename_domain(model: ModelProto, old: str, new: str) -> None:
    """In the graph and its subgraphs. Functions have imports of their own."""
    holders: list[NodeProto | onnx.OperatorSetIdProto] = [*all_nodes(model.graph), *model.opset_import]
    for holder in holders:
        if holder.domain == old:
            holder.domain = new


def with_domain_renamed(model: ModelProto, old: str, new: str) -> ModelProto:
    renamed = copy.deepcopy(model)
    rename_domain(renamed, old, new)
    return renamed


def infer_types(model: ModelProto) -> Types:
    """The type of every value for which one is declared or follows. Names must be unique across subgraphs."""
    model = copy.deepcopy(model)
    # Inference stops at an output without a type, and fails on a constant whose declared shape is wrong.
    constants = {tensor.name for tensor in model.graph.initializer}
    declared = [*model.graph.value_info, *model.graph.output]
    model.graph.ClearField("output")
    model.graph.ClearField("value_info")
    model.graph.value_info.extend(v for v in declared if v.type.WhichOneof("value") and v.name not in constants)
    types: Types = {}
    for graph in graphs_in(onnx.shape_inference.infer_shapes(model).graph):
        types |= {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}
        types |= {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    return types


def dtype_of(types: Types, name: str) -> DType | None:
    """None unless `name` is a tensor of a known type."""
    kind = types[name].tensor_type.elem_type if name in types else 0
    return helper.tensor_dtype_to_np_dtype(kind) if kind else None


def shape_of(types: Types, name: str) -> list[int | None] | None:
    if name not in types or not types[name].tensor_type.HasField("shape"):
        return None
    return [axis.dim_value if axis.HasField("dim_value") else None for axis in types[name].tensor_type.shape.dim]


def prune(graph: GraphProto) -> None:
    """Keeps only the nodes and initializers that the outputs need, with every node after those that it reads."""
    for node in graph.node:
        for subgraph in subgraphs(node):
            prune(subgraph)
    producers = {name: position for position, node in enumerate(graph.node) for name in node.output}
    needed: set[str] = set()
    ordered: dict[int, None] = {}
    pending = [(value.name, False) for value in reversed(graph.output)]
    while pending:
        name, inputs_done = pending.pop()
        if inputs_done:
            ordered.setdefault(producers[name])
        elif name not in needed:
            needed.add(name)
            if name in producers:
                pending.append((name, True))
                pending += ((source, False) for source in reversed(reads(graph.node[producers[name]])))
    set_nodes(graph, (graph.node[position] for position in ordered))
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in needed:
            del graph.initializer[position]
