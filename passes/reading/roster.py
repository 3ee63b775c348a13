"""Accounts for every expert: each id has one set of weights, and all experts are of one kind."""

import math
import statistics
from collections.abc import Iterable
from functools import cache, partial

import numpy as np

from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Projection
from moe_fuse.passes.graph import Node
from moe_fuse.passes.reading.experts import Reading, read_expert
from moe_fuse.passes.reading.survey import Survey, listed
from moe_fuse.passes.tracing.algebra import Formula
from moe_fuse.passes.tracing.cells import Cells
from moe_fuse.passes.weights import Lazy

Owners = list[list[list[int]]]  # the expert of each run, token and term


def read_roster(survey: Survey, owners: Owners) -> list[Reading]:
    """One reading for each expert."""
    read = cache(partial(read_expert, width=survey.runs[0].trace.probe.tokens.shape[-1]))
    seen = dict.fromkeys(
        (expert, term.expert)
        for run, by_token in zip(survey.runs, owners, strict=True)
        for terms, ids in zip(run.terms, by_token, strict=True)
        for expert, term in zip(ids, terms, strict=True)
    )
    same = cache(_same)
    readings: dict[int, Reading] = {}
    for expert, formula in seen:
        try:
            reading = read(formula)
        except Declined as declined:
            raise Declined(f"expert {expert} {declined.reason}", _blame(survey, formula)) from None
        if not same(readings.setdefault(expert, reading), reading):
            raise Declined(f"tokens routed to expert {expert} do not all meet the same weights", survey.nodes[-1])
    if missing := set(range(survey.experts)) - readings.keys():
        raise Declined(f"no routing reaches {listed(missing)} of {survey.experts}")

    kinds = [_kind(readings[expert]) for expert in range(survey.experts)]
    usual = statistics.mode(kinds)
    for expert, kind in enumerate(kinds):
        if kind != usual:
            reason = f"expert {expert} is {kind}, unlike expert {kinds.index(usual)}, which is {usual}"
            raise Declined(reason, _blame(survey, dict(seen.keys())[expert]))
    if len(readings[0].layers) > 1 and len({reading.layers[0].matrix for reading in readings.values()}) == 1:
        raise Declined("all experts share their first layer")
    return [readings[expert] for expert in range(survey.experts)]


def _same(a: Reading, b: Reading) -> bool:
    """An exporter may store a weight twice, or reach it in two ways."""

    def equal(x: Lazy | None, y: Lazy | None) -> bool:
        return x == y or bool(x and y and np.array_equal(x.read(), y.read()))

    pairs = zip(a.layers, b.layers, strict=True)
    return _kind(a) == _kind(b) and all(equal(x.matrix, y.matrix) and equal(x.bias, y.bias) for x, y in pairs)


def _kind(reading: Reading) -> str:
    """Everything that experts must have in common, in words."""
    steps = [f"{reading.layers[0].matrix.dtype} {reading.layers[0].op.in_features}", *map(_step, reading.layers)]
    extras = [f"times {reading.gain:.7g}"] * (reading.gain != 1) + ["weighted at its input"] * reading.weighs_input
    return ", ".join([" > ".join(steps), *extras])


def _step(layer: Projection) -> str:
    op = layer.op
    numbers = {name: value for name, value in op.attributes().items() if isinstance(value, float)}
    words: Iterable[str] = (
        str(op.out_features),
        "gated" * op.gated,
        op.activation.replace("none", ""),
        *(f"{name}={value:.7g}" for name, value in numbers.items() if math.isfinite(value)),
    )
    return " ".join(filter(None, words))


def _blame(survey: Survey, expert: Formula) -> Node | None:
    """The node that applies the expert's outermost function, or else its last product."""
    atoms = [atom for atom in expert.atoms() if atom.is_row and atom.kind not in ("input", "vector")]
    atom = min(atoms, key=lambda atom: atom.kind == "linear", default=None)
    for run in survey.runs:
        for node in survey.nodes:
            value = run.trace.values.get(node.outputs[0])
            if isinstance(value, Cells) and any(atom in term for row in set(value.formulas()) for term in row.terms):
                return node
    return None
