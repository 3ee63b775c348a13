"""Finds the MoERouter that selects exactly the experts that the original does.

Its keys are the original's own tensor, or that plus a float32 bias and masked by groups, which no runtime rounds
differently. So a Softmax or a Sigmoid in front of the selection stays a node of the graph.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES, Array
from moe_fuse.operators.definitions import MoERouter
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.reading.sums import Slots
from moe_fuse.passes.tracing import algebra, rows
from moe_fuse.passes.tracing.arithmetic import TIES_LOWER
from moe_fuse.passes.tracing.terms import Choice, Term, chosen_id

_NEVER_NEGATIVE = ("Sigmoid", "Softmax")


@dataclass(frozen=True)
class Router:
    choice: Choice
    op: MoERouter
    logits: Term
    selection_bias: Array | None = None
    mix: Slots | None = None  # the terms that its `mix` output equals
    expert_scale: Array | None = None

    @property
    def kind(self) -> str:
        scores = unwidened(self.logits).op.lower()
        return self.op.scoring if self.op.scoring != "none" else scores if scores in ("softmax", "sigmoid") else "plain"


def read_router(ids: Slots, uses: list[Slots]) -> Router:
    """`uses` are the numbers that the experts' rows are multiplied by. Raises with the reason if the router stays."""
    choice = _plain_choice(ids)
    options = list(_ways_to_select(choice, len(ids)))
    for terms in (inner for use in uses for inner in _descend(use)):
        shares, expert_scale = _without_expert_scale(terms, ids, choice.keys.width)
        for scores, attributes in _read_mix(shares, ids):
            for option in (replace(option, mix=terms, expert_scale=expert_scale) for option in options):
                is_plain = option.op.groups == 1 and option.selection_bias is None
                if option.logits is scores and (is_plain or "scoring" not in attributes):
                    return replace(option, op=replace(option.op, **attributes))
                weighs_by_softmax = scores.op == "Softmax" and unwidened(scores.args[0]) is option.logits
                if is_plain and weighs_by_softmax and "scoring" not in attributes:
                    op = replace(option.op, scoring="softmax", select_on="logits", **attributes)
                    return replace(option, op=op)
    return options[0]


def unwidened(value: Term) -> Term:
    while algebra.is_widening(value):
        value = value.args[0]
    return value


def _plain_choice(ids: Slots) -> Choice:
    if any(index.op != "id" for index in ids):
        raise Declined("the ids are not those of a top-k: they are given, or changed after the choice")
    choice: Choice = ids[0].data[0]
    if ids != tuple(chosen_id(choice, rank) for rank in range(len(ids))):
        raise Declined("the experts are not the best k of one choice", choice.node)
    if not choice.largest:
        raise Declined("it chooses the smallest scores", choice.node)
    if not choice.ties_go_lower:
        raise Declined(f"it gives an exact tie to the higher id; {TIES_LOWER}", choice.node)
    if not choice.is_sorted and len(ids) < choice.count:
        raise Declined("it takes some of the best experts in no defined order", choice.node)
    if choice.keys.dtype not in FLOAT_TYPES:
        raise Declined(f"it ranks keys of type {choice.keys.dtype}, which float32 cannot tell apart", choice.node)
    return choice


def _ways_to_select(choice: Choice, count: int) -> Iterator[Router]:
    """From the one that takes most into the operator, to the one that takes the keys as they are."""
    keys = unwidened(choice.keys)
    plain = Router(choice, MoERouter(keys.width, count, scoring="none"), keys)
    grouped = _read_groups(plain) or plain
    for bias, scores in (grouped.logits.args, grouped.logits.args[::-1]) if grouped.logits.op == "Add" else ():
        if bias.op in ("const", "weights") and not bias.args and bias.dtype == FLOAT32 and scores.width == keys.width:
            values = bias.data if bias.op == "const" else bias.data.read().ravel()
            yield replace(grouped, logits=unwidened(scores), selection_bias=np.full(keys.width, values, FLOAT32))
    yield grouped
    yield plain


def _read_groups(plain: Router) -> Router | None:
    keys = plain.logits
    if keys.op != "row" or len(keys.args) != keys.width or any(cell.op != "case" for cell in keys.args):
        return None
    slots, mask = keys.args[0].data[1], keys.args[0].args[0]
    if slots[0].op != "id" or mask.op != "const" or mask.data not in (0, -math.inf):
        return None
    choice: Choice = slots[0].data[0]
    groups, unmasked = choice.keys.width, rows.joined([cell.args[1] for cell in keys.args])
    size = keys.width // groups
    kept = [chosen_id(choice, rank) for rank in range(choice.count)]
    expected = (
        algebra.case(e // size, dict.fromkeys(kept, rows.part_of(unmasked, [e])), mask) for e in range(keys.width)
    )
    if keys.width % groups or keys.args != tuple(expected) or not (choice.largest and choice.ties_go_lower):
        return None
    members = [rows.part_of(unmasked, range(group * size, (group + 1) * size)) for group in range(groups)]
    tops = {_best_summed(rows.part_of(choice.keys, [group]), members[group]) for group in range(groups)}
    if tops not in ({1}, {2}) or (tops == {2} and keys.dtype != FLOAT32):
        return None
    op = replace(plain.op, groups=groups, kept_groups=choice.count, group_top=tops.pop())
    return replace(plain, op=replace(op, group_mask="zero" if mask.is_zero else "exclude"), logits=unwidened(unmasked))


def _best_summed(score: Term, keys: Term) -> int:
    """How many of a group's best keys its score is the sum of; 0 if it is anything else."""
    if score is rows.along("ReduceMax", keys, keys.width):
        return 1
    picks = score.args if score.op == "Add" else (score,)
    if any(part.op != "pick" or part.args[0] is not keys or part.args[1].op != "id" for part in picks):
        return 0
    choice = picks[0].args[1].data[0]
    is_best = choice.keys is keys and choice.largest and (choice.is_sorted or choice.count == len(picks))
    return (
        len(picks) if is_best and {p.args[1] for p in picks} == {chosen_id(choice, r) for r in range(len(picks))} else 0
    )


def _descend(terms: Slots) -> Iterator[Slots]:
    """The terms, and then their operands, slot by slot."""
    yield terms
    if all(t.op == terms[0].op and len(t.args) == len(terms[0].args) for t in terms) and rows.is_elementwise(terms[0]):
        for operands in zip(*(t.args for t in terms), strict=True):
            if operands[0].choices:
                yield from _descend(operands)


def _without_expert_scale(terms: Slots, ids: Slots, experts: int) -> tuple[Slots, Array | None]:
    """Takes off a last factor that depends on the slot's expert alone."""
    if all(t.op == "Mul" and t.dtype in FLOAT_TYPES for t in terms):
        for side in (0, 1):
            tables = [_by_expert(t.args[side], index)[:experts] for t, index in zip(terms, ids, strict=True)]
            if len(tables[0]) == experts and all(np.array_equal(table, tables[0]) for table in tables):
                return tuple(t.args[1 - side] for t in terms), tables[0].astype(FLOAT32)
    return terms, None


def _by_expert(factor: Term, index: Term) -> Array:
    """Its value for each id; empty if anything else matters to it."""
    factor = unwidened(factor)
    if factor.op == "weights" and factor.args == (index,) and factor.width == 1:
        return np.asarray(factor.data.read()).ravel()
    found = algebra.function_of_id(factor)
    return found[1] if found and found[0] is index else np.empty(0)


def _read_mix(terms: Slots, ids: Slots) -> Iterator[tuple[Term, dict[str, Any]]]:
    """The scores and the attributes with which MoERouter gives these terms, if there are any."""
    attributes: dict[str, Any] = {}
    if any(t.dtype not in FLOAT_TYPES for t in terms):
        return
    scales = [_with_constant(t, "Mul") for t in terms]
    if all(scale is not None for _, scale in scales) and len({scale for _, scale in scales}) == 1:
        terms, attributes["scale"] = tuple(t for t, _ in scales), scales[0][1]
    shares = rows.joined(terms)
    if shares.op == "Softmax" and shares.width == len(ids):
        chosen = unwidened(shares.args[0])
        terms = tuple(rows.part_of(chosen, [slot]) for slot in range(len(ids)))
        attributes |= {"scoring": "softmax", "select_on": "logits", "normalize": 1}
    elif all(t.op == "Div" and t.args[1] is terms[0].args[1] for t in terms):
        total, floor = _with_constant(terms[0].args[1], "Max")
        total, epsilon = _with_constant(total, "Add")
        terms = tuple(t.args[0] for t in terms)
        if not _is_sum_of(total, terms):
            return
        attributes |= {"normalize": 1, "epsilon": epsilon or 0.0, "min_sum": -math.inf if floor is None else floor}
    picks = [unwidened(t) for t in terms]
    if picks[0].op == "pick" and picks == [rows.pick(picks[0].args[0], index) for index in ids]:
        yield unwidened(picks[0].args[0]), attributes


def _with_constant(value: Term, op: str) -> tuple[Term, float | None]:
    for number, other in (value.args, value.args[::-1]) if value.op == op else ():
        if number.op == "const" and math.isfinite(number.data):
            return other, float(number.data)
    return value, None


def _is_sum_of(total: Term, shares: Slots) -> bool:
    def parts(value: Term) -> Iterator[Term]:
        if value not in shares and value.op == "Add":
            yield from (part for arg in value.args for part in parts(arg))
        elif value.op == "Abs" and (pick := unwidened(value.args[0])).op == "pick":
            yield value.args[0] if unwidened(pick.args[0]).op in _NEVER_NEGATIVE else value
        else:
            yield value

    return Counter(parts(total)) == Counter(shares)
