"""Merges what each expert computes into one term, whose constants are chosen by the expert's id."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from moe_fuse.passes.declined import Declined, Diagnosed
from moe_fuse.passes.tracing import algebra, rows
from moe_fuse.passes.tracing.terms import COMMUTATIVE, INT64, Term, const, differ, summands, term
from moe_fuse.passes.weights import Lazy, join, lazy

_NEUTRAL = {"Add": 0, "Mul": 1, "Sub": 0, "Div": 1}


def choose(slot: Term, options: Sequence[Term]) -> Term:
    """The term that equals `options[e]` wherever the slot holds e."""
    options = [assume(option, slot, value) for value, option in enumerate(options)]
    most = max(option.layers for option in options)
    is_full = np.array([option.layers == most for option in options])
    if is_full.all():
        return _Merger(slot, options).merged()
    # Some experts compute nothing. Their rows go to another, whose result is then passed over.
    kinds = [_with_gaps_filled(options, is_full == wanted) for wanted in (True, False)]
    if any(option.layers and not option.work and option.width > 1 for option in kinds[1]) and len(set(kinds[1])) > 1:
        raise Diagnosed(f"has experts of different depths: expert {int(np.argmin(is_full))} has fewer products")
    return algebra.where(algebra.lookup(slot, is_full), *(choose(slot, kind) for kind in kinds))


def assume(value: Term, slot: Term, expert: int) -> Term:
    """`value` where the slot is known to hold `expert`."""

    @cache
    def inner(part: Term) -> Term:
        if not part.has_case:
            return part
        if part.op == "Add" and part.covered:
            return algebra.add(*map(inner, summands(part)))
        if part.op == "case":
            wanted, slots = part.data
            if wanted == expert and slot in slots:
                return inner(algebra.hits_of(part)[slot])
            if all(differ(other, slot) if wanted == expert else other is slot for other in slots):
                return inner(part.args[0])
        return rows.remake(part, [inner(arg) for arg in part.args])

    return inner(value) if value.has_case else value


def is_complete(value: Term) -> bool:
    """Whether a sum of cases has one for every id in each of its slots."""
    return all(slot.domain and ids == (1 << slot.domain) - 1 for slot, ids in value.covered.items())


def collapsed(value: Term) -> Term:
    """A sum over all experts, as the sum over the slots that it equals. Any other term stays."""
    if not (value.is_sparse and value.op != "case" and value.covered and is_complete(value)):
        return value
    return algebra.add(*by_slot([value]).values())


def by_slot(parts: Sequence[Term]) -> dict[Term, Term]:
    """What each slot adds to a sum of cases."""
    found: dict[Term, dict[int, list[Term]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        for slot, expert, hit in pieces(part):
            found[slot][expert].append(hit)
    zero, result = const(0, parts[0].dtype), {}
    for slot, hits in sorted(found.items(), key=lambda item: item[0].data[1] if item[0].op == "id" else 0):
        options = [algebra.add(*hits.get(expert, [zero])) for expert in range(slot.domain or max(hits) + 2)]
        if not slot.domain:
            options = [assume(option, slot, expert) for expert, option in enumerate(options)]
        result[slot] = choose(slot if slot.domain else term("clipped", slot.args, len(options), INT64), options)
    return result


def pieces(value: Term) -> Iterator[tuple[Term, int, Term]]:
    """A sum of cases as its (slot, id, value there)."""
    for part in summands(value):
        if part.op == "case" and part.is_sparse:
            yield from ((slot, part.data[0], hit) for slot, hit in algebra.hits_of(part).items())
        elif part.op == "Mul" and part.is_sparse:
            sparse = next(arg for arg in part.args if arg.is_sparse)
            factor = part.args[part.args[0] is sparse]
            yield from ((slot, expert, algebra.apply("Mul", hit, factor)) for slot, expert, hit in pieces(sparse))
        elif len(part.covered) == 1 and (slot := next(iter(part.covered))).domain:
            yield from ((slot, expert, assume(part, slot, expert)) for expert in range(slot.domain))
        elif not part.is_zero:
            raise Diagnosed("adds an expert's result also to tokens that did not choose it, or overwrites another's")


class _Merger:
    """Walks the experts' terms side by side. They may differ in their constants only."""

    def __init__(self, slot: Term, options: Sequence[Term]) -> None:
        numbers: dict[Term, int] = {}
        self._slot = slot
        self._numbers = np.array([numbers.setdefault(option, len(numbers)) for option in options])
        self._options = tuple(numbers)
        self._done: dict[tuple[Term, ...], Term] = {}

    def merged(self) -> Term:
        return self._merge(self._options)

    def _merge(self, terms: tuple[Term, ...]) -> Term:
        if terms.count(terms[0]) == len(terms):
            return terms[0]
        if terms not in self._done:
            self._done[terms] = self._merge_different(terms)
        return self._done[terms]

    def _merge_different(self, terms: tuple[Term, ...]) -> Term:
        first = terms[0]
        if all(t.op == "const" for t in terms):
            return self._by_id(np.array([t.data for t in terms], first.dtype))
        if all(t.op in ("const", "weights") and not t.args for t in terms):
            return self._stacked(terms)
        if all(t.op == "part" and t.width == 1 and t.args == first.args for t in terms):
            return rows.pick(first.args[0], self._by_id(np.array([t.data[0] for t in terms])))
        outline = first.op, first.data, first.dtype, first.width, len(first.args)
        tallest = max(terms, key=lambda t: t.height)
        if first.args and all((t.op, t.data, t.dtype, t.width, len(t.args)) == outline for t in terms):
            return rows.remake(first, [self._merge(args) for args in zip(*map(_lined_up, terms), strict=True)])
        # Adding zero and multiplying by one leave no term, so one expert may seem to lack a step.
        if tallest.op in _NEUTRAL and tallest.args[1].is_static | (
            tallest.op in ("Add", "Mul") and tallest.args[0].is_static
        ):
            steps = [self._with_step(t, tallest) for t in terms]
            return algebra.apply(tallest.op, *(self._merge(side) for side in zip(*steps, strict=True)))
        raise self._unlike([_described(t) for t in terms])

    @staticmethod
    def _with_step(value: Term, like: Term) -> tuple[Term, Term]:
        if value.op == like.op and (value.args[1].is_static or value.args[0].is_static):
            a, b = value.args
            if b.is_static or like.op in ("Add", "Mul"):
                return (a, b) if b.is_static else (b, a)
        return value, const(_NEUTRAL[like.op], value.dtype)

    def _by_id(self, values: np.ndarray) -> Term:
        return algebra.lookup(self._slot, values[self._numbers])

    def _stacked(self, terms: Sequence[Term]) -> Term:
        shape = next(t.data.shape for t in terms if t.op == "weights")
        banks: list[Lazy] = [t.data if t.op == "weights" else lazy(np.full(shape, t.data, t.dtype)) for t in terms]
        kinds = [f"has {bank.dtype} weights of {' x '.join(map(str, bank.shape[1:]))}" for bank in banks]
        if len(set(kinds)) > 1:
            raise self._unlike(kinds)
        return algebra.weights(join(banks, 0), self._by_id(np.arange(len(banks))))

    def _unlike(self, kinds: list[str]) -> Declined:
        usual = statistics.mode(kinds)
        odd = next((number for number, kind in enumerate(kinds) if kind != usual), None)
        if odd is None:
            return Diagnosed("has experts that read different values, or whose steps have different attributes")
        experts = self._numbers.tolist()
        return Diagnosed(
            f"has experts of different kinds: expert {experts.index(odd)} {kinds[odd]}, "
            f"unlike expert {experts.index(kinds.index(usual))}, which {usual}"
        )


def _lined_up(value: Term) -> Sequence[Term]:
    """So that the operands of experts that differ somewhere still meet their counterparts."""
    is_free = value.op in COMMUTATIVE
    return sorted(value.args, key=lambda arg: (arg.layers, arg.is_static)) if is_free else value.args


def _described(value: Term) -> str:
    step = {"input": "a value from outside", "product": "a product", "const": "a constant"}.get(value.op, value.op)
    return f"has {step} of width {value.width}"


def _with_gaps_filled(options: Sequence[Term], wanted: np.ndarray) -> list[Term]:
    filler = options[int(np.argmax(wanted))]
    return [option if keep else filler for option, keep in zip(options, wanted, strict=True)]
