"""The cube cores' shares of a grouped product, from the kernels' schedule and the emulator's counts."""

import ctypes
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest

from moe_fuse.arrays import BFLOAT16
from moe_fuse.ascend.emulation import emulator
from moe_fuse.ascend.limits import CHIPS
from moe_fuse.ascend.operators import MoeFuseGroupedMatmul, MoeFuseNarrowMatmul
from moe_fuse.operators import reference
from moe_fuse.quantisation.formats import FORMATS
from tests.ascend_kernels import builds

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
STRIP = 16  # columns


def routings(product, skew, most_tokens):
    """The offsets for 1 token, for 2, and so on: each has one more token than the last."""
    experts, rng = PRODUCTS[product][0], np.random.default_rng([most_tokens, skew])
    logits = rng.gumbel(size=(most_tokens, experts)) - skew * np.log(1 + rng.permutation(experts))
    chosen = np.zeros((most_tokens, experts + 1), np.int32)
    np.put_along_axis(chosen, reference.best(logits, 8) + 1, 1, axis=1)
    return chosen.cumsum(0).cumsum(1, dtype=np.int32)


def counted(product, tokens, skew, soc, depth=None):
    """The counts of each cube core, as a `CoreCounts` of arrays."""
    experts, columns, full_depth = PRODUCTS[product]
    depth, offsets = depth or full_depth, routings(product, skew, tokens)[-1]
    operands = [np.zeros((tokens * 8, depth), BFLOAT16), np.zeros((experts, columns, depth), BFLOAT16), offsets]
    counts = emulator.CoreCounts(*np.array(emulator.run(MoeFuseGroupedMatmul(BFLOAT16), operands, soc).cores).T)
    assert counts.multiply_adds.sum() == tokens * 8 * columns * depth
    assert counts.bytes_written.sum() == tokens * 8 * columns * 2
    return counts


def imbalance(work):
    return (work.max(-1) / work.mean(-1)).max()


def build_schedule(folder):
    """Returns a function that gives each core's rows of strips, [2, cores]: as they are, and padded for the cube."""
    includes = [f"-I{builds.SOURCES / name}" for name in (".", "emulator", "emulator/include")]
    source, library = Path(__file__).with_name("shares.cpp"), Path(folder, "shares.so")
    builds.run("c++", "-std=c++17", "-O2", "-shared", "-fPIC", *includes, source, "-o", library)
    function = ctypes.CDLL(str(library)).Shares

    def shares(offsets, columns, cores):
        loads = np.zeros((cores, 2), np.int64)
        function(offsets.ctypes, len(offsets) - 1, columns, cores, loads.ctypes)
        assert loads[:, 0].sum() * STRIP == offsets[-1] * columns
        return loads.T

    return shares


@pytest.fixture(scope="module")
def shares(tmp_path_factory):
    return build_schedule(tmp_path_factory.mktemp("schedule"))


def sweep(shares, stride):
    """The worst imbalance over all the products, skews and chips. Beyond 256 tokens, at every `stride`-th number."""
    worst = {}
    for (product, (_, columns, _)), skew, soc in itertools.product(PRODUCTS.items(), SKEWS, SOCS):
        offsets = routings(product, skew, 4096)
        loads = [shares(each, columns, CHIPS[soc].cube_cores) for each in (*offsets[:256], *offsets[:255:-stride])]
        worst[product, skew, soc] = imbalance(np.array(loads))
    return worst


@pytest.mark.parametrize("stride", [61, pytest.param(1, marks=pytest.mark.release)])
def test_the_busiest_core_is_near_the_mean_from_1_to_4096_tokens(shares, stride):
    assert {case: worst for case, worst in sweep(shares, stride).items() if worst > 1.15} == {}


@pytest.mark.parametrize("soc", SOCS)
@pytest.mark.parametrize(("product", "tokens", "skew"), [("granite-1b up", 600, 2), ("qwen3-30b down", 33, 1)])
def test_the_whole_kernel_does_the_work_that_its_schedule_deals(shares, product, tokens, skew, soc):
    counts = counted(product, tokens, skew, soc, SHALLOW)
    dealt = shares(routings(product, skew, tokens)[-1], PRODUCTS[product][1], CHIPS[soc].cube_cores)
    assert (dealt * STRIP * SHALLOW == [counts.multiply_adds, counts.padded_multiply_adds]).all()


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
    with tempfile.TemporaryDirectory() as scratch:
        for case, worst in sweep(build_schedule(scratch), 1).items():
            print(*case, f"{worst:.3f}", sep="\t")
