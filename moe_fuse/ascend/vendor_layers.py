"""The nodes for the layers around the experts. With either kind of kernels, our plugin turns each into CANN's operator.

CANN's own ONNX plugins are not used: they drop a norm's epsilon and the number of key heads, and round a scale.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT_TYPES, DType, Shape
from moe_fuse.ascend.vendor import BuiltIn, Sizes
from moe_fuse.operators.builder import Builder


@dataclass(frozen=True)
class Layer(BuiltIn):
    """Its result has the shape and the type of its first input."""

    title: ClassVar[str]
    outputs = ("y",)

    def body(self, body: Builder, dtype: DType, shapes: list[Shape]) -> list[str]:
        return [body.cast(self.in_float32(body, *(body.cast(name, FLOAT32) for name in self.inputs[:3])), dtype)]

    def in_float32(self, body: Builder, *operands: str) -> str:
        raise NotImplementedError

    def output_shapes(self, inputs: list[Sizes]) -> list[Sizes]:
        return inputs[:1]


@dataclass(frozen=True)
class MoeFuseCannRmsNorm(Layer):
    """Over the last axis."""

    becomes, title = "RmsNorm", "RMS norm"
    inputs = ("x", "gamma")
    signatures = tuple((dtype,) * 3 for dtype in FLOAT_TYPES)

    epsilon: float

    def in_float32(self, body: Builder, *operands: str) -> str:
        x, gamma = operands
        total = body.op("Add", body.op("ReduceMean", body.op("Mul", x, x), [-1]), np.float32(self.epsilon))
        return body.op("Mul", body.op("Div", x, body.op("Sqrt", total)), gamma)


@dataclass(frozen=True)
class MoeFuseCannRotary(Layer):
    """`x cos + (-second, first) sin`, where a pair lies in the two halves of a head, or side by side.

    The angles have the four axes of `x`, but a size of 1 for its heads.
    """

    becomes, title = "RotaryPositionEmbedding", "rotary embedding"
    inputs = ("x", "cos", "sin")
    signatures = tuple((dtype,) * 4 for dtype in FLOAT_TYPES)

    interleaved: int

    def in_float32(self, body: Builder, *operands: str) -> str:
        x, cos, sin = operands
        pairs = body.op("Reshape", x, [-1, 2]) if self.interleaved else x
        first, second = body.node("Split", [pairs], [body.name("first"), body.name("second")], axis=-1)
        turned = body.op("Concat", body.op("Neg", second), first, axis=-1)
        turned = body.op("Reshape", turned, body.op("Shape", x)) if self.interleaved else turned
        return body.op("Add", body.op("Mul", x, cos), body.op("Mul", turned, sin))


@dataclass(frozen=True)
class MoeFuseCannAttention(Layer):
    """On [batch, heads, positions, width]. `hidden` is [batch, 1, tokens, positions], and never hides a whole row."""

    becomes, title = "FusedInferAttentionScore", "attention"
    inputs = ("query", "keys", "values", "hidden")
    optional_input = "hidden"
    signatures = tuple((dtype, dtype, dtype, np.dtype(np.bool_), dtype) for dtype in (FLOAT16, BFLOAT16))

    heads: int
    key_heads: int
    scale: float
    has_mask: int

    def in_float32(self, body: Builder, *operands: str) -> str:
        query, *cached = operands
        shared = np.arange(self.heads) // (self.heads // self.key_heads)
        keys, values = (body.op("Gather", name, shared, axis=1) for name in cached)
        scores = body.op("MatMul", query, body.op("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = body.op("Mul", scores, np.float32(self.scale))
        if self.has_mask:
            scores = body.op("Where", "hidden", -np.inf, scores)
        return body.op("MatMul", body.op("Softmax", scores, axis=3), values)
