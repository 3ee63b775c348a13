"""The cube cores' shares of a grouped product, from the emulator's counts."""

import numpy as np
import pytest

from moe_fuse.arrays import BFLOAT16
from moe_fuse.ascend.emulation import emulator
from moe_fuse.ascend.operators import MoeFuseGroupedMatmul, MoeFuseNarrowMatmul
from moe_fuse.operators import reference
from moe_fuse.quantisation.formats import FORMATS

# Experts, N and K. Both models choose 8 experts.
PRODUCTS = {
    "granite-1b up": (32, 1024, 1024),
    "granite-1b down": (32, 1024, 512),
    "qwen3-30b up": (128, 1536, 2048),
    "qwen3-30b down": (128, 2048, 768),
}
# The n-th most popular expert is preferred in proportion to n ** -skew. At 50, all tokens choose the same ones.
SKEWS = (0, 1, 2, 50)
SOCS = ("Ascend910B1", "Ascend910B3")
# The schedule does not depend on K, so most runs cut it to this.
SHALLOW = 16


def counted(product, tokens, skew, soc, depth=None):
    """The counts of each cube core, as a `CoreCounts` of arrays."""
    experts, columns, full_depth = PRODUCTS[product]
    depth = depth or full_depth
    rng = np.random.default_rng([tokens, skew])
    logits = rng.gumbel(size=(tokens, experts)) - skew * np.log(1 + rng.permutation(experts))
    offsets = reference.dispatch(reference.best(logits, 8), experts).offsets
    operands = [np.zeros((tokens * 8, depth), BFLOAT16), np.zeros((experts, columns, depth), BFLOAT16), offsets]
    counts = emulator.CoreCounts(*np.array(emulator.run(MoeFuseGroupedMatmul(BFLOAT16), operands, soc).cores).T)
    assert counts.multiply_adds.sum() == tokens * 8 * columns * depth
    assert counts.bytes_written.sum() == tokens * 8 * columns * 2
    return counts


def imbalance(work):
    return work.max() / work.mean()


@pytest.mark.parametrize("soc", SOCS)
@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("product", ["granite-1b up", "qwen3-30b up", "qwen3-30b down"])
def test_the_busiest_core_is_near_the_mean(product, skew, soc):
    for tokens in (2, 8, 32, 128, 600) if product == "granite-1b up" else (128,):
        counts = counted(product, tokens, skew, soc, SHALLOW)
        assert imbalance(counts.multiply_adds) <= 1.15
        assert imbalance(counts.padded_multiply_adds) <= 1.15


def test_the_schedule_does_not_depend_on_depth():
    full, shallow = (counted("granite-1b down", 128, 1, SOCS[0], depth) for depth in (None, SHALLOW))
    assert (full.multiply_adds == shallow.multiply_adds * (512 // SHALLOW)).all()


@pytest.mark.parametrize("soc", SOCS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_one_token_uses_every_core_and_reads_only_its_experts(product, soc):
    counts = counted(product, 1, 0, soc)
    _, columns, depth = PRODUCTS[product]
    assert counts.multiply_adds.min() > 0
    assert imbalance(counts.multiply_adds) <= 1.15
    assert 1 < counts.bytes_read.sum() / (8 * columns * depth * 2) < 1.02
    assert counts.bytes_read_past_l2.sum() == 8 * columns * depth * 2


def test_weights_that_serve_several_tiles_of_rows_go_through_l2():
    assert counted("granite-1b down", 200, 50, SOCS[0], SHALLOW).bytes_read_past_l2.sum() == 0


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_one_token_reads_quantised_weights_once_and_narrow(weights):
    (_, columns, depth), stored = PRODUCTS["granite-1b down"], FORMATS[weights]
    codes = np.zeros((8, columns, depth * stored.bits // 8), np.int8)
    scales = np.zeros((8, 1, columns, depth // stored.block_size), BFLOAT16)
    operands = [np.zeros((8, depth), BFLOAT16), codes, scales, np.arange(9, dtype=np.int32)]
    launch = emulator.run(MoeFuseNarrowMatmul(BFLOAT16, stored.bits, stored.block_size, 1, 0), operands)
    counts = emulator.CoreCounts(*np.array(launch.cores).T)
    assert 1 < counts.bytes_read.sum() / (codes.nbytes + scales.nbytes) < 1.03
    assert counts.bytes_written.sum() == launch.outputs[0].nbytes and imbalance(counts.bytes_read) <= 1.15


if __name__ == "__main__":
    print("tokens: busiest core / mean of multiply-adds, padded multiply-adds, bytes read")
    for tokens in (1, 8, 32, 128, 512, 4096):
        runs = [counted(product, tokens, skew, soc, SHALLOW) for product in PRODUCTS for skew in SKEWS for soc in SOCS]
        measures = ("multiply_adds", "padded_multiply_adds", "bytes_read")
        print(tokens, *(f"{max(imbalance(getattr(run, m)) for run in runs):.3f}" for m in measures))
