"""Small blocks written node by node, for cases that no exporter at hand produces."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from moe_fuse.operators.builder import Builder

# Equal widths, so that no shape gives a layout away.
EXPERTS, K, HIDDEN = 4, 2, 16
FEED = {"x": np.random.default_rng(0).standard_normal((40, HIDDEN), np.float32)}


class Sketch(Builder):
    def __init__(self, opset=18, prefix=""):
        super().__init__(opset, prefix)
        self.random = np.random.default_rng(len(prefix))

    def weights(self, *shape):
        return self.constant(self.random.standard_normal(shape, np.float32) / 3)

    def route(self, x):
        """Sets and returns `mix` and `ids`."""
        self.logits = self.op("MatMul", x, self.weights(HIDDEN, EXPERTS))
        best, self.ids = self.node("TopK", [self.logits, [K]], [self.name("best"), self.name("ids")])
        self.mix = self.op("Softmax", best)
        return self.mix, self.ids

    def product(self, rows, stack=None):
        """Of rows [T,k or 1,1,H] with the chosen experts' matrices."""
        return self.op("MatMul", rows, self.op("Gather", stack or self.weights(EXPERTS, HIDDEN, HIDDEN), self.ids))

    def block(self, x="x", activation=None, stack=None):
        mix, _ = self.route(x)
        hidden = self.product(self.op("Unsqueeze", x, [1, 2]), stack)
        self.hidden = activation(self, hidden) if activation else self.op("Relu", hidden)
        weighted = self.op("Mul", self.product(self.hidden), self.op("Unsqueeze", mix, [2, 3]))
        return self.op("ReduceSum", weighted, [1, 2], keepdims=0)

    def graph(self, *outputs, inputs=()):
        return helper.make_graph(self.nodes, "sketch", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])

    def model(self, *outputs):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["tokens", HIDDEN])
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.graph(*outputs, inputs=[x]), opset_imports=opsets, ir_version=10)
