"""Rounds a matrix one input at a time, and lets the inputs still to come make up for each error.

The method is GPTQ (Frantar and others, 2022), in the form that needs no inverse (LDLQ: Chee and others, 2023).
"""

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.quantisation.formats import Quantised
from moe_fuse.quantisation.rounding import as_blocks, choose_scales, nearest, reciprocal, without_shrinkage

_GAUGED_ROWS = 128  # enough to measure how much the matrix has shrunk


def quantise_for(matrix: Array, covariance: Array, bits: int, block_size: int) -> Quantised:
    """Keeps `matrix @ x` close, for inputs x with this positive definite [K,K] covariance."""
    rows, depth = matrix.shape
    weights = as_blocks(matrix, block_size).reshape(-1, rows)
    covariance = _padded(covariance, len(weights))
    # The loop runs from the last input to the first, so the strongest inputs have the most others to make up for them.
    energy = covariance.diagonal().reshape(-1, block_size)
    blocks = np.argsort(energy.sum(1), kind="stable")
    order = (blocks[:, None] * block_size + np.argsort(energy[blocks], kind="stable")).ravel()
    factor = np.linalg.cholesky(covariance.take(order, 0).take(order, 1)).astype(FLOAT32, copy=False)
    weights = weights[order]
    codes, scales = _round(weights, factor, bits, block_size)

    gauged = slice(None, None, max(1, rows // _GAUGED_ROWS))
    exact, rounded = (
        factor.T @ values for values in (weights[:, gauged], codes[:, gauged] * scales[:, gauged].repeat(block_size, 0))
    )
    scales = without_shrinkage(scales, exact.reshape(-1, 1), rounded.reshape(-1, 1))
    stored = (codes + 2 ** (bits - 1)).astype(np.uint8)[np.argsort(order)[:depth]]
    return Quantised(stored.T, scales[np.argsort(blocks)].T, None, bits, block_size)


def _padded(covariance: Array, size: int) -> Array:
    """With a largest variance of 1. The added inputs are weak, and have nothing to do with the others."""
    depth = len(covariance)
    padded = np.pad(covariance / covariance.diagonal().max(), (0, size - depth))
    padded[range(depth, size), range(depth, size)] = padded.diagonal()[:depth].min()
    return padded


def _round(weights: Array, factor: Array, bits: int, block_size: int) -> tuple[Array, Array]:
    """Signed codes [K,N] and scales [blocks,N]. A block's scales are fitted once the earlier errors have reached it."""
    feedback = (factor / factor.diagonal()).T
    importance = factor.diagonal()[:, None] ** 2  # the cost of an error that has been made up for
    errors, codes, scales = np.empty_like(weights), np.empty_like(weights), np.empty_like(weights[::block_size])
    for start in reversed(range(0, len(weights), block_size)):
        end = start + block_size
        targets = weights[start:end] + feedback[start:end, end:] @ errors[end:]
        steps = scales[start // block_size] = choose_scales(targets[None], bits, importance[None, start:end])[0]
        per_step, within = reciprocal(steps), np.ascontiguousarray(feedback[start:end, start:end])
        for i in reversed(range(block_size)):
            at = start + i
            codes[at] = nearest(targets[i] + within[i, i + 1 :] @ errors[at + 1 : end], per_step, bits)
            errors[at] = weights[at] - codes[at] * steps
    return codes, scales
