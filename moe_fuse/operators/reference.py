"""The operators in NumPy: the oracle for the function bodies and for both kernel back ends."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.operators.definitions import CachedAttention, GroupedMatmul, MoERouter


class Plan(NamedTuple):
    order: Array
    inverse: Array
    offsets: Array


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


erf = np.vectorize(math.erf, otypes=[np.float64])

_SCORINGS: dict[str, Callable[[Array], Array]] = {"softmax": _softmax, "sigmoid": sigmoid, "none": np.asarray}

_ACTIVATIONS: dict[str, Callable[[Array, float], Array]] = {
    "none": lambda x, _: x,
    "relu": lambda x, _: np.maximum(x, 0),
    "relu2": lambda x, _: np.maximum(x, 0) ** 2,
    "silu": lambda x, alpha: x * sigmoid(alpha * x),
    "gelu": lambda x, _: x / 2 * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x, _: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "sigmoid": lambda x, _: sigmoid(x),
    "tanh": lambda x, _: np.tanh(x),
}


def best(keys: Array, count: int) -> Array:
    """Positions of the `count` largest keys along the last axis, largest first, ties to the lower position."""
    return np.argsort(-keys, axis=-1, kind="stable")[..., :count]


def _scores(op: MoERouter, logits: Array) -> Array:
    return _SCORINGS[op.scoring](logits.astype(np.float64)).astype(np.float32)


def _rankings(op: MoERouter, logits: Array, selection_bias: Array | None) -> tuple[Array, Array]:
    """The groups' scores [T,groups] and the keys [T,E] that remain after the group limit."""
    keys = logits.astype(np.float32) if op.select_on == "logits" else _scores(op, logits)
    if selection_bias is not None:
        keys = keys + selection_bias
    grouped = keys.reshape(len(keys), op.groups, op.experts // op.groups)
    group_scores = np.take_along_axis(grouped, best(grouped, op.group_top), -1).sum(-1)
    kept = np.zeros(group_scores.shape, bool)
    np.put_along_axis(kept, best(group_scores, op.kept_groups), True, -1)
    masked = np.where(kept[..., None], grouped, np.float32(0 if op.group_mask == "zero" else -np.inf))
    return group_scores, masked.reshape(keys.shape)


def route(
    op: MoERouter, logits: Array, selection_bias: Array | None = None, expert_scale: Array | None = None
) -> tuple[Array, Array]:
    """The mixing weights and the expert ids, both [T,k]."""
    ids = best(_rankings(op, logits, selection_bias)[1], op.k)
    mix = np.take_along_axis(_scores(op, logits), ids, -1).astype(np.float64)
    if op.normalize:
        mix = mix / np.maximum(mix.sum(-1, keepdims=True) + op.epsilon, op.min_sum)
    if expert_scale is not None:
        mix = mix * expert_scale[ids]
    return (mix * op.scale).astype(np.float32), ids.astype(np.int32)


def near_ties(op: MoERouter, logits: Array, selection_bias: Array | None, rounding: float) -> Array:
    """Marks the tokens whose choice of experts or of groups hangs on a relative difference below `rounding`."""
    tied = np.zeros(len(logits), bool)
    for keys, count in zip(_rankings(op, logits, selection_bias), (op.kept_groups, op.k), strict=True):
        if count < keys.shape[1]:
            ranked = -np.sort(-keys, axis=-1)
            size = np.abs(keys, where=np.isfinite(keys), out=np.zeros_like(keys)).max(-1)
            tied |= ranked[:, count - 1] - ranked[:, count] <= rounding * size
    return tied


def dispatch(ids: Array, experts: int) -> Plan:
    order = np.argsort(ids.ravel(), kind="stable")
    offsets = np.concatenate([[0], np.cumsum(np.bincount(ids.ravel(), minlength=experts))])
    return Plan(*(part.astype(np.int32) for part in (order, np.argsort(order).reshape(ids.shape), offsets)))


def activate(op: GroupedMatmul, products: Array) -> Array:
    """[R,N] products, bias included, to [R,out_features]."""
    gate = _ACTIVATIONS[op.activation](np.minimum(products[:, : op.out_features], op.gate_max), op.alpha)
    if not op.gated:
        return gate
    return np.asarray(gate * (np.clip(products[:, op.out_features :], op.up_min, op.up_max) + op.up_offset))


def grouped_matmul(
    op: GroupedMatmul,
    x: Array,
    weights: Sequence[Array] | Array,
    offsets: Array,
    order: Array | None = None,
    mix: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """`weights` are plain, [E,N,K]. The arithmetic is float64 and the result has the type of `x`."""
    rows = (x if order is None else x[order // op.k]).astype(np.float64)
    if mix is not None:
        rows = rows * mix.reshape(-1, 1)[order]
    products = np.zeros((len(rows), op.weight_rows))
    for expert in np.flatnonzero(np.diff(offsets)).tolist():
        own = slice(offsets[expert], offsets[expert + 1])
        products[own] = rows[own] @ weights[expert].astype(np.float64).T
        if bias is not None:
            products[own] += bias[expert]
    return activate(op, products).astype(x.dtype)


def combine(rows: Array, inverse: Array, mix: Array | None = None) -> Array:
    picked = rows[inverse].astype(np.float64)
    return np.asarray((picked if mix is None else picked * mix[..., None]).sum(1), rows.dtype)


def attention(
    op: CachedAttention,
    query: Array,
    key: Array,
    value: Array,
    past_keys: Array,
    past_values: Array,
    visible: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    sinks: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The result, in float64, and both caches."""
    _, _, tokens, positions = visible.shape
    past, group = positions - tokens, query.shape[2] // key.shape[2]

    def rotate(x: Array) -> Array:
        if cos is None or sin is None:
            return x
        low, high = np.split(x, 2, -1)
        return np.asarray(x * cos[:, :, None] + np.concatenate([-high, low], -1) * sin[:, :, None])

    keys, values = (
        np.concatenate([cache[:, :, :past], new.swapaxes(1, 2).astype(cache.dtype), cache[:, :, positions:]], 2)
        for cache, new in ((past_keys, rotate(key)), (past_values, value))
    )
    seen_keys, seen_values = (cache[:, :, :positions].repeat(group, 1).astype(np.float64) for cache in (keys, values))
    if op.window:
        visible = visible & (np.arange(positions) > np.arange(past, positions)[:, None] - op.window)
    scores = np.where(visible, rotate(query).swapaxes(1, 2) @ seen_keys.swapaxes(2, 3) * op.scale, -np.inf)
    sink = np.finfo(np.float64).min if sinks is None else sinks[:, None, None]
    weights = _softmax(np.concatenate([scores, np.broadcast_to(sink, (*scores.shape[:3], 1))], -1))[..., :-1]
    return (weights @ seen_values).swapaxes(1, 2), keys, values
