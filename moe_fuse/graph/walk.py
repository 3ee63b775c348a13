"""Visits every part of a model, in subgraphs and functions too."""

import itertools
from collections.abc import Iterator

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

Scope = GraphProto | FunctionProto
Root = ModelProto | Scope  # a model stands for its graph and all its functions
STANDARD_DOMAINS = ("", "ai.onnx")


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for attribute in node.attribute for graph in _graphs_of(attribute)]


def scopes(root: Root) -> Iterator[Scope]:
    """Everything that holds nodes, each before its subgraphs. The caller may edit a scope before taking the next."""
    pending = _outermost(root)[::-1]
    while pending:
        scope = pending.pop()
        yield scope
        pending += [graph for _, attribute in _attributes(scope) for graph in _graphs_of(attribute)][::-1]


def graphs(root: Root) -> Iterator[GraphProto]:
    return (scope for scope in scopes(root) if isinstance(scope, GraphProto))


def nodes(root: Root) -> Iterator[NodeProto]:
    """In the order of the file: a node, then those of its subgraphs."""
    for scope in _outermost(root):
        for node in scope.node:
            yield node
            for inner in subgraphs(node):
                yield from nodes(inner)


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and every name that is read or returned inside its subgraphs."""
    names = list(node.input)
    for graph in subgraphs(node):
        names += itertools.chain(*map(reads, graph.node), (value.name for value in graph.output))
    return [name for name in names if name]


def tensors(root: Root) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether runtimes accept it as external data: true for initializers and Constant values."""
    for scope in scopes(root):
        sparse = []
        if isinstance(scope, GraphProto):
            yield from ((tensor, True) for tensor in scope.initializer)
            sparse += list(scope.sparse_initializer)
        for operator, attribute in _attributes(scope):
            if attribute.HasField("t"):
                yield attribute.t, operator == "Constant"
            elif attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            yield from ((tensor, False) for tensor in attribute.tensors)
            sparse += attribute.sparse_tensors
        yield from ((part, False) for tensor in sparse for part in (tensor.values, tensor.indices))


def function_key(item: NodeProto | FunctionProto) -> tuple[str, str, str]:
    """A node calls the function that has its key."""
    return item.domain, item.op_type if isinstance(item, NodeProto) else item.name, item.overload


def called_functions(model: ModelProto, scope: Scope) -> list[FunctionProto]:
    """The model's functions that `scope` calls, directly or through others."""
    unused = {function_key(function): function for function in model.functions}
    called: list[FunctionProto] = []
    pending = [scope]
    while pending and unused:
        for node in nodes(pending.pop()):
            if function := unused.pop(function_key(node), None):
                called.append(function)
                pending.append(function)
    return called


def _outermost(root: Root) -> list[Scope]:
    if not isinstance(root, ModelProto):
        return [root]
    training = (graph for info in root.training_info for graph in (info.initialization, info.algorithm))
    return [root.graph, *root.functions, *training]


def _graphs_of(attribute: AttributeProto) -> list[GraphProto]:
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)


def _attributes(scope: Scope) -> Iterator[tuple[str, AttributeProto]]:
    """Each attribute with its node's operator; a function's own defaults have none."""
    if isinstance(scope, FunctionProto):
        yield from (("", attribute) for attribute in scope.attribute_proto)
    yield from ((node.op_type, attribute) for node in scope.node for attribute in node.attribute)
