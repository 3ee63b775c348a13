"""The error between two arrays, token by token. A token is a row along the last axis."""

import math

import numpy as np

from moe_fuse.arrays import FLOAT32, Array

# A row that nearly cancels to zero is measured against this share of the median row, not against itself.
_SMALLEST_ROW = 0.1


def as_rows(array: Array) -> Array:
    array = np.atleast_1d(array)
    rows = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    return rows.astype(np.promote_types(array.dtype, FLOAT32), copy=False)


def row_products(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", first, second, dtype=np.float64))


def finite_parts(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Both as rows, with zeros where they hold the same infinity, as masked logits do."""
    expected, actual = as_rows(expected), as_rows(actual)
    same = np.isinf(expected) & (expected == actual)
    return (np.where(same, 0, expected), np.where(same, 0, actual)) if same.any() else (expected, actual)


def token_errors(expected: Array, actual: Array, smallest_row: float = _SMALLEST_ROW) -> Array:
    """Relative L2 errors: NaN where `expected` holds NaN, and else infinite where only one side is finite."""
    expected, actual = finite_parts(expected, actual)
    with np.errstate(all="ignore"):
        return errors_against(expected, actual - expected, smallest_row)


def errors_against(expected: Array, difference: Array, smallest_row: float = _SMALLEST_ROW) -> Array:
    """As `token_errors`, for rows and their difference."""
    with np.errstate(all="ignore"):
        sizes = np.sqrt(row_products(expected, expected))
        usable = sizes[np.isfinite(sizes) & (sizes > 0)]
        floor = smallest_row * np.quantile(usable, 0.5, method="lower") if usable.size else 1
        errors = np.sqrt(row_products(difference, difference)) / np.maximum(sizes, floor)
    return np.where(np.isnan(sizes), np.nan, np.where(np.isnan(errors), np.inf, errors))


def worst(errors: Array) -> float:
    """The largest finite error. Infinite ones are counted apart, since JSON cannot hold them."""
    return float(errors.max(where=np.isfinite(errors), initial=0))
