"""Picks the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # 0 means no limit
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise MoeFuseError(f"the temperature is {self.temperature}; give 0 for greedy decoding, or more")
        if not 0 < self.top_p <= 1:
            raise MoeFuseError(f"top-p is {self.top_p}; give a share above 0, up to 1")

    def pick(self, logits: Array, earlier: Sequence[int], rng: np.random.Generator) -> int:
        if not np.isfinite(logits.max()):
            raise MoeFuseError("the model's logits are not finite; export it in float32, or with wider --weights")
        if self.repetition_penalty != 1:
            logits, seen = logits.copy(), logits[earlier]
            logits[earlier] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        if not self.temperature:
            return int(logits.argmax())
        limited = 0 < self.top_k < len(logits)
        tokens = np.argpartition(logits, -self.top_k)[-self.top_k :] if limited else np.arange(len(logits))
        chances = np.exp((logits[tokens] - logits.max()).astype(np.float64) / self.temperature)
        chances /= chances.sum()
        if self.top_p < 1:
            # All the tokens below this bound hold less than 1 - top_p together, so they need no sorting.
            likely = np.flatnonzero(chances >= (1 - self.top_p) / len(chances))
            order = likely[np.argsort(-chances[likely], kind="stable")]
            order = order[: np.searchsorted(chances[order].cumsum(), self.top_p) + 1]
            tokens, chances = tokens[order], chances[order] / chances[order].sum()
        return int(rng.choice(tokens, p=chances))
