"""Small gather-form models from `x` to `y`, and ways to run them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

import moe_fuse
from moe_fuse.operators.builder import Builder

HIDDEN = 32
FEED = {"x": np.random.default_rng(1).standard_normal((16, HIDDEN), np.float32)}
# Blocks that need different function bodies.
UNLIKE = ({}, {"experts": 6, "k": 3, "activation": "Tanh", "width": 64})


def net(*blocks, tokens="tokens", opset=18):
    """A residual block for each dictionary of `_block`'s options."""
    builder, weights, rng, x = Builder(opset, ""), [], np.random.default_rng(0), "x"

    def weight(*shape):
        values = rng.standard_normal(shape, np.float32) / np.float32(shape[-2] ** 0.5)
        weights.append(numpy_helper.from_array(values, builder.name("weight")))
        return weights[-1].name

    for options in blocks or [{}]:
        x = builder.op("Add", x, _block(builder, weight, x, **options))
    builder.node("Identity", [x], ["y"])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [tokens, HIDDEN]) for name in "xy")
    graph = helper.make_graph(builder.nodes, "net", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def _block(builder, weight, x, experts=8, k=2, width=32, activation="Relu"):
    op = builder.op
    logits = op("MatMul", x, weight(HIDDEN, experts))
    top, ids = builder.node("TopK", [logits, [k]], [builder.name("top"), builder.name("ids")])
    inner = op(activation, op("MatMul", op("Unsqueeze", x, [1, 2]), op("Gather", weight(experts, HIDDEN, width), ids)))
    results = op("MatMul", inner, op("Gather", weight(experts, width, HIDDEN), ids))
    return op("ReduceSum", op("Mul", results, op("Unsqueeze", op("Softmax", top), [2, 3])), [1, 2], keepdims=0)


def fused(model, **options):
    result, report = moe_fuse.fuse_model(model, strict=True, **options)
    assert "after" in report, report
    return result


def open_session(model, kernels=False):
    """With the kernels, a model in memory loses its bodies, so that nothing can fall back on them."""
    if isinstance(model, onnx.ModelProto):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        if kernels:
            del model.functions[:]
        model = model.SerializeToString()
    options = ort.SessionOptions()
    options.log_severity_level = 3
    return moe_fuse.session(model, kernels=kernels, threads=1, options=options)


def answer(model, feed=FEED, kernels=False):
    return open_session(model, kernels).run(None, feed)[0]


def assert_close(actual, wanted, bound=1e-5):
    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
    assert np.linalg.norm(actual - wanted) <= bound * np.linalg.norm(wanted)


def assert_answers_alike(model, original):
    for kernels in (False, True):
        assert_close(answer(model, kernels=kernels), answer(original))
