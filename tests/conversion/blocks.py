"""Fused blocks written node by node, so that their form does not depend on the pass."""

import numpy as np
from onnx import helper, numpy_helper

from moe_fuse.arrays import FLOAT32
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch, MoERouter
from tests.neighbours.nets import HIDDEN
from tests.operators.graphs import model_of, value_info

INT32 = np.dtype(np.int32)
EXPERTS, K, WIDTH = 8, 2, 64
SWIGLU = {"activation": "silu", "gated": 1}


def block(router=None, first=SWIGLU, scores=None, between=None, kept=False, bias=False, weighs="output", opset=18):
    """The logits are the first columns of `x`. `scores` and `between` name operators on them and on the inner rows."""
    builder, rng, constants = Builder(opset, "block/"), np.random.default_rng(0), {}
    logits = builder.op("Slice", "x", [0], [EXPERTS], [1])
    logits = builder.op(scores, logits) if scores else logits
    if kept:
        mix, ids = builder.node("TopK", [logits, [K]], ["mix", "ids"])
        plan = bodies.call(builder, MoEDispatch(EXPERTS), ids=(builder.cast(ids, INT32), INT32))
    else:
        mix, _, *plan = bodies.call(builder, MoERouter(EXPERTS, K, **router or {}), logits=(logits, FLOAT32))
    order, inverse, offsets = ((name, INT32) for name in plan)

    def product(op, rows, **inputs):
        shapes = {"weights": (op.weight_rows, op.in_features)} | ({"bias": (op.weight_rows,)} if bias else {})
        for role, shape in shapes.items():
            inputs[role] = builder.name(role), FLOAT32
            constants[inputs[role][0]] = rng.standard_normal((EXPERTS, *shape), FLOAT32) / np.float32(4)
        return bodies.call(builder, op, x=(rows, FLOAT32), offsets=offsets, **inputs)[0]

    weights = {"mix": (mix, FLOAT32)}
    rows = product(GroupedMatmul(HIDDEN, WIDTH, K, **first), "x", order=order, **weights if weighs == "input" else {})
    rows = product(GroupedMatmul(WIDTH, HIDDEN), builder.op(between, rows) if between else rows)
    (y,) = bodies.call(
        builder, MoECombine(), rows=(rows, FLOAT32), inverse=inverse, **weights if weighs == "output" else {}
    )
    builder.node("Identity", [y], ["y"])
    x, y = (value_info(name, FLOAT32, ["tokens", HIDDEN]) for name in "xy")
    return model_of(builder, [x], [y], constants)


def in_branch(model):
    """The same, inside an If."""
    graph = model.graph
    graph.node[-1].output[0] = "then"
    nothing = [helper.make_node("Identity", ["x"], ["else"])]
    branches = {
        f"{name}_branch": helper.make_graph(nodes, name, [], [value_info(name, FLOAT32, None)], constants)
        for name, nodes, constants in [("then", graph.node, graph.initializer), ("else", nothing, [])]
    }
    choice = helper.make_node("If", ["always"], ["y"], **branches)
    always = numpy_helper.from_array(np.array(True), "always")
    graph.CopyFrom(helper.make_graph([choice], "outer", graph.input, graph.output, [always]))
    return model
