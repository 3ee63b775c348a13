"""The bodies of GroupedMatmul and MoECombine."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine
from moe_fuse.operators.storage import emit_unpack

_LOOPS_CARRY_SEQUENCES = 13  # the first opset


def grouped_matmul(body: Builder, op: GroupedMatmul, types: dict[str, DType]) -> list[str]:
    """A Loop over the experts that have rows, so that only one expert's weights are unpacked at a time."""
    rows = gather_rows(body, op.k, types)
    starts, ends = body.op("Slice", "offsets", [0], [-1]), body.op("Slice", "offsets", [1], [np.iinfo(np.int64).max])
    busy = body.op("Reshape", body.op("NonZero", body.op("Less", starts, ends)), [-1])
    # The empty first part leaves something to concatenate when there are no tokens.
    no_rows = body.constant(np.zeros((0, op.weight_rows), np.float32))
    step = _expert_step(Builder(body.opset, "step_"), op, types, rows, busy)
    if body.opset >= _LOOPS_CARRY_SEQUENCES:
        parts = body.op("Loop", body.op("Size", busy), True, body.op("SequenceConstruct", no_rows), body=step)
        joined = body.op("ConcatFromSequence", parts, axis=0)
    else:
        joined = body.op("Loop", body.op("Size", busy), True, no_rows, body=step)
    # The Reshape restores the width, which shape inference loses in the Loop.
    products = body.op("Reshape", joined, [-1, op.weight_rows])
    return [body.cast(epilogue(body, op, products), types["x"])]


def combine(body: Builder, op: MoECombine, types: dict[str, DType]) -> list[str]:
    picked = body.op("Gather", body.cast("rows", FLOAT32), "inverse")
    if "mix" in types:
        picked = body.op("Mul", picked, body.op("Unsqueeze", "mix", [2]))
    return [body.cast(body.op("ReduceSum", picked, [1], keepdims=0), types["rows"])]


def gather_rows(body: Builder, k: int, types: dict[str, DType]) -> str:
    """`x` as float32 rows in expert order, scaled if there is a `mix`."""
    rows = body.cast("x", FLOAT32)
    if "order" in types:
        rows = body.op("Gather", rows, body.op("Div", "order", np.int32(k)))
    if "mix" in types:
        rows = body.op("Mul", rows, body.op("Gather", body.op("Reshape", "mix", [-1, 1]), "order"))
    return rows


def _expert_step(step: Builder, op: GroupedMatmul, types: dict[str, DType], rows: str, busy: str) -> onnx.GraphProto:
    """The Loop's graph: appends the products of expert `busy[iteration]` to a sequence."""
    expert = step.op("Gather", busy, "iteration")
    own = {
        name: step.op("Gather", name, expert) for name in ("weights", "scales", "zero_points", "bias") if name in types
    }
    weights, scale_type = (own["weights"], types["weights"]), types.get("scales", FLOAT32)
    matrix = emit_unpack(step, op, weights, own.get("scales"), own.get("zero_points"), scale_type)
    start, end = (step.op("Gather", "offsets", step.op("Add", expert, [shift])) for shift in (0, 1))
    products = step.op("Gemm", step.op("Slice", rows, start, end), matrix, transB=1)
    if "bias" in own:
        products = step.op("Add", products, own["bias"])
    if step.opset >= _LOOPS_CARRY_SEQUENCES:
        step.node("SequenceInsert", ["parts", products], ["more_parts"])
    else:
        step.node("Concat", ["parts", products], ["more_parts"], axis=0)
    step.node("Identity", ["running"], ["still_running"])
    inputs = [helper.make_tensor_value_info("iteration", TensorProto.INT64, []), *_loop_state(step, "running", "parts")]
    return helper.make_graph(step.nodes, "expert", inputs, _loop_state(step, "still_running", "more_parts"))


def _loop_state(step: Builder, condition: str, parts: str) -> list[onnx.ValueInfoProto]:
    sequence = step.opset >= _LOOPS_CARRY_SEQUENCES
    declare = helper.make_tensor_sequence_value_info if sequence else helper.make_tensor_value_info
    return [
        helper.make_tensor_value_info(condition, TensorProto.BOOL, []),
        declare(parts, TensorProto.FLOAT, None),
    ]


def epilogue(body: Builder, op: GroupedMatmul, products: str) -> str:
    """The clamps, activation and gate, from [R,N] to [R,out_features]."""
    gate = body.op("Slice", products, [0], [op.out_features], [1]) if op.gated else products
    gate = _activation(body, op, _clip(body, gate, -math.inf, op.gate_max))
    if not op.gated:
        return gate
    up = _clip(body, body.op("Slice", products, [op.out_features], [op.weight_rows], [1]), op.up_min, op.up_max)
    if op.up_offset:
        up = body.op("Add", up, np.float32(op.up_offset))
    return body.op("Mul", gate, up)


def _clip(body: Builder, value: str, low: float, high: float) -> str:
    if (low, high) == (-math.inf, math.inf):
        return value
    return body.op("Clip", value, np.float32(low), np.float32(high))


def _activation(body: Builder, op: GroupedMatmul, x: str) -> str:
    match op.activation:
        case "none":
            return x
        case "relu" | "sigmoid" | "tanh":
            return body.op(op.activation.capitalize(), x)
        case "relu2":
            positive = body.op("Relu", x)
            return body.op("Mul", positive, positive)
        case "silu":
            return body.op("Mul", x, body.op("Sigmoid", body.op("Mul", x, np.float32(op.alpha))))
        case "gelu":
            return _gelu(body, x, body.op("Erf", body.op("Mul", x, math.sqrt(0.5))))
        case "gelu_tanh":
            cubic = body.op("Mul", x, body.op("Add", body.op("Mul", body.op("Mul", x, x), 0.044715), 1.0))
            return _gelu(body, x, body.op("Tanh", body.op("Mul", cubic, math.sqrt(2 / math.pi))))


def _gelu(body: Builder, x: str, erf: str) -> str:
    return body.op("Mul", body.op("Mul", x, 0.5), body.op("Add", erf, 1.0))
