"""Stand-ins for the operators that onnxruntime's CPU provider cannot run, written from their specifications.

Each is spelled in standard operators, as a loop over the experts in float32, and shares nothing with the pass.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from moe_fuse.arrays import FLOAT32
from moe_fuse.checking import decoded
from moe_fuse.graph import edit, facts, names, walk
from moe_fuse.operators.builder import Builder

_PARTS = {
    "MoE": [f"{part}{layer}" for layer in "123" for part in ("weights", "bias")],
    "QMoE": [
        *(f"{part}{layer}" for layer in "123" for part in ("weights", "scales", "bias")),
        *(f"zero_points{layer}" for layer in "123"),
        *("router_weights", "global_scale1", "global_scale2"),
    ],
}
_ACTIVATIONS = ("identity", "relu", "relu2", "gelu", "geglu", "silu", "swiglu")
_FOUR_BIT_BLOCKS = {"fp4": 32, "nvfp4": 16}
_NEED_THEIR_TYPES = ("GatherBlockQuantized", "QuantizeLinear")
_FIRST_CAST_LIKE = 15

# Adds nodes that take one expert's rows and its number, and returns their results.
Expert = Callable[[Builder, str, str], str]


def is_needed(model: onnx.ModelProto) -> bool:
    return any(map(_writer, walk.nodes(model))) or bool(_undecodable(model))


def _undecodable(model: onnx.ModelProto) -> dict[str, str]:
    """The constants in narrow floats that are read by an operator which cannot take them, and that operator."""
    kinds = decoded.stored_types(model)
    for node in (node for node in walk.nodes(model) if node.op_type in _NEED_THEIR_TYPES) if kinds else ():
        kinds = {name: kind for name, kind in kinds.items() if name not in node.input}
    found: dict[str, str] = {}
    for node in walk.nodes(model) if kinds else ():
        if _writer(node) or node.op_type == "Gather":  # a stand-in's opset may be older than the types
            taken: tuple[int, ...] = ()
        else:
            taken = (TensorProto.FLOAT8E4M3FN, *[TensorProto.FLOAT8E8M0] * (node.op_type == "Cast"))
        found |= {name: node.op_type for name in node.input if name in kinds and kinds[name] not in taken}
    return found


def stand_in(model: onnx.ModelProto) -> list[str]:
    """Edits `model` in place, and returns the operators that were replaced."""
    replaced: dict[str, None] = {}
    types = facts.infer_types(model) if facts.opset_of(model) < _FIRST_CAST_LIKE else {}
    if narrow := _undecodable(model):
        decoded.decode(model, narrow)
    prefixes = names.free_prefixes(model, "specified")
    for scope in reversed(list(walk.scopes(model))):
        writers = [_writer(node, bool(narrow)) for node in scope.node]
        if not any(writers):
            continue
        nodes = []
        for node, write in zip(scope.node, writers, strict=True):
            if write:
                builder = Builder(facts.opset_of(model), next(prefixes))
                result = write(builder, node)
                result = _in_its_type(builder, node, result, types)
                builder.node("Identity", [result], node.output)
                replaced[node.op_type] = None
            nodes += builder.nodes if write else [node]
        edit.set_nodes(scope, nodes)
    return list(replaced or dict.fromkeys(narrow.values()))


def _in_its_type(builder: Builder, node: onnx.NodeProto, result: str, types: facts.Types) -> str:
    """`types` serve where the opset has no CastLike."""
    if named := facts.attributes_of(node).get("output_dtype"):
        return builder.op("Cast", result, to=named)
    like = node.input[node.op_type == "DequantizeLinear"]
    if builder.opset >= _FIRST_CAST_LIKE:
        return builder.op("CastLike", result, like)
    known = (dtype for name in (like, *node.output) if (dtype := facts.dtype_of(types, name)) is not None)
    return builder.cast(result, next(known, FLOAT32))


def _writer(node: onnx.NodeProto, codes_are_decoded: bool = False) -> Callable[[Builder, onnx.NodeProto], str] | None:
    is_known = node.op_type in (*_PARTS, "GroupedMatMul", "DequantizeLinear")
    if not is_known or any(attribute.ref_attr_name for attribute in node.attribute):
        return None
    if node.domain in walk.STANDARD_DOMAINS and node.op_type == "DequantizeLinear" and codes_are_decoded:
        return _dequantize_linear
    if node.domain in walk.STANDARD_DOMAINS and node.op_type == "GroupedMatMul":
        return _grouped_matmul
    if node.domain == "com.microsoft" and node.op_type in _PARTS:
        mixture = _Mixture(node)
        if mixture.is_specified and not mixture.runs_on_cpu:
            return lambda builder, _: mixture.write(builder)
    return None


def _size(builder: Builder, value: str, axis: int) -> str:
    return builder.op("Gather", builder.op("Shape", value), [axis])


def _of(builder: Builder, stack: str, expert: str) -> str:
    return builder.cast(builder.op("Gather", stack, expert), FLOAT32)


def _each_choice(builder: Builder, rows: str, ids: str, experts: str, width: str, expert: Expert) -> str:
    """[T,K] rows and [T,k] ids to [T,k,width]. `experts` and `width` hold one number each."""
    op, body = builder.op, Builder(builder.opset, builder.name("expert") + "/")
    number, going, so_far = map(body.name, ("number", "going", "so_far"))
    choices = body.op("NonZero", body.op("Equal", builder.cast(ids, np.dtype(np.int64)), number))
    own_rows = body.op("Gather", builder.cast(rows, FLOAT32), body.op("Gather", choices, 0))
    total = body.op("ScatterND", so_far, body.op("Transpose", choices), expert(body, own_rows, number))
    declare = helper.make_tensor_value_info
    inputs = [declare(number, TensorProto.INT64, []), declare(going, TensorProto.BOOL, [])]
    inputs.append(declare(so_far, TensorProto.FLOAT, None))
    outputs = [declare(body.op("Identity", going), TensorProto.BOOL, []), declare(total, TensorProto.FLOAT, None)]
    zeros = op("ConstantOfShape", op("Concat", op("Shape", ids), width, axis=0))
    return op("Loop", op("Squeeze", experts), "", zeros, body=helper.make_graph(body.nodes, "expert", inputs, outputs))


def _dequantize_linear(builder: Builder, node: onnx.NodeProto) -> str:
    op, get = builder.op, facts.attributes_of(node).get
    codes, axis = builder.cast(node.input[0], FLOAT32), get("axis", 1)

    def spread(name: str) -> str:
        values = builder.cast(name, FLOAT32)
        if get("block_size"):
            places = op("Range", 0, op("Squeeze", _size(builder, codes, axis)), 1)
            return op("Gather", values, op("Div", places, get("block_size")), axis=axis)
        rank = op("Squeeze", op("Shape", op("Shape", codes)))  # onnxruntime mispredicts the Size of a shape
        is_along = op("Equal", op("Range", 0, rank, 1), op("Add", rank, axis) if axis < 0 else axis)
        return op("Reshape", values, op("Where", is_along, op("Size", values), 1))

    shifted = op("Sub", codes, spread(node.input[2])) if any(node.input[2:]) else codes
    return op("Mul", shifted, spread(node.input[1]))


def _grouped_matmul(builder: Builder, node: onnx.NodeProto) -> str:
    rows, weights, ids, bias = [*node.input, ""][:4]
    turned = bool(facts.attributes_of(node).get("transB"))

    def expert(body: Builder, own_rows: str, number: str) -> str:
        matrix = _of(body, weights, number)
        product = body.op("MatMul", own_rows, body.op("Transpose", matrix) if turned else matrix)
        return body.op("Add", product, _of(body, bias, number)) if bias else product

    return _each_choice(builder, rows, ids, _size(builder, weights, 0), _size(builder, weights, 2 - turned), expert)


class _Mixture:
    """A `com.microsoft::MoE` or `QMoE` node."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self._node = node
        self._parts = {part: name for part, name in zip(_PARTS[node.op_type], node.input[2:], strict=False) if name}
        attributes = facts.attributes_of(node).items()
        self._get: Callable[..., Any] = {
            n: v.decode("latin1") if isinstance(v, bytes) else v for n, v in attributes
        }.get
        self._activation = self._get("activation_type", "relu")
        self._format = self._get("quant_type", "int") if node.op_type == "QMoE" else "float"

    @property
    def runs_on_cpu(self) -> bool:
        return not (
            "weights3" in self._parts
            or self._get("swiglu_fusion") == 2
            or self._get("swiglu_limit_after_activation")
            or self._activation in ("relu2", "geglu")
            or self._format not in ("float", "int")
        )

    @property
    def is_specified(self) -> bool:
        """The sparse mixer, prepacked weights and the other formats have no public definition to follow."""
        return (
            self._activation in _ACTIVATIONS
            and self._format in ("float", "int", "fp8", *_FOUR_BIT_BLOCKS)
            and all(self._bits(layer) in (2, 4, 8) for layer in "123")
            and not self._get("use_sparse_mixer")
            and (self._get("weights_prepacked") != 1 or self._format in ("fp8", "nvfp4"))
            and not any(self._node.input[2 + len(_PARTS[self._node.op_type]) :])
        )

    def write(self, builder: Builder) -> str:
        op, (tokens, logits) = builder.op, self._node.input[:2]
        if self._format == "fp8":  # which Gather does not take
            self._parts = {part: builder.cast(name, FLOAT32) for part, name in self._parts.items()}
        width, experts = _size(builder, tokens, -1), _size(builder, logits, -1)
        logits = builder.cast(logits, FLOAT32)
        # The specification is silent on ties. onnxruntime gives them to the higher index.
        backwards = op("Slice", logits, [-1], [-(2**62)], [1], [-1])
        _, places = builder.node("TopK", [backwards, [self._get("k", 1)]], [builder.name("top") for _ in range(2)])
        ids = op("Sub", op("Sub", experts, 1), places)
        given = self._parts.get("router_weights")
        mix = op("GatherElements", builder.cast(given, FLOAT32) if given else op("Softmax", logits), ids, axis=1)
        if self._get("normalize_routing_weights"):
            mix = op("Div", mix, op("ReduceSum", mix, [1]))
        rows = op("Reshape", tokens, op("Concat", [-1], width, axis=0))
        results = _each_choice(builder, rows, ids, experts, width, self._expert)
        return op("Reshape", op("ReduceSum", op("Mul", results, op("Unsqueeze", mix, [2])), [1]), op("Shape", tokens))

    def _expert(self, body: Builder, rows: str, number: str) -> str:
        op, kind = body.op, self._activation
        gate, up = self._layer(body, "1", rows, number), None
        if "weights3" in self._parts:
            up = self._layer(body, "3", rows, number)
        elif kind in ("swiglu", "geglu"):
            end = _size(body, gate, 1)
            middle = op("Div", end, 2)
            halves = [([0], middle, [1], [1]), (middle, end, [1], [1])]
            alternate = [([start], end, [1], [2]) for start in (0, 1)]
            gate, up = [op("Slice", gate, *run) for run in (halves if self._get("swiglu_fusion") == 2 else alternate)]
        hidden = self._swiglu(body, gate, up) if up and kind == "swiglu" else _activate(body, kind, gate)
        return self._layer(body, "2", op("Mul", hidden, up) if up and kind != "swiglu" else hidden, number)

    def _swiglu(self, body: Builder, gate: str, up: str) -> str:
        op, limit = body.op, self._get("swiglu_limit", math.inf)
        late = self._get("swiglu_limit_after_activation")
        gate = gate if late else op("Min", gate, limit)
        gate = op("Mul", gate, op("Sigmoid", op("Mul", gate, self._get("activation_alpha", 1.0))))
        up = op("Add", op("Clip", up, -limit, limit), self._get("activation_beta", 0.0))
        return op("Mul", op("Min", gate, limit) if late else gate, up)

    def _layer(self, body: Builder, layer: str, rows: str, number: str) -> str:
        op = body.op
        stored = {part[:-1]: _of(body, name, number) for part, name in self._parts.items() if part[-1] == layer}
        shape = op("Concat", [-1], _size(body, rows, 1), axis=0)
        if self._format == "int":
            codes = op("Reshape", self._unpacked(body, stored["weights"], layer), shape)
            matrix = self._dequantised(body, codes, stored, layer)
        elif self._format in _FOUR_BIT_BLOCKS:
            matrix = self._four_bit_floats(body, stored, _size(body, rows, 1))
        else:
            matrix = op("Reshape", stored["weights"], shape)
        if self._format == "fp8":
            matrix = op("Mul", matrix, self._tile_scales(body, matrix, stored))
        product = op("MatMul", rows, op("Transpose", matrix))
        return op("Add", product, stored["bias"]) if "bias" in stored else product

    def _bits(self, layer: str) -> int:
        return int(self._get(f"fc{layer}_expert_weight_bits", self._get("expert_weight_bits", 4)))

    def _unpacked(self, body: Builder, bytes_: str, layer: str) -> str:
        """The codes along a new last axis, lowest bits first."""
        bits = self._bits(layer)
        shifts = [2.0**start for start in range(0, 8, bits)]
        shifted = body.op("Floor", body.op("Div", body.op("Unsqueeze", bytes_, [-1]), shifts))
        return body.op("Mod", shifted, 2.0**bits, fmod=1)

    def _dequantised(self, body: Builder, codes: str, stored: dict[str, str], layer: str) -> str:
        op, count = body.op, _size(body, codes, 0)
        scales = op("Reshape", stored["scales"], op("Concat", count, [-1, 1], axis=0))
        zero: str | float = 2.0 ** (self._bits(layer) - 1)
        if "zero_points" in stored:
            # Each row of them is padded to a whole byte. Without blocks, the matrix has one such row.
            points = self._unpacked(body, stored["zero_points"], layer)
            blocks = bool(self._get("block_size"))
            points = op("Reshape", points, [0, -1] if blocks else [1, -1])
            points = op("Slice", points, [0], _size(body, scales, 1) if blocks else count, [1])
            zero = op("Reshape", points, op("Shape", scales))
        blocked = op("Reshape", codes, op("Concat", count, _size(body, scales, 1), [-1], axis=0))
        return op("Reshape", op("Mul", op("Sub", blocked, zero), scales), op("Shape", codes))

    def _four_bit_floats(self, body: Builder, stored: dict[str, str], inputs: str) -> str:
        """The bytes run along the outputs, [K,N/2], unless they were packed ahead of time."""
        op, bytes_ = body.op, body.op("Unsqueeze", stored["weights"], [-1])
        codes = op("Mod", op("Floor", op("Div", bytes_, [1.0, 16.0])), 16.0, fmod=1)
        values = op("Gather", decoded.E2M1, body.cast(codes, np.dtype(np.int32)))
        if self._get("weights_prepacked") != 1:
            values = op("Transpose", op("Reshape", values, op("Concat", inputs, [-1], axis=0)))
        blocks = op("Reshape", values, [-1, _FOUR_BIT_BLOCKS[self._format]])
        scaled = op("Mul", op("Mul", blocks, op("Reshape", stored["scales"], [-1, 1])), stored.get("global_scale", 1.0))
        return op("Reshape", scaled, op("Concat", [-1], inputs, axis=0))

    def _tile_scales(self, body: Builder, matrix: str, stored: dict[str, str]) -> str:
        if (side := self._get("block_size", 0)) <= 0:
            return stored.get("global_scale") or body.constant(1.0)
        scales = stored["scales"]
        for axis in (0, 1):
            places = body.op("Range", 0, body.op("Squeeze", _size(body, matrix, axis)), 1)
            scales = body.op("Gather", scales, body.op("Div", places, side), axis=axis)
        return scales


def _activate(body: Builder, kind: str, x: str) -> str:
    op = body.op
    if kind in ("gelu", "geglu"):  # both by the tanh approximation
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        return op("Mul", op("Mul", x, 0.5), op("Add", op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi))), 1.0))
    if kind == "silu":
        return op("Mul", x, op("Sigmoid", x))
    if kind == "relu2":
        return op("Mul", op("Relu", x), x)
    return op("Relu", x) if kind == "relu" else x
