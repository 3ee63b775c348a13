"""Compares one block of the two models over several batches: its result and its choice of experts."""

from collections.abc import Mapping

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.checking.measures import token_errors, worst
from moe_fuse.compare.probes import Probe
from moe_fuse.compare.results import BlockErrors
from moe_fuse.operators.reference import near_ties

Values = Mapping[str, Array]

_MOST_FLIPS = 0.5  # of the tokens; past it the router is at fault, however close its scores
_UNSEEN_TIES = 5  # times the rounding: the share of tokens that may flip in a router whose scores we cannot see


def chosen(probe: Probe, ids: Array) -> Array:
    """Expert ids in any slot order, as a [T,E] table."""
    return np.asarray((ids.reshape(-1, probe.top_k, 1) == np.arange(probe.experts)).any(1))


class BlockTally:
    def __init__(self, probe: Probe, tolerance: float, rounding: float) -> None:
        self.probe = probe
        self.misrouted = 0
        self._tolerance, self._rounding = tolerance, rounding
        self._tokens = self._flips = self._non_finite = 0
        self._error = self._accumulated_error = 0.0
        self._tokens_per_expert = np.zeros(probe.experts, np.int64)
        self._failures = 0  # tokens past the tolerance
        self._failures_per_expert = np.zeros(probe.experts, np.int64)

    def expected_rows(self, expected: Values) -> Array:
        return expected[self.probe.output].reshape(-1, self.probe.width)

    def add_isolated(self, expected: Values, actual: Values) -> Array:
        """Takes a run in which the block had the original's input. Returns the original's choices, [T,E]."""
        errors = self._errors(expected, actual)
        defined = ~np.isnan(errors)
        ours = chosen(self.probe, actual[self.probe.ids])
        if self.probe.original_ids:
            theirs = chosen(self.probe, expected[self.probe.original_ids])
            differs = defined & (ours != theirs).any(1)
            flips = differs & self._near_ties(actual, differs)
            self.misrouted += int((differs & ~flips).sum())
        else:
            # The original's choice shows only in its result.
            flips = (errors > self._tolerance) & np.isfinite(errors) & self._near_ties(actual, None)
            theirs = ours & ~flips[:, None]
        compared = defined & ~flips
        self._tokens += int(defined.sum())
        self._flips += int(flips.sum())
        self._non_finite += int(np.isinf(errors).sum())
        self._error = max(self._error, worst(errors[compared]))
        self._tokens_per_expert += theirs[compared].sum(0)
        failed = compared & (errors > self._tolerance)
        self._failures += int(failed.sum())
        self._failures_per_expert += theirs[failed].sum(0)
        return theirs

    def add_accumulated(self, expected: Values, actual: Values, flipped: Array) -> None:
        self._accumulated_error = max(self._accumulated_error, worst(self._errors(expected, actual)[~flipped]))

    def _errors(self, expected: Values, actual: Values) -> Array:
        return token_errors(self.expected_rows(expected), actual[self.probe.own_output].reshape(-1, self.probe.width))

    def _near_ties(self, actual: Values, differs: Array | None) -> Array:
        if self.probe.router is None:
            return np.asarray(differs is not None and differs.sum() <= _UNSEEN_TIES * self._rounding * len(differs))
        logits, *bias = (actual[name].astype(FLOAT32) for name in self.probe.router_inputs)
        with np.errstate(invalid="ignore"):  # NaN logits are no tie
            return near_ties(self.probe.router, logits, next(iter(bias), None), self._rounding)

    def judge(self) -> BlockErrors:
        problem = self._problem()
        agreement = 1 - (self._flips + self.misrouted) / max(self._tokens, 1)
        result = BlockErrors(
            passed=problem is None and self._error <= self._tolerance,
            error=self._error,
            accumulated_error=self._accumulated_error,
            tolerance=self._tolerance,
            tokens=self._tokens,
            routing_agreement=agreement if self.probe.original_ids else None,
            near_tie_flips=self._flips,
            misrouted=self.misrouted,
            tokens_per_expert=self._tokens_per_expert.tolist(),
        )
        if problem:
            result["problem"] = problem
        # A popular expert is common to any few tokens, so most of a suspect's own tokens must fail.
        common = np.flatnonzero(
            (self._failures_per_expert == self._failures) & (2 * self._failures > self._tokens_per_expert)
        )
        if 1 < self._failures < self._tokens and len(common) == 1:
            result["suspect_expert"] = int(common[0])
        return result

    def _problem(self) -> str | None:
        share = f"of {self._tokens} tokens"
        if self._non_finite:
            return f"{self._non_finite} {share} are NaN or infinite where the original's are not"
        if self.misrouted:
            return f"{self.misrouted} {share} go to other experts than in the original, without a near-tie"
        if self._flips > _MOST_FLIPS * self._tokens:
            return f"{self._flips} {share} flip at near-ties, which leaves too few to compare"
        return None
