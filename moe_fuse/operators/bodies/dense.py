"""The bodies of DenseMatmul and DenseGather."""

import math

import numpy as np

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.operators import layouts
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DenseGather, DenseMatmul
from moe_fuse.operators.storage import emit_unpack


def matmul(body: Builder, op: DenseMatmul, types: dict[str, DType]) -> list[str]:
    scales = "scales" if "scales" in types else None
    matrix = emit_unpack(body, op.grouped(), ("weights", types["weights"]), scales, None)
    return [body.cast(body.op("MatMul", body.cast("x", FLOAT32), body.op("Transpose", matrix)), types["x"])]


def gather(body: Builder, op: DenseGather, types: dict[str, DType]) -> list[str]:
    """Unpacks only the rows that are asked for."""
    # As in a Gather from the table itself, a negative id counts from the end and one out of range is an error.
    rows = body.op("Gather", body.op("Range", 0, op.rows, 1), body.op("Reshape", "ids", [-1]))
    if op.bits:
        codes = _lanes(body, "weights", rows, math.ceil(op.width * op.bits / 32), layouts.BYTES_PER_LANE)
        codes = _flat(body, op, layouts.emit_split_nibbles(body, codes) if op.bits == 4 else codes)
        scales = body.op("Flatten", _lanes(body, "scales", rows, math.ceil(op.width / op.block_size), 1))
        scales = body.op("Gather", scales, body.op("Div", body.op("Range", 0, op.width, 1), op.block_size), axis=1)
        values = body.op("Mul", body.op("Sub", codes, float(2 ** (op.bits - 1))), scales)
    else:
        depth = layouts.lane_depth(types["weights"])
        values = _flat(body, op, _lanes(body, "weights", rows, math.ceil(op.width / depth), depth))
    return [body.op("Reshape", values, body.op("Concat", body.op("Shape", "ids"), [op.width], axis=0))]


def _lanes(body: Builder, panels: str, rows: str, steps: int, depth: int) -> str:
    """Each row's share of its panel, as float32 [rows, steps, depth]."""
    width = layouts.PANEL_WIDTH
    lanes = body.op("Reshape", body.op("Gather", panels, body.op("Div", rows, width), axis=1), [-1, depth])
    starts = body.op("Mul", body.op("Range", 0, body.op("Size", rows), 1), steps * width)
    firsts = body.op("Unsqueeze", body.op("Add", starts, body.op("Mod", rows, width)), [1])
    places = body.op("Add", firsts, np.arange(steps, dtype=np.int64) * width)
    return body.cast(body.op("Gather", lanes, places), FLOAT32)


def _flat(body: Builder, op: DenseGather, lanes: str) -> str:
    return body.op("Slice", body.op("Flatten", lanes), [0], [op.width], [1])
