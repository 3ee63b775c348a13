"""Cuts a block out of the original as a small model of its own. Weights are referred to, never interpreted.

Calls stay calls, so that onnxruntime binds their attributes: each gets a copy of its function that holds only the
nodes that are needed, with further inputs and outputs for the values at which the block is cut. The nodes of a branch
or a loop body that holds the block move into the scope around it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
from onnx import helper

from moe_fuse.arrays import DType
from moe_fuse.checking.subject import Place, Step, Veto
from moe_fuse.graph import walk

_PREFIX = "moe_fuse.check/"


@dataclass(eq=False)
class _Scope:
    """A graph, or one call of a function, with what is needed of it."""

    proto: walk.Scope
    parent: "_Scope | None" = None
    call: onnx.NodeProto | None = None
    children: dict[Step, "_Scope"] = field(default_factory=dict)
    needed: set[str] = field(default_factory=set)
    nodes: set[int] = field(default_factory=set)
    given: dict[str, str] = field(default_factory=dict)  # a value, and the excerpt's input that stands in for it
    shown: dict[str, str] = field(default_factory=dict)  # an output of the excerpt, and its value

    def __post_init__(self) -> None:
        self.producers = {name: at for at, node in enumerate(self.proto.node) for name in node.output if name}
        self.stored: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = {}
        if isinstance(self.proto, onnx.GraphProto):
            self.inputs = [value.name for value in self.proto.input]
            self.stored |= {tensor.name: tensor for tensor in self.proto.initializer}
            self.stored |= {sparse.values.name: sparse for sparse in self.proto.sparse_initializer}
        else:
            self.inputs = list(self.proto.input)

    def with_inner(self) -> Iterator["_Scope"]:
        yield self
        for child in self.children.values():
            yield from child.with_inner()


class Excerpt:
    """`model` computes `outputs` from `inputs`. Both map the caller's names to those in `model`."""

    def __init__(
        self, original: onnx.ModelProto, inputs: Mapping[str, tuple[Place, DType]], outputs: Mapping[str, Place]
    ) -> None:
        self._functions = {walk.function_key(function): function for function in original.functions}
        self._copies: list[onnx.FunctionProto] = []
        main = _Scope(original.graph)
        graph = onnx.GraphProto(name="block")
        self.inputs: dict[str, str] = {}
        for number, (name, (place, dtype)) in enumerate(inputs.items()):
            scope, value = self._definition(self._scope_at(main, place), place.name)
            if value not in scope.given:
                self.inputs[name] = scope.given[value] = f"{_PREFIX}input{number}"
                kind = helper.np_dtype_to_tensor_dtype(dtype)
                graph.input.append(helper.make_tensor_value_info(self.inputs[name], kind, None))
        self.outputs = {name: f"{_PREFIX}output{number}" for number, name in enumerate(outputs)}
        for name, place in outputs.items():
            scope, value = self._definition(self._scope_at(main, place), place.name)
            scope.shown[self.outputs[name]] = value
            graph.output.add(name=self.outputs[name])
            self._demand(scope, value)

        graph.node.extend(self._nodes(main))
        for name, tensor in main.stored.items():
            if name in main.needed and name not in main.given:
                if isinstance(tensor, onnx.TensorProto):
                    graph.initializer.append(tensor)
                else:
                    graph.sparse_initializer.append(tensor)
        imports = {entry.domain: entry for function in original.functions for entry in function.opset_import}
        imports |= {entry.domain: entry for entry in original.opset_import}
        self.model = onnx.ModelProto(ir_version=max(original.ir_version, 4), graph=graph, opset_import=imports.values())
        callers: list[walk.Scope] = [graph, *self._copies]
        whole = (walk.called_functions(original, caller) for caller in callers)
        self.model.functions.extend({walk.function_key(f): f for called in whole for f in called}.values())
        self.model.functions.extend(self._copies)

    def _scope_at(self, scope: _Scope, place: Place) -> _Scope:
        for step in place.path:
            scope = self._enter(scope, Step(*step))
        return scope

    def _enter(self, scope: _Scope, step: Step) -> _Scope:
        if step not in scope.children:
            node = scope.proto.node[step.node]
            if step.subgraph:
                graph = next(attribute.g for attribute in node.attribute if attribute.name == step.subgraph)
                scope.children[step] = _Scope(graph, scope)
            else:
                scope.children[step] = _Scope(self._functions[walk.function_key(node)], scope, node)
        return scope.children[step]

    def _alias(self, scope: _Scope, name: str) -> tuple[_Scope, str] | None:
        """The same value one scope nearer to where it is defined."""
        if name in scope.producers:
            node = scope.proto.node[scope.producers[name]]
            if function := self._functions.get(walk.function_key(node)):
                return self._enter(scope, Step(scope.producers[name])), function.output[list(node.output).index(name)]
        elif scope.parent and scope.call:
            argument = dict(zip(scope.inputs, scope.call.input, strict=False)).get(name)
            return (scope.parent, argument) if argument else None
        elif scope.parent and name not in scope.stored and name not in scope.inputs:
            return scope.parent, name
        return None

    def _definition(self, scope: _Scope, name: str) -> tuple[_Scope, str]:
        while alias := self._alias(scope, name):
            scope, name = alias
        return scope, name

    def _demand(self, scope: _Scope, name: str) -> None:
        pending = [(scope, name)]
        while pending:
            scope, name = pending.pop()
            if name in scope.needed:
                continue
            scope.needed.add(name)
            if name in scope.given or name in scope.stored:
                continue
            if alias := self._alias(scope, name):
                pending.append(alias)
            elif name in scope.producers:
                scope.nodes.add(scope.producers[name])
                pending += ((scope, read) for read in outer_reads(scope.proto.node[scope.producers[name]]))
            elif not scope.call:  # a call may leave an optional input out
                raise Veto(f"the block also depends on {name!r}, for which the check has no values")

    def _nodes(self, scope: _Scope) -> list[onnx.NodeProto]:
        nodes = [helper.make_node("Identity", [source], [name]) for name, source in scope.given.items()]
        inner = {step.node: child for step, child in scope.children.items()}
        for position in sorted(scope.nodes | inner.keys()):
            child = inner.get(position)
            if child and child.call:
                nodes += self._call(child, child.call, scope)
            elif child and position in scope.nodes:
                raise Veto("the block lies partly inside and partly after a branch, where it cannot be checked")
            elif child:
                stored = (item for item in child.stored.items() if item[0] in child.needed - child.given.keys())
                nodes += [*(_constant(*item) for item in stored), *self._nodes(child)]
            else:
                nodes.append(onnx.NodeProto())
                nodes[-1].CopyFrom(scope.proto.node[position])
                nodes[-1].output[:] = [_PREFIX + name if name in scope.given else name for name in nodes[-1].output]
                nodes[-1].name = nodes[-1].name if scope.call or not scope.parent else ""  # unique only in its graph
        return nodes + [helper.make_node("Identity", [name], [output]) for output, name in scope.shown.items()]

    def _call(self, scope: _Scope, call: onnx.NodeProto, caller: _Scope) -> list[onnx.NodeProto]:
        function = self._functions[walk.function_key(call)]
        arguments = dict(zip(function.input, call.input, strict=False))
        inputs = {name: arguments.get(name, "") for name in function.input if name in scope.needed}
        inputs |= {name: name for inner in scope.with_inner() for name in inner.given.values()}
        outputs = {name: name for inner in scope.with_inner() for name in inner.shown}
        nodes = self._nodes(scope)
        for number, (result, name) in enumerate(zip(function.output, call.output, strict=False)):
            if name in caller.needed:
                nodes.append(helper.make_node("Identity", [result], [f"{_PREFIX}result{number}"]))
                outputs[nodes[-1].output[0]] = name
        if not outputs:
            return []
        self._copies.append(_copy(function, f"{function.name}.{len(self._copies)}", list(inputs), list(outputs), nodes))
        node = helper.make_node(self._copies[-1].name, list(inputs.values()), list(outputs.values()))
        node.domain = call.domain
        node.attribute.extend(call.attribute)
        return [node]


def outer_reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from the scopes around them."""
    names = [name for name in node.input if name]
    for graph in walk.subgraphs(node):
        own = _Scope(graph)
        reads = [*(name for inner in graph.node for name in outer_reads(inner)), *(v.name for v in graph.output)]
        names += (name for name in reads if not (name in own.producers or name in own.stored or name in own.inputs))
    return names


def _constant(name: str, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> onnx.NodeProto:
    attribute = "value" if isinstance(tensor, onnx.TensorProto) else "sparse_value"
    return helper.make_node("Constant", [], [name], **{attribute: tensor})  # type: ignore[arg-type]


def _copy(
    function: onnx.FunctionProto, name: str, inputs: list[str], outputs: list[str], nodes: Sequence[onnx.NodeProto]
) -> onnx.FunctionProto:
    attributes, defaults = list(function.attribute), list(function.attribute_proto)
    return helper.make_function(
        function.domain, name, inputs, outputs, nodes, function.opset_import, attributes, defaults
    )
