"""Sums up a survey as a block's description."""

from dataclasses import replace

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, DType
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Block, KeptRouter, KnownRouter
from moe_fuse.passes.graph import Source
from moe_fuse.passes.reading import kept_router, readers, weighted_sum
from moe_fuse.passes.reading.probes import CROWD, outline
from moe_fuse.passes.reading.roster import Owners, read_roster
from moe_fuse.passes.reading.router import expert_choices, owner, read_router
from moe_fuse.passes.reading.survey import Survey
from moe_fuse.passes.tracing.shapes import Outline, ShapeRule
from moe_fuse.passes.weights import Lazy


def describe(survey: Survey) -> Block:
    runs, nodes, trace = survey.runs, survey.nodes, survey.runs[0].trace
    router, owners = _read_routing(survey)
    readings = read_roster(survey, owners)
    gain, weighs_input = readings[0].gain, readings[0].weighs_input
    if gain != 1 and weighs_input:
        raise Declined("the experts scale both their input and their result", nodes[-1])
    if isinstance(router, KnownRouter):
        router = replace(router, op=replace(router.op, scale=router.op.scale * gain))
    else:
        router = replace(router, scale=gain)

    addends, *other_addends = {weighted_sum.addends(run, nodes) for run in runs}
    shape = ShapeRule.fit([(run.trace.probe.tokens.shape, run.output.shape) for run in runs])
    if shape is None or other_addends:
        raise Declined("the block's result does not follow the shape of its input", nodes[-1])
    kept = [*addends, *((*router.ids, *router.mix) if isinstance(router, KeptRouter) else ())]
    return Block(
        survey.site.gate,
        survey.tokens.name,
        survey.logits,
        router,
        tuple(reading.layers for reading in readings),
        nodes[-1].outputs[0],
        runs[0].output.dtype,
        shape,
        _samples(survey),
        has_16_bit_steps=_has_16_bit_steps(survey, readings[0].layers[0].matrix.dtype),
        weighs_input=weighs_input,
        addends=addends,
        shapes_read=readers.shapes_read(runs, nodes, kept),
        copies_weights=any(isinstance(trace.values.get(name), Lazy) for name in trace.routed),
        notes=_failure_notes(survey),
    )


def _read_routing(survey: Survey) -> tuple[KnownRouter | KeptRouter, Owners]:
    runs = survey.runs
    try:
        known = read_router(runs, survey.k)
    except Declined as unknown:
        node = unknown.node or next((choice.node for choice in expert_choices(runs[0])), survey.site.gate)
        for kept in kept_router.kept_routers(runs, survey.nodes, survey.k, Declined(unknown.reason, node)):
            return kept, [kept_router.routing(kept, run) or [] for run in runs]
        reason = f"{unknown.reason}, and no tensors hold the router's ids and weights side by side"
        raise Declined(reason, node) from None
    return known, [[[owner(term.weight) or 0 for term in terms] for terms in run.terms] for run in runs]


def _has_16_bit_steps(survey: Survey, weights: DType) -> bool:
    """In a 16-bit model, more precision does no harm. In a float32 model, rounding is an operation like any other."""
    trace = survey.runs[0].trace
    narrow = [
        node
        for node in survey.nodes
        for name in (*node.outputs, *node.data_inputs)
        if getattr(trace.values.get(name), "dtype", FLOAT32) in (FLOAT16, BFLOAT16)
    ]
    rounding = next((node for node in narrow if trace.graph.source(node.outputs[0]) is Source.DATA), None)
    if rounding and weights == trace.probe.tokens.dtype == FLOAT32 and not trace.graph.holds_16_bit_floats:
        raise Declined(f"{rounding.op} rounds to 16 bits in a float32 model, which the fused block would not", rounding)
    return bool(narrow)


def _samples(survey: Survey) -> tuple[dict[str, Outline], ...]:
    trace = survey.runs[0].trace
    taken_in = dict.fromkeys(name for node in survey.nodes for name in node.reads if trace.is_outside(name))
    sizes = [(1, 1), (1, 3), (2, survey.length), (3, max(survey.length + 1, CROWD // 3))]
    return tuple(
        {name: outline(shapes, name) for name in taken_in}
        for shapes in (survey.tokens.shapes(survey.context, size) for size in sizes)
    )


def _failure_notes(survey: Survey) -> tuple[str, ...]:
    if not survey.failures:
        return ()
    count, failure = min(survey.failures.items())
    where = f" at node {failure.node.label!r}" if failure.node else ""
    return (f"the original fails{where} on some inputs (token count {count}: {failure.reason}); the fused block runs",)
