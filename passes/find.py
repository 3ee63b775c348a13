"""Finds the places where an MoE block may start: a gate product whose result decides a selection."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from moe_fuse.passes.graph import Graph, Node, Source
from moe_fuse.passes.tracing import layout, products
from moe_fuse.passes.tracing.choices import SELECTIONS

_RESHAPES = frozenset({"Cast", "CastLike", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_LAYOUT = _RESHAPES | {"Transpose"}
_MOVES = _LAYOUT | layout.MOVES.keys()
_ROUTER_STARTS = SELECTIONS | {"LogSoftmax", "Sigmoid", "Softmax"}
# Blocks built from these are found so that the report can say why they stay.
_UNREAD_PRODUCTS = {"Conv", "MatMulInteger", "QLinearMatMul"} | {
    f"com.microsoft.{op}" for op in ("DynamicQuantizeMatMul", "MatMulBnb4", "MatMulIntegerToFloat", "QGemm")
}
_REACH = 48  # nodes on one path; routers and experts are shallow however many experts there are
_MOST_INPUTS = 8


@dataclass(frozen=True)
class Site:
    gate: Node
    selections: tuple[Node, ...]
    logits: tuple[str, ...]  # the gate's output and each step that follows it alone, such as a bias
    gate_inputs: tuple[str, ...]  # the gate's input and what it was reshaped from, farthest first
    other_inputs: tuple[str, ...]  # what else the experts may read
    has_experts: bool  # the choice meets a product with weights, so a failure to read it is worth reporting


def find_sites(graph: Graph) -> list[Site]:
    by_gate: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op in SELECTIONS and graph.source(node.inputs[0]) is Source.DATA and (gate := _gate_of(graph, node)):
            by_gate.setdefault(gate, []).append(node)
    sites = (_site(graph, gate, selections) for gate, selections in by_gate.items())
    return [site for site in sites if site]


def _walk(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Breadth first, within reach."""
    depths = dict.fromkeys(start, 0)
    queue = deque(depths)
    while queue:
        node = queue.popleft()
        yield node
        for other in step(node) if depths[node] < _REACH else ():
            if other not in depths:
                depths[other] = depths[node] + 1
                queue.append(other)


def _data(graph: Graph, node: Node) -> list[str]:
    return [name for name in node.data_inputs if graph.source(name) is Source.DATA]


def _before(graph: Graph, names: Iterable[str]) -> list[Node]:
    return [graph.producers[name] for name in names if name in graph.producers]


def _after(graph: Graph, node: Node) -> list[Node]:
    return [consumer for name in node.outputs if name for consumer in graph.data_consumers(name)]


def _is_product(node: Node) -> bool:
    return node.op in products.OPERATORS or node.op in _UNREAD_PRODUCTS


def _has_weights(graph: Graph, node: Node) -> bool:
    """A product of data with a constant, or with slices of one."""
    return _is_product(node) and any(
        graph.source(_origins(graph, n, _MOVES)[0]) is Source.CONSTANTS for n in node.reads
    )


def _origins(graph: Graph, name: str, through: Iterable[str]) -> list[str]:
    """The values that `name` was rearranged from, farthest first."""
    chain = [name]
    while (node := graph.producers.get(chain[-1])) and node.op in through:
        chain.append(node.inputs[0])
    return chain[::-1]


def _gate_of(graph: Graph, selection: Node) -> Node | None:
    upstream = _walk([selection], lambda node: [] if _is_product(node) else _before(graph, _data(graph, node)))
    gate = next(filter(_is_product, upstream), None)
    return gate if gate and _data(graph, gate) and _has_weights(graph, gate) else None


def _only_reported(graph: Graph, node: Node) -> bool:
    """Whether the node merely carries its input to an output of the model."""
    return all(other.op in _LAYOUT or other.op == "Concat" for other in _walk([node], lambda n: _after(graph, n)))


def _logits(graph: Graph, gate: Node) -> list[str]:
    chain = [gate.outputs[0]]
    while True:
        readers = [node for node in graph.data_consumers(chain[-1]) if not _only_reported(graph, node)]
        if len(readers) != 1 or readers[0].op in _ROUTER_STARTS or len(readers[0].outputs) != 1:
            return chain
        chain.append(readers[0].outputs[0])


def _site(graph: Graph, gate: Node, selections: list[Node]) -> Site | None:
    # Follow the choice to the nodes where it first meets data that does not come from the gate.
    routed = set(gate.outputs)
    for node in graph.ancestors((name for s in selections for name in s.outputs), lambda n: _since(graph, gate, n)):
        routed.update(node.outputs)
    met: dict[str, Node] = {}
    region = sorted(
        _walk([gate], lambda n: [] if _is_product(n) and n is not gate else _after(graph, n)), key=lambda n: n.index
    )
    for node in region:
        data = _data(graph, node)
        if routed.isdisjoint(data) or node.outputs[0] in routed:
            continue
        if others := [name for name in data if name not in routed]:
            met.update(dict.fromkeys(others, node))
        else:
            routed.update(node.outputs)
    if not met:
        return None

    gate_input = _data(graph, gate)[0]
    start = graph.position(_origins(graph, gate_input, _LAYOUT)[0])
    upstream = _walk(_before(graph, met), lambda n: _before(graph, _data(graph, n)) if n.index > start else [])
    dense = [node for node in upstream if node.index > start and _has_weights(graph, node)]
    others = [*met, *(name for node in dense for name in _data(graph, node))]
    origins = [_origins(graph, gate_input, _LAYOUT)[0], *(_origins(graph, name, _MOVES)[0] for name in others)]
    return Site(
        gate,
        tuple(selections),
        tuple(_logits(graph, gate)),
        tuple(_origins(graph, gate_input, _RESHAPES)),
        tuple(dict.fromkeys(origins))[:_MOST_INPUTS],
        bool(dense) or any(_has_weights(graph, node) for node in region if node is not gate),
    )


def _since(graph: Graph, gate: Node, node: Node) -> list[str]:
    return [name for name in _data(graph, node) if graph.position(name) > gate.index]
