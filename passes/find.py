"""Finds the seeds from which a block may grow: the nodes that choose, and ids that come from elsewhere."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from moe_fuse.operators.definitions import MoEDispatch, MoERouter, operator_of
from moe_fuse.passes.graph import Graph, Node, Source
from moe_fuse.passes.tracing import contrib, folding, layout, products
from moe_fuse.passes.tracing.evaluation import Unknown
from moe_fuse.passes.tracing.reductions import SELECTIONS
from moe_fuse.passes.tracing.sizes import COMPARISONS, Size, divide, product_of
from moe_fuse.passes.tracing.statics import Statics

MOST_EXPERTS = 4096
_CASTS = frozenset({"Cast", "CastLike"})
_MOVES = _CASTS | layout.MOVES.keys()
_REPEATS = ("Expand", "Tile")
_WEIGHT_MOVES = _MOVES | {"DequantizeLinear", "GatherND", "com.microsoft.GatherBlockQuantized"}
# Blocks built from the later ones are found so that the report can say why they stay.
_PRODUCTS = (products.RULES.keys() | contrib.OPERATORS.keys() | {"MatMulInteger", "QLinearConv", "QLinearMatMul"}) | {
    f"com.microsoft.{op}" for op in ("DynamicQuantizeMatMul", "MatMulBnb4", "MatMulIntegerToFloat", "QGemm")
}


@dataclass(frozen=True)
class Reading:
    """One way to count the tokens."""

    tokens: Size
    slots: int
    ids: str | None = None  # the trace starts at these ids, taken as they come, and not at the choice


@dataclass(frozen=True, eq=False)
class Seed:
    node: Node  # the one that chooses; or the first that uses the ids
    readings: tuple[Reading, ...]  # those that the shapes allow
    experts: int | None = None
    given_ids: str | None = None  # where no node chooses


def find_seeds(statics: Statics) -> list[Seed]:
    """In the order of the graph. Of the choices in one router, such as of groups and then experts, only the last."""
    graph = statics.graph
    seeds = [seed for node in graph.nodes if (seed := _choosing(statics, node))]
    routers = [(seed.node, seed.experts or 0) for seed in seeds]
    routers += (
        (n, n.attributes.get("experts", 0)) for n in graph.nodes if operator_of(n.proto) in (MoERouter, MoEDispatch)
    )
    inner = {earlier for node, experts in routers for earlier in _router_nodes(statics, node, experts)}
    seeds = [seed for seed in seeds if seed.node not in inner]
    return sorted([*seeds, *_given_ids(statics)], key=lambda seed: seed.node.index)


def is_product(node: Node) -> bool:
    return node.op in _PRODUCTS or operator_of(node.proto) is not None


def is_routing_step(statics: Statics, node: Node, experts: int) -> bool:
    """Whether a node before the choice works on the logits, and so belongs to the router."""
    outlines = [statics.outline(name) for name in (node.outputs[0], *_data(statics.graph, node))]
    widths = (size for outline in outlines if outline for size in outline.shape[-1:])
    return all(outlines) and not is_product(node) and all(not isinstance(w, int) or w <= experts for w in widths)


def feeding(graph: Graph, seeds: list[Seed]) -> dict[Node, int]:
    """For each node, a bit for each seed that depends on it."""
    bits = dict.fromkeys(graph.nodes, 0)
    for number, seed in enumerate(seeds):
        for node in _before(graph, [seed.given_ids] if seed.given_ids else seed.node.reads):
            bits[node] |= 1 << number
    for node in reversed(graph.nodes):
        for earlier in _before(graph, node.reads) if bits[node] else ():
            bits[earlier] |= bits[node]
    return bits


def gate_of(graph: Graph, seed: Seed) -> Node | None:
    """The product with weights that gives the keys."""
    start = _before(graph, seed.node.inputs[1:2] if seed.node.op in contrib.OPERATORS else seed.node.inputs[:1])
    upstream = _walk(start, lambda node: [] if is_product(node) else _before(graph, _data(graph, node)))
    gate = None if seed.given_ids else next(filter(is_product, upstream), None)
    return gate if gate and _has_weights(graph, gate) else None


def has_experts(statics: Statics, seed: Seed, feeds_seed: Callable[[Node], bool]) -> bool:
    """Whether the choice leads to weights, or meets what they gave. A failure is then worth reporting."""
    graph = statics.graph
    if seed.node.op in contrib.OPERATORS or _gathers_matrices(statics, seed.node):
        return True
    start = graph.data_consumers(seed.given_ids) if seed.given_ids else [seed.node]
    if not (_spreads_ids(statics, start) if seed.given_ids else gate_of(graph, seed)):
        return False
    met: list[Node] = []
    for node in _walk(start, lambda node: [] if is_product(node) else _after(graph, node)):
        if _has_weights(graph, node) or _gathers_matrices(statics, node):
            return True
        met += (other for other in _before(graph, _data(graph, node)) if not feeds_seed(other))
    upstream = _walk(met, lambda node: (n for n in _before(graph, _data(graph, node)) if not feeds_seed(n)))
    return any(_has_weights(graph, node) for node in upstream)


def _spreads_ids(statics: Statics, readers: list[Node]) -> bool:
    """Token ids and masks meet weights too, but they are neither sorted nor scattered by."""
    graph = statics.graph
    uses = _walk(
        readers,
        lambda node: (
            _after(graph, node)
            if node.op in _MOVES and len(_data(graph, node)) == 1 and graph.source(node.inputs[0]) is Source.DATA
            else []
        ),
    )
    return any(
        node.op == "TopK" or (node.op == "ScatterElements" and not _marks_positions(statics, node)) for node in uses
    )


def _marks_positions(statics: Statics, scatter: Node) -> bool:
    """As sparse attention does. The number of experts is never an open size."""
    target, axis = statics.outline(scatter.inputs[0]), scatter.attributes.get("axis", 0)
    return bool(target and -len(target.shape) <= axis < len(target.shape) and not isinstance(target.shape[axis], int))


def _choosing(statics: Statics, node: Node) -> Seed | None:
    graph = statics.graph
    is_contrib = node.op in contrib.OPERATORS and len(node.inputs) > 1
    if not is_contrib and not (node.op in SELECTIONS or _is_compared_maximum(graph, node)):
        return None
    keys, best = statics.outline(node.inputs[is_contrib]), statics.outline(node.outputs[0])
    if is_contrib:
        rows = statics.outline(node.inputs[0])
        return Seed(node, (Reading(product_of(rows.shape[:-1]), node.attributes.get("k", 1)),) if rows else ())
    origin = graph.producers.get(_origin(graph, node.inputs[0], _MOVES))
    holds_ids = (keys and not folding.is_float(keys.dtype)) or (origin and origin.op in SELECTIONS)
    if graph.source(node.inputs[0]) is not Source.DATA or (
        holds_ids and node.op == "TopK" and keys and keys.shape == (best or keys).shape
    ):
        return None
    axis = node.attributes.get("axis", 0 if node.op in ("ArgMax", "ArgMin") else -1)
    if not keys or not best or not -len(keys.shape) <= axis < len(keys.shape):
        return Seed(node, ())
    experts, count = keys.shape[axis], best.shape[axis] if node.op == "TopK" else 1
    if not isinstance(experts, int) or not isinstance(count, int):
        return Seed(node, ())
    tokens = product_of(size for number, size in enumerate(keys.shape) if number != axis % len(keys.shape))
    readings = (Reading(tokens, count), *_repeated_ids(statics, node, tokens, count)) if experts <= MOST_EXPERTS else ()
    return Seed(node, readings, experts) if experts > 1 else None


def _repeated_ids(statics: Statics, chooser: Node, tokens: Size, slots: int) -> Iterator[Reading]:
    """A sequence's choice that is repeated for each of its tokens can be taken as each token's own."""
    graph = statics.graph

    def moves(name: str) -> list[Node]:
        return [node for node in graph.data_consumers(name) if node.op in _MOVES and node.inputs[0] == name]

    for node in _walk(moves(chooser.outputs[-1]), lambda n: moves(n.outputs[0]) if n.op not in _REPEATS else []):
        outline = statics.outline(node.outputs[0]) if node.op in _REPEATS and chooser.op in SELECTIONS else None
        rows = outline and divide(product_of(outline.shape), slots)
        if rows and rows != tokens:
            yield Reading(rows, slots, node.outputs[0])


def _is_compared_maximum(graph: Graph, node: Node) -> bool:
    """`scores == max(scores)` chooses too."""
    readers = graph.consumers[node.outputs[0]] if node.op == "ReduceMax" else ()
    return any(reader.op in COMPARISONS and node.inputs[0] in reader.inputs for reader in readers)


def _router_nodes(statics: Statics, last: Node, experts: int) -> Iterator[Node]:
    graph = statics.graph
    if last.op in contrib.OPERATORS and (logits := statics.outline(last.inputs[1])) and logits.shape:
        experts = logits.shape[-1] if isinstance(logits.shape[-1], int) else 0

    def steps(names: Iterable[str]) -> list[Node]:
        return [node for node in _before(graph, names) if is_routing_step(statics, node, experts)]

    start = last.inputs[1:2] if last.op in contrib.OPERATORS else last.inputs[:1]
    return _walk(steps(start), lambda node: steps(_data(graph, node)))


def _given_ids(statics: Statics) -> Iterator[Seed]:
    graph, seen = statics.graph, set()
    for node in graph.nodes:
        name = _id_operand(statics, node)
        if name is None or graph.source(name) is not Source.DATA:
            continue
        root = name
        while (step := graph.producers.get(root)) and step.op in _MOVES and _data(graph, step) == [step.inputs[0]]:
            root = step.inputs[0]
        outline = statics.outline(root)
        if root in seen or outline is None or not outline.shape or outline.dtype not in folding.INDEX_TYPES:
            continue
        seen.add(root)
        if not step or step.op not in (*SELECTIONS, "NonZero"):
            *leading, last = outline.shape
            with_slots = [(product_of(leading), last)] if leading and isinstance(last, int) and last <= 64 else []
            counts = (*with_slots, (product_of(outline.shape), 1))
            yield Seed(node, tuple(Reading(*count, root) for count in dict.fromkeys(counts)), given_ids=root)


def _id_operand(statics: Statics, node: Node) -> str | None:
    """The input that may hold experts' ids."""
    graph = statics.graph
    if node.op in ("Gather", "GatherND", "com.microsoft.GatherBlockQuantized") and len(node.inputs) > 1:
        table = statics.outline(node.inputs[0])
        is_reshaped = any(reader.op == "Reshape" for reader in graph.consumers[node.outputs[0]])
        holds_matrices = table and table.dtype not in folding.INDEX_TYPES and len(table.shape) > 2 - is_reshaped
        return node.inputs[1] if holds_matrices and graph.source(node.inputs[0]) is Source.CONSTANTS else None
    if node.op == "Equal" and len(data := _data(graph, node)) == 1:
        return data[0]
    position = {"GatherElements": 1, "GroupedMatMul": 2, "OneHot": 0, "ScatterElements": 1, "TopK": 0}.get(
        node.op, len(node.inputs)
    )
    return next(iter(node.inputs[position:]), None)


def known_range(statics: Statics, name: str) -> int | None:
    """How many values given ids can have, where they come from a constant table or a remainder."""
    node = statics.graph.producers.get(name)
    is_remainder = bool(node and node.op == "Mod" and not node.attributes.get("fmod"))
    if node is None or not (is_remainder or node.op in ("Gather", "GatherND", "GatherElements")):
        return None
    constant = statics[node.inputs[is_remainder]]
    if isinstance(constant, Unknown) or constant.dtype not in folding.INDEX_TYPES:
        return None
    values = folding.elements(constant)
    count = int(values.max()) + (not is_remainder)
    return count if values.min() >= is_remainder and 1 < count <= MOST_EXPERTS else None


def are_unique(statics: Statics, reading: Reading) -> bool:
    """Whether a token's ids are one row of a table in which no row has an id twice."""
    node = statics.graph.producers.get(reading.ids or "")
    if node is None or node.op not in ("Gather", "GatherND") or any(node.attributes.values()):
        return False
    table, ids = statics[node.inputs[0]], statics.outline(node.outputs[0])
    if isinstance(table, Unknown) or table.ndim != 2 or not ids or not known_range(statics, node.outputs[0]):
        return False
    takes_rows = node.op == "Gather" or ((index := statics.outline(node.inputs[1])) and index.shape[-1:] == (1,))
    is_unique = np.diff(np.sort(folding.elements(table), axis=1), axis=1).all()
    return bool(takes_rows and is_unique and ids.shape[-1] == reading.slots and len(ids.shape) > 1)


def _walk(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Breadth first."""
    queue = deque(dict.fromkeys(start))
    seen = set(queue)
    while queue:
        node = queue.popleft()
        yield node
        for other in step(node):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def _data(graph: Graph, node: Node) -> list[str]:
    return [name for name in node.data_inputs if graph.source(name) is Source.DATA]


def _before(graph: Graph, names: Iterable[str]) -> list[Node]:
    return [graph.producers[name] for name in names if name in graph.producers]


def _after(graph: Graph, node: Node) -> list[Node]:
    return [consumer for name in node.outputs if name for consumer in graph.data_consumers(name)]


def _has_weights(graph: Graph, node: Node) -> bool:
    """A product with a constant, or with matrices that are gathered from a constant or an input."""

    def holds_weights(name: str) -> bool:
        origin = _origin(graph, name, _WEIGHT_MOVES)
        is_gathered = any(reader.op == "Gather" for reader in graph.consumers[origin]) and name == node.inputs[-1]
        return graph.source(origin) is Source.CONSTANTS or (origin not in graph.producers and is_gathered)

    return node.op in _PRODUCTS and any(map(holds_weights, node.reads))


def _gathers_matrices(statics: Statics, node: Node) -> bool:
    is_constant = node.op in ("Gather", "GatherND") and statics.graph.source(node.inputs[0]) is Source.CONSTANTS
    table = statics.outline(node.inputs[0]) if is_constant else None
    return table is not None and len(table.shape) > 2


def _origin(graph: Graph, name: str, through: Iterable[str]) -> str:
    """The value that `name` was rearranged from."""
    while (node := graph.producers.get(name)) and node.op in through and node.inputs:
        name = node.inputs[0]
    return name
