"""The bodies of MoERouter and MoEDispatch."""

import math

import numpy as np
from onnx import TensorProto

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import MoEDispatch, MoERouter

_SCORINGS = {"softmax": "Softmax", "sigmoid": "Sigmoid", "none": "Identity"}


def router(body: Builder, op: MoERouter, types: dict[str, DType]) -> list[str]:
    # A spare token, dropped below: in onnxruntime 1.27, TopK kills the process when it gets no rows.
    given = body.cast("logits", FLOAT32)
    logits = body.op("Pad", given, [0, 0, 1, 0])
    scores = body.op(_SCORINGS[op.scoring], logits)
    keys = logits if op.select_on == "logits" else scores
    if "selection_bias" in types:
        keys = body.op("Add", keys, "selection_bias")
    if op.kept_groups < op.groups:
        keys = _limit_groups(body, op, keys)
    # Not by a Slice, which OpenVINO would optimise away.
    tokens = body.op("Range", 0, body.op("Gather", body.op("Shape", given), 0), 1)
    ids, scores = (body.op("Gather", rows, tokens) for rows in (_best(body, keys, op.k)[1], scores))
    ids = _shaped_like(body, body.op("Cast", body.op("Slice", given, [0], [op.k], [1]), to=TensorProto.INT64), ids)
    mix = body.op("GatherElements", scores, ids, axis=1)
    if op.normalize:
        total = body.op("Add", body.op("ReduceSum", mix, [1]), np.float32(op.epsilon))
        mix = body.op("Div", mix, body.op("Max", total, np.float32(op.min_sum)))
    mix = body.op("Mul", mix, np.float32(op.scale))
    if "expert_scale" in types:
        mix = body.op("Mul", mix, body.op("Gather", "expert_scale", ids))
    return [mix, _int32(body, ids), *_plan(body, ids, op.experts)]


def dispatch(body: Builder, op: MoEDispatch, types: dict[str, DType]) -> list[str]:
    return _plan(body, body.op("Cast", "ids", to=TensorProto.INT64), op.experts)


def _best(body: Builder, keys: str, count: int) -> list[str]:
    """The largest values along the last axis and their positions. TopK gives a tie to the lower position."""
    return body.node("TopK", [keys, [count]], [body.name("values"), body.name("positions")])


def _int32(body: Builder, value: str) -> str:
    return body.op("Cast", value, to=TensorProto.INT32)


def _shaped_like(body: Builder, template: str, values: str) -> str:
    """`values`, written over a matrix of their shape and type: inference then keeps the name of the token axis."""
    shape = body.op("Shape", values)
    columns = body.op("Expand", body.op("Range", 0, body.op("Gather", shape, 1), 1), shape)
    return body.op("ScatterElements", template, columns, values, axis=1)


def _limit_groups(body: Builder, op: MoERouter, keys: str) -> str:
    size = op.experts // op.groups
    leaders, _ = _best(body, body.op("Reshape", keys, [-1, op.groups, size]), op.group_top)
    group_scores = body.op("ReduceSum", leaders, [2], keepdims=0)
    _, kept = _best(body, group_scores, op.kept_groups)
    nowhere = body.op("Expand", False, body.op("Shape", group_scores))
    is_kept = body.op("ScatterElements", nowhere, kept, body.op("Expand", True, body.op("Shape", kept)), axis=1)
    allowed = body.op("Gather", is_kept, np.arange(op.experts) // size, axis=1)
    return body.op("Where", allowed, keys, 0.0 if op.group_mask == "zero" else -math.inf)


def _plan(body: Builder, ids: str, experts: int) -> list[str]:
    """`order`, `inverse` and `offsets` for int64 `ids`."""
    choices = body.op("Reshape", ids, [-1])
    rows = body.op("Size", choices)
    numbers = body.op("Range", 0, rows, 1)
    # No two keys are equal, so any runtime's TopK sorts them stably.
    keys = body.op("Add", body.op("Mul", choices, rows), numbers)
    _, order = body.node("TopK", [keys, body.op("Shape", choices)], [body.name("keys"), body.name("order")], largest=0)
    inverse = body.op("Reshape", body.op("ScatterElements", numbers, order, numbers), body.op("Shape", ids))
    # An expert's first row is the number of choices below its id. Opset 13 has no scatter that adds.
    below = body.op("Less", choices, np.arange(experts + 1).reshape(-1, 1))
    offsets = body.op("ReduceSum", _int32(body, below), [1], keepdims=0)
    return [_int32(body, order), _int32(body, _shaped_like(body, ids, inverse)), offsets]
