"""A model's topology: one sorted list of its live nodes, across subgraphs and inside function calls."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx

from moe_fuse.checking.subject import Place, Step
from moe_fuse.errors import MoeFuseError
from moe_fuse.graph import walk
from moe_fuse.graph.facts import opset_of
from moe_fuse.graph.names import rename_values
from moe_fuse.passes.functions import expand, expandable_functions

SHAPE_READERS = frozenset({"Shape", "Size"})
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_IR_WITH_OVERRIDABLE_INITIALIZERS = 4
_DEEPEST_CALL = 100


class Source(enum.IntEnum):
    """What a value depends on."""

    CONSTANTS = 0
    SHAPES = 1
    DATA = 2


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    scope: int  # the position of its graph in `Graph.scopes`
    call: onnx.NodeProto | None  # the outermost function call that it was expanded from
    op: str  # prefixed with the domain unless that is the default one
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    branch_outputs: tuple[str, ...] = ()
    index: int = -1

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in self.proto.attribute}
        return {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()}

    @property
    def reads(self) -> list[str]:
        return [name for name in self.inputs + self.branch_outputs if name]

    @property
    def data_inputs(self) -> list[str]:
        """The inputs whose elements, not just their shape or type, reach the outputs."""
        if self.op in SHAPE_READERS:
            return []
        return self.reads[:1] if self.op == "CastLike" else self.reads

    @property
    def label(self) -> str:
        """How a report points at the node; a nameless one goes by its first output."""
        return self.proto.name or next((name for name in self.outputs if name), self.op)


@dataclass(frozen=True)
class _Within:
    """Where nodes are being read from."""

    scope: int
    path: tuple[Step, ...] = ()
    call: onnx.NodeProto | None = None
    local_names: dict[str, str] | None = None  # set inside a call, whose nodes are renamed copies


@dataclass
class Graph:
    """Indexes `model`. Its only edit is to rename a subgraph's value whose name another subgraph also uses."""

    model: onnx.ModelProto
    expand_calls: bool = True
    freeze_inputs: bool = False  # take initializers for constants even where a caller may feed another value
    scopes: list[onnx.GraphProto] = field(init=False, default_factory=list)
    initializers: dict[str, onnx.TensorProto] = field(init=False, default_factory=dict)
    declared: dict[str, onnx.TypeProto] = field(init=False, default_factory=dict)
    producers: dict[str, Node] = field(init=False, default_factory=dict)
    consumers: dict[str, list[Node]] = field(init=False, default_factory=lambda: defaultdict(list))
    places: dict[str, Place] = field(init=False, default_factory=dict)  # every value, as the stored model names it

    def __post_init__(self) -> None:
        self.opset = opset_of(self.model)
        self.outputs = [output.name for output in self.model.graph.output]
        self._functions = expandable_functions(self.model) if self.expand_calls else {}
        self._call_numbers = itertools.count()
        self._outer_scopes: list[int] = []
        self.scope_of: dict[str, int] = {}
        self._add_scope(self.model.graph, _Within(0))
        self.nodes = self._live_nodes()
        can_override = self.model.ir_version >= _IR_WITH_OVERRIDABLE_INITIALIZERS and not self.freeze_inputs
        inputs = {value.name for scope in self.scopes for value in scope.input}
        self.overridable = inputs.intersection(self.initializers) if can_override else set()
        self._sources = dict.fromkeys(self.initializers.keys() - self.overridable, Source.CONSTANTS)
        for index, node in enumerate(self.nodes):
            node.index = index
            for name in node.reads:
                self.consumers[name].append(node)
            self._sources.update(dict.fromkeys(node.outputs, self._source_of(node)))

    def source(self, name: str) -> Source:
        return self._sources.get(name, Source.DATA)

    def position(self, name: str) -> int:
        """The index of the value's producer; -1 for inputs and initializers."""
        return self.producers[name].index if name in self.producers else -1

    def data_consumers(self, name: str) -> list[Node]:
        return [node for node in dict.fromkeys(self.consumers[name]) if name in node.data_inputs]

    def ancestors(self, names: Iterable[str], follow: Callable[[Node], Iterable[str]]) -> list[Node]:
        """The producers of `names`, and in turn of the values that `follow` gives for each, in order."""
        found: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.producers.get(pending.pop())
            if node and node not in found:
                found.add(node)
                pending.extend(follow(node))
        return sorted(found, key=lambda node: node.index)

    def is_visible(self, name: str, scope: int) -> bool:
        """Whether a node of that scope may read the value."""
        while scope and scope != self.scope_of[name]:
            scope = self._outer_scopes[scope]
        return scope == self.scope_of[name]

    def _add_scope(self, graph: onnx.GraphProto, outer: _Within) -> None:
        scope, local_names = len(self.scopes), outer.local_names
        self.scopes.append(graph)
        self._outer_scopes.append(outer.scope)
        if clashes := {name: f"{name}__scope{scope}" for name in _defined(graph) if name in self.places}:
            rename_values(graph, clashes)
            if local_names is not None:
                local_names = local_names | {new: local_names.get(old, old) for old, new in clashes.items()}
        within = _Within(scope, outer.path, None, local_names)
        self._define(_defined(graph), within)
        self.initializers.update((tensor.name, tensor) for tensor in graph.initializer)
        self.declared.update((info.name, info.type) for info in (*graph.value_info, *graph.output, *graph.input))
        self._add_nodes(graph.node, within)

    def _define(self, names: Iterable[str], within: _Within) -> None:
        for name in names:
            if name and name not in self.places:
                self.places[name] = Place(within.path, (within.local_names or {}).get(name, name))
                self.scope_of[name] = within.scope

    def _add_nodes(self, protos: Iterable[onnx.NodeProto], within: _Within) -> None:
        for position, proto in enumerate(protos):
            function = self._functions.get(walk.function_key(proto)) if self._functions else None
            if function is None:
                self._add_node(proto, position, within)
                continue
            if len(within.path) > _DEEPEST_CALL:
                raise MoeFuseError(f"function {proto.op_type!r} calls itself; export the model again")
            body = expand(proto, function, f"{proto.name or proto.op_type}_{next(self._call_numbers)}/")
            inside = _Within(within.scope, (*within.path, Step(position)), within.call or proto, body.local_names)
            self._define((name for node in body.nodes for name in node.output), inside)
            self._add_nodes(body.nodes, inside)

    def _add_node(self, proto: onnx.NodeProto, position: int, within: _Within) -> None:
        op = proto.op_type if proto.domain in walk.STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}"
        node = Node(proto, within.scope, within.call, op, tuple(proto.input), tuple(proto.output))
        for attribute in proto.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                self._add_scope(attribute.g, replace(within, path=(*within.path, Step(position, attribute.name))))
                node.branch_outputs += tuple(output.name for output in attribute.g.output)
        for name in filter(None, node.outputs):
            if self.producers.setdefault(name, node) is not node:
                raise MoeFuseError(f"two nodes write the value {name!r}; the model is damaged, so export it again")

    def _live_nodes(self) -> list[Node]:
        """Depth first and without recursion. Nodes that were already in order stay so."""
        order: dict[Node, None] = {}
        open_nodes: set[Node] = set()
        live = set(self.ancestors(self.outputs, lambda node: node.reads))
        for root in filter(live.__contains__, self.producers.values()):
            stack = [root]
            while stack:
                node = stack[-1]
                waiting = [] if node in order else [n for n in self._inputs_of(node) if n not in order]
                if not waiting:
                    order[stack.pop()] = None
                elif node in open_nodes:
                    raise MoeFuseError(f"the graph has a cycle through node {node.label!r}; export the model again")
                else:
                    open_nodes.add(node)
                    stack.extend(waiting)
        return list(order)

    def _inputs_of(self, node: Node) -> Iterator[Node]:
        for name in node.reads:
            if name in self.producers:
                yield self.producers[name]
            elif name not in self.places:
                raise MoeFuseError(f"node {node.label!r} reads {name!r}, which nothing defines; export the model again")

    def _source_of(self, node: Node) -> Source:
        is_random = node.op.startswith(_RANDOM) and (node.op != "Dropout" or any(node.inputs[2:]))
        if is_random or (node.branch_outputs and node.op != "If"):
            return Source.DATA
        data = max(map(self.source, node.data_inputs), default=Source.CONSTANTS)
        anything = max(map(self.source, node.reads), default=Source.CONSTANTS)
        return max(data, min(anything, Source.SHAPES))


def _defined(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)
