"""RMS norms over the last axis."""

import math

import numpy as np

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES
from moe_fuse.ascend.lowering.fused_layers.reader import Reader
from moe_fuse.ascend.lowering.fused_layers.writer import Writer
from moe_fuse.ascend.vendor_layers import MoeFuseCannRmsNorm
from moe_fuse.passes.graph import Node


def replace(node: Node, reader: Reader, writer: Writer) -> None:
    """A node that only normalises is replaced too, with weights of 1. It goes if nothing else reads it."""
    result = node.outputs[0]
    if not (found := _weighted(reader, result)):
        return
    x, epsilon, weights = found
    dtype, width = reader.dtype(result), reader.shape(x)[-1]
    computed = dtype if reader.dtype(x) == dtype else FLOAT32
    op, site = MoeFuseCannRmsNorm(epsilon), writer.site_for(node.proto)
    writer.require_fit(op, computed, width)
    assert isinstance(width, int)
    gamma = writer.converted(site, weights, computed) if weights else site.constant(np.ones(width, computed))
    site.converted(writer.add(site, op, [writer.converted(site, x, computed), gamma]), computed, dtype)
    writer.finish(site)


def _weighted(reader: Reader, name: str) -> tuple[str, float, str] | None:
    for normal, weights in reader.operands(name, "Mul"):
        found = reader.made_by(normal, "Cast", "Identity", "Mul", "Div") and _normalised(
            reader, reader.uncast(normal, reader.dtype(name))
        )
        if found and reader.shape(weights) == reader.shape(found[0])[-1:]:
            return *found, weights
    return (*found, "") if (found := _normalised(reader, name)) else None


def _normalised(reader: Reader, name: str) -> tuple[str, float] | None:
    """The `x` and the epsilon of `x / sqrt(mean(x * x) + epsilon)`."""
    quotients = [(x, _under_inverse_root(reader, factor)) for x, factor in reader.operands(name, "Mul")]
    if (division := reader.made_by(name, "Div")) and (root := reader.made_by(division.inputs[1], "Sqrt")):
        quotients = [(division.inputs[0], root.inputs[0])]
    for x, total in quotients:
        for mean, added in reader.operands(total, "Add"):
            if _mean_square_of(reader, mean) != reader.uncast(x):
                continue
            epsilon = reader.scalar(added)
            is_plain = reader.dtype(name) in FLOAT_TYPES and len(reader.shape(name)) == len(reader.shape(x))
            if is_plain and epsilon is not None and 0 <= epsilon < math.inf:
                return reader.uncast(x), epsilon
    return None


def _under_inverse_root(reader: Reader, name: str) -> str:
    node = reader.made_by(name, "Reciprocal", "Div", "Pow")
    if node and node.op == "Pow":
        return node.inputs[0] if reader.scalar(node.inputs[1]) == -0.5 else ""
    root = node and reader.made_by(node.inputs[-1], "Sqrt")
    return root.inputs[0] if node and root and (node.op != "Div" or reader.scalar(node.inputs[0]) == 1) else ""


def _mean_square_of(reader: Reader, name: str) -> str | None:
    mean = reader.made_by(name, "ReduceMean")
    square = mean and reader.made_by(mean.inputs[0], "Mul", "Pow")
    if not (mean and square and mean.attributes.get("keepdims", 1)):
        return None
    x, other = square.inputs
    is_square = reader.scalar(other) == 2 if square.op == "Pow" else reader.uncast(other) == reader.uncast(x)
    return reader.uncast(x) if is_square and reader.is_last_axis(mean.attributes.get("axes"), x) else None
