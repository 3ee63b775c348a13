"""Scales a gated expert's neurons so that the busy ones get finer steps. The expert's result stays the same.

A neuron is linear in its row of the up matrix. So that row can be divided by whatever multiplies the neuron's column
of the down matrix, and at no cost, since each row has scales of its own.
"""

import math
from collections.abc import Sequence

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.calibration import Statistics
from moe_fuse.conversion.blocks import FusedModel, Product, values_of
from moe_fuse.operators.storage import Matrix, Storage

_POWER = 1 / 6  # 1/4 is best for known variances; these are estimates
_MOST = 4.0


class _Scaled(Product):
    def __init__(self, product: Product, factors: Array) -> None:
        """`factors` are [E,N,1] or [E,1,K]."""
        vars(self).update(vars(product))
        self._factors = factors

    def matrix(self, expert: int) -> Matrix:
        return np.asarray(values_of(super().matrix(expert)).astype(FLOAT32) * self._factors[expert])


def balanced(
    model: FusedModel, layers: Sequence[tuple[Product, Storage]], seen: Sequence[Statistics]
) -> tuple[list[Product], list[Statistics]]:
    """The products to store in place of the block's own, and the statistics of their inputs."""
    products = [product for product, _ in layers]
    if len(layers) != 2 or any(storage.keeps_codes for _, storage in layers) or not _is_linear(model, *products):
        return products, list(seen)
    first, second = products
    factors = np.stack([_factors(second[expert], seen[1].variances(expert)) for expert in range(second.experts)])
    of_rows = np.concatenate([np.ones_like(factors), 1 / factors], 1)
    scaled: list[Product] = [_Scaled(first, of_rows[:, :, None]), _Scaled(second, factors[:, None])]
    return scaled, [seen[0], seen[1].divided_by(factors)]


def _is_linear(model: FusedModel, first: Product, second: Product) -> bool:
    """Whether `second` alone reads the neurons, each in proportion to its up row. 16-bit neurons might overflow."""
    op, neurons = first.op, first.node.output[0]
    is_chained = second.inputs["x"] == neurons and "order" not in second.inputs and model.reads[neurons] == 1
    is_plain = (op.up_min, op.up_max, op.up_offset) == (-math.inf, math.inf, 0) and first.bias is None
    return is_chained and is_plain and bool(op.gated) and first.dtype == FLOAT32


def _factors(down: Array, variances: Array) -> Array:
    energies = np.einsum("nk,nk->k", down, down, dtype=np.float64)
    if not 0 < energies.max() < math.inf:
        return np.ones(len(energies), FLOAT32)
    factors = (variances / np.maximum(energies, 1e-6 * energies.max())) ** _POWER
    return np.asarray((factors / np.median(factors)).clip(1 / _MOST, _MOST), FLOAT32)
