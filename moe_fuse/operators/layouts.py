"""The `panels` weight layout of docs/weight-layouts.md: to it, from it, and from it in ONNX nodes."""

import math

import ml_dtypes
import numpy as np

from moe_fuse.arrays import Array, DType
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul

PLAIN = "plain"
PANELS = "panels"

PANEL_WIDTH = 16
BYTES_PER_LANE = 4


def lane_depth(dtype: DType) -> int:
    """How many consecutive weights of one output lie together: what one lane of a dot-product instruction takes."""
    return {np.dtype(ml_dtypes.bfloat16): 2, np.dtype(np.uint8): BYTES_PER_LANE}.get(dtype, 1)


def _halves(op: GroupedMatmul) -> int:
    return 2 if op.gated else 1


def _padded_outputs(op: GroupedMatmul) -> int:
    """Panels come in pairs: a gate panel and its up panel, or two neighbours."""
    multiple = 2 * PANEL_WIDTH // _halves(op)
    return math.ceil(op.out_features / multiple) * multiple


def _lanes(matrix: Array, depth: int) -> Array:
    """Each `depth` elements of a row as one integer: NumPy moves those several times faster than the elements."""
    lane = f"u{depth * matrix.itemsize}"
    if matrix.strides[1] <= matrix.strides[0]:
        return np.ascontiguousarray(matrix).view(lane)
    # A matrix that is stored transposed stays so, since panels are ordered by input too.
    elements = matrix.view(f"u{matrix.itemsize}")
    lanes = elements[:, ::depth].astype(lane)
    for part in range(1, depth):
        lanes |= np.left_shift(elements[:, part::depth], 8 * matrix.itemsize * part, dtype=lane)
    return lanes


def to_panels(op: GroupedMatmul, matrix: Array, depth: int = 1) -> Array:
    """[N,columns] to [panels, steps, 16, depth], padded with zeros."""
    if missing := -matrix.shape[1] % depth:
        matrix = np.pad(matrix, [(0, 0), (0, missing)])
    halves = _lanes(matrix, depth).reshape(_halves(op), op.out_features, -1)
    if missing := _padded_outputs(op) - op.out_features:
        halves = np.pad(halves, [(0, 0), (0, missing), (0, 0)])
    steps = halves.shape[-1]
    panels = halves.reshape(_halves(op), -1, PANEL_WIDTH, steps).transpose(1, 0, 3, 2).copy()
    return panels.view(matrix.dtype).reshape(-1, steps, PANEL_WIDTH, depth)


def from_panels(op: GroupedMatmul, panels: Array, columns: int) -> Array:
    halves = panels.reshape(-1, _halves(op), *panels.shape[1:]).transpose(1, 0, 3, 2, 4)
    padded = halves.reshape(_halves(op), _padded_outputs(op), -1)
    return padded[:, : op.out_features, :columns].reshape(op.weight_rows, columns)


def emit_from_panels(builder: Builder, op: GroupedMatmul, panels: str, columns: int, depth: int = 1) -> str:
    halves = builder.op("Reshape", panels, [-1, _halves(op), math.ceil(columns / depth), PANEL_WIDTH, depth])
    halves = builder.op("Transpose", halves, perm=[1, 0, 3, 2, 4])
    if _padded_outputs(op) != op.out_features or columns % depth:
        padded = builder.op("Reshape", halves, [_halves(op), _padded_outputs(op), -1])
        halves = builder.op("Slice", padded, [0, 0], [op.out_features, columns], [1, 2])
    return builder.op("Reshape", halves, [op.weight_rows, columns])


def join_nibbles(codes: Array) -> Array:
    """4-bit codes [N,K] to bytes. Of each eight, the first four take the low nibbles and the rest the high ones."""
    padded = np.ascontiguousarray(np.pad(codes, [(0, 0), (0, -codes.shape[1] % (2 * BYTES_PER_LANE))]))
    lanes = padded.view(np.uint32)
    return np.asarray(lanes[:, 0::2] | lanes[:, 1::2] << 4).view(np.uint8)


def split_nibbles(panels: Array) -> Array:
    """Lanes of four bytes to lanes of eight codes."""
    return np.concatenate([panels & 15, panels >> 4], -1)


def emit_split_nibbles(builder: Builder, panels: str) -> str:
    """The same on bytes held as float32, since opset 13 has no bitwise operators."""
    high = builder.op("Floor", builder.op("Mul", panels, 1 / 16))
    return builder.op("Concat", builder.op("Sub", panels, builder.op("Mul", high, 16.0)), high, axis=-1)
