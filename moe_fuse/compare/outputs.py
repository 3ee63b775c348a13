"""Compares one output of the two models over several batches."""

import math
from typing import cast

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.checking.measures import finite_parts, row_products, token_errors, worst
from moe_fuse.compare.results import OutputDiff, OutputErrors


class OutputTally:
    def __init__(self, name: str, is_lossy: bool = False) -> None:
        """A trained model that is rounded loses much more in a few tokens, so it is judged by its mean token."""
        self.name, self._is_lossy = name, is_lossy
        self.undefined = 0  # rows where the original holds NaN
        self.rows = 0  # those that were compared
        self._problem: str | None = None
        self._error = self._error_sum = self._largest_difference = self._largest_value = 0.0
        self._products = np.zeros(3)  # expected·actual, expected·expected, actual·actual
        self._same_top = 0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self._problem = f"its shape is {list(actual.shape)}, and the original's is {list(expected.shape)}"
            return
        if not expected.size:
            return
        errors = token_errors(expected, actual)
        self.undefined += int(np.isnan(errors).sum())
        if np.isinf(errors).any():
            self._problem = "it holds NaN or infinity where the original does not, or the other way round"
        elif expected.dtype.kind in "biu" and (expected != actual).any():
            self._problem = "its integers differ from the original's"
        self._error = max(self._error, worst(errors))
        finite = np.isfinite(errors)
        self._error_sum += float(errors[finite].sum())
        if finite.any():
            self._add_rows(*(rows[finite] for rows in finite_parts(expected, actual)))

    def _add_rows(self, expected: Array, actual: Array) -> None:
        self.rows += len(expected)
        self._largest_difference = max(self._largest_difference, float(np.abs(actual - expected).max()))
        self._largest_value = max(self._largest_value, float(np.abs(expected).max()))
        pairs = (expected, actual), (expected, expected), (actual, actual)
        self._products += [row_products(*pair).sum() for pair in pairs]
        self._same_top += int((expected.argmax(1) == actual.argmax(1)).sum())

    def errors(self) -> OutputErrors:
        cross, *squares = map(float, self._products)
        result = OutputErrors(
            error=self._error_sum / max(self.rows, 1) if self._is_lossy else self._error,
            max_abs_error=self._largest_difference,
            max_rel_error=self._largest_difference / (self._largest_value or 1),
            cosine=cross / math.prod(map(math.sqrt, squares)) if all(squares) else float(not any(squares)),
            top1_agreement=self._same_top / self.rows if "logits" in self.name.lower() and self.rows else None,
        )
        if self._is_lossy:
            result["worst_token_error"] = self._error
        return result

    def judge(self, tolerance: float) -> OutputDiff:
        passed = self._problem is None and self.errors()["error"] <= tolerance
        result = cast(OutputDiff, {"name": self.name, "passed": passed, "tolerance": tolerance, **self.errors()})
        if self._problem:
            result["problem"] = self._problem
        return result
