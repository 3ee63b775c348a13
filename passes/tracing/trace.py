"""Follows a choice through the graph, and runs every node that it reaches on terms.

A node that no rule covers is not looked into: its output becomes an `input` term, a leaf, and so the node stays in the
model. Whatever a traced tensor's terms say is therefore true of it, however little of the graph was understood.
"""

import heapq
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from moe_fuse.passes.declined import INVALID_OPERANDS, Declined, Diagnosed
from moe_fuse.passes.graph import SHAPE_READERS, Node, Source
from moe_fuse.passes.tracing import (
    arithmetic,
    contrib,
    dequantising,
    folding,
    layout,
    merging,
    moves,
    products,
    reductions,
    selections,
)
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.evaluation import Evaluation, Unknown, require_known
from moe_fuse.passes.tracing.leaves import leaf
from moe_fuse.passes.tracing.outline import Outline, at_most_one
from moe_fuse.passes.tracing.statics import Statics, read_shape
from moe_fuse.passes.tracing.terms import subterms, term
from moe_fuse.passes.tracing.traced import Kind, Traced

RULES = (
    moves.RULES
    | arithmetic.RULES
    | reductions.RULES
    | products.RULES
    | dequantising.RULES
    | dict.fromkeys(contrib.OPERATORS, contrib.mixture)
)
_FOLLOWED = RULES.keys() | SHAPE_READERS | {"If"}
_FARTHEST = 60  # steps of arithmetic from the choice; routers and experts are shallow however many experts there are


@dataclass(frozen=True)
class Outcome:
    """A tensor that holds the work of experts."""

    name: str
    value: Traced
    products: int  # a bit for each of the trace's products that it comes from
    is_whole: bool  # it sums all the slots, so the trace ends here


@dataclass
class Fault:
    cause: Declined
    is_routed: bool  # one of the node's inputs depends on the choice


@dataclass
class _Route:
    """How a value was reached."""

    distance: int | None = None  # from the choice; None if it does not depend on it
    products: int = 0


class Trace(Evaluation):
    def __init__(
        self, statics: Statics, context: Context, start: int, is_outside: Callable[[Node], bool], fused: Collection[str]
    ) -> None:
        """`start` is the position of the choice. The outputs of nodes that are outside, and `fused`, are leaves."""
        super().__init__(statics.graph)
        self.statics, self.context = statics, context
        self.leaves: set[str] = set()
        self.given_ids: dict[str, Traced] = {}  # as plain integers
        self.faults: dict[Node, Fault] = {}
        self.products: list[Node] = []
        self.has_routed_products = False  # rows that were picked by an id have met weights
        self.outcomes: list[Outcome] = []
        self._start, self._is_outside, self._fused = start, is_outside, fused
        self._routes: dict[str, _Route] = {}
        self._chooser: Node | None = None
        self._frontier: list[tuple[bool, int]] = []

    def follow_choice(self, node: Node) -> None:
        self._chooser = node
        self._advance([node])

    def follow_ids(self, name: str, count: int | None, are_unique: bool) -> None:
        """From ids that are taken as they come, each of which has one of `count` values, if that is known."""
        ids = self._leaf(name)
        if isinstance(ids, Traced):
            ids = self.given_ids[name] = ids.without_features(ids.dims(Kind.FEATURES))
            self.values[name] = ids.map(
                lambda cell: term("unique" if are_unique else "given", (cell,), count, cell.dtype)
            )
            self._routes[name] = _Route(0)
            self._advance(self.graph.data_consumers(name))

    def given(self, name: str) -> Any:
        source, node = self.graph.source(name), self.graph.producers.get(name)
        if source is Source.CONSTANTS or (source is Source.SHAPES and self.graph.position(name) < self._start):
            known = self.statics[name]
            if source is Source.CONSTANTS or not isinstance(known, Unknown):
                return self._with_tokens(known)
        if node is None or name in self._fused or node.op not in _FOLLOWED:
            return self._leaf(name)
        return self._leaf(name) if source is Source.DATA and self._is_outside(node) else None

    def run(self, node: Node, inputs: list[Any]) -> Any:
        if node.op in SHAPE_READERS:
            shaped = inputs[0] if hasattr(inputs[0], "shape") else self.statics.outline(node.inputs[0])
            if shaped is None:
                raise Declined("reads a value whose shape cannot be worked out")
            return self._with_tokens(read_shape(node, shaped.shape))
        if node.op == "CastLike":
            inputs = [inputs[0], self.statics.outline(node.inputs[1]) or inputs[1]]
        require_known(inputs)
        if node.op == "If":
            if len(inputs) == 1:
                raise Declined("branches on data or on a size")
            return tuple(inputs[1:])
        if all(map(_is_known, inputs)):
            try:
                return folding.fold(node, inputs, self.graph.opset)
            except (Declined, *INVALID_OPERANDS):
                pass  # its shape, or what is done to a size, needs terms
        return self._special(node, inputs) or RULES[node.op](self.context, node, *inputs)

    def keep(self, name: str, value: Any, node: Node) -> None:
        routes = [self._routes[source] for source in node.data_inputs if source in self._routes]
        distances = [route.distance for route in routes if route.distance is not None]
        is_routed = bool(distances) or node is self._chooser
        if isinstance(value, Unknown):
            if self.graph.data_consumers(name) or name in self.graph.outputs:
                self.faults.setdefault(value.cause.node or node, Fault(value.cause, is_routed))
            self.values[name] = self._leaf(name, value)
            return
        # A leaf's axes may be misread in a layout such as attention's, and clear once it has been rearranged.
        if node.op in ("Reshape", "Transpose") and isinstance(value, Traced) and self._may_be_misread(value):
            self.values[name] = self._leaf(name)
            return
        self.values[name] = value
        route = self._routes[name] = _Route(None, reduce(or_, (earlier.products for earlier in routes), 0))
        if _multiplies(node, self.values):
            self.products.append(node)
            self.has_routed_products |= isinstance(value, Traced) and bool(value.dims(Kind.SELECTION))
            route.products |= 1 << len(self.products) - 1
        if is_routed and not _is_known(value):
            route.distance = min(distances, default=0) + (node.op not in moves.RULES)
            if isinstance(value, Traced) and len(node.outputs) == 1 and self._record(name, value, route):
                self.values[name], self._routes[name] = self._leaf(name), _Route()
            elif route.distance <= _FARTHEST:
                self._push(self.graph.data_consumers(name))

    def _may_be_misread(self, value: Traced) -> bool:
        """Whether it has rows that share a token, and is made only of leaves that come after the choice."""
        if not value.dims(Kind.MEMBERS) or value.first.choices or value.first.indices:
            return False
        leaves = [part.data[0] for part in subterms(value.first) if part.op == "input"]
        return bool(leaves) and all(self.graph.position(name) > self._start for name in leaves)

    def _with_tokens(self, known: Any) -> Any:
        """Without tokens there is nothing to get wrong, so a Slice of the first has a size of 1."""
        if not isinstance(known, np.ndarray) or known.dtype != object:
            return known
        first = at_most_one(self.context.tokens)
        return folding.size_array([1 if size == first else size for size in known.flat]).reshape(known.shape)

    def _advance(self, nodes: list[Node]) -> None:
        self._push(nodes)
        while self._frontier:
            node = self.graph.nodes[heapq.heappop(self._frontier)[1]]
            if node.op in _FOLLOWED:
                self[next(filter(None, node.outputs))]
            else:
                self.faults.setdefault(node, Fault(Declined(f"{node.proto.op_type} is not understood", node), True))

    def _push(self, nodes: list[Node]) -> None:
        for node in nodes:  # a Range between two counts waits for the sort whose rows it names
            heapq.heappush(self._frontier, (node.op == "Range", node.index))

    def _record(self, name: str, value: Traced, route: _Route) -> bool:
        """Returns whether the value ends a block."""
        cell = value.first
        if not cell.work or value.dims(Kind.SELECTION):
            return False
        slots = len(cell.indices | cell.covered.keys())
        is_whole = not value.dims(Kind.LANES) and slots >= max(self.context.slots, 2) and merging.is_complete(cell)
        self.outcomes.append(Outcome(name, value, route.products, is_whole))
        return is_whole

    def _leaf(self, name: str, failure: Unknown | None = None) -> Traced | Unknown:
        self.leaves.add(name)
        node = self.graph.producers.get(name)
        if node and node.op not in _FOLLOWED and not self._is_outside(node):
            self.faults.setdefault(node, Fault(Declined(f"{node.proto.op_type} is not understood", node), False))
        try:
            if (outline := self.statics.outline(name)) is None:
                raise Declined(f"reads {name!r}, whose shape cannot be worked out")
            has_channels = any(reader.op == "Conv" for reader in self.graph.consumers[name])
            return leaf(self.context, name, outline, 1 if has_channels else None)
        except Declined as declined:
            return failure or Unknown(declined)

    def _special(self, node: Node, inputs: list[Any]) -> Any:
        """The rules that look beyond one node."""
        if node.op == "ReduceSum" and isinstance(inputs[0], products.Unsummed):
            return products.sum_of_products(self.context, node, inputs[0], *map(folding.elements, inputs[1:]))
        if weights := dequantising.on_chosen_weights(self.context, node, inputs):
            return weights
        readers = [reader.op for reader in self.graph.consumers[node.outputs[0]]]
        if node.op == "Mul" and readers == ["ReduceSum"]:
            for data, weights in (inputs, inputs[::-1]):
                if isinstance(data, Traced) and not products.holds_weights(data) and products.holds_weights(weights):
                    return products.Unsummed(data, weights)
        if node.op == "Gather" and isinstance(inputs[0], Traced):
            if (
                node.inputs[0] not in self.graph.producers
                and not inputs[0].dims(Kind.TOKENS)
                and len(inputs[0].axes) > 2
            ):
                raise Diagnosed(f"takes the experts' weights from the input {node.inputs[0]!r}; they must be constants")
            return self._busy_expert(node, *inputs)
        return None

    def _busy_expert(self, node: Node, listed: Traced, position: Any) -> Any:
        """One entry of a list of the busy experts, of which the model takes so many."""
        axis = layout.axis_index(node.attributes.get("axis", 0), len(listed.axes))
        factors = listed.axes[axis]
        if not isinstance(position, np.ndarray) or len(factors) != 1 or not factors[0].selection:
            return None
        if factors[0].selection.keys or factors[0].selection.whole or position.size != 1 or position.item() < 0:
            return None
        siblings = (n for n in self.graph.consumers[node.inputs[0]] if n.op == "Gather" and n.scope == node.scope)
        taken = (self.statics[n.inputs[1]] for n in siblings if n.attributes == node.attributes)
        needed = 1 + max(int(entry.max()) for entry in taken if isinstance(entry, np.ndarray))
        whole = selections.assume_all_found(self.context, listed, listed.dims_of(axis)[0], needed)
        return RULES["Gather"](self.context, node, whole, position)


def _is_known(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_known, value))
    return value is None or isinstance(value, Outline) or layout.is_constant(value)


def _multiplies(node: Node, values: dict[str, Any]) -> bool:
    is_sum_of_products = node.op == "ReduceSum" and isinstance(values.get(node.inputs[0]), products.Unsummed)
    return node.op in products.RULES or node.op in contrib.OPERATORS or is_sum_of_products
