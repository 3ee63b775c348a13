"""Reads onnxruntime's own fused operators, `com.microsoft::MoE` and `QMoE`."""

import math
from dataclasses import replace
from typing import Any

from moe_fuse.arrays import FLOAT32
from moe_fuse.operators.definitions import ActivationKind, GroupedMatmul, MoERouter
from moe_fuse.passes import quantised
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Block, KnownRouter, Projection
from moe_fuse.passes.graph import Node, Source
from moe_fuse.passes.reading.probes import CROWD, Context
from moe_fuse.passes.tracing.evaluation import Unknown
from moe_fuse.passes.tracing.shapes import Outline, ShapeRule
from moe_fuse.passes.weights import Lazy, join, lazy

OPERATORS = {
    "com.microsoft.MoE": ("weights1", "bias1", "weights2", "bias2", "weights3", "bias3"),
    "com.microsoft.QMoE": (
        *(f"{part}{layer}" for layer in "123" for part in ("weights", "scales", "bias")),
        *(f"zero_points{layer}" for layer in "123"),
    ),
}
# onnxruntime's `gelu` is the tanh approximation.
_ACTIVATIONS: dict[str, ActivationKind] = {
    "gelu": "gelu_tanh",
    "geglu": "gelu_tanh",
    "identity": "none",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swiglu": "silu",
}
_READ = {"accuracy_level", "activation_alpha", "activation_beta", "activation_type", "block_size", "expert_weight_bits"}
_READ |= {"k", "normalize_routing_weights", "swiglu_fusion", "swiglu_limit"}
_NEUTRAL = {"quant_type": ("int",), "weights_prepacked": (0, -1)}
_ALWAYS_NORMALISES = (
    "onnxruntime's CPU QMoE renormalises even with normalize_routing_weights=0; so does the fused block"
)
_TOKEN_COUNTS = (1, 3, 16, CROWD)


def read_contrib(node: Node, context: Context) -> Block:
    try:
        return _read(node, context)
    except (LookupError, ValueError, ZeroDivisionError) as error:
        raise Declined(f"{node.proto.op_type} has weights whose shapes do not fit together ({error})") from error


def _read(node: Node, context: Context) -> Block:
    get = node.attributes.get
    for name, value in node.attributes.items():
        if name not in _READ and value not in _NEUTRAL.get(name, (0,)):
            raise Declined(f"{node.proto.op_type} has {name}={value}, which is not supported")
    inputs = _constant_inputs(node, context)
    kind, fusion = get("activation_type", "relu"), get("swiglu_fusion", 0)
    if kind not in _ACTIVATIONS:
        raise Declined(f"{node.proto.op_type} has the activation {kind!r}, which is not supported")

    first, bias = _matrices(node, inputs, "1"), inputs.get("bias1")
    if "weights3" in inputs:
        first = join([first, _matrices(node, inputs, "3")], 1)
        if bias or "bias3" in inputs:
            bias = join([inputs["bias1"], inputs["bias3"]], 1)
    gated = kind in ("swiglu", "geglu") or "weights3" in inputs
    if gated and "weights3" not in inputs and fusion != 2:
        first, bias = _gate_rows_first(first), bias and _gate_rows_first(bias)
    second = _matrices(node, inputs, "2")
    experts, rows, width = first.shape
    up = GroupedMatmul(width, rows // (1 + gated), activation=_ACTIVATIONS[kind], gated=int(gated))
    if kind == "swiglu":
        limit = get("swiglu_limit", math.inf)
        up = replace(up, alpha=get("activation_alpha", 1.0), up_offset=get("activation_beta", 0.0))
        up = replace(up, gate_max=limit, up_min=-limit, up_max=limit)
    if second.shape != (experts, width, up.out_features) or not 1 <= get("k", 1) <= experts:
        raise ValueError(f"{list(first.shape)}, {list(second.shape)} and k={get('k', 1)}")
    layers = [(up, first, bias), (GroupedMatmul(up.out_features, width), second, inputs.get("bias2"))]

    tokens, logits = node.inputs[:2]
    known = context.shapes((1, 1)).outline(tokens)
    dtype = known.dtype if known else first.dtype
    normalize = get("normalize_routing_weights", 0)
    overruled = node.op == "com.microsoft.QMoE" and not normalize
    router = MoERouter(experts, get("k", 1), select_on="logits", normalize=normalize or int(overruled))
    return Block(
        node,
        tokens,
        logits,
        KnownRouter(router, None, None),
        tuple(tuple(Projection(op, _of(w, e), b and _of(b, e)) for op, w, b in layers) for e in range(experts)),
        node.outputs[0],
        dtype,
        ShapeRule(None),
        tuple({tokens: Outline((1, n, width), dtype), logits: Outline((n, experts), dtype)} for n in _TOKEN_COUNTS),
        has_16_bit_steps=dtype != FLOAT32,
        notes=(_ALWAYS_NORMALISES,) * overruled,
    )


def _constant_inputs(node: Node, context: Context) -> dict[str, Any]:
    roles, inputs = OPERATORS[node.op], {}
    for position, name in enumerate(node.inputs[2:]):
        if name:
            constant = position < len(roles) and context.constants.graph.source(name) is Source.CONSTANTS
            if not constant or isinstance(context.constants[name], Unknown):
                raise Declined(f"{node.proto.op_type} reads {name!r}, which is not a constant weight, scale or bias")
            inputs[roles[position]] = lazy(context.constants[name])
    return inputs


def _matrices(node: Node, inputs: dict[str, Any], layer: str) -> Lazy:
    weights: Lazy = inputs[f"weights{layer}"]
    if node.op == "com.microsoft.MoE":
        return weights
    bits, scales = node.attributes.get("expert_weight_bits", 4), inputs[f"scales{layer}"]
    shape = (*weights.shape[:2], weights.shape[2] * 8 // bits)
    block_size = shape[2] if scales.ndim == 2 else node.attributes.get("block_size") or shape[2] // scales.shape[2]
    return quantised.packed_matrices(shape, bits, block_size, weights, scales, inputs.get(f"zero_points{layer}"))


def _gate_rows_first(interleaved: Lazy) -> Lazy:
    return join([interleaved.narrow(1, range(start, interleaved.shape[1], 2)) for start in (0, 1)], 1)


def _of(stacked: Lazy, expert: int) -> Lazy:
    return stacked.narrow(0, range(expert, expert + 1)).reshape(stacked.shape[1:])
