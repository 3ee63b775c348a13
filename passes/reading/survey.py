"""Traces a block on enough shapes and routings to have seen all that it does."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined, OriginalFails
from moe_fuse.passes.find import Site
from moe_fuse.passes.graph import Node, Source
from moe_fuse.passes.reading import limits, weighted_sum
from moe_fuse.passes.reading.probes import Context, Size, Tokens, favouring, outline, shuffled
from moe_fuse.passes.reading.router import expert_choices, owner
from moe_fuse.passes.reading.weighted_sum import Run
from moe_fuse.passes.tracing.algebra import Algebra
from moe_fuse.passes.tracing.trace import Probe, Trace

MOST_EXPERTS = 4096


class NotRouter(Exception):
    """The selection is over a vocabulary, or over tokens."""


def listed(experts: Iterable[int]) -> str:
    ids = sorted(experts)
    return f"expert{'s' * (len(ids) > 1)} {', '.join(map(str, ids))}"


@dataclass
class Survey:
    site: Site
    context: Context
    tokens: Tokens
    # What `conduct` finds, in this order.
    logits: str = ""
    experts: int = 0
    stride: int = 0  # k as far as the selections show it
    length: int = 0  # of an input that can reach every expert
    nodes: list[Node] = field(default_factory=list)  # the last one gives the block's output
    runs: list[Run] = field(default_factory=list)
    failures: dict[int, OriginalFails] = field(default_factory=dict)  # by token count
    _algebra: Algebra = field(default_factory=Algebra)

    def conduct(self) -> None:
        self.logits, self.experts = self._find_logits()
        self.stride = self._largest_selection()
        # Batch and length differ so that a mix-up of the two shows.
        self.length = length = max(3, -(-self.experts // (self.stride * self._count((1, 1)))))
        base = self._count((2, length))
        spread = np.arange(base) * self.stride % self.experts
        first = self._trace((2, length), favouring(spread, self.experts, self.stride))
        obstacle = self._delimit(first)
        self._add(first)
        if not self.runs:
            raise self.failures[first.count]
        pairs = [(first, self._favour((2, 2 * length), spread))]
        crowded = [self._favour((1, size), np.array([self.experts - 1])) for size in (length + 2, 2 * length + 4)]
        pairs.append((crowded[0], crowded[1]))
        for size in ((1, 1), (3, length + 1)):
            self._add(self._trace(size, shuffled(self._count(size), self.experts)))
        self._reach_every_expert()
        self._require_full_sums(obstacle)
        limits.refuse_unseen_branches(self.nodes, [run.trace for run in self.runs])
        for small, large in pairs:
            limits.refuse_limits(self.nodes, small, large)

    @property
    def k(self) -> int:
        return max(len(terms) for run in self.runs for terms in run.terms)

    def _find_logits(self) -> tuple[str, int]:
        shapes = self.tokens.shapes(self.context, (2, 3))
        count = self._count((2, 3))
        for name in reversed(self.site.logits):
            shape = outline(shapes, name).shape
            if shape and math.prod(shape[:-1]) == count:
                if not 2 <= shape[-1] <= MOST_EXPERTS:
                    raise NotRouter
                return name, shape[-1]
        raise Declined("the gate does not give one row of logits for each token")

    def _largest_selection(self) -> int:
        constants, selections = self.context.constants, self.site.selections
        names = [node.inputs[1] for node in selections if len(node.inputs) > 1]
        values = [constants[name] for name in names if constants.graph.source(name) is Source.CONSTANTS]
        sizes = [int(value.item()) for value in values if isinstance(value, np.ndarray) and value.size == 1]
        return max((size for size in sizes if 0 < size < self.experts), default=len(selections))

    def _count(self, size: Size) -> int:
        count = math.prod(outline(self.tokens.shapes(self.context, size), self.tokens.name).shape[:-1])
        if not count:
            raise Declined("the block's input holds no tokens")
        return count

    def _trace(self, size: Size, logits: Array) -> Trace:
        shapes = self.tokens.shapes(self.context, size)
        probe = Probe(shapes, outline(shapes, self.tokens.name), outline(shapes, self.logits), logits)
        if math.prod(probe.gate.shape) != logits.size:
            raise Declined("the gate does not give one row of logits for each token")
        return Trace(self.context.constants, self._algebra, self.tokens.name, self.logits, probe)

    def _favour(self, size: Size, firsts: Array) -> Trace:
        trace = self._trace(size, favouring(np.resize(firsts, self._count(size)), self.experts, self.stride))
        self._add(trace)
        return trace

    def _delimit(self, trace: Trace) -> Declined | None:
        """Sets `nodes`. Returns what to blame should the sum found prove to be incomplete."""
        explored = trace.explore()
        output = weighted_sum.find_output(trace, explored)
        obstacle = weighted_sum.obstacle(trace, explored, output)
        if trace.faults:
            reasons = dict.fromkeys(fault.reason for fault in [*trace.faults, *filter(None, [obstacle])])
            raise Declined(". Also, ".join(reasons), trace.faults[0].node)
        if output is None:
            raise obstacle or Declined("the experts' results are never weighted and summed for each token")
        self.nodes = trace.graph.ancestors(
            output.outputs, lambda node: [n for n in node.reads if not trace.is_outside(n)]
        )
        return obstacle

    def _add(self, trace: Trace) -> None:
        try:
            self.runs.append(weighted_sum.run_of(trace, self.nodes[-1], set(self.nodes)))
        except OriginalFails as failure:
            self.failures.setdefault(trace.count, failure)
        if trace.faults:
            raise trace.faults[0]

    def _reach_every_expert(self) -> None:
        """Group limits and small static shapes leave some experts out of the first runs."""
        unreached = np.arange(self.experts)
        while True:
            chosen = [choice.picks.ravel() for run in self.runs for choice in expert_choices(run)]
            remaining = np.setdiff1d(unreached, np.concatenate([np.empty(0, int), *chosen]))
            if len(remaining) in (0, len(unreached)):
                return
            unreached = remaining
            self._favour((2, self.length), unreached)

    def _require_full_sums(self, obstacle: Declined | None) -> None:
        """Every token must get as many experts as every other, and no expert may be chosen in vain."""
        served: set[int | None] = set()
        passed_over: set[int] = set()
        for run in self.runs:
            owners = [{owner(term.weight) for term in terms} for terms in run.terms]
            served.update(*owners)
            for choice in expert_choices(run)[:1]:
                chosen = choice.picks.reshape(len(owners), -1)[:, : self.stride].tolist()
                passed_over.update(*(set(ids) - own for ids, own in zip(chosen, owners, strict=True)))
        counts = {len(terms) for run in self.runs for terms in run.terms}
        lost = set() if None in served else passed_over - served
        if len(counts) == 1 and not lost:
            return
        if obstacle:
            raise obstacle
        if lost and lost == passed_over:
            raise Declined(
                f"the export lacks {listed(lost)} of {self.experts}, which no token reached while it was traced, so it "
                "is wrong; export again with transformers 5 (`moe-fuse export`), or on an input that reaches them all"
            )
        raise Declined(
            "some tokens get fewer experts than others, as with a capacity limit or experts that compute nothing, "
            "and the fused operators give every token all of its k"
        )
