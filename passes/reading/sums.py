"""Splits a traced tensor into what each slot contributes, and picks the tensors that are worth replacing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES
from moe_fuse.passes.declined import Declined, Diagnosed
from moe_fuse.passes.reading.sources import in_row_order
from moe_fuse.passes.tracing import algebra, merging
from moe_fuse.passes.tracing.selections import EXPORT_AGAIN
from moe_fuse.passes.tracing.terms import Term, subterms, summands
from moe_fuse.passes.tracing.trace import Outcome
from moe_fuse.passes.tracing.traced import Kind, Traced

Slots = tuple[Term, ...]  # one term for each of a token's k choices
_SAFE_SCALES = 2.0**-10, 2.0**10


@dataclass(frozen=True)
class Mixture:
    ids: Slots
    rows: Slots  # each chosen expert's result
    is_summed: bool  # otherwise the results stay side by side
    mix: Slots | None = None  # what each result is multiplied by
    addend: Term | None = None  # a residual or a shared expert that the original adds among the routed ones


def ranked(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Best first: the most work of the most experts, summed and weighted; and among equals the earliest."""

    def extent(outcome: Outcome) -> tuple[int, ...]:
        cells = set(outcome.value.cells.flat)
        slots = {slot for cell in cells for slot in (*cell.indices, *cell.covered)}
        is_summed = not outcome.value.dims(Kind.LANES)
        has_a_row_a_slot = all(len(cell.indices | cell.covered.keys()) == 1 for cell in cells) and len(cells) == len(
            slots
        )
        is_even = is_summed or (has_a_row_a_slot and len(slots) > 1)
        compared = sum(ids.bit_count() for cell in cells for ids in cell.covered.values())
        is_complete = all(map(merging.is_complete, cells))
        return (
            outcome.is_whole,
            is_even,
            outcome.value.first.work,
            len(slots),
            is_complete,
            is_summed,
            0 if is_complete else compared,
        )

    def weighting(outcome: Outcome) -> int:
        """How many things chosen by an id it has taken in."""
        return sum(
            part.op in ("lookup", "pick", "weights") and bool(part.choices) for part in subterms(outcome.value.first)
        )

    by_extent = defaultdict(list)
    for outcome in outcomes:
        if in_row_order(outcome.value):
            by_extent[extent(outcome)].append(outcome)
    groups = (by_extent[key] for key in sorted(by_extent, reverse=True))
    return [max(group, key=weighting) if len(group) > 1 else group[0] for group in groups]


def read_mixture(value: Traced) -> Mixture:
    if value.dtype not in FLOAT_TYPES:
        raise Diagnosed(f"the experts' results are {value.dtype}; float32, float16 and bfloat16 are supported")
    if value.dims(Kind.LANES):
        with _of_the_block():
            results = tuple(map(merging.collapsed, value.spelled_out(value.dims(Kind.LANES)).flat))
        return Mixture(tuple(map(_index_of, results)), results, is_summed=False)
    total = value.first.args[0] if value.first.op == "Cast" and value.first.args[0].dtype == FLOAT32 else value.first
    _require_every_expert(total)
    parts = list(summands(total))
    cases = [part for part in parts if part.covered]
    by_index: dict[Term, list[Term]] = defaultdict(list)
    addends: list[Term] = []
    with _of_the_block():
        merged = merging.by_slot(cases).values() if cases else ()
    for part in [*(part for part in parts if not part.covered), *merged]:
        for inner in summands(part):
            (by_index[_index_of(inner)] if inner.indices else addends).append(inner)
    if not by_index:
        raise Declined("no product's matrix is chosen by an id")
    if len(addends) > 1 or any(addend.is_static for addend in addends):
        raise Declined("other terms are added between the experts' results, and a new order could round differently")
    ids = tuple(sorted(by_index, key=_rank))
    results = tuple(algebra.add(*by_index[index]) for index in ids)
    rows, mix = zip(*map(_weighed, results), strict=True)
    if None in mix:
        return Mixture(ids, results, True, None, *addends)
    return Mixture(ids, rows, True, mix, *addends)


@contextmanager
def _of_the_block() -> Iterator[None]:
    """The reasons of `merging` have no subject, which in a trace is the node."""
    try:
        yield
    except Declined as declined:
        raise type(declined)(f"the block {declined.reason}") from None


def _index_of(result: Term) -> Term:
    if len(result.indices) != 1:
        raise Declined("the experts' results are combined by something other than a sum")
    return next(iter(result.indices))


def _rank(index: Term) -> int:
    slot = (algebra.function_of_id(index) or (index,))[0]
    return int(slot.data[1]) if slot.op == "id" else 0


def _require_every_expert(total: Term) -> None:
    for slot, ids in total.covered.items():
        missing = [expert for expert in range(slot.domain or 0) if not ids >> expert & 1]
        if slot.op == "id" and missing:
            listed = ", ".join(map(str, missing[:8])) + ", ..." * (len(missing) > 8)
            raise Diagnosed(
                f"the sum lacks expert{'s' * (len(missing) > 1)} {listed} of {slot.domain}, as happens when tracing "
                f"drops those that its input does not reach; {EXPORT_AGAIN}"
            )


def _weighed(result: Term) -> tuple[Term, Term | None]:
    """An expert's result, and the number that it is multiplied by."""
    # A 16-bit result that is weighed in float32 and narrowed again: MoECombine does the same.
    if result.op == "Cast" and result.args[0].dtype == FLOAT32:
        rows, weight = _weighed(result.args[0])
        is_round_trip = algebra.is_widening(rows) and rows.args[0].dtype == result.dtype
        return (rows.args[0], weight) if weight and is_round_trip else (result, None)
    for rows, weight in (result.args, result.args[::-1]) if result.op == "Mul" else ():
        if weight.width == 1 and not weight.indices:
            is_scale = weight.op == "const" and _SAFE_SCALES[0] <= abs(weight.data) <= _SAFE_SCALES[1]
            inner, share = _weighed(rows) if is_scale and rows.op == "Mul" else (rows, None)
            if share is None or share.is_static:
                return rows, weight
            return inner, algebra.apply("Mul", algebra.cast(share, FLOAT32), algebra.cast(weight, FLOAT32))
    return result, None
