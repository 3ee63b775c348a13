"""The kernels on the emulator, against the NumPy reference."""

import dataclasses
from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT_TYPES
from moe_fuse.ascend.operators import MoeFuseActivation, MoeFuseDispatch, MoeFuseGather, MoeFuseRouter
from moe_fuse.operators import reference
from moe_fuse.operators.definitions import ActivationKind, GroupedMatmul
from tests.ascend_kernels import cases
from tests.ascend_kernels.cases import normal

run = cases.runner()

DEEPSEEK = MoeFuseRouter(256, 8, "sigmoid", groups=8, kept_groups=4, group_top=2, group_mask="zero", normalize=1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("soc", ["Ascend910B1", "Ascend910B3"])
@pytest.mark.parametrize("case", cases.CASES)
def test_random_nodes_match_the_reference(case, soc, subtests):
    for seed in range(50):
        with subtests.test(seed=seed):
            case(np.random.default_rng([seed, *soc.encode()]), cases.runner(soc))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("gated", [0, 1])
@pytest.mark.parametrize("activation", get_args(ActivationKind))
def test_every_activation(activation, gated, dtype):
    op = GroupedMatmul(1, 201, activation=activation, gated=gated, alpha=1.702, up_min=-3.0, up_max=2.0, up_offset=1.0)
    values = np.concatenate([np.linspace(-12, 12, 197), [-120, 120, 0, 1e-30]])
    weights = np.concatenate([values, values[::-1]])[: op.weight_rows].reshape(1, -1, 1).astype(dtype)
    offsets = np.array([0, 1], np.int32)
    y = cases.run_expanded(run, op, x=np.ones((1, 1), dtype), weights=weights, offsets=offsets)
    products = weights[..., 0].astype(np.float64)
    cases.assert_rounded(y, reference.activate(op, products), 8 * cases.EPSILON * np.abs(products[:, :201]))


@pytest.mark.parametrize("experts", [2, 24, 64, 200, 512])
@pytest.mark.parametrize("grouped", [False, True])
def test_ties_go_to_the_lower_expert_and_group(rng, experts, grouped):
    groups = experts // 2 if grouped else 1
    op = MoeFuseRouter(experts, min(experts, 9), "none", groups=groups, kept_groups=-(-groups // 3), group_top=2)
    logits = rng.choice(np.array([-np.inf, -1, -0.0, 0.0, 1], np.float32), (40, experts))
    logits[0], logits[1] = 1, -np.inf
    mix, ids, *_ = run(op, [logits])
    expected_mix, expected_ids = reference.route(op, logits)
    assert_array_equal(ids, expected_ids)
    assert_array_equal(mix, expected_mix)


def test_a_nan_logit_is_never_preferred(rng):
    op = MoeFuseRouter(60, 4, "sigmoid")
    logits = cases.spoil(rng, normal(rng, (20, 60)), [np.nan])
    with np.errstate(invalid="ignore"):
        assert_array_equal(run(op, [logits])[1], reference.route(op, logits)[1])


@pytest.mark.parametrize(
    ("op", "tokens", "dtype"),
    [
        (MoeFuseRouter(2, 2), 5000, FLOAT16),
        (MoeFuseRouter(32, 8, select_on="logits", normalize=1), 6000, FLOAT32),
        (MoeFuseRouter(32, 32, groups=16, kept_groups=9), 2000, FLOAT32),
        (DEEPSEEK, 900, BFLOAT16),
        (MoeFuseRouter(512, 512, groups=512, kept_groups=300), 130, FLOAT32),
    ],
)
def test_router_with_several_full_tiles_on_each_core(rng, op, tokens, dtype):
    by_expert = normal(rng, op.experts, scale=0.1), normal(rng, op.experts)
    cases.compare_router(run, op, normal(rng, (tokens, op.experts), dtype), *by_expert)


@pytest.mark.parametrize("choices", [31, 32, 255, 256, 40 * 1023, 40 * 1024, 100_000])
@pytest.mark.parametrize("used", [1, 512])
def test_dispatch_at_the_edges_of_chunks(rng, choices, used):
    ids = 511 - rng.integers(used, size=(choices, 1), dtype=np.int32)
    cases.assert_plan(run(MoeFuseDispatch(512), [ids]), ids, 512)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("counts", [[0, 1300, 0], [1, 0, 512, 513, 16, 17, 0], [0] * 511 + [1]], ids=len)
def test_product_with_empty_and_busy_experts(rng, counts, dtype):
    op = GroupedMatmul(19, 530)
    offsets = np.cumsum([0, *counts], dtype=np.int32)
    x, weights = normal(rng, (sum(counts), 19), dtype), normal(rng, (len(counts), 530, 19), dtype, scale=0.2)
    cases.compare_product(run, op, x, weights, offsets, bias=normal(rng, (len(counts), 530)))


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("shape", [(40, 100_001), (200_000, 3)])
def test_gather_fills_ub(rng, shape, dtype):
    x, order = normal(rng, shape, dtype), rng.permutation(shape[0]).astype(np.int32)
    assert_array_equal(run(MoeFuseGather(1), [x, order])[0], x[order])
    assert_array_equal(run(MoeFuseGather(1), [x, order, np.full((shape[0], 1), 2, np.float32)])[0], x[order] * 2)


@pytest.mark.parametrize("gated", [0, 1])
def test_activation_fills_ub(rng, gated):
    op = GroupedMatmul(1, 20_001, activation="gelu", gated=gated)
    products = normal(rng, (48, op.weight_rows))
    clamps = dataclasses.asdict(op)
    kernel = MoeFuseActivation(FLOAT32, *(clamps[field.name] for field in dataclasses.fields(MoeFuseActivation)[1:]))
    cases.assert_rounded(run(kernel, [products])[0], reference.activate(op, products), 1e-5)


@pytest.mark.parametrize(("tokens", "k", "columns"), [(100, 1, 14_001), (200, 8, 2000), (3, 512, 40)])
def test_combine_fills_ub(rng, tokens, k, columns):
    inverse = rng.permutation(tokens * k).reshape(tokens, k).astype(np.int32)
    cases.compare_combine(run, normal(rng, (tokens * k, columns)), inverse, normal(rng, (tokens, k)))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_casts_round_as_numpy_does(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, -1)
    for factor in np.array([1, 1.5, 0.3333, 1e-4], np.float32):
        (y,) = run(MoeFuseGather(1), [every, np.zeros(1, np.int32), factor.reshape(1, 1)])
        with np.errstate(all="ignore"):
            expected = (every.astype(np.float32) * factor).astype(dtype)
            assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("shape", [(1, 19, 9001), (1, 45000, 3)], ids=["rows in several parts", "several tiles a core"])
def test_large_quantised_matrices(rng, shape, tokens):
    cases.narrow_product(rng, run, shape=shape, tokens=tokens)
