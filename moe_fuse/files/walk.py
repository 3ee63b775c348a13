"""Visits every part of a model, in subgraphs and functions too."""

from collections.abc import Iterator

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, TensorProto

Scope = GraphProto | FunctionProto
STANDARD_DOMAINS = ("", "ai.onnx")


def scopes(model: ModelProto) -> Iterator[Scope]:
    """Everything that holds nodes. The caller may edit a scope before taking the next."""
    pending: list[Scope] = [*model.functions, model.graph]
    for training in model.training_info:
        pending += [training.initialization, training.algorithm]
    while pending:
        scope = pending.pop()
        yield scope
        for _, attribute in _attributes(scope):
            if attribute.HasField("g"):
                pending.append(attribute.g)
            pending += attribute.graphs


def graphs(model: ModelProto) -> Iterator[GraphProto]:
    return (scope for scope in scopes(model) if isinstance(scope, GraphProto))


def tensors(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor, and whether runtimes accept it as external data: true for initializers and Constant values."""
    for scope in scopes(model):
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


def _attributes(scope: Scope) -> Iterator[tuple[str, AttributeProto]]:
    """Each attribute with its node's operator; a function's own defaults have none."""
    if isinstance(scope, FunctionProto):
        yield from (("", attribute) for attribute in scope.attribute_proto)
    yield from ((node.op_type, attribute) for node in scope.node for attribute in node.attribute)
