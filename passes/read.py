"""Explains each block of a model as one description, or says why it cannot."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from moe_fuse.arrays import FLOAT_TYPES
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Block, KeptRouter, KnownRouter
from moe_fuse.passes.find import Site, find_sites
from moe_fuse.passes.graph import Graph, Node, Source
from moe_fuse.passes.reading import contrib, kept_router, readers, weighted_sum
from moe_fuse.passes.reading.experts import Reading, read_expert
from moe_fuse.passes.reading.probes import Context, Tokens, outline
from moe_fuse.passes.reading.router import expert_choices, owner, read_router
from moe_fuse.passes.reading.survey import NotRouter, Survey, selection_sizes
from moe_fuse.passes.tracing import products
from moe_fuse.passes.tracing.algebra import Formula
from moe_fuse.passes.tracing.cells import Cells
from moe_fuse.passes.tracing.evaluation import Constants
from moe_fuse.passes.tracing.shapes import Derived, Outline, ShapeRule
from moe_fuse.passes.weights import Lazy

OLDEST_OPSET = 13


@dataclass(frozen=True)
class Refusal:
    """A block that stays as it is."""

    node: Node
    reason: str
    experts: int | None = None
    top_k: int | None = None


def find_candidates(graph: Graph) -> list[Site | Node]:
    """In the order of the graph."""
    candidates = [*find_sites(graph), *(node for node in graph.nodes if node.op in contrib.OPERATORS)]
    return sorted(candidates, key=lambda found: (found if isinstance(found, Node) else found.gate).index)


class Reader:
    def __init__(self, constants: Constants) -> None:
        self._context = Context(constants)
        self._graph = constants.graph

    def read(self, candidate: Site | Node) -> Block | Refusal | None:
        """None where the candidate proves to be no MoE. Call it in the order of the graph."""
        with np.errstate(all="ignore"):
            found = self._read_operator(candidate) if isinstance(candidate, Node) else self._read_site(candidate)
        if not isinstance(found, Block):
            return found
        if reason := self._unsupported(found):
            return Refusal(found.gate, reason, len(found.experts), found.router.k)
        self._context.derived[found.output] = Derived(found.tokens, found.output_shape, found.output_type)
        return found

    def _unsupported(self, block: Block) -> str | None:
        if self._graph.opset < OLDEST_OPSET:
            return f"the model has opset {self._graph.opset}; export it again with opset {OLDEST_OPSET} or later"
        if block.dtype not in FLOAT_TYPES:
            return f"the experts compute in {block.dtype}; float32, float16 and bfloat16 are supported"
        return "its sum is entangled with that of another block" if block.output in self._context.derived else None

    def _read_operator(self, node: Node) -> Block | Refusal:
        try:
            return contrib.read_contrib(node, self._context)
        except Declined as declined:
            return Refusal(node, declined.reason, None, node.attributes.get("k", 1))

    def _read_site(self, site: Site) -> Block | Refusal | None:
        refusals = []
        for tokens in self._inputs_to_try(site):
            survey = None
            try:
                survey = Survey(site, self._context, tokens)
                survey.conduct()
                return _describe(survey)
            except NotRouter:
                return None
            except Declined as declined:
                experts = survey.experts if survey else None
                top_k = (
                    max(selection_sizes(site, self._context, experts), default=len(site.selections))
                    if experts
                    else None
                )
                refusals.append(Refusal(declined.node or site.gate, declined.reason, experts, top_k))
        return refusals[0] if refusals and site.has_experts else None

    def _inputs_to_try(self, site: Site) -> Iterator[Tokens]:
        """The gate's input is nearly always the experts' too."""
        shapes = self._context.shapes((2, 3))
        gate_input = self._gate_input(site.gate)
        known = {name: found for name in (*site.gate_inputs, *site.other_inputs) if (found := shapes.outline(name))}
        fitting = [
            n for n in site.gate_inputs if n in known and (not gate_input or known[n].shape[-1:] == gate_input.shape)
        ]
        yield from map(Tokens, fitting[:1])
        if gate_input and not fitting:
            for leading in ((1, 1), (1,)):
                yield Tokens(site.gate_inputs[0], replace(gate_input, shape=leading + gate_input.shape))
        others = (name for name in site.other_inputs if name in known and name not in site.gate_inputs)
        yield from (Tokens(name) for name in others if len(known[name].shape) > 1 and known[name].dtype in FLOAT_TYPES)

    def _gate_input(self, gate: Node) -> Outline | None:
        """The width and type of the rows that the gate takes, where its weights show them."""
        if gate.op == "Einsum" or self._graph.source(gate.inputs[1]) is not Source.CONSTANTS:
            return None
        if "K" in gate.attributes:
            return Outline((gate.attributes["K"],), self._context.constants[gate.inputs[2]].dtype)
        weights = self._context.constants[gate.inputs[1]]
        if len(getattr(weights, "shape", ())) != 2 or gate.attributes.get("transA"):
            return None
        return Outline((weights.shape[gate.attributes.get("transB", 0)],), weights.dtype)


def _describe(survey: Survey) -> Block:
    runs, nodes, first = survey.runs, survey.nodes, survey.runs[0]
    router, readings = _read_routing(survey)
    gain = readings[0].gain
    if isinstance(router, KnownRouter):
        router = replace(router, op=replace(router.op, scale=router.op.scale * gain))
    else:
        router = replace(router, scale=gain)
    if gain != 1 and readings[0].weighs_input:
        raise Declined("the experts scale both their input and their result", nodes[-1])
    addends = {weighted_sum.addends(run, nodes) for run in runs}
    shape = ShapeRule.fit([(run.trace.probe.tokens.shape, run.output.shape) for run in runs])
    if shape is None or len(addends) > 1:
        raise Declined("the block's result does not follow the shape of its input", nodes[-1])
    kept = [*next(iter(addends)), *((*router.ids, *router.mix) if isinstance(router, KeptRouter) else ())]
    taken_in = dict.fromkeys(name for node in nodes for name in node.reads if first.trace.is_outside(name))
    sizes = [(1, 1), (1, 3), (2, survey.length), (3, survey.length + 1)]
    return Block(
        survey.site.gate,
        survey.tokens.name,
        survey.logits,
        router,
        tuple(reading.layers for reading in readings),
        nodes[-1].outputs[0],
        first.output.dtype,
        shape,
        tuple(
            {name: outline(shapes, name) for name in taken_in}
            for shapes in map(partial(survey.tokens.shapes, survey.context), sizes)
        ),
        weighs_input=readings[0].weighs_input,
        addends=addends.pop(),
        shapes_read=readers.shapes_read(runs, nodes, kept),
        copies_weights=any(isinstance(first.trace.values.get(name), Lazy) for name in first.trace.routed),
        notes=_failure_notes(survey),
    )


def _read_routing(survey: Survey) -> tuple[KnownRouter | KeptRouter, list[Reading]]:
    runs = survey.runs
    try:
        known = read_router(runs, survey.k)
    except Declined as why:
        selection = next((choice.node for choice in expert_choices(runs[0])), survey.site.gate)
        blocked = Declined(
            f"{why.reason}, and the router's ids and weights cannot be taken as they are", why.node or selection
        )
        for kept in kept_router.kept_routers(runs, survey.nodes, survey.k, Declined(why.reason, why.node or selection)):
            return kept, _read_experts(survey, [kept_router.routing(kept, run) or [] for run in runs])
        raise blocked from None
    owners = [[[owner(term.weight) or 0 for term in terms] for terms in run.terms] for run in runs]
    return known, _read_experts(survey, owners)


def _read_experts(survey: Survey, owners: list[list[list[int]]]) -> list[Reading]:
    """`owners` gives the expert for each run, token and term."""
    read = cache(partial(read_expert, width=survey.runs[0].trace.probe.tokens.shape[-1]))
    seen: dict[tuple[int, Formula], None] = {}
    for run, by_token in zip(survey.runs, owners, strict=True):
        for terms, ids in zip(run.terms, by_token, strict=True):
            seen.update(dict.fromkeys(zip(ids, (term.expert for term in terms), strict=True)))
    readings: dict[int, Reading] = {}
    formulas = {expert: formula for expert, formula in seen}
    for expert, formula in seen:
        try:
            reading = read(formula)
        except Declined as declined:
            raise Declined(f"expert {expert} {declined.reason}", _blame(survey, formula)) from None
        if readings.setdefault(expert, reading) != reading:
            raise Declined(f"tokens routed to expert {expert} do not all meet the same weights", survey.nodes[-1])
    if missing := sorted(set(range(survey.experts)) - readings.keys()):
        raise Declined(f"no routing reaches experts {', '.join(map(str, missing))} of {survey.experts}")

    kinds = {expert: _kind(reading) for expert, reading in readings.items()}
    usual = max(set(kinds.values()), key=list(kinds.values()).count)
    if odd := [expert for expert in sorted(kinds) if kinds[expert] != usual]:
        reason = f"expert {odd[0]} is {kinds[odd[0]]} where the others are {usual}; fused experts must be alike"
        raise Declined(reason, _blame(survey, formulas[odd[0]]))
    if len({reading.layers[0].matrix for reading in readings.values()}) == 1 and len(readings[0].layers) > 1:
        raise Declined("all experts share their first layer")
    return [readings[expert] for expert in range(survey.experts)]


def _kind(reading: Reading) -> str:
    """Everything that experts must have in common, in words."""
    layers = [
        " ".join(
            f"{name}={value:.7g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in layer.op.attributes().items()
        )
        + f" {layer.matrix.dtype}"
        for layer in reading.layers
    ]
    return (
        f"[{'; '.join(layers)}]"
        + ("" if reading.gain == 1 else f" times {reading.gain:.7g}")
        + " on a weighted input" * reading.weighs_input
    )


def _blame(survey: Survey, expert: Formula) -> Node:
    """The last node before the weighting at which this expert's formula gains a function; else its last product."""
    atoms = [atom for atom in expert.atoms() if atom.is_row and atom.kind not in ("input", "vector")]
    functions = [atom for atom in atoms if atom.kind != "linear"]
    for atom in (functions or atoms)[:1]:
        for run in survey.runs:
            for node in survey.nodes:
                value = run.trace.values.get(node.outputs[0])
                if isinstance(value, Cells) and any(atom in m for f in set(value.formulas()) for m in f.terms):
                    return node
    return next((node for node in reversed(survey.nodes) if node.op in products.OPERATORS), survey.site.gate)


def _failure_notes(survey: Survey) -> tuple[str, ...]:
    if not survey.failures:
        return ()
    count, failure = min(survey.failures.items())
    where = f" at node {failure.node.label!r}" if failure.node else ""
    return (
        f"the original fails on some inputs, such as one of {count} token{'s' * (count > 1)}{where} ({failure.reason}); the fused block does not",
    )
