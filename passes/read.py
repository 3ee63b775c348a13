"""Explains each block of a model as one description, or says why it cannot."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from moe_fuse.operators.bodies import OLDEST_OPSET
from moe_fuse.passes import find
from moe_fuse.passes.declined import INVALID_OPERANDS, Declined, Diagnosed
from moe_fuse.passes.description import Block
from moe_fuse.passes.find import Reading, Seed
from moe_fuse.passes.graph import Graph, Node
from moe_fuse.passes.reading.describe import describe
from moe_fuse.passes.reading.sums import ranked
from moe_fuse.passes.reading.surroundings import Surroundings
from moe_fuse.passes.tracing import contrib, layout, merging
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.reductions import RANKS_TOKENS
from moe_fuse.passes.tracing.statics import Statics
from moe_fuse.passes.tracing.trace import Outcome, Trace
from moe_fuse.passes.tracing.traced import Kind

UNFORESEEN = "moe-fuse could not read this block"


@dataclass(frozen=True)
class Refusal:
    """A block that stays as it is."""

    node: Node
    reason: str
    experts: int | None = None
    top_k: int | None = None


def read_blocks(statics: Statics, lower_ties: bool, progress: Callable[[int, int], None]) -> Iterator[Block | Refusal]:
    """In the order of the graph. `progress` gets the seeds done and the seeds in all."""
    reader, if_frozen = _Reader(statics, lower_ties), _fusable_if_frozen(statics, lower_ties)
    for done, seed in enumerate(reader.seeds):
        progress(done, len(reader.seeds))
        found, instead = reader.read(seed), if_frozen.pop(seed.node.index, None)
        yield from found if instead is None or any(isinstance(block, Block) for block in found) else instead
    yield from (refusal for refusals in if_frozen.values() for refusal in refusals)
    progress(len(reader.seeds), len(reader.seeds))


def _fusable_if_frozen(statics: Statics, lower_ties: bool) -> dict[int, list[Refusal]]:
    """The blocks that could be fused if no caller could override an initializer, by the position of their seed."""
    graph = statics.graph
    if not graph.overridable:
        return {}
    reader = _Reader(Statics(Graph(graph.model, freeze_inputs=True), statics.read_tensor), lower_ties)
    some = "all the model's weights" if graph.overridable == graph.initializers.keys() else "values that it needs"
    reason = (
        f"{some} are also listed as inputs, as `keep_initializers_as_inputs` does, so a caller may replace them; "
        "`--freeze-inputs` makes them constants"
    )
    blocks = {seed.node.index: [b for b in reader.read(seed) if isinstance(b, Block)] for seed in reader.seeds}
    return {
        index: [Refusal(block.gate, reason, block.experts, block.top_k) for block in found]
        for index, found in blocks.items()
        if found
    }


class _Reader:
    def __init__(self, statics: Statics, lower_ties: bool) -> None:
        self._statics, self._graph, self._lower_ties = statics, statics.graph, lower_ties
        self.seeds = find.find_seeds(statics)
        self._feeding = find.feeding(self._graph, self.seeds)
        self._fused: set[str] = set()  # the outputs of the blocks so far
        self._explained: set[str] = set()  # values whose every use an earlier trace has followed

    def read(self, seed: Seed) -> list[Block | Refusal]:
        """Nothing where the seed proves to be no MoE. Call it in the order of `seeds`."""
        if seed.given_ids in self._explained:
            return []
        try:
            with np.errstate(all="ignore"):
                return self._read(seed)
        except INVALID_OPERANDS as error:  # one odd block must not cost the user the others
            return [Refusal(seed.node, f"{UNFORESEEN} ({error!r}); please report it")]

    def _read(self, seed: Seed) -> list[Block | Refusal]:
        traces: list[Trace] = []
        found: list[Block | Refusal] = []
        for reading in seed.readings if self._graph.opset >= OLDEST_OPSET else ():
            trace = self._trace(seed, reading)
            traces.append(trace)
            outcomes = list(self._blocks(seed, trace))
            if any(isinstance(block, Block) for block in outcomes):
                return outcomes
            found = found or outcomes
        has_products = any(trace.has_routed_products for trace in traces)
        if found or not (has_products or find.has_experts(self._statics, seed, lambda node: self._feeds(node, seed))):
            return found
        return [self._refusal(seed, self._cause(seed, traces))]

    def _feeds(self, node: Node, seed: Seed) -> bool:
        return bool(self._feeding[node] >> self.seeds.index(seed) & 1)

    def _trace(self, seed: Seed, reading: Reading) -> Trace:
        bit, statics = 1 << self.seeds.index(seed), self._statics

        def is_outside(node: Node) -> bool:
            """What the choice depends on is taken as it is, but for the router's own steps and reshapes of rows."""
            if not self._feeding[node] & bit:
                return False
            if node.op in layout.RESHAPES:
                before, after = (statics.outline(names[0]) for names in (node.inputs, node.outputs))
                if before and after and before.shape[-1:] == after.shape[-1:]:
                    return False
            return not (seed.experts and find.is_routing_step(statics, node, seed.experts))

        start = self._graph.position(reading.ids) if reading.ids else seed.node.index
        context = Context(reading.tokens, reading.slots, self._graph.opset, self._lower_ties)
        trace = Trace(statics, context, start, is_outside, self._fused)
        if reading.ids:
            trace.follow_ids(
                reading.ids, seed.experts or find.known_range(statics, reading.ids), find.are_unique(statics, reading)
            )
        else:
            trace.follow_choice(seed.node)
        self._explained |= trace.values.keys() - trace.leaves
        return trace

    def _blocks(self, seed: Seed, trace: Trace) -> Iterator[Block | Refusal]:
        """The best outcomes that share no product. Results for each slot belong to the sum that follows them."""
        taken, chosen = 0, []
        for outcome in ranked(trace.outcomes):
            if not outcome.products & taken and _is_mixture(outcome):
                taken |= outcome.products
                chosen.append(outcome)
        chosen += (o for o in trace.outcomes if o.is_whole and not o.products & taken)
        gate = find.gate_of(self._graph, seed) if seed.node.op not in contrib.OPERATORS else None
        unsummed: Block | None = None
        for outcome in sorted(chosen, key=lambda outcome: self._graph.position(outcome.name)):
            try:
                block = describe(Surroundings(trace, seed.node, self._fused), outcome, gate or seed.node)
            except Declined as declined:
                own = Declined(declined.reason, declined.node or self._graph.producers[outcome.name])
                # What is missing from a sum may lie behind a node that was not understood.
                is_partial = not merging.is_complete(outcome.value.first) or not isinstance(declined, Diagnosed)
                yield self._refusal(seed, (_first_fault(trace, routed=True) if is_partial else None) or own)
                continue
            self._fused.add(outcome.name)
            if unsummed:
                block, unsummed = replace(block, parts=unsummed.parts + block.parts, tokens=unsummed.tokens), None
            if outcome.value.dims(Kind.LANES):
                unsummed = block
            else:
                yield block
        if unsummed:
            yield unsummed

    def _cause(self, seed: Seed, traces: list[Trace]) -> Declined:
        """Only what was established is called a cause. Otherwise the reason names the node that is not understood."""
        if self._graph.opset < OLDEST_OPSET:
            return Declined(f"the model has opset {self._graph.opset}; export it with opset {OLDEST_OPSET} or later")
        if seed.experts and seed.experts > find.MOST_EXPERTS:
            return Declined(f"it chooses among {seed.experts:,} experts; at most {find.MOST_EXPERTS:,} are supported")
        if not traces:
            return self._shapeless(seed)
        trace = traces[0]
        if any(node.scope != seed.node.scope for node in trace.faults) and (loop := self._loop_in(trace)):
            return Diagnosed("the experts take turns in a Loop; export the model by tracing", loop)
        unread = Declined("the experts' results are not summed in a way that is understood")
        return _first_fault(trace, routed=True) or _first_fault(trace, routed=False) or unread

    def _shapeless(self, seed: Seed) -> Declined:
        keys = self._statics.outline(seed.node.inputs[0])
        if keys and seed.node.op == "TopK" and keys.shape:
            if not isinstance(keys.shape[seed.node.attributes.get("axis", -1)], int):
                return Diagnosed(f"TopK {RANKS_TOKENS}", seed.node)
            return Declined("TopK takes a number of experts that is not a constant", seed.node)
        return Declined("the shape of the scores cannot be worked out; export the model with shapes", seed.node)

    def _loop_in(self, trace: Trace) -> Node | None:
        bodies = {id(self._graph.scopes[node.scope]) for node in trace.faults}
        loops = (node for node in self._graph.nodes if node.op == "Loop")
        return next((node for node in loops if id(node.attributes["body"]) in bodies), None)

    def _refusal(self, seed: Seed, cause: Declined) -> Refusal:
        node = cause.node or find.gate_of(self._graph, seed) or seed.node
        return Refusal(node, cause.reason, seed.experts, seed.readings[0].slots if seed.readings else None)


def _first_fault(trace: Trace, routed: bool) -> Declined | None:
    """An established cause goes before a node that is merely not understood."""
    causes = [fault.cause for fault in trace.faults.values() if fault.is_routed == routed]
    return next((cause for cause in causes if isinstance(cause, Diagnosed)), next(iter(causes), None))


def _is_mixture(outcome: Outcome) -> bool:
    """One product behind one mask is no choice among experts."""
    cells = outcome.value.cells.flat
    return any(cell.indices or any(ids & (ids - 1) for ids in cell.covered.values()) for cell in cells)
