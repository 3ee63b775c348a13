"""Rounds a matrix one input at a time, and lets the inputs still to come make up for each error.

The method is GPTQ (Frantar and others, 2022), in the form that needs no inverse (LDLQ: Chee and others, 2023).
"""

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.quantisation.formats import Quantised
from moe_fuse.quantisation.rounding import as_blocks, choose_scales, nearest, reciprocal

_RUN = 64  # inputs whose errors reach the later ones in one product


def quantise_for(matrix: Array, covariance: Array, bits: int, block_size: int) -> Quantised:
    """Keeps `matrix @ x` close, for inputs x with this positive definite [K,K] covariance."""
    rows, depth = matrix.shape
    blocks, energy = as_blocks(matrix, block_size), covariance.diagonal()
    importance = np.pad(energy / energy.max(), (0, -depth % block_size)).astype(FLOAT32)
    scales = choose_scales(blocks, bits, importance.reshape(-1, block_size, 1))

    # The loop runs from the last input to the first, so the strongest inputs have the most others to make up for them.
    order = np.argsort(energy, kind="stable")
    factor = np.linalg.cholesky(covariance[order][:, order].astype(np.float64))
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T, FLOAT32)
    weights, steps = blocks.reshape(-1, rows)[order], scales[order // block_size]
    per_step, errors, codes = reciprocal(steps), np.empty_like(weights), np.empty_like(weights)
    for end in range(depth, 0, -_RUN):
        start = max(0, end - _RUN)
        targets = weights[start:end] + feedback[start:end, end:] @ errors[end:]
        for i in reversed(range(start, end)):
            codes[i] = nearest(targets[i - start] + feedback[i, i + 1 : end] @ errors[i + 1 : end], per_step[i], bits)
            errors[i] = weights[i] - codes[i] * steps[i]
    stored = (codes + 2 ** (bits - 1)).astype(np.uint8)[np.argsort(order)]
    return Quantised(stored.T, scales.T, None, bits, block_size)
