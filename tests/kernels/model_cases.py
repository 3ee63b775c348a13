"""Cases for the operators outside the experts: dense products, look-ups and attention."""

import numpy as np

from moe_fuse.arrays import FLOAT_TYPES
from moe_fuse.operators import reference
from moe_fuse.operators.definitions import CachedAttention, DenseGather, DenseMatmul, GroupedMatmul
from moe_fuse.operators.storage import Packed, unpack
from tests.kernels.cases import Case, assert_within, matmul_case, maybe, pick, store
from tests.kernels.chain_cases import chain_case

STORAGES = [(weights, "fp32", False) for weights in ("fp32", "fp16", "bf16", "int8", "int4")]


def dense_matmul_case(rng, storage):
    op, inputs = store(rng, GroupedMatmul(pick(rng, (17, 100, 300)), pick(rng, (16, 70))), 1, storage)
    leading = pick(rng, ((), (5,), (2, 9), (3, 0)))
    x = rng.standard_normal((*leading, op.in_features)).astype(pick(rng, FLOAT_TYPES))
    rows = x.reshape(-1, op.in_features)
    grouped = matmul_case(op, {"x": rows, "offsets": np.array([0, len(rows)], np.int32), **inputs})

    def check(outputs):
        assert outputs[0].shape == (*leading, op.out_features)
        grouped.check([outputs[0].reshape(-1, op.out_features)])

    dense = DenseMatmul(op.in_features, op.out_features, op.bits, op.block_size, op.compute)
    return Case(DenseMatmul, dense.attributes(), {"x": x, **inputs}, [x.dtype], check)


def dense_gather_case(rng, storage):
    op, inputs = store(rng, GroupedMatmul(pick(rng, (17, 100)), pick(rng, (16, 70))), 1, storage)
    ids = rng.integers(-op.out_features, op.out_features, pick(rng, ((9,), (2, 5))))
    table = unpack(op, Packed(*(part[0] for part in inputs.values())))
    attributes = DenseGather(op.out_features, op.in_features, op.bits, op.block_size).attributes()

    def check(outputs):
        np.testing.assert_array_equal(outputs[0], table[ids], strict=True)

    return Case(DenseGather, attributes, {"ids": ids, **inputs}, [np.float32], check)


def attention_case(rng):
    """Masks have padding, holes and tokens that see nothing. The cache's spare room holds NaN."""
    batch, tokens, past = pick(rng, (1, 2)), pick(rng, (1, 1, 3, 45)), pick(rng, (0, 5, 70, 600))
    cached, group, width, value_width = (pick(rng, sizes) for sizes in ((1, 2), (1, 2, 7), (6, 64), (5, 16, 80)))
    op, cache_type = CachedAttention(width**-0.5, pick(rng, (0, 0, 4, 100))), pick(rng, (np.float32, np.float16))

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    room = past + pick(rng, (0, 1, 60))
    caches = {"past_keys": normal(batch, cached, room, width), "past_values": normal(batch, cached, room, value_width)}
    for cache in caches.values():
        cache[:, :, past:] = np.nan
    positions = np.arange(past + tokens)
    visible = (positions <= positions[past:, None]) & (positions >= rng.integers(0, 4, (batch, 1, 1, 1)))
    angles = normal(batch, tokens, width)
    inputs = {
        "query": normal(batch, tokens, cached * group, width),
        "key": normal(batch, tokens, cached, width),
        "value": normal(batch, tokens, cached, value_width),
        **{name: cache.astype(cache_type) for name, cache in caches.items()},
        "visible": visible & (rng.random(visible.shape) < pick(rng, (1, 1, 0.7))),
        **pick(rng, ({}, {"cos": np.cos(angles), "sin": np.sin(angles)})),
        **maybe(rng, sinks=normal(cached * group)),
    }

    def check(outputs):
        y, keys, values = reference.attention(op, **inputs)
        np.testing.assert_array_equal(outputs[1], keys, strict=True)
        np.testing.assert_array_equal(outputs[2], values, strict=True)
        # A weighted mean of values below 6, whose weights carry the rounding of scores below 8.
        assert_within(outputs[0], y, 6 * 8 * 2.0**-23)

    return Case(CachedAttention, op.attributes(), inputs, [np.float32, cache_type, cache_type], check)


def random_cases(rng, repeats):
    return [
        *(
            dense_matmul_case(rng, storage)
            for storage in [*STORAGES, ("int4", "int8", False), ("int8", "int8", False)] * repeats
        ),
        *(dense_gather_case(rng, storage) for storage in STORAGES * repeats),
        *(attention_case(rng) for _ in range(12 * repeats)),
        *(chain_case(rng) for _ in range(8 * repeats)),
    ]
