"""A small MoE language model with random weights, written the way exporters write the gather form."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from moe_fuse.arrays import BFLOAT16, FLOAT32
from moe_fuse.operators.builder import Builder

_OPSET, _IR_VERSION = 18, 10
_EPSILON = 1e-6


@dataclass(frozen=True)
class Size:
    layers: int = 4
    experts: int = 16
    top_k: int = 2
    hidden: int = 192
    expert_width: int = 128
    vocabulary: int = 512

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.experts} experts, top {self.top_k}, hidden size {self.hidden}"


def save(path: Path, size: Size, seed: int = 0) -> None:
    """Writes a model from `input_ids` [batch, sequence] to `logits` [batch, sequence, vocabulary]."""
    onnx.save(_Decoder(size, seed).model(), path)


class _Decoder:
    def __init__(self, size: Size, seed: int) -> None:
        self._size = size
        self._random = np.random.default_rng(seed)
        self._builder = Builder(_OPSET, "")
        self._weights: list[TensorProto] = []

    def model(self) -> onnx.ModelProto:
        size, builder = self._size, self._builder
        state = builder.op("Gather", self._weight("embedding", size.vocabulary, size.hidden, scale=1), "input_ids")
        for layer in range(size.layers):
            for part, sublayer in (("attention", self._attention), ("moe", self._moe)):
                builder.prefix = f"layers.{layer}.{part}/"
                state = builder.op("Add", state, sublayer(self._normalised(state)))
        builder.prefix = "head/"
        builder.node("MatMul", [self._normalised(state), self._weight("out", size.hidden, size.vocabulary)], ["logits"])
        ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "sequence", size.vocabulary])
        graph = helper.make_graph(builder.nodes, "demo", [ids], [logits], self._weights)
        return helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", _OPSET)])

    def _normalised(self, x: str) -> str:
        op = self._builder.op
        return op("Div", x, op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), [-1]), _EPSILON)))

    def _attention(self, x: str) -> str:
        """One causal head."""
        op, hidden = self._builder.op, self._size.hidden
        query, key, value = (op("MatMul", x, self._weight(name, hidden, hidden)) for name in ("query", "key", "value"))
        scores = op("Div", op("MatMul", query, op("Transpose", key, perm=[0, 2, 1])), math.sqrt(hidden))
        future = op("Trilu", op("Expand", -1e9, op("Shape", scores)), 1)
        return op("MatMul", op("Softmax", op("Add", scores, future)), value)

    def _moe(self, x: str) -> str:
        builder, op, size = self._builder, self._builder.op, self._size
        tokens = op("Reshape", x, [-1, size.hidden])
        logits = op("MatMul", tokens, self._weight("router", size.hidden, size.experts))
        best, ids = builder.node("TopK", [logits, [size.top_k]], [builder.name("best"), builder.name("ids")])

        def expert_product(rows: str, name: str, *shape: int) -> str:
            return op("MatMul", rows, op("Gather", self._weight(name, size.experts, *shape), ids))

        rows = op("Unsqueeze", tokens, [1, 2])
        gate, up = (expert_product(rows, name, size.hidden, size.expert_width) for name in ("gate", "up"))
        activated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        results = op("Squeeze", expert_product(activated, "down", size.expert_width, size.hidden), [2])
        weighted = op("Mul", results, op("Unsqueeze", op("Softmax", best), [2]))
        return op("Reshape", op("ReduceSum", weighted, [1], keepdims=0), op("Shape", x))

    def _weight(self, name: str, *shape: int, scale: float | None = None) -> str:
        """Float32 that holds bfloat16 values, as the export of a bfloat16 checkpoint does."""
        values = self._random.standard_normal(shape, np.float32) * (scale or shape[-2] ** -0.5)
        self._weights.append(
            numpy_helper.from_array(values.astype(BFLOAT16).astype(FLOAT32), self._builder.prefix + name)
        )
        return self._weights[-1].name
