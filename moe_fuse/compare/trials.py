"""The hostile batches that follow the ordinary ones. Each shapes the model's inputs, and its gates' logits."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from moe_fuse.arrays import Array

Reshaping = Callable[[Array, np.random.Generator], Array]
Pattern = Callable[[np.random.Generator, int], Array]

_TOKENS = 64
_ROWS = 61  # of a pattern of logits
TOKENS_PER_EXPERT = 4
ALONE = "each expert alone"


@dataclass(frozen=True)
class Trial:
    name: str  # completes "It shows with ..."
    tokens: int = _TOKENS
    sequences: int = 2
    repeats_one_token: bool = False
    activations: Reshaping | None = None  # for float inputs
    logits: Pattern | None = None
    overrides_defaults: bool = False
    may_overflow: bool = False


def _random(random: np.random.Generator, experts: int) -> Array:
    return random.standard_normal((_ROWS, experts))


def _crowded(random: np.random.Generator, experts: int) -> Array:
    return random.permutation(experts) * 4 / experts - 2


def _two_values(values: Array, random: np.random.Generator) -> Array:
    return 2 * random.integers(2, size=values.shape)


def _tied(random: np.random.Generator, experts: int) -> Array:
    return np.where(random.random((_ROWS, experts)) < random.random((_ROWS, 1)), 2.0, 0.0)


def _saturated(random: np.random.Generator, experts: int) -> Array:
    """Past where a sigmoid is 1. In some rows one logit also leaves nothing of the others' softmax."""
    logits = _random(random, experts) + 15 * _tied(random, experts)
    logits[::4, -1] = 200
    return np.asarray(logits)


def _around(centre: float, spread: float) -> Pattern:
    return lambda random, experts: centre + spread * random.uniform(-1, 1, (_ROWS, experts))


def _large(values: Array, random: np.random.Generator) -> Array:
    return np.asarray(values * random.choice([10, 30, 100, 400], (*values.shape[:-1], 1)))


def each_expert_alone(tokens: int, first: int) -> Trial:
    """Token t gives nearly all its weight to expert `first + t`. Each round moves on by one: first tokens are odd."""

    def logits(random: np.random.Generator, experts: int) -> Array:
        return np.asarray(
            np.roll(11 * np.eye(experts), first + first // experts, 1) - 5 + 0.3 * random.random((experts, experts))
        )

    return Trial(ALONE, tokens, 1, logits=logits)


def hostile(crowd: int, ties_count: bool, is_lossy: bool, reads_words: bool, has_defaults: bool) -> Iterator[Trial]:
    """`crowd` is the most tokens that the model can afford at once."""
    # A trained language model gives a sequence's first token huge activations, which rounding spoils far more.
    firsts_count = not (is_lossy and reads_words)
    if firsts_count:
        yield Trial("one token", 1, 1)
        yield Trial("many short sequences", 33, 11)
    yield Trial("a long sequence on the same experts", crowd, 1, repeats_one_token=firsts_count, logits=_crowded)
    if firsts_count:
        yield Trial("many sequences on the same experts", crowd, crowd, repeats_one_token=True, logits=_crowded)
    yield Trial("low logits", logits=_around(-4.25, 1.25))
    yield Trial("close logits", logits=_around(4.8, 0.5))
    if ties_count:
        yield Trial("tied logits", activations=_two_values, logits=_tied)
        yield Trial("saturated logits", logits=_saturated)
    if not is_lossy:  # a rounded model is not held to its bound where activations saturate
        yield Trial("large values", activations=_large, logits=_random, may_overflow=True)
    if has_defaults:
        yield Trial("other values for the inputs that have defaults", overrides_defaults=True)


def other_values(defaults: Mapping[str, Array], random: np.random.Generator) -> dict[str, Array]:
    """Of the same signs and sizes, so that an epsilon or a scale stays sensible."""
    return {
        name: np.asarray(values * random.uniform(0.3, 0.8, values.shape) + 0.1 * (values == 0), values.dtype)
        for name, values in defaults.items()
    }
