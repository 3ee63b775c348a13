"""Changes the structure of a graph in place."""

from collections.abc import Callable, Iterable, MutableSequence, Sequence
from typing import TypeVar

import onnx
from onnx import GraphProto, ModelProto, NodeProto

from moe_fuse.graph import walk

_Item = TypeVar("_Item")


def remove_where(items: MutableSequence[_Item], unwanted: Callable[[_Item], bool]) -> None:
    """Deletes from a repeated field without copying what stays, which may be weights."""
    for position in reversed(range(len(items))):
        if unwanted(items[position]):
            del items[position]


def set_nodes(scope: walk.Scope, nodes: Iterable[NodeProto]) -> None:
    """`nodes` may include the scope's own, which are copied: references to them go stale."""
    replacement = GraphProto(node=list(nodes))
    scope.ClearField("node")
    scope.node.extend(replacement.node)


def rename_domain(model: ModelProto, old: str, new: str) -> None:
    """In the graph and its subgraphs. Functions have imports of their own."""
    holders: list[NodeProto | onnx.OperatorSetIdProto] = [*walk.nodes(model.graph), *model.opset_import]
    for holder in holders:
        if holder.domain == old:
            holder.domain = new


def prune(graph: GraphProto) -> None:
    """Keeps only the nodes and initializers that the outputs need, with every node after those that it reads."""
    for node in graph.node:
        for subgraph in walk.subgraphs(node):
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
                pending += ((source, False) for source in reversed(walk.reads(graph.node[producers[name]])))
    set_nodes(graph, (graph.node[position] for position in ordered))
    remove_where(graph.initializer, lambda tensor: tensor.name not in needed)


def drop_uncalled_functions(model: ModelProto, domain: str | None = None) -> None:
    """Those of `domain`, or of any."""
    called = set(map(walk.function_key, walk.called_functions(model, model.graph)))
    remove_where(model.functions, lambda f: domain in (None, f.domain) and walk.function_key(f) not in called)


def replace_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    """Adds `nodes` in place of those that write any of the same names, and drops what is then unused."""
    written = {name for node in nodes for name in node.output if name}
    set_nodes(graph, [*(node for node in graph.node if written.isdisjoint(node.output)), *nodes])
    prune(graph)
    live = {name for node in graph.node for name in (*node.input, *node.output)}
    remove_where(graph.value_info, lambda value: value.name not in live)
