"""Finds the tensor that holds each token's weighted sum of experts, and takes that sum apart."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from moe_fuse.passes.declined import Declined, OriginalFails
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing.algebra import Atom, Formula, Monomial, outer_weights
from moe_fuse.passes.tracing.cells import Cells, token_numbers
from moe_fuse.passes.tracing.choices import Choice
from moe_fuse.passes.tracing.evaluation import Unknown
from moe_fuse.passes.tracing.trace import Trace


@dataclass(frozen=True)
class Term:
    weight: Formula
    expert: Formula  # holds the weight itself only where that scales the expert's input


@dataclass(frozen=True)
class Run:
    """A trace that reached the block's output."""

    trace: Trace
    output: Cells
    terms: list[tuple[Term, ...]]  # for each token
    rest: set[Formula]  # what the tokens add besides their experts
    choices: list[Choice]


def per_token(value: object, count: int) -> bool:
    """Whether the value is one row for each token, in their order."""
    if not isinstance(value, Cells) or value.axis is None or value.codes.size != count:
        return False
    tokens = token_numbers(value.codes).ravel()
    return max(value.shape[value.axis + 1 :], default=1) == 1 and bool(
        ((tokens == np.arange(count)) | (tokens < 0)).all()
    )


def find_output(trace: Trace, explored: list[Node]) -> Node | None:
    """The first per-token weighted sum after the last node at which routed values come together."""
    last_merge: dict[str, int] = {}
    best: Node | None = None
    for node in explored:
        routed = [name for name in dict.fromkeys(node.data_inputs) if name in trace.routed]
        sizes = (value.codes.size for name in routed if isinstance(value := trace.values.get(name), Cells))
        merges = len(routed) > 1 or any(size > trace.count for size in sizes)
        latest = node.index if merges else max((last_merge.get(name, -1) for name in routed), default=-1)
        last_merge.update(dict.fromkeys(node.outputs, latest))
        value = trace.values[node.outputs[0]]
        later = best is None or latest > last_merge[best.outputs[0]]
        if (
            later
            and len(node.outputs) == 1
            and per_token(value, trace.count)
            and any(f.weights for f in value.formulas())
        ):
            best = node
    return best


def obstacle(trace: Trace, explored: list[Node], output: Node | None) -> Declined | None:
    """The first thing that could not be followed on the way from the router to the experts' sum."""
    beyond = set(output.outputs if output else ())  # what follows the sum is no part of the block
    in_router: list[Declined] = []
    in_experts: list[Declined] = []
    later: set[Declined] = set()  # what goes wrong only beyond the sum
    for node in explored:
        name = node.outputs[0]
        value = trace.values[name]
        if not beyond.isdisjoint(node.data_inputs):
            beyond.update(node.outputs)
        joins_sum = any(given in trace.routed and given not in beyond for given in node.data_inputs)
        if isinstance(value, Unknown) and not joins_sum:
            later.add(value.cause)
        elif isinstance(value, Unknown) and value.cause not in later:
            is_fatal = name in trace.from_rows or isinstance(value.cause, OriginalFails)
            (in_experts if is_fatal else in_router).append(value.cause)
    # Where there is a sum, an unknown step on routing numbers alone is a side output, such as an auxiliary loss.
    return next(iter(in_experts + ([] if output else in_router)), None)


def run_of(trace: Trace, output: Node, nodes: set[Node]) -> Run:
    value = trace[output.outputs[0]]
    if isinstance(value, Unknown):
        raise value.cause
    if not per_token(value, trace.count):
        raise Declined("the experts' results do not come back to their tokens", output)
    take_apart = cache(_take_apart)
    try:
        parts = [take_apart(formula) for formula in value.formulas()]
    except Declined as declined:
        raise Declined(declined.reason, output) from None
    choices = [choice for choice in trace.chooser.choices if choice.node in nodes]
    return Run(trace, value, [terms for terms, _ in parts], {rest for _, rest in parts}, choices)


def _take_apart(formula: Formula) -> tuple[tuple[Term, ...], Formula]:
    algebra = formula.algebra
    groups: dict[Atom | None, list[tuple[Monomial, float]]] = defaultdict(list)
    for monomial, coefficient in formula.terms.items():
        weights = frozenset().union(*(atom.weights for atom in monomial))
        if len(weights) > 1:
            raise Declined("the experts' results are not combined by a weighted sum")
        groups[next(iter(weights), None)].append((monomial, coefficient))
    terms = []
    for weight, group in groups.items():
        if weight:
            expert = algebra.polynomial(group)
            bare = algebra.unweighted(expert)
            if outer_weights(expert) and (bare.weights or None in outer_weights(expert)):
                raise Declined("the routing weight is applied both inside an expert and after it")
            terms.append(Term(weight.operands[0], bare))
    return tuple(terms), algebra.polynomial(groups.get(None, []))


def addends(run: Run, nodes: list[Node]) -> tuple[str, ...]:
    """The tensors that account for the unweighted part of the sum."""
    trace, found = run.trace, []
    if len(run.rest) > 1:
        raise Declined("a term is added to some tokens only, or without its routing weight", nodes[-1])
    (rest,) = run.rest
    joining = (name for node in nodes if node.outputs[0] in trace.routed for name in node.data_inputs)
    for name in dict.fromkeys(name for name in joining if name not in trace.routed):
        value = trace.values.get(name)
        if isinstance(value, Unknown):
            formulas = {trace.algebra.make("foreign", name)}
        else:
            formulas = set(value.formulas()) if isinstance(value, Cells) and per_token(value, trace.count) else set()
        if len(formulas) == 1 and (term := formulas.pop()).is_row and term.terms.items() <= rest.terms.items():
            found.append(name)
            rest -= term
    if rest.terms:
        raise Declined("the experts' sum includes a term that is neither an expert nor a tensor of its own", nodes[-1])
    return tuple(found)
