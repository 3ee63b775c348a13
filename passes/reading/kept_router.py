"""Finds the ids and weights of a router that has to stay in the graph."""

from collections.abc import Iterator

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import KeptRouter
from moe_fuse.passes.graph import Node
from moe_fuse.passes.reading.router import expert_choices
from moe_fuse.passes.reading.weighted_sum import Run
from moe_fuse.passes.tracing.cells import Cells, formula_ids, token_numbers
from moe_fuse.passes.tracing.choices import SELECTIONS


def kept_routers(runs: list[Run], nodes: list[Node], k: int, why: Declined) -> Iterator[KeptRouter]:
    """The sets of tensors that carry all of the router's influence and hold every run's weights."""
    first = runs[0]
    count, experts = first.trace.probe.logits.shape
    # Only a selection's own output is sure to be a valid id whatever the input.
    selections = sorted((c for c in expert_choices(first) if c.node.op in SELECTIONS), key=lambda c: c.node.index)
    id_options: list[tuple[str, ...]] = [(choice.node.outputs[-1],) for choice in selections if choice.count == k]
    if len(selections) > 1 and sum(choice.count for choice in selections) == k:
        id_options.append(tuple(choice.node.outputs[-1] for choice in selections))

    weights = {term.weight for terms in first.terms for term in terms}
    names = [first.trace.logits, *(name for node in nodes for name in node.outputs)]
    numbers = {n: v for n in names if isinstance(v := first.trace.values.get(n), Cells) and v.axis is None}
    holders = {name: cells for name, cells in numbers.items() if not weights.isdisjoint(cells.formulas())}
    columns = {cells.codes.tobytes(): name for name, cells in reversed(holders.items()) if cells.size == count}
    mix_options: list[tuple[tuple[str, ...], bool]] = [
        ((name,), False) for name, cells in holders.items() if cells.size == count * k
    ]
    mix_options += [((name,), True) for name, cells in holders.items() if cells.size == count * experts]
    mix_options += [(tuple(name for name in holders if name in columns.values()), False)] if len(columns) == k else []

    for ids in id_options:
        for mix, dense in mix_options:
            router = KeptRouter(k, ids, mix, dense, 1.0, why)
            if all(routing(router, run) is not None for run in runs) and _separates(router, first, nodes[-1]):
                yield router


def routing(router: KeptRouter, run: Run) -> list[list[int]] | None:
    """The expert of each token's terms according to `router`; None if its weights are not theirs."""
    trace = run.trace
    parts = [trace.values.get(name) for name in router.mix]
    sized = [part for part in parts if isinstance(part, Cells) and part.size and part.size % trace.count == 0]
    if len(sized) < len(parts):
        return None
    ids: Array = np.hstack([trace.values[name].reshape(trace.count, -1) for name in router.ids])
    codes = np.hstack([part.codes.reshape(trace.count, -1) for part in sized])
    if codes.shape[1] != (trace.probe.logits.shape[1] if router.dense else router.k):
        return None
    if (token_numbers(codes) != np.arange(trace.count)[:, None]).any():
        return None
    weights = formula_ids(np.take_along_axis(codes, ids, 1) if router.dense else codes)
    owners = [dict(zip(*pair, strict=True)) for pair in zip(weights.tolist(), ids.tolist(), strict=True)]
    if any({term.weight.id for term in terms} != own.keys() for terms, own in zip(run.terms, owners, strict=True)):
        return None
    return [[own[term.weight.id] for term in terms] for terms, own in zip(run.terms, owners, strict=True)]


def _separates(router: KeptRouter, run: Run, output: Node) -> bool:
    trace, cut = run.trace, {*router.ids, *router.mix}
    after = trace.graph.ancestors(
        output.outputs,
        lambda node: [n for n in node.data_inputs if n in trace.routed and n not in cut | {trace.logits}],
    )
    reads_logits = trace.logits not in cut and any(trace.logits in node.data_inputs for node in after)
    return not reads_logits and {choice.node for choice in run.choices}.isdisjoint(after)
