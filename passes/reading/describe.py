"""Describes the nodes that replace one traced value."""

from dataclasses import dataclass

from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Block, Fused, Operand, Part, converted, operands_of, standard
from moe_fuse.passes.graph import Node
from moe_fuse.passes.reading.per_choice import PerChoice
from moe_fuse.passes.reading.per_token import PerToken
from moe_fuse.passes.reading.router import Router, read_router
from moe_fuse.passes.reading.sources import RowOrder, Sources, in_row_order
from moe_fuse.passes.reading.sums import Mixture, Slots, read_mixture
from moe_fuse.passes.reading.surroundings import (
    Surroundings,
    names_read,
    needed_since,
    release_experts,
    require_no_cancelling,
)
from moe_fuse.passes.tracing import contrib
from moe_fuse.passes.tracing.sizes import Sizes
from moe_fuse.passes.tracing.terms import subterms
from moe_fuse.passes.tracing.trace import Outcome
from moe_fuse.passes.tracing.traced import Traced


@dataclass(frozen=True)
class _Lowered:
    value: Operand
    nodes: PerChoice
    router: Router | None


def describe(surroundings: Surroundings, outcome: Outcome, gate: Node) -> Block:
    trace, order = surroundings.trace, in_row_order(outcome.value)
    assert order
    mixture = read_mixture(order.value)
    if any(row.width != order.value.width for row in mixture.rows):
        raise Declined("an expert's result is one number that is repeated")
    sources = Sources(trace, outcome.name, order.members)
    try:
        if order.members != 1:
            raise Declined("it chooses once for many rows, such as a sequence or an image")
        lowered, router_stays = _with_router(surroundings, mixture, sources), None
    except Declined as declined:
        if surroundings.start.op in contrib.OPERATORS:
            raise
        nodes = PerChoice(mixture, PerToken(sources, None), sources)
        lowered, router_stays = _Lowered(nodes.result(), nodes, None), declined

    rows = trace.context.tokens * order.members
    given = (rows, *[len(mixture.ids)] * (not mixture.is_summed), order.value.width)
    value = _in_original_shape(converted(lowered.value, outcome.value.dtype), given, order, sources)
    kept = names_read(value)
    if mixture.addend:
        require_no_cancelling(trace, outcome.name, mixture.addend)
    shapes = release_experts(trace, outcome, kept, sources, surroundings.fused)
    experts = lowered.nodes.experts
    cut = surroundings.cut(outcome.name, names_read(value, *shapes.values()), mixture, experts, order.members)
    first = next(node for node in operands_of(value) if isinstance(node, Fused) and node.matrices)
    return Block(
        gate,
        experts,
        len(mixture.ids),
        (Part(outcome.name, value, lowered.nodes.plan, shapes, cut),),
        lowered.router.kind if lowered.router else "own",
        router_stays,
        names_read(first.inputs["x"])[-1 if "order" not in first.inputs else 0],
        sources.name_of(mixture.ids),
        tuple(trace.context.notes),
    )


def _with_router(surroundings: Surroundings, mixture: Mixture, sources: Sources) -> _Lowered:
    """Raises with the reason why the original's router has to stay."""
    router = read_router(mixture.ids, [*([mixture.mix] if mixture.mix else []), *_factors_inside(mixture)])
    per_token = PerToken(sources, router)
    nodes = PerChoice(mixture, per_token, sources)
    value, chooser = nodes.result(), router.choice.node
    if (per_token.tells_slots_apart or not mixture.is_summed) and not router.choice.is_sorted:
        raise Declined("its choices come in no defined order, and are not all treated alike", chooser)
    trace = surroundings.trace
    needed = needed_since(trace.graph, names_read(value), chooser.index, surroundings.fused)
    # A step that is not understood may turn a mask of minus infinity into NaN, which every top-k ranks in its own way.
    for key in subterms(router.choice.keys):
        step = trace.graph.producers.get(key.data[0]) if key.op == "input" else None
        sources_of_step = (trace.values.get(name) for name in step.inputs) if step and step in trace.faults else ()
        if step and any(isinstance(value, Traced) and value.first.has_case for value in sources_of_step):
            raise trace.faults[step].cause
    if chooser in needed:
        fault = next((trace.faults[node].cause for node in needed if node in trace.faults), None)
        raise fault or Declined("nodes that are not understood read its choice", chooser)
    return _Lowered(value, nodes, router)


def _factors_inside(mixture: Mixture) -> list[Slots]:
    """Routing weights that multiply an expert's input or hidden values, not its result."""
    by_slot = []
    for row in mixture.rows:
        factors = (arg for part in subterms(row) if part.op == "Mul" for arg in part.args)
        by_slot.append([factor for factor in factors if factor.width == 1 and factor.choices and not factor.indices])
    return [tuple(max(factors, key=lambda factor: factor.height) for factors in by_slot)] if all(by_slot) else []


def _in_original_shape(value: Operand, given: Sizes, order: RowOrder, sources: Sources) -> Operand:
    if order.value.shape != given:
        value = sources.reshaped(value, order.value.shape)
    if order.axes != tuple(range(len(order.axes))):
        value = standard("Transpose", value, perm=[order.axes.index(axis) for axis in range(len(order.axes))])
    return value
