"""The nodes of `--kernels cann`. A plugin turns each into one of CANN's built-in operators, whose types they have."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, DType, Shape
from moe_fuse.ascend.bodies import product_with
from moe_fuse.ascend.operators import Kernel
from moe_fuse.operators.bodies import experts, routing
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoEDispatch, MoERouter

MAX_EXPERTS = 1024  # of GroupedMatmul
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_FLOATS = (FLOAT16, BFLOAT16, FLOAT32)

Sizes = list[int | None]


def bias_type(dtype: DType) -> DType:
    return FLOAT16 if dtype == FLOAT16 else FLOAT32


@dataclass(frozen=True)
class BuiltIn(Kernel):
    becomes: ClassVar[str]

    def body(self, body: Builder, dtype: DType, shapes: list[Shape]) -> list[str]:
        """The same in standard nodes. `dtype` is that of the first input."""
        raise NotImplementedError

    def output_shapes(self, inputs: list[Sizes]) -> list[Sizes]:
        raise NotImplementedError


@dataclass(frozen=True)
class MoeFuseCannGating(BuiltIn):
    """The k largest of a softmax, scaled to a sum of 1 if `normalize`."""

    becomes = "MoeGatingTopKSoftmaxV2"
    inputs = ("logits",)
    outputs = ("mix", "ids")
    signatures = ((FLOAT32, FLOAT32, _INT32),)

    experts: int
    k: int
    normalize: int

    def body(self, body: Builder, dtype: DType, shapes: list[Shape]) -> list[str]:
        return routing.router(body, MoERouter(self.experts, self.k, normalize=self.normalize), {"logits": dtype})[:2]

    def output_shapes(self, inputs: list[Sizes]) -> list[Sizes]:
        return [[inputs[0][0], self.k]] * 2


@dataclass(frozen=True)
class MoeFuseCannRouting(BuiltIn):
    """The rows sorted by expert, each choice's place among them, and where each expert's rows end."""

    becomes = "MoeInitRoutingV2"
    inputs = ("x", "ids")
    outputs = ("rows", "places", "ends")
    signatures = tuple((dtype, _INT32, dtype, _INT32, _INT32) for dtype in _FLOATS)

    experts: int

    def body(self, body: Builder, dtype: DType, shapes: list[Shape]) -> list[str]:
        order, inverse, offsets = routing.dispatch(body, MoEDispatch(self.experts), {"ids": _INT32})
        k = body.cast(body.op("Gather", body.op("Shape", "ids"), 1), _INT32)
        rows = body.op("Gather", "x", body.op("Div", order, k))
        return [rows, body.op("Reshape", inverse, [-1]), body.op("Slice", offsets, [1], [self.experts + 1])]

    def output_shapes(self, inputs: list[Sizes]) -> list[Sizes]:
        (_, width), (tokens, k) = inputs
        rows = None if tokens is None or k is None else tokens * k
        return [[rows, width], [rows], [self.experts]]


@dataclass(frozen=True)
class MoeFuseCannGroupedMatmul(BuiltIn):
    """Weights are [E,K,N], the layout that every release reads. `ends` are where each expert's rows end."""

    becomes = "GroupedMatmul"
    inputs = ("x", "matrices", "ends", "biases")
    outputs = ("y",)
    optional_input = "biases"
    signatures = tuple((dtype, dtype, _INT64, bias_type(dtype), dtype) for dtype in _FLOATS)

    output_type: DType
    has_bias: int

    def body(self, body: Builder, dtype: DType, shapes: list[Shape]) -> list[str]:
        _, depth, width = shapes[1]
        body.node("Concat", [np.zeros(1, _INT32), body.cast("ends", _INT32)], ["offsets"], axis=0)
        if self.has_bias:
            body.node("Identity", [body.cast("biases", FLOAT32)], ["bias"])
        types = {"x": dtype} | ({"bias": FLOAT32} if self.has_bias else {})

        def matrix(step: Builder, expert: str) -> str:
            return step.op("Transpose", step.cast(step.op("Gather", "matrices", expert), FLOAT32), perm=[1, 0])

        return product_with(body, GroupedMatmul(depth, width), types, matrix)

    def output_shapes(self, inputs: list[Sizes]) -> list[Sizes]:
        return [[inputs[0][0], inputs[1][-1]]]


@dataclass(frozen=True)
class MoeFuseCannSwiGlu(BuiltIn):
    """SiLU of a row's first half, times its second."""

    becomes = "SwiGlu"
    inputs = ("products",)
    outputs = ("y",)
    signatures = tuple((dtype, dtype) for dtype in _FLOATS)

    def body(self, body: Builder, dtype: DType, shapes: list[Shape]) -> list[str]:
        step = GroupedMatmul(0, shapes[0][1] // 2, activation="silu", gated=1)
        return [body.cast(experts.epilogue(body, step, body.cast("products", FLOAT32)), dtype)]

    def output_shapes(self, inputs: list[Sizes]) -> list[Sizes]:
        return [[inputs[0][0], inputs[0][1] and inputs[0][1] // 2]]


@dataclass(frozen=True)
class MoeFuseCannCombine(BuiltIn):
    """`MoECombine`, with flat places, and a mix [T,k] in the type of the rows."""

    becomes = "MoeFinalizeRoutingV2"
    inputs = ("rows", "places", "mix")
    outputs = ("y",)
    signatures = tuple((dtype, _INT32, dtype, dtype) for dtype in _FLOATS)

    def body(self, body: Builder, dtype: DType, shapes: list[Shape]) -> list[str]:
        places = body.op("Reshape", "places", body.op("Shape", "mix"), allowzero=1)
        picked = body.op("Gather", body.cast("rows", FLOAT32), places)
        weighted = body.op("Mul", picked, body.op("Unsqueeze", body.cast("mix", FLOAT32), [2]))
        return [body.cast(body.op("ReduceSum", weighted, [1], keepdims=0), dtype)]

    def output_shapes(self, inputs: list[Sizes]) -> list[Sizes]:
        return [[inputs[2][0], inputs[0][1]]]
