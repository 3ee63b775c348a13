"""The inputs on which a block is checked."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe_fuse.arrays import FLOAT_TYPES, Array, DType
from moe_fuse.checking.subject import Cut, Slot

_LARGE = 16.0  # enough to reach clamps, and little enough for float16
_FAINT = 0.01  # so that a residual cannot hide an expert's error
_NUDGE = 0.03  # far past any rounding of a key


class Token(NamedTuple):
    """The favoured experts get logits around `high`, and the others around `low`."""

    favoured: Sequence[int] = ()
    high: float = 2.0
    low: float = -1.0
    spread: float = 1.0  # 0 makes exact ties
    gain: float = 1.0  # of the row


@dataclass(frozen=True)
class Probe:
    slots: Mapping[str, Slot]
    values: Mapping[str, Array]
    logits: tuple[str, ...]

    def feed(self, nudge: int = 0) -> dict[str, Array]:
        """Each `nudge` moves the logits a little differently, which parts near-ties and keeps exact ones."""
        values = dict(self.values)
        for name in self.logits if nudge else ():
            values[name] = values[name] + _NUDGE * np.sin(1e3 * nudge * values[name])
        return {name: np.asarray(value).astype(self.slots[name].dtype) for name, value in values.items()}


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in FLOAT_TYPES


class Prober:
    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._random = np.random.default_rng(0)

    def tokens_in(self, slots: Mapping[str, Slot]) -> int:
        """How many times experts are chosen: once for a token, or for a whole sequence or image."""
        for name, axis in self._cut.logits.items():
            return math.prod(slots[name].shape) // slots[name].shape[axis]
        return max((math.prod(slots[name].shape[:-1]) for name in self._cut.rows or slots), default=1)

    def crowd(self, slots: Mapping[str, Slot]) -> Probe:
        return self._probe(slots, [Token(range(self._cut.top_k))] * self.tokens_in(slots))

    def survey(self, slots: Mapping[str, Slot], extras: int) -> Iterator[Probe]:
        """Tokens for every expert, and `extras` each of large rows and of ties."""
        choices = self._choices(slots)
        tied = (self._random.permutation(choices)[: self._cut.top_k + 1] for _ in range(extras * self._cut.keeps_ties))
        tokens = [*self._in_turn(slots, self._cut.top_k), *(Token(ids.tolist(), spread=0) for ids in tied)]
        return self._dealt(slots, [*tokens, *[Token(low=0, spread=3, gain=_LARGE)] * extras])

    def pursuit(self, slots: Mapping[str, Slot]) -> Iterator[Probe]:
        """Ever stronger efforts to reach experts, for as long as the caller finds that some are missing.

        The first suits scores that must be positive and results that overflow. The next overcome a selection bias or a
        limit on groups, and then a choice of the smallest. `low` stays where a sigmoid is still accurate.
        """
        efforts = [(self._cut.top_k, Token(high=0.8, low=0.3, spread=0.2, gain=0.25))]
        efforts += [(1, Token(high=high, low=low, spread=0.5)) for high, low in ((8, -5), (-2, 2), (40, -5), (1e3, -5))]
        for count, effort in efforts:
            yield from self._dealt(slots, [effort._replace(favoured=t.favoured) for t in self._in_turn(slots, count)])

    def _choices(self, slots: Mapping[str, Slot]) -> int:
        """Identity experts have logits too."""
        return next((slots[name].shape[axis] for name, axis in self._cut.logits.items()), self._cut.experts)

    def _in_turn(self, slots: Mapping[str, Slot], count: int) -> list[Token]:
        return [Token(range(first, first + count)) for first in range(0, self._choices(slots), count)]

    def _dealt(self, slots: Mapping[str, Slot], tokens: Sequence[Token]) -> Iterator[Probe]:
        count = self.tokens_in(slots)
        for start in range(0, len(tokens), count):
            yield self._probe(slots, list(itertools.islice(itertools.cycle(tokens), start, start + count)))

    def _probe(self, slots: Mapping[str, Slot], tokens: Sequence[Token]) -> Probe:
        values = {name: self._values(name, slot, tokens) for name, slot in slots.items()}
        return Probe(slots, values, tuple(self._cut.logits))

    def _values(self, name: str, slot: Slot, tokens: Sequence[Token]) -> Array:
        cut, size = self._cut, math.prod(slot.shape)
        if slot.fixed is not None:
            return slot.fixed
        if name in cut.logits:
            return self._logits(slot, cut.logits[name], tokens)
        if name in cut.ids:
            # Consecutive values from a random start: distinct within a token, and all of them given enough tokens.
            return np.asarray(
                (self._random.integers(cut.ids[name]) + np.arange(size)).reshape(slot.shape) % cut.ids[name]
            )
        if not is_float(slot.dtype):
            return np.ones(slot.shape)
        noise = self._random.standard_normal(size, np.float32)
        if name not in cut.rows:
            return np.asarray(_FAINT * noise.reshape(slot.shape))
        gains = np.array([token.gain for token in tokens], np.float32)
        return np.asarray(noise * gains[np.arange(size) * len(tokens) // size]).reshape(slot.shape)

    def _logits(self, slot: Slot, axis: int, tokens: Sequence[Token]) -> Array:
        sizes = list(slot.shape)
        sizes.append(sizes.pop(axis))
        logits = self._random.uniform(-1, 1, (math.prod(sizes[:-1]), sizes[-1]))
        for row, token in zip(logits, itertools.cycle(tokens)):
            levels = np.full(len(row), float(token.low))
            levels[np.array(token.favoured, int) % len(row)] = token.high
            row[:] = levels + token.spread * row
        return np.moveaxis(logits.reshape(sizes), -1, axis)
