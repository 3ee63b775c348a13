"""Traces a block on enough shapes and routings to have seen all that it does."""

import math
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


@dataclass
class Survey:
    site: Site
    context: Context
    tokens: Tokens
    runs: list[Run] = field(default_factory=list)
    failures: dict[int, OriginalFails] = field(default_factory=dict)  # by token count

    def __post_init__(self) -> None:
        self._algebra = Algebra()
        self.logits, self.experts = self._find_logits()
        self._stride = max(selection_sizes(self.site, self.context, self.experts), default=1)
        # Enough tokens to reach every expert. Batch and length differ so that a mix-up of the two shows.
        self.length = max(3, -(-self.experts // (self._stride * self._count((1, 1)))))
        self.nodes: list[Node] = []

    def conduct(self) -> None:
        """Fills `nodes`, whose last is the block's output, and `runs`."""
        length, base = self.length, self._count((2, self.length))
        spread = np.arange(base) * self._stride % self.experts
        first = self._trace((2, length), favouring(spread, self.experts, self._stride))
        obstacle = self._delimit(first)
        self._add(first)
        pairs = [(first, self._favour((2, 2 * length), spread))]
        crowded = [self._favour((1, size), np.array([self.experts - 1])) for size in (length + 2, 2 * length + 4)]
        pairs.append((crowded[0], crowded[1]))
        for size in ((1, 1), (3, length + 1)):
            self._add(self._trace(size, shuffled(self._count(size), self.experts)))
        self._reach_every_expert()
        self._require_full_sums(obstacle)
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
        trace = self._trace(size, favouring(np.resize(firsts, self._count(size)), self.experts, self._stride))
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
            chosen = [
                choice.best.ravel() for run in self.runs for choice in expert_choices(run) if choice.best is not None
            ]
            remaining = np.setdiff1d(unreached, np.concatenate([np.empty(0, int), *chosen]))
            if len(remaining) in (0, len(unreached)):
                return
            unreached = remaining
            self._favour((2, self.length), unreached)

    def _require_full_sums(self, obstacle: Declined | None) -> None:
        chosen, served = set(), set()
        for run in self.runs:
            for choice in expert_choices(run)[:1]:
                assert choice.best is not None
                chosen.update(choice.best.ravel().tolist())
            served.update(owner(term.weight) for terms in set(run.terms) for term in terms)
        counts = {len(terms) for run in self.runs for terms in run.terms}
        if len(counts) == 1 and (None in served or chosen <= served):
            return
        if obstacle:
            raise obstacle
        if None not in served and (lost := sorted(chosen - served)):
            raise Declined(
                f"experts {', '.join(map(str, lost))} of {self.experts} are missing: no token reached them while the "
                "model was traced, so the export is wrong; export again with transformers 5 (`moe-fuse export`), or "
                "trace with an input that reaches every expert"
            )
        raise Declined(f"the block {limits.DROPS_TOKENS}, or gives its tokens different numbers of experts")


def selection_sizes(site: Site, context: Context, experts: int) -> list[int]:
    """The constant k of each selection that leaves some experts out."""
    constants = context.constants
    names = [node.inputs[1] for node in site.selections if len(node.inputs) > 1]
    values = [constants[name] for name in names if constants.graph.source(name) is Source.CONSTANTS]
    return [size for v in values if isinstance(v, np.ndarray) and v.size == 1 and 0 < (size := int(v.item())) < experts]
