"""Seeded random nodes, each run on the emulator and compared with the NumPy reference.

`run(op, inputs)` returns a node's outputs. With `hostile`, the data holds NaN, infinities and indices out of range.
"""

import dataclasses
from typing import get_args

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal
from onnx import helper

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES
from moe_fuse.ascend import operators
from moe_fuse.ascend.emulation import emulator
from moe_fuse.ascend.lowering import narrow_weights
from moe_fuse.ascend.operators import MoeFuseCombine, MoeFuseDispatch, MoeFuseRouter
from moe_fuse.operators import reference
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, ActivationKind, GroupedMatmul, Scoring
from moe_fuse.quantisation.formats import Quantised

EPSILON = float(np.finfo(np.float32).eps)
EXPERTS = (1, 2, 3, 8, 17, 32, 33, 60, 64, 65, 96, 128, 160, 256, 384, 511, 512)
TOKENS = (0, 1, 1, 2, 7, 33, 100, 257)
FEATURES = (1, 5, 16, 24, 47, 64, 130, 300)


def runner(soc=emulator.DEFAULT_SOC, library=None):
    return lambda op, inputs: emulator.run(op, [x for x in inputs if x is not None], soc, library).outputs


def pick(rng, options):
    return options[rng.integers(len(options))]


def normal(rng, shape, dtype=FLOAT32, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def spoil(rng, array, values):
    """A copy with about a tenth of the elements replaced."""
    return np.where(rng.random(array.shape) < 0.1, rng.choice(values, array.shape), array).astype(array.dtype)


def spoil_indices(rng, indices, count):
    return spoil(rng, indices, [-1, count, count + 1000, -(2**31), 2**31 - 1])


def assert_rounded(actual, exact, slack):
    """`actual` is `exact` but for `slack` in float32 arithmetic, and for one rounding to its own type."""
    assert actual.shape == exact.shape
    info = ml_dtypes.finfo(actual.dtype)
    bound = slack + float(info.eps) * np.abs(exact) + float(info.smallest_subnormal)
    excess = np.abs(actual.astype(np.float64) - exact) / bound
    assert (excess <= 1).all(), f"the error is {excess.max():.3g} times its bound"


def assert_plan(plan, ids, experts):
    for actual, expected in zip(plan, reference.dispatch(ids, experts), strict=True):
        assert_array_equal(actual, expected, strict=True)


def random_ids(rng, tokens, k, experts):
    """Even, on a few experts, or all on one."""
    used = rng.choice(experts, pick(rng, (experts, experts, min(experts, 3), 1)), replace=False)
    return rng.choice(used, (tokens, k)).astype(np.int32)


def random_router(rng):
    experts = pick(rng, EXPERTS)
    groups = pick(rng, [n for n in range(1, experts + 1) if experts % n == 0]) if rng.random() < 0.5 else 1
    scoring = pick(rng, get_args(Scoring))
    return MoeFuseRouter(
        experts=experts,
        k=min(experts, pick(rng, (1, 2, 4, 6, 8, 10, 70, 512))),
        scoring=scoring,
        select_on=pick(rng, ("scores", "logits")),
        groups=groups,
        kept_groups=int(rng.integers(groups)) + 1,
        group_top=pick(rng, (1, 2)),
        group_mask=pick(rng, ("exclude", "zero")),
        normalize=int(scoring != "none" and rng.random() < 0.5),  # a sum of raw logits can cancel
        epsilon=pick(rng, (0.0, 1e-20, 0.125)),
        min_sum=pick(rng, (-np.inf, 0.75)),
        scale=pick(rng, (1.0, 2.5, 1.2345678)),
    )


def compare_router(run, op, logits, bias=None, expert_scale=None):
    mix, ids, *plan = run(op, [logits, bias, expert_scale])
    assert_plan(plan, ids, op.experts)
    expected_mix, expected_ids = reference.route(op, logits, bias, expert_scale)
    same = (ids == expected_ids).all(-1)
    # Scores differ from the reference's in their last bits, which may swap two keys that are that close.
    if op.select_on == "scores" and op.scoring != "none" and not same.all():
        tied = [reference.near_ties(dataclasses.replace(op, k=k + 1), logits[~same], bias, 1e-6) for k in range(op.k)]
        assert np.any(tied, axis=0).all()
    else:
        assert same.all()
    # The rounding of a logit's distance from the largest passes through exp.
    assert_rounded(mix[same], expected_mix[same], 16 * EPSILON * np.abs(expected_mix[same]))


def router(rng, run, hostile=False):
    op = random_router(rng)
    logits = normal(rng, (min(pick(rng, TOKENS), 2048 // op.k), op.experts), pick(rng, FLOAT_TYPES), scale=2)
    bias = normal(rng, op.experts, scale=0.1) if rng.random() < 0.5 else None
    expert_scale = normal(rng, op.experts) if bias is not None and rng.random() < 0.6 else None
    if hostile:
        _, ids, *plan = run(op, [spoil(rng, logits, [np.nan, np.inf, -np.inf, -0.0, 6e4]), bias, expert_scale])
        assert all(len(set(row)) == op.k and 0 <= min(row) <= max(row) < op.experts for row in ids)
        assert_plan(plan, ids, op.experts)
    else:
        compare_router(run, op, logits, bias, expert_scale)


def dispatch(rng, run, hostile=False):
    experts = pick(rng, EXPERTS)
    ids = random_ids(rng, pick(rng, TOKENS), pick(rng, (1, 2, 3, 8)), experts)
    ids = spoil_indices(rng, ids, experts) if hostile else ids
    assert_plan(run(MoeFuseDispatch(experts), [ids]), ids.clip(0, experts - 1), experts)


def run_expanded(run, op, **inputs):
    """A `GroupedMatmul` as the nodes that it expands to."""
    names = [name if inputs.get(name) is not None else "" for name in op.inputs]
    builder = Builder(18, "")
    operators.expand(
        builder, helper.make_node("GroupedMatmul", names, ["y"], domain=DOMAIN, **op.attributes()), inputs["x"].dtype
    )
    for node in builder.nodes:
        (inputs[node.output[0]],) = run(operators.kernel_of(node), [inputs[name] for name in node.input])
    return inputs["y"]


def random_product(rng):
    clamps = {"gate_max": 0.7, "up_min": -0.6, "up_max": 0.9, "up_offset": 1.0, "alpha": 1.702}
    return GroupedMatmul(
        in_features=pick(rng, FEATURES),
        out_features=pick(rng, FEATURES),
        k=pick(rng, (1, 2, 3)),
        activation=pick(rng, ("none", *get_args(ActivationKind))),
        gated=pick(rng, (0, 1)),
        **{name: value for name, value in clamps.items() if rng.random() < 0.3},
    )


def compare_product(run, op, x, weights, offsets, order=None, mix=None, bias=None, hostile_rng=None):
    given_offsets, given_order = offsets, order
    if hostile_rng:
        rows = offsets[-1]
        given_offsets = spoil_indices(hostile_rng, hostile_rng.permutation(offsets), rows)
        offsets = np.maximum.accumulate([0, *given_offsets[1:-1].clip(0, rows), rows])
        if order is not None:
            given_order = spoil_indices(hostile_rng, order, rows)
            order = given_order.clip(0, rows - 1)
    y = run_expanded(run, op, x=x, weights=weights, offsets=given_offsets, order=given_order, mix=mix, bias=bias)

    rows = x if order is None else x[order // op.k]
    if mix is not None:  # scaled rows reach the cube in the type of x
        rows = (rows.astype(np.float32) * mix.reshape(-1, 1)[order]).astype(x.dtype)
    rows = rows.astype(np.float64)
    linear = GroupedMatmul(op.in_features, op.weight_rows)
    magnitudes = reference.grouped_matmul(linear, np.abs(rows), np.abs(weights), offsets) + 1
    products = reference.grouped_matmul(linear, rows, weights, offsets, bias=bias)
    # A sum errs in step with its terms, and an activation passes that on by a slope that grows with the products.
    slope = (1 + np.abs(products).max(-1, keepdims=True)) ** (op.gated + (op.activation == "relu2"))
    assert y.dtype == x.dtype
    assert_rounded(y, reference.activate(op, products), 4 * EPSILON * magnitudes.max(-1, keepdims=True) * slope)


def product(rng, run, hostile=False, op=None, dtype=None):
    op, dtype = op or random_product(rng), dtype or pick(rng, FLOAT_TYPES)
    experts = pick(rng, [n for n in EXPERTS if n * op.weight_rows * op.in_features < 2e6])
    tokens = pick(rng, TOKENS)
    order, _, offsets = reference.dispatch(random_ids(rng, tokens, op.k, experts), experts)
    gathers = rng.random() < 0.6
    compare_product(
        run,
        op,
        normal(rng, (tokens if gathers else tokens * op.k, op.in_features), dtype),
        normal(rng, (experts, op.weight_rows, op.in_features), dtype, scale=op.in_features**-0.5),
        offsets,
        order if gathers else None,
        normal(rng, (tokens, op.k)) if gathers and rng.random() < 0.5 else None,
        normal(rng, (experts, op.weight_rows)) if rng.random() < 0.5 else None,
        rng if hostile else None,
    )


def compare_combine(run, rows, inverse, mix=None):
    (y,) = run(MoeFuseCombine(), [rows, inverse, mix])
    inverse, wide = inverse.clip(0, len(rows) - 1), rows.astype(np.float64)
    magnitudes = reference.combine(np.abs(wide), inverse, None if mix is None else np.abs(mix))
    assert y.dtype == rows.dtype
    assert_rounded(y, reference.combine(wide, inverse, mix), inverse.shape[1] * EPSILON * magnitudes)


def combine(rng, run, hostile=False):
    tokens, k = pick(rng, TOKENS), pick(rng, (1, 2, 3, 8))
    rows = normal(rng, (tokens * k, pick(rng, FEATURES)), pick(rng, FLOAT_TYPES))
    inverse = rng.permutation(tokens * k).reshape(tokens, k).astype(np.int32)
    mix = normal(rng, (tokens, k)) if rng.random() < 0.7 else None
    compare_combine(run, rows, spoil_indices(rng, inverse, len(rows)) if hostile else inverse, mix)


def random_quantised(rng, shape, bits, block_size, scale_type, has_zero_points):
    """The kernel, its codes and scales, and the values that they stand for."""
    experts, rows, depth = shape
    per_block = (rows, -(-depth // block_size))
    matrices = [
        Quantised(
            rng.integers(2**bits, size=(rows, depth), dtype=np.uint8),
            normal(rng, per_block, scale_type, 2.0**-bits).astype(FLOAT32),
            rng.integers(2**bits, size=per_block, dtype=np.uint8) if has_zero_points else None,
            bits,
            block_size,
        )
        for _ in range(experts)
    ]
    op = narrow_weights.kernel_for(matrices[0], scale_type)
    stored = [constant.array() for constant in narrow_weights.constants(op, shape, lambda: iter(matrices))]
    return op, stored, np.stack([matrix.values() for matrix in matrices])


def narrow_product(rng, run, hostile=False, shape=None, tokens=None):
    shape = shape or (pick(rng, (1, 3, 8)), pick(rng, FEATURES[:-1]), pick(rng, FEATURES))
    settings = pick(rng, (4, 8)), pick(rng, (16, 32, 64, 96, 128, shape[2])), pick(rng, FLOAT_TYPES), rng.random() < 0.5
    op, stored, values = random_quantised(rng, shape, *settings)
    x = normal(rng, (tokens or pick(rng, (0, 1, 2, 7, 140)), shape[2]), pick(rng, FLOAT_TYPES))
    given = offsets = reference.dispatch(random_ids(rng, len(x), 1, shape[0]), shape[0]).offsets
    if hostile:
        given = spoil_indices(rng, rng.permutation(offsets), len(x))
        offsets = np.maximum.accumulate([0, *given[1:-1].clip(0, len(x)), len(x)])
    bias = normal(rng, shape[:2]) if rng.random() < 0.5 else None
    (y,) = run(dataclasses.replace(op, output_type=pick(rng, (x.dtype, FLOAT32))), [x, *stored, given, bias])

    # The cube gets its weights in the type of x. A single row is multiplied in float32.
    values = np.where((np.diff(offsets) > 1)[:, None, None], values.astype(x.dtype).astype(FLOAT32), values)
    linear, rows = GroupedMatmul(shape[2], shape[1]), x.astype(np.float64)
    magnitudes = reference.grouped_matmul(linear, np.abs(rows), np.abs(values), offsets) + 1
    assert_rounded(y, reference.grouped_matmul(linear, rows, values, offsets, bias=bias), 4 * EPSILON * magnitudes)


CASES = (router, dispatch, product, narrow_product, combine)
