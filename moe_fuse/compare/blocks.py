"""Compares one block of the two models over several batches: its result and its choice of experts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.checking.measures import errors_against, token_errors, worst
from moe_fuse.compare.results import BlockErrors
from moe_fuse.compare.taps import Tap
from moe_fuse.operators.reference import near_ties

Values = Mapping[str, Array]

_MOST_FLIPS = 0.5  # of the tokens; past it the router is at fault, however close its scores
_UNSEEN_TIES = 5  # times the rounding: the share of tokens that may flip in a router whose scores we cannot see
_WEIGHTLESS = 1e-3  # of a token's routing weights


@dataclass(frozen=True)
class Standard:
    """What a block is held to."""

    tolerance: float
    rounding: float  # the relative gap between two keys that rounding can bridge
    excuses_exact_ties: bool
    is_lossy: bool


def chosen(tap: Tap, ids: Array) -> Array:
    """[T,k] expert ids in any slot order, as a [T,E] table."""
    return np.asarray((ids[..., None] == np.arange(tap.experts)).any(1))


class BlockTally:
    def __init__(self, tap: Tap, standard: Standard) -> None:
        self.tap, self.standard = tap, standard
        self.misrouted = 0
        self.excused_overflows = 0
        self.tokens_per_expert = np.zeros(tap.experts, np.int64)
        self._tokens = self._flips = self._non_finite = 0
        self._error = self._accumulated_error = 0.0
        self._failures = 0  # tokens past the tolerance
        self._failures_per_expert = np.zeros(tap.experts, np.int64)
        self._own_errors: list[Array] = []  # of a lossy block, with each token's shares [T,E]
        self._shares: list[Array] = []
        self._mismatch: str | None = None

    def add_isolated(self, expected: Values, actual: Values) -> Array:
        """Takes a run in which the block had the original's input. Returns the original's choices, [T,E]."""
        ids, errors = actual[self.tap.ids], self._errors(expected, actual)
        defined, ours, shares = ~np.isnan(errors), chosen(self.tap, ids), self._weight_shares(actual)
        seen = expected[self.tap.original_ids] if self.tap.original_ids else None
        if seen is not None and seen.size != ids.size:
            self._mismatch = f"the original makes {seen.size} choices of experts where the fused model makes {ids.size}"
        if seen is not None and seen.size == ids.size:
            theirs = chosen(self.tap, seen.reshape(ids.shape))
            is_idle = ((shares * ~theirs).sum(1) < _WEIGHTLESS) & (errors <= self.standard.tolerance)
            differs = defined & (ours != theirs).any(1) & ~is_idle
            flips = differs & self._near_ties(actual, differs)
            self.misrouted += int((differs & ~flips).sum())
        else:
            # The original's choice shows only in its result.
            flips = (errors > self.standard.tolerance) & np.isfinite(errors) & self._near_ties(actual, None)
            theirs = ours & ~flips[:, None]
        compared = defined & ~flips
        self._tokens += int(defined.sum())
        self._flips += int(flips.sum())
        self._non_finite += int(np.isinf(errors).sum())
        self._error = max(self._error, worst(errors[compared]))
        self.tokens_per_expert += theirs[compared].sum(0)
        failed = compared & (errors > self.standard.tolerance)
        self._failures += int(failed.sum())
        self._failures_per_expert += theirs[failed].sum(0)
        if self.standard.is_lossy:
            finite = compared & np.isfinite(errors)
            self._own_errors.append(self._errors_of_experts(expected, actual)[finite])
            self._shares.append(shares[finite])
        return theirs

    def add_accumulated(self, expected: Values, actual: Values, flipped: Array) -> None:
        self._accumulated_error = max(self._accumulated_error, worst(self._errors(expected, actual)[~flipped]))

    def _rows(self, expected: Values, actual: Values) -> tuple[Array, Array]:
        """One for each time that experts were chosen."""
        count = len(actual[self.tap.ids])
        return expected[self.tap.output].reshape(count, -1), actual[self.tap.own_output].reshape(count, -1)

    def _errors(self, expected: Values, actual: Values) -> Array:
        return token_errors(*self._rows(expected, actual))

    def _errors_of_experts(self, expected: Values, actual: Values) -> Array:
        """Against the experts' own contribution, so that a residual or a shared expert cannot hide a fault."""
        wanted, found = self._rows(expected, actual)
        routed = actual.get(self.tap.routed or "")
        if routed is None or routed.size != found.size:
            return token_errors(wanted, found)
        difference = found.astype(FLOAT32) - wanted
        # The sum's own rounding is no fault of the experts.
        significant = np.where(np.abs(difference) > np.spacing(np.abs(wanted)), difference, 0)
        return errors_against(routed.reshape(found.shape) - significant, significant)

    def _weight_shares(self, actual: Values) -> Array:
        ids = actual[self.tap.ids]
        mix = np.abs(actual[self.tap.mix].reshape(ids.shape)) if self.tap.mix else np.ones(ids.shape)
        table = np.zeros((len(ids), self.tap.experts))
        np.add.at(table, (np.arange(len(ids))[:, None], ids), np.nan_to_num(mix))
        return np.asarray(table / np.maximum(table.sum(1, keepdims=True), np.finfo(float).tiny))

    def _near_ties(self, actual: Values, differs: Array | None) -> Array:
        router, rounding = self.tap.router, self.standard.rounding
        if router is None:
            return np.asarray(differs is not None and differs.sum() <= _UNSEEN_TIES * rounding * len(differs))
        logits, bias = [*(actual[name].astype(FLOAT32) for name in self.tap.router_inputs), None][:2]
        assert logits is not None
        with np.errstate(invalid="ignore"):  # NaN logits are no tie
            near = near_ties(router, logits, bias, rounding)
            if self.standard.excuses_exact_ties:
                return near
            # Equal logits, saturated scores and masks still tie after this. Rounding has no say in those: a rule has.
            jittered = logits * (1 + 1e-3 * np.sin(1e9 * logits.astype(np.float64)))
            return near & ~(near_ties(router, logits, bias, 0) & near_ties(router, jittered, bias, 0))

    def judge(self, by_expert: bool) -> BlockErrors:
        """A lossy block is held to its mean token, and with `by_expert` also to its worst expert."""
        error, suspect = self._judge_loss(by_expert) if self.standard.is_lossy else (self._error, self._common_expert())
        problem, order = self._problem(), slice(None, None, -1 if self.tap.is_reversed else 1)
        agreement = 1 - (self._flips + self.misrouted) / max(self._tokens, 1)
        result = BlockErrors(
            passed=problem is None and error <= self.standard.tolerance,
            error=error,
            accumulated_error=self._accumulated_error,
            tolerance=self.standard.tolerance,
            tokens=self._tokens,
            routing_agreement=agreement if self.tap.original_ids else None,
            near_tie_flips=self._flips,
            misrouted=self.misrouted,
            tokens_per_expert=self.tokens_per_expert[order].tolist(),
        )
        if self.standard.is_lossy:
            result["worst_token_error"] = self._error
        if problem:
            result["problem"] = problem
        if suspect is not None:
            result["suspect_expert"] = range(self.tap.experts)[order][suspect]
        return result

    def _judge_loss(self, by_expert: bool) -> tuple[float, int | None]:
        """The error, and the worst expert if it fails.

        A trained model loses much more in a few tokens, so an expert is judged by the median of those it dominates.
        """
        errors = np.nan_to_num(np.concatenate(self._own_errors))
        mean = float(np.minimum(errors, 1).sum() / max(errors.size, 1))
        if not (by_expert and errors.size):
            return mean, None
        # The typical token joins every expert's, so that one stray token cannot condemn an expert that got few.
        dominance = np.vstack([np.vstack(self._shares) ** 2, np.ones(self.tap.experts)])
        dominance[:-1] /= np.maximum(dominance[:-1].sum(1, keepdims=True), np.finfo(float).tiny)
        errors = np.append(errors, np.median(errors))
        order = np.argsort(errors)
        weights = np.cumsum(dominance[order] ** 2, axis=0)
        medians = errors[order][(weights >= weights[-1] / 2).argmax(0)]
        expert = int(medians.argmax())
        return max(mean, float(medians[expert])), expert if medians[expert] > max(
            self.standard.tolerance, mean
        ) else None

    def _common_expert(self) -> int | None:
        """A popular expert is common to any few tokens, so most of a suspect's own tokens must fail."""
        common = np.flatnonzero(
            (self._failures_per_expert == self._failures) & (2 * self._failures > self.tokens_per_expert)
        )
        return int(common[0]) if 1 < self._failures < self._tokens and len(common) == 1 else None

    def _problem(self) -> str | None:
        share = f"of {self._tokens} tokens"
        if self._mismatch:
            return self._mismatch
        if self._non_finite > self.excused_overflows:
            return f"{self._non_finite} {share} are NaN or infinite where the original's are not"
        if self.misrouted:
            return f"{self.misrouted} {share} go to other experts than in the original, without a near-tie"
        if self._flips > max(_MOST_FLIPS * self._tokens, 1):
            return f"{self._flips} {share} flip at near-ties, which leaves too few to compare"
        return None
