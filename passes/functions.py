"""Looks inside calls of model-local functions, where some exporters put a block or its parts."""

import itertools
from collections.abc import Iterator, Mapping

import onnx
import onnx.inliner

from moe_fuse.errors import MoeFuseError
from moe_fuse.operators.definitions import DOMAIN


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def rename_values(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for group in (graph.input, graph.output, graph.value_info, graph.initializer):
        for value in group:
            value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            rename_values(inner, names)


def _key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def called_functions(model: onnx.ModelProto, graph: onnx.GraphProto) -> list[onnx.FunctionProto]:
    """The model's functions that `graph` calls, directly or through others."""
    unused = {(function.domain, function.name, function.overload): function for function in model.functions}
    called: list[onnx.FunctionProto] = []
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [graph]
    while pending and unused:
        for node in all_nodes(pending.pop()):
            if function := unused.pop(_key(node), None):
                called.append(function)
                pending.append(function)
    return called


class Expander:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._keys = {(f.domain, f.name, f.overload) for f in model.functions if f.domain != DOMAIN}
        self._numbers = itertools.count()

    def expand(self, call: onnx.NodeProto, taken: set[str]) -> list[onnx.NodeProto] | None:
        """The nodes that a call stands for, or None for any other node. Adds their new names to `taken`."""
        if _key(call) not in self._keys:
            return None
        graph = onnx.GraphProto(node=[call])
        alone = onnx.ModelProto(ir_version=self._model.ir_version, opset_import=self._model.opset_import, graph=graph)
        alone.functions.extend(f for f in called_functions(self._model, graph) if f.domain != DOMAIN)
        try:
            graph = onnx.inliner.inline_local_functions(alone).graph
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise MoeFuseError(f"function {call.op_type!r} is malformed ({error}); export the model again") from error
        prefix = f"{call.name or call.op_type}_{next(self._numbers)}/"
        inner = {name for node in graph.node for name in node.output} - {"", *call.output}
        rename_values(graph, {name: prefix + name for name in inner})
        taken.update(prefix + name for name in inner)
        for node in graph.node:
            node.name = prefix + (node.name or node.op_type)
        return list(graph.node)
