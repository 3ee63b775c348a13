"""NonZero and sorts, which pick or order (token, lane) pairs, and the runs into which sorted rows are cut."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from moe_fuse.passes.declined import Declined, Diagnosed
from moe_fuse.passes.tracing import algebra, merging
from moe_fuse.passes.tracing.alignment import align, ranks
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.sizes import Size, divide, unknown
from moe_fuse.passes.tracing.terms import BOOL, INT64, Term, const
from moe_fuse.passes.tracing.traced import Factor, Kind, Selection, Traced, cell_array, each, factor_of
from moe_fuse.passes.weights import lazy

EXPORT_AGAIN = "export again with transformers 5 (`moe-fuse export`) or torch.onnx.export(dynamo=True)"
_FROZEN = f"cuts the sorted rows at fixed places, so an expert's token count was frozen while tracing; {EXPORT_AGAIN}"
_CAPACITY = "limits the tokens that an expert takes; the fused operators have no capacity, so export without one"
_NEEDS_ALL = "the original fails on inputs that leave an expert without tokens; the fused block does not"
_TRUE = const(True, BOOL)


def non_zero(context: Context, mask: Traced) -> Traced:
    """Coordinates, [rank, found]. A mask that was expanded along the rows gives each row's columns as features."""
    mask = mask.without_features(mask.dims(Kind.FEATURES)).merged()
    if mask.dims(Kind.SELECTION, Kind.MEMBERS):
        raise Declined("looks among rows that were already picked")
    axes, columns = mask.axes, []
    if len(axes) > 1 and [f.kind for f in axes[-1]] == [Kind.LANES] and mask.cells.shape[-1] == 1:
        columns = [Factor(Kind.FEATURES, axes[-1][0].count)]
        mask = Traced(axes[:-1], mask.cells[..., 0], mask.dtype)
    flags = each(lambda cell: algebra.cast(cell, BOOL), mask.spelled_out(mask.dims(Kind.LANES)))
    order = Traced((mask.factors,), flags, BOOL).merged().factors
    has_tokens = bool(mask.dims(Kind.TOKENS)) or (context.tokens == 1 and not _lists_experts(flags.ravel().tolist()))
    found = Selection(
        tuple(flags.ravel()), _how_many(context, flags.ravel()) if has_tokens else unknown(), has_tokens=has_tokens
    )
    found = context.selections.setdefault((order, found.keeps), found)

    coordinates = []
    for axis, factors in enumerate(mask.axes):
        shape = [length if dim in mask.dims_of(axis) else 1 for dim, length in enumerate(flags.shape)]
        coordinates += np.broadcast_to(context.positions(factors).reshape(shape), flags.shape).ravel().tolist()
    for column in columns:
        coordinates += [algebra.weights(lazy(np.arange(column.count).reshape(1, -1)))] * flags.size
    by_axis = factor_of(Kind.LANES, len(axes))
    cells = cell_array(coordinates, [len(axes)] * len(by_axis) + [flags.size] + [1] * len(columns))
    return Traced((by_axis, (found.factor, *columns)), cells, INT64)


def _how_many(context: Context, flags: Iterable[Term]) -> Size:
    """The same size that a sum of the mask gives, where that is known."""
    with contextlib.suppress(Declined):
        if not isinstance(count := context.count(flags), int):
            return count
    return unknown()


def _lists_experts(flags: Sequence[Term]) -> bool:
    """With a single token, this is what tells the busy experts from the slots that chose one expert."""
    return len(flags) > 1 and all(
        flag.is_zero or set(flag.covered.values()) == {1 << e} for e, flag in enumerate(flags)
    )


def sort(context: Context, keys: Traced, axis: int, largest: bool) -> tuple[Traced, Traced]:
    """All the keys in order, and where each was."""
    source = keys.axes[axis]
    if source != keys.factors or keys.dims(Kind.MEMBERS) or (context.tokens != 1 and not _has_tokens(keys)):
        raise Declined("sorts the choices in separate batches")
    if (earlier := source[0].selection) and earlier.keys and not largest:
        return _unsort(context, keys, axis, earlier)
    keys = keys.without_features(keys.dims(Kind.FEATURES))
    cells = keys.spelled_out(keys.dims(Kind.LANES))
    tables = [algebra.function_of_id(cell) for cell in cells.flat]
    if earlier or not all(table and np.array_equal(table[1], tables[0][1]) for table in tables):  # type: ignore[index]
        raise Declined("sorts by something other than the experts' ids")
    positions = context.positions(keys.axes[axis]).ravel()
    ordered = Selection((_TRUE,) * cells.size, keys.shape[axis], keys.axes[axis], tuple(cells.flat))
    ordered = context.selections.setdefault((ordered.source, ordered.keys, largest), ordered)
    if not largest and ordered not in context.bounds:
        slots, steps = _slots_and_steps(ordered)
        counts = (
            sum(context.takers(slots, int(e)) for e in np.flatnonzero(steps == s)) for s in range(steps.max() + 1)
        )
        starts = [0, *itertools.accumulate(counts)]
        context.bounds[ordered] = {start: step for step, start in enumerate(starts)} | {ordered.size: len(starts) - 1}
    axes = tuple((ordered.factor,) if factors else () for factors in keys.axes)
    return Traced(axes, cells.ravel(), keys.dtype), Traced(axes, positions, INT64)


def _has_tokens(value: Traced) -> bool:
    return bool(value.dims(Kind.TOKENS, Kind.SELECTION))


def _unsort(context: Context, order: Traced, axis: int, ordered: Selection) -> tuple[Traced, Traced]:
    """Sorting a sort's own indices gives each pair's rank."""
    positions = context.positions(ordered.source)
    if [algebra.size_of(cell) for cell in order.cells.flat] != [algebra.size_of(cell) for cell in positions.flat]:
        raise Declined("sorts rows that are already sorted")
    axes = tuple(ordered.source if number == axis else () for number in range(len(order.axes)))
    values = each(lambda cell: algebra.cast(cell, order.dtype), positions)
    return Traced(axes, values, order.dtype), Traced(axes, ranks(ordered, positions.shape), INT64)


def _slots_and_steps(ordered: Selection) -> tuple[list[Term], np.ndarray]:
    """Each lane's id, and for each value of an id, which of the distinct keys it sorts under."""
    tables = [table for key in ordered.keys if (table := algebra.function_of_id(key))]
    return [slot for slot, _ in tables], np.unique(tables[0][1], return_inverse=True)[1]


def find_run(context: Context, start: Size, stop: Size, among: Selection | None = None) -> Selection | None:
    """The sorted rows from `start` to `stop`, if these are where two experts' rows start."""
    for ordered, bounds in context.bounds.items():
        if among in (None, ordered) and start in bounds and stop in bounds and bounds[start] <= bounds[stop]:
            steps = range(bounds[start], bounds[stop])
            if (ordered, steps.start, steps.stop) not in context.selections:
                slots, step_of = _slots_and_steps(ordered)
                keeps = tuple(algebra.lookup(slot, (step_of >= steps.start) & (step_of < steps.stop)) for slot in slots)
                size = stop - start if steps and stop != ordered.size else unknown()
                context.selections[ordered, steps.start, steps.stop] = Selection(
                    keeps, size, whole=ordered, steps=steps
                )
            return context.selections[ordered, steps.start, steps.stop]
    return None


def cut(context: Context, value: Traced, dim: int, start: Size, stop: Size | None) -> Traced:
    """A Slice of a selection; to its end if `stop` is None."""
    selection = value.factors[dim].selection
    assert selection
    if run := find_run(context, start, selection.size if stop is None else stop, selection):
        return value.replace_factor(dim, [run.factor], value.cells)
    if selection.keys and isinstance(start, int) and isinstance(stop, int | None):
        raise Diagnosed(_FROZEN)
    if not selection.keys and selection.has_tokens and start == 0:
        raise Diagnosed(_CAPACITY)
    raise Declined("cuts picked rows at a place that is not understood")


def assume_all_found(context: Context, value: Traced, dim: int, needed: Size) -> Traced:
    """A list of the busy experts, of which the model takes `needed`. If that is all, it runs only when all are busy."""
    selection = value.factors[dim].selection
    assert selection
    possible = [lane for lane, keep in enumerate(selection.keeps) if not keep.is_zero]
    if selection.has_tokens:
        raise Diagnosed(f"takes a fixed number of picked rows, so a count was frozen while tracing; {EXPORT_AGAIN}")
    if needed != len(possible):
        raise Diagnosed(
            f"takes {needed} busy experts where there can be {len(possible)}, "
            f"so their number was frozen while tracing; {EXPORT_AGAIN}"
        )
    context.notes[_NEEDS_ALL] = None
    cells = value.spelled_out([dim]).take(possible, dim)
    return value.replace_factor(dim, factor_of(Kind.LANES, needed), cells if needed != 1 else cells.squeeze(dim))


def join_runs(context: Context, values: Sequence[Traced], axis: int) -> Traced:
    """Every run of one sort, in order, is that sort again."""
    runs = [value.axes[axis][0].selection if len(value.axes[axis]) == 1 else None for value in values]
    filled = [(value, run) for value, run in zip(values, runs, strict=True) if run and (run.steps or not run.whole)]
    ordered = filled[0][1].whole if filled else None
    if ordered is None or not all(run and run.whole is ordered for run in runs):
        raise Declined("joins picked rows that are not the runs of one sort")
    slots, step_of = _slots_and_steps(ordered)
    owners = [(step, number) for number, (_, run) in enumerate(filled) for step in run.steps]
    if [step for step, _ in owners] != list(range(step_of.max() + 1)):
        raise Declined("does not join the rows of every expert, once each and in order")
    parts = align(context, [value for value, _ in filled], apart=[axis])
    dim = parts[0].dims_of(axis)[0]
    by_lane = cell_array(slots, [-1 if d == dim else 1 for d in range(parts[0].cells.ndim)])
    cells = each(
        lambda slot, *options: merging.choose(slot, [options[owners[step][1]] for step in step_of]),
        by_lane,
        *(part.cells for part in parts),
    )
    return parts[0].replace_factor(dim, [ordered.factor], cells)


def counting(context: Context, start: Size, stop: Size) -> Traced:
    """A Range with a step of 1."""
    if start == 0 and isinstance(lanes := divide(stop, context.tokens), int) and lanes > 0:
        axis = (*factor_of(Kind.TOKENS, context.tokens), *factor_of(Kind.LANES, lanes))
        return Traced((axis,), context.positions(axis), INT64)
    if (run := find_run(context, start, stop)) and run.whole:
        return Traced(((run.factor,),), ranks(run.whole, [-1]), INT64)
    raise Declined("counts something other than the tokens or their choices")
