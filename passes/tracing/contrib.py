"""onnxruntime's own fused operators, `com.microsoft::MoE` and `QMoE`, as its CPU provider computes them.

What that provider lacks is read as the specification has it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from moe_fuse.arrays import FLOAT32
from moe_fuse.passes import quantised
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import algebra, folding, formulas, layout, rows
from moe_fuse.passes.tracing.algebra import apply
from moe_fuse.passes.tracing.alignment import align
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.formulas import with_number
from moe_fuse.passes.tracing.terms import Choice, Term, chosen_id, const
from moe_fuse.passes.tracing.traced import Factor, Kind, Traced, cell_array, factor_of
from moe_fuse.passes.weights import Lazy, lazy

# The inputs after the rows and the logits.
OPERATORS = {
    "com.microsoft.MoE": ("weights1", "bias1", "weights2", "bias2", "weights3", "bias3"),
    "com.microsoft.QMoE": (
        *(f"{part}{layer}" for layer in "123" for part in ("weights", "scales", "bias")),
        *(f"zero_points{layer}" for layer in "123"),
        *("mix", "global_scale1", "global_scale2"),
    ),
}
_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "gelu": lambda x: formulas.gelu(x, "tanh"),
    "geglu": lambda x: formulas.gelu(x, "tanh"),
    "identity": lambda x: x,
    "relu": lambda x: apply("Relu", x),
    "relu2": lambda x: with_number("Pow", apply("Relu", x), 2),
    "silu": formulas.silu,
}
_READ = {
    *("accuracy_level", "activation_alpha", "activation_beta", "activation_type", "block_size", "expert_weight_bits"),
    *("k", "normalize_routing_weights", "swiglu_fusion", "swiglu_limit", "swiglu_limit_after_activation"),
    *(f"fc{layer}_expert_weight_bits" for layer in "123"),
}
# For each quant_type, the values of weights_prepacked whose layout is published.
_PACKINGS = {"int": (0, -1), "fp8": (0, -1, 1), "fp4": (0, -1), "nvfp4": (0, -1, 1)}
_FOUR_BIT_SCALES = {"fp4": (32, "float8_e8m0fnu"), "nvfp4": (16, "float8_e4m3fn")}  # the block, and the type
_ALWAYS_NORMALISES = (
    "onnxruntime's CPU QMoE renormalises even with normalize_routing_weights=0; so does the fused block"
)
_REVERSED = "onnxruntime gives a tie to the higher id, so the fused block numbers the experts from the other end"
# An expert is passed over unless its weight is larger, which one that is not a number never is. MoE has 0.
_LEAST_QMOE_SHARE = 1e-8


def mixture(context: Context, node: Node, x: Any, logits: Any, *given: Any) -> Traced:
    allowed = {"quant_type": _PACKINGS, "weights_prepacked": _PACKINGS.get(_format(node), (0, -1, 1))}
    for name, value in node.attributes.items():
        if name not in _READ and value not in allowed.get(name, (0,)):
            raise Declined(f"has {name}={value}, which is not supported")
    roles = OPERATORS[node.op]
    inputs = {role: value for role, value in zip(roles, given, strict=False) if value is not None}
    mix = inputs.pop("mix", None)
    if any(value is not None for value in given[len(roles) :]) or not all(map(layout.is_constant, inputs.values())):
        raise Declined("has an input that is not a constant weight, scale or bias")
    flat = x.reshape((context.tokens, x.shape[-1]))
    row, keys, *shares = (_row_of(context, value) for value in (flat, logits, *([] if mix is None else [mix])))

    order = np.arange(keys.width)
    if context.lower_ties:
        context.changes_ties = True
    else:
        order, context.notes[_REVERSED] = order[::-1], None
    ordered = (rows.part_of(algebra.cast(term, FLOAT32), order.tolist()) for term in (keys, *shares))
    ids, weights = _route(context, node, _is_cpu_qmoe(node, inputs), *ordered)
    # Whatever the model's type, onnxruntime holds these operators' hidden values and their sum in float32.
    layers = _Layers(node, {role: lazy(value) for role, value in inputs.items()}, algebra.cast(row, FLOAT32), order)
    results = (apply("Mul", layers.expert(slot), weight) for slot, weight in zip(ids, weights, strict=True))
    total = algebra.cast(algebra.add(*results), row.dtype)
    axes = (factor_of(Kind.TOKENS, context.tokens), factor_of(Kind.FEATURES, row.width))
    return Traced(axes, cell_array([total], [1] * sum(map(len, axes))), row.dtype).reshape(x.shape)


def _format(node: Node) -> str:
    return str(node.attributes.get("quant_type", "int"))


def _is_cpu_qmoe(node: Node, inputs: dict[str, Any]) -> bool:
    """Whether it is a QMoE that the CPU provider can run, which departs from the specification."""
    get = node.attributes.get
    is_plain = "weights3" not in inputs and get("swiglu_fusion") != 2 and not get("swiglu_limit_after_activation")
    has_activation = get("activation_type") not in ("relu2", "geglu")
    return node.op == "com.microsoft.QMoE" and _format(node) == "int" and is_plain and has_activation


def _row_of(context: Context, value: Traced) -> Term:
    """That of a tensor [tokens, numbers]."""
    tokens = factor_of(Kind.TOKENS, context.tokens)
    value = value.merged()
    if len(value.axes) != 2 or value.axes[0] != tokens or not value.axes[1]:
        raise Declined("has rows and logits that are not of the same tokens")
    if value.axes[1] == (Factor(Kind.FEATURES, value.shape[1]),) and value.first.width == value.shape[1]:
        return value.first
    [value] = align(context, [value.without_features(value.dims_of(1))])
    return rows.joined(value.spelled_out(value.dims_of(1)).ravel().tolist())


def _route(
    context: Context, node: Node, is_cpu_qmoe: bool, logits: Term, mix: Term | None = None
) -> tuple[list[Term], list[Term]]:
    count, normalises = node.attributes.get("k", 1), node.attributes.get("normalize_routing_weights", 0)
    if not 0 < count <= logits.width:
        raise Declined(f"has k={count} for {logits.width} experts")
    keys = logits if is_cpu_qmoe or mix is not None else rows.along("Softmax", logits, logits.width)
    choice = Choice(keys, count, node)
    ids = [chosen_id(choice, rank) for rank in range(count)]
    picked = [rows.pick(keys if mix is None else mix, slot) for slot in ids]
    total = algebra.add(*picked)
    zero = const(0, FLOAT32)
    if is_cpu_qmoe and mix is None:
        if not normalises:
            context.notes[_ALWAYS_NORMALISES] = None
        shares = rows.along("Softmax", rows.joined(picked), count)
        picked = [rows.part_of(shares, [rank]) for rank in range(count)]
    elif normalises:
        picked = [apply("Div", share, total) for share in picked]
        if mix is not None:
            picked = [algebra.where(apply("Equal", total, zero), zero, share) for share in picked]
    if mix is not None and not is_cpu_qmoe:
        return ids, picked
    least = _LEAST_QMOE_SHARE if is_cpu_qmoe else 0.0
    return ids, [algebra.where(with_number("Greater", share, least), share, zero) for share in picked]


class _Layers:
    def __init__(self, node: Node, inputs: dict[str, Lazy], row: Term, order: np.ndarray) -> None:
        self._node, self._inputs, self._row, self._order = node, inputs, row, order
        self._kind = node.attributes.get("activation_type", "relu")
        if self._kind not in _ACTIVATIONS and self._kind != "swiglu":
            raise Declined(f"has the activation {self._kind!r}, which is not supported")
        self._is_packed = self._kind in ("swiglu", "geglu") and "weights3" not in inputs
        hidden = self._count("2") // row.width
        self._shapes = {
            "1": (hidden * (1 + self._is_packed), row.width),
            "2": (row.width, hidden),
            "3": (hidden, row.width),
        }

    def expert(self, slot: Term) -> Term:
        gate, up = self._layer("1", self._row, slot), None
        if "weights3" in self._inputs:
            up = self._layer("3", self._row, slot)
        elif self._is_packed:
            width, half = gate.width, gate.width // 2
            in_halves = self._node.attributes.get("swiglu_fusion", 0) == 2
            parts = (range(half), range(half, width)) if in_halves else (range(0, width, 2), range(1, width, 2))
            gate, up = (rows.rearranged(gate, width, rows.digit_change([width], [0], {0: part})) for part in parts)
        if self._kind == "swiglu" and up:
            return self._layer("2", self._swiglu(gate, up), slot)
        hidden = _ACTIVATIONS[self._kind](gate)
        return self._layer("2", apply("Mul", hidden, up) if up else hidden, slot)

    def _swiglu(self, gate: Term, up: Term) -> Term:
        get = self._node.attributes.get
        limit, alpha = get("swiglu_limit", math.inf), get("activation_alpha", 1.0)
        if get("swiglu_limit_after_activation"):
            gate = with_number("Min", formulas.silu(gate, alpha), limit)
        else:
            gate = formulas.silu(with_number("Min", gate, limit), alpha)
        up = with_number("Min", with_number("Max", up, -limit), limit)
        return apply("Mul", gate, with_number("Add", up, get("activation_beta", 0.0)))

    def _layer(self, layer: str, row: Term, slot: Term) -> Term:
        matrices = folding.cast(self._matrices(layer), row.dtype).take(self._order, 0)
        result = rows.product(row, algebra.weights(matrices, slot))
        if (bias := self._inputs.get(f"bias{layer}")) is None:
            return result
        biases = folding.cast(bias, row.dtype).reshape(matrices.shape[:2]).take(self._order, 0)
        return apply("Add", result, algebra.weights(biases, slot))

    def _bits(self, layer: str) -> int:
        get = self._node.attributes.get
        if _format(self._node) != "int":
            return 8 if _format(self._node) == "fp8" else 4
        return int(get(f"fc{layer}_expert_weight_bits", get("expert_weight_bits", 4)))

    def _count(self, layer: str) -> int:
        """Of one expert's weights."""
        stored = math.prod(self._inputs[f"weights{layer}"].shape[1:])
        return stored if self._node.op == "com.microsoft.MoE" else stored * 8 // self._bits(layer)

    def _matrices(self, layer: str) -> Lazy:
        """[experts, outputs, inputs]. Older files declare the last two the other way round, over the same bytes."""
        weights, (outputs, inputs) = self._inputs[f"weights{layer}"], self._shapes[layer]
        shape = (len(self._order), outputs, inputs)
        if _format(self._node) != "int":
            return self._narrow_floats(layer, shape)
        if weights.shape[0] != shape[0] or weights.shape[1] not in shape[1:] or self._count(layer) != outputs * inputs:
            raise Declined(f"has weights of shape {list(weights.shape)} where {list(shape)} is expected")
        if self._node.op == "com.microsoft.MoE":
            return weights.reshape(shape)
        if weights.shape[1] != outputs:
            raise Declined("has quantised weights in the older order of axes, whose meaning is not defined")
        scales = folding.cast(self._input(f"scales{layer}"), FLOAT32)
        block_size = (
            inputs if scales.ndim == 2 else self._node.attributes.get("block_size") or inputs // scales.shape[2]
        )
        zero_points = self._inputs.get(f"zero_points{layer}")
        return quantised.packed_matrices(shape, self._bits(layer), block_size, weights, scales, zero_points)

    def _input(self, role: str) -> Lazy:
        if role not in self._inputs:
            raise Declined(f"lacks the input fc{role[-1]}_{role[:-1]}, which quant_type={_format(self._node)} needs")
        return self._inputs[role]

    def _narrow_floats(self, layer: str, shape: tuple[int, int, int]) -> Lazy:
        kind, side, weights = (
            _format(self._node),
            self._node.attributes.get("block_size", 0),
            self._input(f"weights{layer}"),
        )
        experts, outputs, inputs = shape
        # Four bits are declared as packed along the outputs, whichever way their bytes run.
        stored = ("float8_e4m3fn", shape) if kind == "fp8" else ("uint8", (experts, inputs, outputs // 2))
        if (weights.dtype.name, weights.shape) != stored:
            found = f"{weights.dtype} weights of shape {list(weights.shape)}"
            raise Declined(f"has {found} where quant_type={kind} is defined for {stored[0]} {list(stored[1])}")
        if f"zero_points{layer}" in self._inputs:
            raise Declined(f"has zero points, which quant_type={kind} does not define")
        if kind == "fp8" and side > 0:
            return quantised.scaled_floats(weights, self._input(f"scales{layer}"), (side, side))
        factors = self._input(f"global_scale{layer}").reshape((experts, 1, 1))
        if kind == "fp8":
            return quantised.scaled_floats(weights, factors, (outputs, inputs))
        (block, scale_type), scales = _FOUR_BIT_SCALES[kind], self._input(f"scales{layer}")
        if scales.dtype.name != scale_type or side not in (-1, 0, block) or inputs % block:
            raise Declined(
                f"is defined for quant_type={kind} only with {scale_type} scales for whole blocks of {block}"
            )
        if self._node.attributes.get("weights_prepacked") == 1:
            codes = quantised.four_bit_floats(weights, shape)
        else:
            codes = quantised.four_bit_floats(weights, (experts, inputs, outputs)).transpose((0, 2, 1))
        return quantised.scaled_floats(codes, quantised.in_float32(np.multiply, scales, factors), (1, block))
