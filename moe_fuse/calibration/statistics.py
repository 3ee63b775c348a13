"""Estimates the covariance of each expert's inputs, for text that is not the calibration's own."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from moe_fuse.arrays import FLOAT32, Array

# An expert's covariance is blended with its layer's, which counts for this many tokens for each input. So an expert
# that the data seldom reaches is rounded for the layer's tokens.
_LAYER_TOKENS = 0.25
_MOST_TRUST = 0.7  # however much data there is, other text differs from it
_DAMPING = 0.03  # of the median variance; it keeps a direction that the data lacks from taking all the error
_WIDEST_RANGE = 1e-4  # of one variance to their sum: what a factorisation in float32 can tell apart


@dataclass(frozen=True)
class Sample:
    x: Array
    rows: Array  # the row of x that each sorted row is
    weights: Array  # how much each sorted row counts in the block's result
    offsets: Array
    is_shared: bool  # x holds the layer's tokens, not each expert's own neurons


@dataclass(frozen=True)
class Statistics:
    """Of the inputs of one GroupedMatmul."""

    samples: list[Sample]
    divisors: Array | None = None  # [E,K]; the inputs will be divided by them

    @property
    def tokens(self) -> list[int]:
        return list(np.sum([np.diff(sample.offsets) for sample in self.samples], 0).tolist())

    def divided_by(self, divisors: Array) -> "Statistics":
        return replace(self, divisors=divisors)

    def covariance(self, expert: int) -> Array:
        """Positive definite, at no particular scale."""
        rows, trust = self._rows(expert)
        products = rows.T @ rows
        blend = products * (trust / _typical(products.diagonal()))
        blend += (1 - trust) * self._layer
        if self.divisors is not None:
            blend /= np.outer(self.divisors[expert], self.divisors[expert])
        return np.asarray(blend)

    def variances(self, expert: int) -> Array:
        """The diagonal of the covariance, before any division."""
        rows, trust = self._rows(expert)
        squares = np.einsum("tk,tk->k", rows, rows)
        return np.asarray(squares * (trust / _typical(squares)) + (1 - trust) * self._layer.diagonal())

    def _rows(self, expert: int) -> tuple[Array, float]:
        """The expert's weighted inputs, and the share of its covariance that they decide."""
        parts = [(sample, slice(*sample.offsets[expert : expert + 2])) for sample in self.samples]
        rows = np.concatenate([sample.x[sample.rows[own]] for sample, own in parts], dtype=FLOAT32)
        energies = _weigh(rows, np.concatenate([sample.weights[own] for sample, own in parts]))
        # A few heavy tokens tell less than many equal ones.
        tokens = float(energies.sum() ** 2 / (energies**2).sum()) if energies.any() else 0.0
        return rows, _MOST_TRUST * tokens / (tokens + _LAYER_TOKENS * rows.shape[1])

    @functools.cached_property
    def _layer(self) -> Array:
        """The square root of the layer's covariance: it keeps the directions, and doubts how unequal they are."""
        identity = np.eye(self.samples[0].x.shape[1], dtype=FLOAT32)
        if not self.samples[0].is_shared:  # one expert's neurons say nothing about another's
            return identity
        rows = np.concatenate([sample.x for sample in self.samples], dtype=FLOAT32)
        _weigh(rows, np.ones(len(rows)))
        variances, directions = np.linalg.eigh(rows.T @ rows)
        root = (directions * np.sqrt(variances.clip(0))) @ directions.T
        doubt = _LAYER_TOKENS * len(root) / (len(rows) + _LAYER_TOKENS * len(root))  # few tokens span few directions
        return np.asarray(root * ((1 - doubt) / _typical(root.diagonal())) + (doubt + _DAMPING) * identity, FLOAT32)


def _weigh(rows: Array, weights: Array) -> Array:
    """Scales the rows in place, and returns their energies, the largest of which is 1.

    A row counts by its length and not by the square of it, since the rare long ones predict little of other text.
    """
    lengths = np.sqrt(np.einsum("tk,tk->t", rows, rows, dtype=np.float64))
    energies = lengths * np.abs(weights)
    energies /= energies.max(initial=0) or 1
    factors = np.sqrt(energies) / np.maximum(lengths, np.finfo(FLOAT32).tiny)
    rows *= factors.astype(FLOAT32)[:, None]
    return np.asarray(energies)


def _typical(variances: Array) -> float:
    """The median: in a language model, one neuron can have more energy than all the others together."""
    return max(float(np.median(variances)), _WIDEST_RANGE * float(variances.sum())) or 1.0
