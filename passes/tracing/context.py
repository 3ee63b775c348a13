"""What the rules of one trace share: the number of tokens, and the symbols, choices and selections made so far."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing import algebra, merging
from moe_fuse.passes.tracing.sizes import Polynomial, Size, unknown
from moe_fuse.passes.tracing.terms import Choice, Term
from moe_fuse.passes.tracing.traced import Axis, Factor, Kind, Selection, cell_array


@dataclass
class Context:
    tokens: Size
    slots: int  # choices for each token
    opset: int
    lower_ties: bool = False  # the user accepts that an exact tie goes to the lower id
    choices: dict[Hashable, Choice] = field(default_factory=dict)
    selections: dict[Hashable, Selection] = field(default_factory=dict)
    digits: dict[Factor, Polynomial] = field(default_factory=lambda: defaultdict(unknown))
    bounds: dict[Selection, dict[Size, int]] = field(default_factory=dict)  # where each key's run starts in a sort
    notes: dict[str, None] = field(default_factory=dict)
    changes_ties: bool = False  # a rule has made use of `lower_ties`
    _counts: dict[Hashable, Polynomial] = field(default_factory=lambda: defaultdict(unknown))

    def token_part(self, axis: Axis) -> Size:
        """What the token contributes to a position along the axis."""
        total: Size = 0
        for factor in axis:
            total = total * factor.size + (self.digits[factor] if factor.kind is Kind.TOKENS else 0)
        return total

    def positions(self, axis: Axis) -> Array:
        """The position along an axis of tokens and lanes, as cells."""
        if any(factor.kind not in (Kind.TOKENS, Kind.LANES) for factor in axis):
            raise Declined("counts along an axis that is not one of tokens or choices")
        shape = [factor.count if factor.kind is Kind.LANES else 1 for factor in axis]
        start, cells = self.token_part(axis), []
        for lanes in np.ndindex(*shape):
            offset: Size = 0
            for factor, lane in zip(axis, lanes, strict=True):
                offset = offset * factor.size + lane
            cells.append(algebra.amount(start + offset))
        return cell_array(cells, shape)

    def takers(self, slots: Iterable[Term], expert: int) -> Polynomial:
        """How often those slots hold the id, over all tokens."""
        return self._counts[tuple(sorted(slots, key=id)), expert]

    def count(self, flags: Iterable[Term]) -> Size:
        """The sum over all tokens of terms that are 0 or 1, depending on an id."""
        by_expert: dict[int, list[Term]] = defaultdict(list)
        total: Size = 0
        for flag in flags:
            if (size := algebra.size_of(flag)) is not None and flag.op == "const":
                total += size * self.tokens
            else:
                for slot, expert in _raised_by(flag):
                    by_expert[expert].append(slot)
        return total + sum(self.takers(slots, expert) for expert, slots in by_expert.items())


def _raised_by(flag: Term) -> Iterator[tuple[Term, int]]:
    if flag.op == "Cast" and flag.dtype.itemsize >= 4:
        yield from _raised_by(flag.args[0])
    elif flag.op == "Add":
        for part in flag.args:
            yield from _raised_by(part)
    elif flag.op == "case" and flag.is_sparse and all(hit.op == "const" and hit.data == 1 for hit in flag.args[1:]):
        yield from ((slot, expert) for slot, expert, _ in merging.pieces(flag))
    elif (found := algebra.function_of_id(flag)) and np.isin(found[1], (0, 1)).all():
        yield from ((found[0], int(expert)) for expert in np.flatnonzero(found[1]))
    else:
        raise Declined("adds up values of different tokens")
