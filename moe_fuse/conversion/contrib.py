"""`--to contrib`: a block as onnxruntime's own `com.microsoft::MoE` or `QMoE`.

Those operators take the k best of a softmax, and give a tie to whichever expert their provider likes. So the choice is
made beforehand by standard nodes, and they get logits whose softmax is the chosen experts' share of the weights.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.conversion.blocks import Block, FusedModel, Product, Rewrite, Unconvertible, bind, inputs_of
from moe_fuse.files import ModelWriter
from moe_fuse.graph import edit, facts, walk
from moe_fuse.operators.bodies import routing
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoERouter, operator_of
from moe_fuse.operators.storage import Quantised, Storage, read_back

CONTRIB = "com.microsoft"
_NO_SHARE = 1e-30  # stands for zero under the logarithm
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 256
_FIRST_SCATTER_THAT_ADDS = 16
_UNGATED = {"none": "identity", "relu": "relu", "silu": "silu", "gelu_tanh": "gelu"}

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_NEVER_NEGATIVE = {"Abs", "Exp", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt"}
_KEEP_SIGN_OF_FIRST = {"Cast", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "ReduceMax"}
_KEEP_SIGN_OF_FIRST |= {"ReduceSum", "Reshape", "Slice", "Squeeze", "TopK", "Transpose", "Unsqueeze"}
_KEEP_SIGN_OF_ALL = {"Add", "Concat", "Div", "Max", "Min", "Mul", "Sum"}


def routing_of(block: Block) -> tuple[str, str | None]:
    """The names of the chosen ids and of their weights."""
    ids = block.router.output[1] if operator_of(block.router) is MoERouter else block.router.input[0]
    return ids, inputs_of(block.combines[0]).get("mix")


def spell_router(block: Block, builder: Builder) -> Rewrite:
    """The router's choice and weights in standard nodes, without the plan."""
    if operator_of(block.router) is MoERouter:
        inputs = inputs_of(block.router)
        results = routing.router(builder, MoERouter.from_node(block.router), dict.fromkeys(inputs, FLOAT32))
        bind(builder, inputs)
        outputs = [name for name in block.router.output[:2] if name]
        for result, name in zip(results, block.router.output[:2], strict=False):
            builder.node("Identity", [result], [name])
        graph = onnx.GraphProto(node=builder.nodes, output=[onnx.ValueInfoProto(name=name) for name in outputs])
        edit.prune(graph)
        builder.nodes = list(graph.node)
    return Rewrite([block.router], builder)


def spell_experts(
    model: FusedModel, block: Block, layers: list[tuple[Product, Storage]], builder: Builder, writer: ModelWriter
) -> Rewrite:
    """Raises `Unconvertible` for what the operators cannot express."""
    _check_structure(model, block, [product for product, _ in layers])
    (first, _), (second, _) = layers
    attributes = _activation(first.op) | {"k": block.top_k, "normalize_routing_weights": 1}
    rewrite = Rewrite([first.node, second.node, block.combines[0]], builder, storage=first.dtype.name)

    def stack(parts_of: Callable[[int], dict[str, Array]]) -> dict[str, str]:
        tensors: dict[str, TensorProto] = {}
        for expert in range(block.experts):
            for role, part in parts_of(expert).items():
                if role not in tensors:
                    tensors[role] = writer.reserve(builder.name(role), part.dtype, (block.experts, *part.shape))
                    rewrite.tensors.append(tensors[role])
                writer.fill(tensors[role], expert, part)
        return {role: tensor.name for role, tensor in tensors.items()}

    formats = [storage.op.format for _, storage in layers]
    if floating := [each.name for each in formats if each and each.floating]:
        raise Unconvertible(f"the CPU provider's QMoE has no {floating[0]} weights; choose int8 or int4 with --weights")
    if any(formats):
        bits, block_size = _common_scheme([storage.op for _, storage in layers])
        up, down = (stack(partial(_quantised_parts, *layer, block_size)) for layer in layers)
        weights = [layer.get(role, "") for layer in (up, down, {}) for role in ("weights", "scales", "bias")]
        weights += [up.get("zero_points", ""), down.get("zero_points", "")]
        # Without weights_prepacked=0 the CUDA provider would take the codes for a layout of its own.
        attributes |= {"expert_weight_bits": bits, "block_size": block_size, "weights_prepacked": 0}
        rewrite.storage = layers[0][1].name
        rewrite.losses = tuple(loss for _, storage in layers for loss in storage.losses)
        if bits == 8 and block_size:
            rewrite.losses += ("int8",)  # the CPU provider rounds the activations of such blocks
    else:
        up, down = (stack(partial(_float_parts, product)) for product, _ in layers)
        weights = [layer.get(role, "") for layer in (up, down) for role in ("weights", "bias")]
    while not weights[-1]:
        weights.pop()

    logits, total = _logits(block, builder)
    operands = [first.inputs["x"], builder.cast(logits, first.dtype), *weights]
    mean = builder.op("QMoE" if "expert_weight_bits" in attributes else "MoE", *operands, domain=CONTRIB, **attributes)
    builder.node("Mul", [mean, builder.cast(total, first.dtype)], block.combines[0].output)
    return rewrite


def _check_structure(model: FusedModel, block: Block, products: list[Product]) -> None:
    if len(products) != 2 or len(block.combines) != 1:
        raise Unconvertible(
            f"MoE has two layers to an expert and one sum, and this block has {len(products)} and {len(block.combines)}"
        )
    first, second = products
    chain = [(first.node.output[0], second.inputs["x"]), (second.node.output[0], block.combines[0].input[0])]
    plain_second = GroupedMatmul(second.op.in_features, second.op.out_features)
    if any(made != read for made, read in chain) or _epilogue(second.op) != _epilogue(plain_second):
        raise Unconvertible("an expert holds steps other than two products and one activation, which MoE lacks")
    order, inverse, offsets = block.router.output[-3:]
    reads = {first.node.output[0]: 1, second.node.output[0]: 1, order: 1, inverse: 1, offsets: 2}
    if first.inputs.get("order") != order or any(model.reads[name] != count for name, count in reads.items()):
        raise Unconvertible("other nodes read the block's sorted rows or its plan, which MoE does not give")
    if "mix" in first.inputs:
        raise Unconvertible("the routing weights scale the experts' input, and MoE applies them to the output")
    if first.op.in_features != second.op.out_features:
        raise Unconvertible("the block's output is not as wide as its input, as MoE requires")
    ids, mix = routing_of(block)
    if not ids:
        raise Unconvertible("a tool has dropped the router's ids; fuse the original again")
    if mix and not _is_never_negative(model, mix):
        raise Unconvertible("a routing weight may be negative, and those of MoE come from a softmax")
    if operator_of(block.router) is not MoERouter and model.opset < _FIRST_SCATTER_THAT_ADDS:
        raise Unconvertible("the model's own router may choose an expert twice, which needs opset 16 or later here")


def _epilogue(op: GroupedMatmul) -> tuple[object, ...]:
    return op.activation, op.gated, op.gate_max


def _activation(op: GroupedMatmul) -> dict[str, Any]:
    """Only what the CPU provider runs, since nothing else can be checked."""
    if op.gated and op.activation == "silu":
        if not op.gate_max == op.up_max == -op.up_min:
            raise Unconvertible("the gate and the up projection have different clamps, and MoE has one limit for both")
        limit = op.gate_max if op.gate_max < math.inf else None
        settings = {"activation_alpha": op.alpha, "activation_beta": op.up_offset, "swiglu_limit": limit}
        return {"activation_type": "swiglu", "swiglu_fusion": 1, **settings}
    is_altered = op.gate_max < math.inf or (op.activation == "silu" and op.alpha != 1)
    if op.gated or op.activation not in _UNGATED or is_altered:
        form = (
            "gated"
            if op.gated
            else "clamped or scaled"
            if is_altered
            else "exact"
            if op.activation == "gelu"
            else "plain"
        )
        raise Unconvertible(f"the activation is {form} {op.activation}, which the CPU provider's MoE does not have")
    return {"activation_type": _UNGATED[op.activation]}


def _is_never_negative(model: FusedModel, name: str) -> bool:
    pending, seen = [name], set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        node, constant = model.producers.get(name), model.constant(name)
        kind = node.op_type if node is not None and node.domain in walk.STANDARD_DOMAINS else None
        if constant is not None:
            if not (constant >= 0).all():
                return False
        elif node is None or name != node.output[0]:
            return False
        elif operator_of(node) is MoERouter:
            router = MoERouter.from_node(node)
            if min(router.scale, router.epsilon) < 0:
                return False
            pending += node.input[:1] if router.scoring == "none" else []
            pending += filter(None, [inputs_of(node).get("expert_scale")])
        elif kind in _KEEP_SIGN_OF_FIRST and facts.attributes_of(node).get("to", TensorProto.FLOAT) in _FLOAT_TYPES:
            pending.append(node.input[0])
        elif kind in _KEEP_SIGN_OF_ALL:
            pending += node.input
        elif kind == "Where":
            pending += node.input[1:]
        elif kind not in _NEVER_NEGATIVE:
            return False
    return True


def _logits(block: Block, builder: Builder) -> tuple[str, str]:
    """The logarithm of each expert's share, [T,E], and the sum of the weights, [T,1]."""
    op, (ids, mix) = builder.op, routing_of(block)
    shape = op("Shape", ids)
    mix = mix or op("Expand", 1.0, shape)
    total = op("ReduceSum", mix, [1])
    nothing = op("Expand", 0.0, op("Concat", op("Slice", shape, [0], [1]), [block.experts], axis=0))
    repeats = None if operator_of(block.router) is MoERouter else "add"
    shares = op("ScatterElements", nothing, ids, op("Div", mix, op("Max", total, _NO_SHARE)), axis=1, reduction=repeats)
    return op("Log", op("Max", shares, _NO_SHARE)), total


def _in_their_order(op: GroupedMatmul, rows: Array) -> Array:
    """Gate and up rows take turns."""
    return np.stack(np.split(rows, 2), 1).reshape(rows.shape) if op.gated else rows


def _bias(product: Product, expert: int) -> dict[str, Array]:
    if product.bias is None:
        return {}
    return {"bias": _in_their_order(product.op, product.bias[expert]).astype(product.dtype)}


def _float_parts(product: Product, expert: int) -> dict[str, Array]:
    return {"weights": _in_their_order(product.op, product[expert]).astype(product.dtype), **_bias(product, expert)}


def _common_scheme(ops: list[GroupedMatmul]) -> tuple[int, int | None]:
    """The bits, and the inputs that share a scale; None for all of a row. Long blocks split by repeating scales."""
    if ops[0].bits != ops[1].bits:
        raise Unconvertible("the two layers are stored with different bits; choose one with --weights")
    if ops[0].bits == 4 and any(op.in_features % 2 for op in ops):
        raise Unconvertible("QMoE needs even widths for 4-bit weights")
    blocked = [op.block_size for op in ops if op.block_size < op.in_features]
    if not blocked:
        return ops[0].bits, None
    size = math.gcd(_LARGEST_BLOCK, *blocked, *(op.in_features for op in ops))
    if size < _SMALLEST_BLOCK:
        raise Unconvertible(f"QMoE needs widths and blocks that are multiples of {_SMALLEST_BLOCK}")
    return ops[0].bits, size


def _quantised_parts(product: Product, storage: Storage, block_size: int | None, expert: int) -> dict[str, Array]:
    matrix = read_back(storage.op, storage.pack(product.matrix(expert)))
    assert isinstance(matrix, Quantised)
    blocks = np.arange(0, product.op.in_features, block_size) // matrix.block_size if block_size else 0
    parts = {"weights": matrix.codes, "scales": matrix.scales[:, blocks].astype(product.dtype)}
    if matrix.zero_points is not None:
        parts["zero_points"] = matrix.zero_points[:, blocks]
    parts = {role: _in_their_order(product.op, part) for role, part in parts.items()}
    if matrix.bits == 4:
        parts |= {role: _two_to_a_byte(part) for role, part in parts.items() if role != "scales"}
    return parts | _bias(product, expert)


def _two_to_a_byte(codes: Array) -> Array:
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return np.asarray(padded[..., ::2] | padded[..., 1::2] << 4)
