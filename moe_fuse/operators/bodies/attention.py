"""The body of CachedAttention."""

import numpy as np

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import CachedAttention

_END = np.iinfo(np.int64).max
_HEADS_FIRST = [0, 2, 1, 3]


def attention(body: Builder, op: CachedAttention, types: dict[str, DType]) -> list[str]:
    def size(value: str, axis: int) -> str:
        return body.op("Gather", body.op("Shape", value), [axis])

    def reshape(value: str, *sizes: str | list[int]) -> str:
        return body.op("Reshape", value, body.op("Concat", size("query", 0), *sizes, axis=0))

    tokens, positions = size("visible", 2), size("visible", 3)
    past = body.op("Sub", positions, tokens)

    def extend(cache: str, new: str) -> tuple[str, str]:
        """The positions in use, in float32, and the whole cache."""
        rows = body.cast(body.op("Transpose", new, perm=_HEADS_FIRST), types[cache])
        used = body.op("Concat", body.op("Slice", cache, [0], past, [2]), rows, axis=2)
        return body.cast(used, FLOAT32), body.op(
            "Concat", used, body.op("Slice", cache, positions, [_END], [2]), axis=2
        )

    query, key = (_rotate(body, name) if "cos" in types else name for name in ("query", "key"))
    (keys, all_keys), (values, all_values) = extend("past_keys", key), extend("past_values", "value")
    # The heads that share a cached one become more rows of its product.
    query = reshape(body.op("Transpose", query, perm=_HEADS_FIRST), size("key", 2), [-1], size("query", 3))
    scores = reshape(body.op("MatMul", query, body.op("Transpose", keys, perm=[0, 1, 3, 2])), [-1], tokens, positions)

    visible = _within_window(body, op.window, past, positions) if op.window else "visible"
    scores = body.op("Where", visible, body.op("Mul", scores, np.float32(op.scale)), np.finfo(np.float32).min)
    if "sinks" in types:
        shape = body.op("Concat", size("query", 0), [1], tokens, [1], axis=0)
        scores = body.op("Concat", scores, body.op("Expand", body.op("Reshape", "sinks", [-1, 1, 1]), shape), axis=3)
    weights = body.op("Slice", body.op("Softmax", scores, axis=3), [0], positions, [3])
    weights = reshape(body.op("Where", visible, weights, 0.0), size("key", 2), [-1], positions)
    y = reshape(body.op("MatMul", weights, values), [-1], tokens, size("value", 3))
    return [body.op("Transpose", y, perm=_HEADS_FIRST), all_keys, all_values]


def _rotate(body: Builder, x: str) -> str:
    low, high = body.node("Split", [x], [body.name("low"), body.name("high")], axis=3)
    turned = body.op("Concat", body.op("Neg", high), low, axis=3)
    cos, sin = (body.op("Unsqueeze", name, [2]) for name in ("cos", "sin"))
    return body.op("Add", body.op("Mul", x, cos), body.op("Mul", turned, sin))


def _within_window(body: Builder, window: int, past: str, positions: str) -> str:
    first, end = (body.op("Squeeze", size, [0]) for size in (past, positions))
    own = body.op("Unsqueeze", body.op("Range", first, end, 1), [1])
    return body.op("And", "visible", body.op("Greater", body.op("Range", 0, end, 1), body.op("Sub", own, window)))
