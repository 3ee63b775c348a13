"""Seeded nodes with their inputs, and what the NumPy reference says that they give."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT_TYPES
from moe_fuse.operators import reference
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch, MoERouter
from moe_fuse.operators.storage import Packed, Quantised, choose_storage, unpack

ACTIVATIONS = ("none", "relu", "relu2", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh")
# (weights, compute, portable); a pair of bits and block size stands for weights that arrive quantised.
STORAGES = [
    *[(weights, "fp32", portable) for weights in ("fp32", "fp16", "bf16") for portable in (False, True)],
    ("bf16", "bf16", False),
    *[
        (weights, compute, False)
        for weights in ("int8", "int4", (8, 32), (4, 16), (4, 96), (8, 4096), (4, 4096), (8, 24), (4, 5))
        for compute in ("fp32", "int8")
    ],
    *[(weights, "fp32", False) for weights in ("fp8", "mxfp4", (8, 48, "floating"), (4, 5, "floating"))],
    *[(weights, "int8", False) for weights in ("mxfp4", (4, 64, "floating"))],
]
# The error of one product, as a share of |x|·|w|: three standard deviations of rounding each input, over long sums.
PRODUCT_ERROR = {"fp32": 2.0**-21, "bf16": 2.0**-8, "int8": 2.0**-6}


@dataclass
class Case:
    kind: type
    attributes: dict
    inputs: dict
    output_types: list
    check: Callable | None = None  # raises if the outputs are wrong

    def __repr__(self):
        return f"{self.kind.__name__}({self.attributes}, { {n: (a.dtype, a.shape) for n, a in self.inputs.items()} })"

    def verify(self, outputs):
        try:
            assert not isinstance(outputs, str), outputs
            self.check(outputs)
        except AssertionError as error:
            error.add_note(repr(self))
            raise


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def maybe(rng, **values):
    """Each of `values`, half of the time."""
    return {name: value for name, value in values.items() if rng.random() < 0.5}


def random_ids(rng, tokens, k, experts):
    """Skewed, so that some experts are idle and some are busy."""
    return rng.choice(experts, (tokens, k), p=rng.dirichlet(np.full(experts, 0.5))).astype(np.int32)


def assert_within(actual, expected, bound):
    """`bound` is for the arithmetic; rounding to the type of `actual` comes on top."""
    assert actual.shape == expected.shape
    limits = ml_dtypes.finfo(actual.dtype)
    bound = bound + (np.abs(expected) + bound) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
    excess = np.abs(actual.astype(np.float64) - expected) - bound
    assert (excess <= 0).all(), f"{actual.flat[excess.argmax()]} is not {expected.flat[excess.argmax()]}"


def assert_plan(outputs, ids, experts):
    for actual, expected in zip(outputs, reference.dispatch(ids, experts), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def router_case(rng):
    groups, size = pick(rng, (1, 1, 2, 4)), int(rng.integers(2, 20))
    op = MoERouter(
        experts=groups * size,
        k=int(rng.integers(1, min(groups * size, 9) + 1)),
        scoring=pick(rng, ("softmax", "sigmoid", "none")),
        groups=groups,
        kept_groups=int(rng.integers(1, groups + 1)),
        **maybe(rng, select_on="logits", group_top=2, group_mask="zero", normalize=1),
        **maybe(rng, epsilon=0.125, min_sum=0.5, scale=2.5),
    )
    # Few distinct values, so that there are many exact ties.
    logits = (rng.integers(1, 40, (pick(rng, (0, 1, 5, 70)), op.experts)) / 8).astype(pick(rng, FLOAT_TYPES))
    vectors = maybe(rng, selection_bias=rng.standard_normal(op.experts, np.float32) / 4)
    vectors |= maybe(rng, expert_scale=rng.standard_normal(op.experts, np.float32))

    def check(outputs):
        mix, ids = reference.route(op, logits, **vectors)
        np.testing.assert_array_equal(outputs[1], ids, strict=True)
        assert_within(outputs[0], mix, np.abs(mix) * 2.0**-21)
        assert_plan(outputs[2:], ids, op.experts)

    return Case(MoERouter, op.attributes(), {"logits": logits, **vectors}, [np.float32] + 4 * [np.int32], check)


def dispatch_case(rng):
    experts = int(rng.integers(1, 40))
    ids = random_ids(rng, pick(rng, (0, 1, 50)), int(rng.integers(1, 5)), experts)
    return Case(MoEDispatch, {"experts": experts}, {"ids": ids}, 3 * [np.int32], lambda o: assert_plan(o, ids, experts))


def combine_case(rng):
    tokens, k, width = pick(rng, (0, 1, 7, 90)), int(rng.integers(1, 9)), pick(rng, (1, 16, 37, 200))
    rows = rng.standard_normal((tokens * k, width)).astype(pick(rng, FLOAT_TYPES))
    inverse = rng.permutation(tokens * k).reshape(tokens, k).astype(np.int32)
    mix = maybe(rng, mix=rng.random((tokens, k), np.float32))

    def check(outputs):
        wide = rows.astype(np.float64)
        bound = reference.combine(np.abs(wide), inverse, **mix) * k * 2.0**-23
        assert_within(outputs[0], reference.combine(wide, inverse, **mix), bound)

    return Case(MoECombine, {}, {"rows": rows, "inverse": inverse, **mix}, [rows.dtype], check)


def store(rng, op, experts, storage):
    """The node's final attributes, and its weight inputs."""
    weights, compute, portable = storage
    shape, size = (op.weight_rows, op.in_features), op.in_features**-0.5
    if isinstance(weights, str):
        matrices = [rng.standard_normal(shape, np.float32) * size for _ in range(experts)]
    else:
        (bits, block_size, *floating), weights = weights, "auto"
        blocks = (shape[0], -(-shape[1] // block_size))
        scale_type, zero_points = pick(rng, FLOAT_TYPES), rng.random() < 0.5 and not floating
        codes = np.setdiff1d(np.arange(2**bits), [0x7F, 0xFF] if floating else []).astype(np.uint8)
        matrices = [
            Quantised(
                rng.choice(codes, shape),
                (rng.uniform(1, 3, blocks) * size / 2**bits).astype(scale_type).astype(np.float32),
                rng.integers(0, 2**bits, blocks, np.uint8) if zero_points else None,
                bits,
                block_size,
                bool(floating),
            )
            for _ in range(experts)
        ]
    chosen = choose_storage(op, matrices, weights, compute, portable)
    parts = zip(Packed._fields, zip(*map(chosen.pack, matrices), strict=True), strict=True)
    return chosen.op, {name: np.stack(slices) for name, slices in parts if slices[0] is not None}


def matmul_case(op, inputs):
    """Bounds the products' error from the operands' norms, then carries that bound through the activation."""

    @functools.cache
    def expect():
        stored = [inputs.get(name, [None] * len(inputs["weights"])) for name in Packed._fields]
        weights = np.stack([unpack(op, Packed(*expert)) for expert in zip(*stored, strict=True)]).astype(np.float64)
        x, plan = inputs["x"].astype(np.float64), [inputs.get(name) for name in ("offsets", "order", "mix")]
        linear = GroupedMatmul(op.in_features, op.weight_rows, op.k)
        products = reference.grouped_matmul(linear, x, weights, *plan, inputs.get("bias"))
        norms = reference.grouped_matmul(linear, norm(x), norm(weights), *plan)
        slack = norms * PRODUCT_ERROR[op.compute] + np.abs(products) * 2.0**-22
        if op.compute != "fp32":  # independent roundings cancel in a long sum
            slack *= min(1, 4 * op.in_features**-0.5)
        expected = reference.activate(op, products)
        signs = np.repeat([[1, 1], [1, -1], [-1, 1], [-1, -1]], op.out_features, 1)[:, : op.weight_rows]
        bound = np.max([np.abs(reference.activate(op, products + sign * slack) - expected) for sign in signs], 0)
        return expected, bound + (np.abs(expected) + 1) * 2.0**-21

    return Case(GroupedMatmul, op.attributes(), inputs, [inputs["x"].dtype], lambda y: assert_within(y[0], *expect()))


def norm(rows):
    return np.linalg.norm(rows, axis=-1, keepdims=True)


def random_matmul_case(rng, storage):
    experts, tokens, k = int(rng.integers(1, 5)), pick(rng, (0, 1, 3, 11, 30)), int(rng.integers(1, 4))
    op = GroupedMatmul(
        in_features=pick(rng, (1, 7, 32, 100, 129, 256, 531, 1100)),
        out_features=pick(rng, (1, 15, 16, 33, 70)),
        k=k,
        activation=pick(rng, ACTIVATIONS),
        **maybe(rng, gated=1, alpha=1.702, gate_max=1.0, up_min=-0.5, up_max=0.75, up_offset=1.0),
    )
    op, inputs = store(rng, op, experts, storage)
    order, _, inputs["offsets"] = reference.dispatch(random_ids(rng, tokens, k, experts), experts)
    if gathers := rng.random() < 0.5:
        inputs |= {"order": order, **maybe(rng, mix=rng.random((tokens, k), np.float32))}
    inputs |= maybe(rng, bias=rng.standard_normal((experts, op.weight_rows), np.float32))
    x = rng.standard_normal((tokens if gathers else tokens * k, op.in_features))
    return matmul_case(op, {"x": x.astype(pick(rng, (np.float32, *FLOAT_TYPES))), **inputs})


def heights_case(rng, storage, op, heights):
    op, inputs = store(rng, op, len(heights), storage)
    x = rng.standard_normal((sum(heights), op.in_features), np.float32)
    return matmul_case(op, {"x": x, "offsets": np.cumsum([0, *heights], dtype=np.int32), **inputs})


def every_height_case(rng, storage):
    """An expert for each tile height and past each change of path. Its 11 strips make tiles of every width."""
    return heights_case(rng, storage, GroupedMatmul(pick(rng, (70, 270)), 340), [*range(14), 25])


def several_blocks_case(rng, storage):
    return heights_case(rng, storage, GroupedMatmul(270, 20), [200])


def large_output_case(rng, storage):
    """Large enough to be written past the caches."""
    return heights_case(rng, storage, GroupedMatmul(20, 1040), [3, 1010])


def every_code_case(bits, rows):
    """Each floating code alone in a matrix of ones, so that the products are exact."""
    codes = np.setdiff1d(np.arange(2**bits), [0x7F, 0xFF]).astype(np.uint8)
    matrices = np.full((len(codes), 1, 8), {8: 0x38, 4: 2}[bits], np.uint8)
    matrices[np.arange(len(codes)), 0, codes % 7] = codes
    matrices = [Quantised(np.tile(m, (32, 1)), np.ones((32, 1), np.float32), None, bits, 32, True) for m in matrices]
    storage = choose_storage(GroupedMatmul(8, 32), matrices, "auto", "fp32", False)
    weights, scales, _ = zip(*map(storage.pack, matrices), strict=True)
    x, offsets = np.ones((len(codes) * rows, 8), np.float32), np.arange(len(codes) + 1, dtype=np.int32) * rows
    expected = np.repeat(codes.view({8: ml_dtypes.float8_e4m3fn, 4: ml_dtypes.float4_e2m1fn}[bits]), rows)

    def check(outputs):
        np.testing.assert_array_equal(outputs[0][:, 0], expected.astype(np.float32) + 7)

    inputs = {"x": x, "offsets": offsets, "weights": np.stack(weights), "scales": np.stack(scales)}
    return Case(GroupedMatmul, storage.op.attributes(), inputs, [np.float32], check)


def extreme_case(bits, zero_points, floating=False):
    """The largest codes by the largest inputs, where an integer sum would overflow or saturate."""
    op, signs = GroupedMatmul(512, 2), np.repeat([[1], [-1]], 8, 0)
    if bits:
        codes = np.repeat([[7 if floating else 0], [2**bits - 1]], 512, 1).astype(np.uint8)
        zeros = codes[::-1, :1] if zero_points else None
        matrix = Quantised(codes, np.ones((2, 1), np.float32), zeros, bits, 512, floating)
    else:
        matrix = np.repeat([[-1], [1]], 512, 1).astype(BFLOAT16)
    storage = choose_storage(op, [matrix], "auto", "int8" if bits else "bf16", False)
    inputs = {name: part[None] for name, part in storage.pack(matrix)._asdict().items() if part is not None}
    x = np.repeat(signs, 512, 1).astype(np.float32)
    return matmul_case(storage.op, {"x": x, "offsets": np.array([0, len(x)], np.int32), **inputs})


def activation_case(activation):
    """One weight of 1, so that the output is the activation alone: from tiny inputs to saturating ones."""
    sizes = np.concatenate([np.geomspace(1e-20, 1e15, 150), np.linspace(0, 12, 150)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)[:, None]
    op = GroupedMatmul(1, 1, activation=activation)
    inputs = {"x": x, "weights": np.ones((1, 1, 1), np.float32), "offsets": np.array([0, len(x)], np.int32)}

    def check(outputs):
        expected = reference.activate(op, x.astype(np.float64))
        assert_within(outputs[0], expected, (np.abs(expected) + np.minimum(np.abs(x), 1)) * 2.0**-22)

    return Case(GroupedMatmul, op.attributes(), inputs, [np.float32], check)


def rounding_case(dtype):
    """Every 16-bit pattern, scaled so that ties, subnormals, overflow and NaN all occur, must round as NumPy does."""
    factors = np.array([[1], [1.5], [0.3]], np.float32)
    rows = np.tile(np.arange(2**16, dtype=np.uint16).view(dtype), (len(factors), 1))
    inputs = {"rows": rows, "inverse": np.arange(len(factors), dtype=np.int32)[:, None], "mix": factors}

    def check(outputs):
        with np.errstate(all="ignore"):
            expected = (rows.astype(np.float32) * factors).astype(dtype)
            np.testing.assert_array_equal(outputs[0].astype(np.float32), expected.astype(np.float32))

    return Case(MoECombine, {}, inputs, [dtype], check)


def random_cases(rng, repeats):
    return [
        *(make(rng) for make in (router_case, dispatch_case, combine_case) for _ in range(8 * repeats)),
        *(random_matmul_case(rng, storage) for storage in STORAGES * repeats),
    ]


def extreme_cases():
    kinds = [(0, False), (4, False), (4, True), (8, False), (8, True), (4, False, True)]
    return [*itertools.starmap(extreme_case, kinds), *(every_code_case(b, rows) for b in (4, 8) for rows in (1, 9))]


def valid_cases(seed, repeats):
    rng = np.random.default_rng(seed)
    return [
        *random_cases(rng, repeats),
        *(make(rng, storage) for make in (every_height_case, several_blocks_case) for storage in STORAGES),
        *extreme_cases(),
        *map(activation_case, ACTIVATIONS),
        *map(rounding_case, FLOAT_TYPES[1:]),
    ]
