"""Each function body against the NumPy reference."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.files.compatibility import newest_opset
from moe_fuse.operators import reference, storage
from moe_fuse.operators.bodies import OLDEST_OPSET
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch, MoERouter
from tests.operators.graphs import pack, run_body, with_zero_points

EXPERTS, K, HIDDEN, WIDTH = 12, 3, 70, 19
TOKEN_COUNTS = (0, 1, 9)

# The opsets at which an operator of the bodies changed its form.
pytestmark = pytest.mark.parametrize("opset", sorted({OLDEST_OPSET, 12, 13, 18, 21, newest_opset()}))

ROUTERS = [
    {},
    {"scoring": "sigmoid", "normalize": 1, "epsilon": 0.25, "scale": 2},
    {"scoring": "none", "normalize": 1, "min_sum": 3.5},
    {"select_on": "logits", "normalize": 1},
    {"groups": 4, "kept_groups": 2},
    {"groups": 3, "kept_groups": 3},
    {"scoring": "sigmoid", "groups": 4, "kept_groups": 2, "group_top": 2},
    {"scoring": "none", "groups": 6, "kept_groups": 2, "group_top": 2, "group_mask": "zero"},
]
EPILOGUES = [
    *({"activation": kind} for kind in ("none", "relu", "relu2", "gelu", "sigmoid")),
    *({"activation": kind, "gated": 1} for kind in ("silu", "gelu_tanh", "tanh")),
    {"activation": "silu", "gate_max": 0.5},
    {"activation": "silu", "gated": 1, "alpha": 1.702, "gate_max": 1, "up_min": -0.5, "up_max": 0.7, "up_offset": 1},
]


def draw(seed, *shape, dtype=FLOAT32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def bfloat16_at(opset):
    return BFLOAT16 if opset >= 13 else FLOAT32


def plan_for(tokens):
    """Leaves the first, the last and some other experts without rows."""
    return reference.dispatch(np.random.default_rng(0).choice([1, 2, 5, 9, 10], (tokens, K)), EXPERTS)


def assert_close(actual, expected):
    """Within a few float32 roundings of the largest value, plus one rounding to the output's type."""
    wide = expected.astype(np.float64)
    assert actual.shape == expected.shape
    floor = 16 * np.finfo(np.float32).eps * np.abs(wide).max(initial=0)
    np.testing.assert_allclose(actual, wide, rtol=float(ml_dtypes.finfo(expected.dtype).eps), atol=floor)


def check_router(op, opset, logits, bias=None, scales=None):
    mix, ids = reference.route(op, logits, bias, scales)
    expected = [mix, ids, *reference.dispatch(ids, op.experts)]
    actual = run_body(op, opset, expected, logits=logits, selection_bias=bias, expert_scale=scales)
    assert_close(actual[0], mix)
    for got, wanted in zip(actual[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def check_matmul(op, opset, x, packed, plain, **inputs):
    expected = reference.grouped_matmul(op, x, plain, **inputs)
    (actual,) = run_body(op, opset, [expected], x=x, **packed, **inputs)
    assert_close(actual, expected)


def test_router_attributes(opset):
    for number, attributes in enumerate(ROUTERS):
        bias = draw(1, EXPERTS) / 4 if number % 2 else None
        scales = draw(2, EXPERTS) if number % 3 == 1 else None
        check_router(MoERouter(EXPERTS, K, **attributes), opset, draw(number, 9, EXPERTS), bias, scales)


def test_router_types_and_token_counts(opset):
    op = MoERouter(EXPERTS, K, groups=4, kept_groups=2, normalize=1)
    for tokens, dtype in zip(TOKEN_COUNTS, (FLOAT32, FLOAT16, bfloat16_at(opset)), strict=True):
        check_router(op, opset, draw(0, tokens, EXPERTS, dtype=dtype))


def test_router_gives_ties_to_the_lower_index(opset):
    logits = np.random.default_rng(0).integers(0, 2, (40, EXPERTS)).astype(np.float32)
    check_router(MoERouter(EXPERTS, K, scoring="none"), opset, logits)
    check_router(MoERouter(EXPERTS, K, scoring="none", groups=4, kept_groups=2, group_top=2), opset, logits)


def test_dispatch(opset):
    for tokens in (*TOKEN_COUNTS, 300):
        ids = np.random.default_rng(0).integers(1, EXPERTS - 1, (tokens, K), np.int32)
        expected = reference.dispatch(ids, EXPERTS)
        for got, wanted in zip(run_body(MoEDispatch(EXPERTS), opset, expected, ids=ids), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_matmul_epilogues(opset):
    for attributes in EPILOGUES:
        op = GroupedMatmul(HIDDEN, WIDTH, **attributes)
        weights = draw(0, EXPERTS, op.weight_rows, HIDDEN) / 8
        check_matmul(op, opset, draw(1, 9 * K, HIDDEN), {"weights": weights}, weights, offsets=plan_for(9).offsets)


def test_matmul_gathers_scales_and_adds_bias(opset):
    op = GroupedMatmul(HIDDEN, WIDTH, k=K, activation="silu", gated=1)
    for tokens, dtype in [(0, FLOAT32), (1, FLOAT32), (9, FLOAT16), (9, bfloat16_at(opset))]:
        weights = (draw(0, EXPERTS, op.weight_rows, HIDDEN) / 8).astype(dtype)
        order, _, offsets = plan_for(tokens)
        inputs = {"offsets": offsets, "order": order, "mix": draw(2, tokens, K), "bias": draw(3, *weights.shape[:2])}
        check_matmul(op, opset, draw(1, tokens, HIDDEN, dtype=dtype), {"weights": weights}, weights, **inputs)


def test_matmul_layouts(opset):
    plain = GroupedMatmul(HIDDEN, WIDTH, k=K, gated=opset % 2)
    floats = list(draw(0, EXPERTS, plain.weight_rows, HIDDEN) / 8)
    cases = [(floats, choice) for choice in ("fp32", "fp16", "bf16", "int8", "int4", "fp8", "mxfp4")]
    cases += [([with_zero_points(matrix, bits) for matrix in floats], "auto") for bits in (4, 8)]
    order, _, offsets = plan_for(5)
    for matrices, choice in cases:
        chosen = storage.choose_storage(plain, matrices, choice, "fp32", portable=False)
        chosen = replace(chosen, dtype=bfloat16_at(opset)) if chosen.dtype == BFLOAT16 else chosen
        packed, values = pack(chosen, matrices)
        op = replace(chosen.op, compute="int8") if chosen.op.bits else chosen.op  # a body always computes in float32
        check_matmul(op, opset, draw(1, 5, HIDDEN), packed, values, offsets=offsets, order=order)


def test_combine(opset):
    for tokens, dtype, mixed in [
        (0, FLOAT32, True),
        (1, FLOAT32, False),
        (9, FLOAT16, True),
        (9, bfloat16_at(opset), True),
    ]:
        inputs = {"rows": draw(0, tokens * K, WIDTH, dtype=dtype), "inverse": plan_for(tokens).inverse}
        inputs["mix"] = draw(1, tokens, K) if mixed else None
        expected = reference.combine(**inputs)
        assert_close(run_body(MoECombine(), opset, [expected], **inputs)[0], expected)
