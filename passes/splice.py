"""Puts replacements into the model, and takes out the nodes and weights that nothing needs any more."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx

from moe_fuse.graph.edit import remove_where
from moe_fuse.graph.walk import called_functions, function_key
from moe_fuse.operators import bodies
from moe_fuse.passes.graph import Graph, Node
from moe_fuse.passes.rewrite import Replacement


def splice(graph: Graph, replacements: Sequence[Replacement]) -> None:
    """Edits `graph.model`, after which `graph` is out of date."""
    model = graph.model
    was_called = {function_key(function) for function in called_functions(model, model.graph)}
    _exchange_nodes(graph, replacements)
    for replacement in replacements:
        model.graph.initializer.extend(replacement.tensors)
    bodies.attach(model, (f for replacement in replacements for f in replacement.builder.functions.values()))
    _tidy(Graph(model, expand_calls=False))
    called = {function_key(function) for function in called_functions(model, model.graph)}
    remove_where(model.functions, lambda function: function_key(function) in was_called - called)


def _without_constants(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Moves the values of Constant nodes among the model's initializers."""
    for node in nodes:
        if node.op_type == "Constant":
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
    return [node for node in nodes if node.op_type != "Constant"]


def _exchange_nodes(graph: Graph, replacements: Sequence[Replacement]) -> None:
    new = {graph.producers[r.part.output]: _without_constants(graph.model, r.builder.nodes) for r in replacements}
    written = {name for nodes in new.values() for node in nodes for name in node.output}
    read = {name for nodes in new.values() for node in nodes for name in node.input}
    alive = set(graph.ancestors((read | {*graph.outputs}) - written, lambda node: {*node.reads} - written))
    # A function call is opened only if a block lies in it or needs one of its inner values.
    opened = {id(node.call) for node in graph.nodes if node not in alive}
    opened |= {id(n.call) for name in read if (n := graph.producers.get(name)) and n.call and name not in n.call.output}

    contents: dict[int, dict[int, onnx.NodeProto]] = defaultdict(dict)
    for node in graph.nodes:
        protos = new.get(node, [])
        if node in alive:
            protos = [node.call if node.call and id(node.call) not in opened else node.proto]
        contents[node.scope].update((id(proto), proto) for proto in protos)
    _refill(graph, {scope: protos.values() for scope, protos in contents.items()})
    imported = {entry.domain for entry in graph.model.opset_import}
    inner = {entry.domain: entry for function in graph.model.functions for entry in function.opset_import}
    needed = {node.proto.domain for node in alive if node.call and id(node.call) in opened} - imported
    graph.model.opset_import.extend(entry for domain, entry in inner.items() if domain in needed)


def _refill(graph: Graph, contents: dict[int, Iterable[onnx.NodeProto]]) -> None:
    """Inner scopes go first, because adding a node copies its subgraphs."""
    for scope in reversed(range(len(graph.scopes))):
        protos = list(contents.get(scope, ()))
        del graph.scopes[scope].node[:]
        graph.scopes[scope].node.extend(protos)


def _tidy(graph: Graph) -> None:
    """Sorts the nodes and drops what is dead."""
    by_scope: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        by_scope[node.scope].append(node)
    used = {*graph.outputs, *(name for node in graph.nodes for name in node.reads + list(node.outputs))}
    inputs = {value.name for value in graph.model.graph.input}
    # An initializer that a caller may override stays an input, though nothing reads it any more.
    dead = {name for name in graph.initializers if name not in used and name not in inputs}
    for scope in graph.scopes:
        remove_where(scope.initializer, lambda tensor: tensor.name in dead)
        remove_where(scope.value_info, lambda value: value.name not in used)
    _refill(graph, {scope: [node.proto for node in nodes] for scope, nodes in by_scope.items()})
