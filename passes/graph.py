"""A model's topology: one sorted list of its live nodes, across subgraphs and inside function calls."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx

from moe_fuse.errors import MoeFuseError
from moe_fuse.passes.functions import Expander, rename_values, subgraphs

SHAPE_READERS = frozenset({"Shape", "Size"})
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Source(enum.IntEnum):
    """What a value depends on."""

    CONSTANTS = 0
    SHAPES = 1
    DATA = 2


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    scope: int  # the position of its graph in `Graph.scopes`
    call: onnx.NodeProto | None  # the function call that it was expanded from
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


@dataclass
class Graph:
    """Indexes `model`. Its only edit is to rename a subgraph's value whose name another subgraph also uses."""

    model: onnx.ModelProto
    expand_calls: bool = True
    scopes: list[onnx.GraphProto] = field(init=False, default_factory=list)
    initializers: dict[str, onnx.TensorProto] = field(init=False, default_factory=dict)
    declared: dict[str, onnx.TypeProto] = field(init=False, default_factory=dict)
    producers: dict[str, Node] = field(init=False, default_factory=dict)
    consumers: dict[str, list[Node]] = field(init=False, default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.opset: int = next((o.version for o in self.model.opset_import if o.domain in ("", "ai.onnx")), 0)
        self.outputs = [output.name for output in self.model.graph.output]
        self.names: set[str] = set()
        self._expander = Expander(self.model) if self.expand_calls and self.model.functions else None
        self._add_scope(self.model.graph)
        self.loop_inputs = {value.name for scope in self.scopes[1:] for value in scope.input}
        self.nodes = self._live_nodes()
        self._sources = dict.fromkeys(self.initializers, Source.CONSTANTS)
        for index, node in enumerate(self.nodes):
            node.index = index
            for name in node.reads:
                self.consumers[name].append(node)
            self._sources.update(dict.fromkeys(node.outputs, self._source_of(node)))

    @cached_property
    def holds_16_bit_floats(self) -> bool:
        """Whether an input, an output or a stored tensor is float16 or bfloat16."""
        ends = (value.type.tensor_type.elem_type for value in (*self.model.graph.input, *self.model.graph.output))
        literals = (a.t for node in self.nodes if node.op == "Constant" for a in node.proto.attribute)
        stored = (tensor.data_type for tensor in (*self.initializers.values(), *literals))
        return not {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}.isdisjoint((*ends, *stored))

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

    def _add_scope(self, graph: onnx.GraphProto) -> None:
        scope = len(self.scopes)
        self.scopes.append(graph)
        if clashes := self.names.intersection(_defined(graph)):
            rename_values(graph, {name: f"{name}__scope{scope}" for name in clashes})
        self.names.update(_defined(graph))
        self.initializers.update((tensor.name, tensor) for tensor in graph.initializer)
        self.declared.update((info.name, info.type) for info in (*graph.value_info, *graph.output, *graph.input))
        for proto in graph.node:
            body = self._expander.expand(proto, self.names) if self._expander else None
            for inner in body or [proto]:
                self._add_node(inner, scope, proto if body else None)

    def _add_node(self, proto: onnx.NodeProto, scope: int, call: onnx.NodeProto | None) -> None:
        op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        node = Node(proto, scope, call, op, tuple(proto.input), tuple(proto.output))
        for graph in subgraphs(proto):
            self._add_scope(graph)
            node.branch_outputs += tuple(output.name for output in graph.output)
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
            elif name not in self.names:
                raise MoeFuseError(f"node {node.label!r} reads {name!r}, which nothing defines; export the model again")

    def _source_of(self, node: Node) -> Source:
        if node.op.startswith(_RANDOM) or (node.branch_outputs and node.op != "If"):
            return Source.DATA
        data = max(map(self.source, node.data_inputs), default=Source.CONSTANTS)
        anything = max(map(self.source, node.reads), default=Source.CONSTANTS)
        return max(data, min(anything, Source.SHAPES))


def _defined(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)
