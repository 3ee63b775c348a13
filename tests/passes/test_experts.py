"""Activations and the ways in which weights reach a product."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.passes.running import assert_agree, fuse, statuses
from tests.passes.sketch import EXPERTS, FEED, HIDDEN, Sketch

CONTRIB = {"domain": "com.microsoft"}
ACTIVATIONS = {
    "Gelu": ("gelu", lambda s, x: s.op("Gelu", x)),
    "Gelu tanh": ("gelu_tanh", lambda s, x: s.op("Gelu", x, approximate="tanh")),
    "Swish": ("silu", lambda s, x: s.op("Swish", x, alpha=1.3)),
    "QuickGelu": ("silu", lambda s, x: s.op("QuickGelu", x, **CONTRIB)),
    "FastGelu": ("gelu_tanh", lambda s, x: s.op("FastGelu", x, **CONTRIB)),
    "x / (1 + exp(-x))": ("silu", lambda s, x: s.op("Div", x, s.op("Add", 1.0, s.op("Exp", s.op("Neg", x))))),
    "Max": ("relu", lambda s, x: s.op("Max", 0.0, x)),
    "Pow": ("relu2", lambda s, x: s.op("Pow", s.op("Relu", x), 2.0)),
    "Sigmoid": ("sigmoid", lambda s, x: s.op("Sigmoid", x)),
    "Relu6": ("relu", lambda s, x: s.op("Clip", x, 0.0, 6.0)),
}


def _packed(s):
    return s.op("Slice", s.weights(EXPERTS, HIDDEN, 2 * HIDDEN), [1], [2 * HIDDEN], [2], [2])


def _reversed(s):
    return s.op("Slice", s.weights(EXPERTS, HIDDEN, HIDDEN), [-1], [-99], [0], [-1])


def _separate(s):
    return s.op("Concat", *(s.op("Unsqueeze", s.weights(HIDDEN, HIDDEN), [0]) for _ in range(EXPERTS)), axis=0)


def _side_by_side(s):
    return s.op("Transpose", s.op("Reshape", s.weights(HIDDEN, EXPERTS * HIDDEN), [HIDDEN, -1, HIDDEN]), perm=[1, 2, 0])


def _narrow_and_scaled(s):
    narrow = s.constant(s.random.standard_normal((EXPERTS, HIDDEN, HIDDEN)).astype(np.float16))
    return s.op("Mul", s.op("Cast", narrow, to=TensorProto.FLOAT), s.weights(EXPERTS, 1, HIDDEN))


def _low_rank_update(s):
    update = s.op("MatMul", s.weights(EXPERTS, HIDDEN, 2), s.weights(EXPERTS, 2, HIDDEN))
    return s.op("Add", s.weights(EXPERTS, HIDDEN, HIDDEN), update)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_read_from_the_graph(name, tmp_path):
    kind, activation = ACTIVATIONS[name]
    sketch = Sketch(opset=24)
    model = sketch.model(sketch.block(activation=activation))
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"], report["blocks"]
    assert f" {kind} experts" in report["blocks"][0]["description"]
    assert_agree(model, fused, [FEED, {"x": FEED["x"] * 10}])


@pytest.mark.parametrize("stack", [_packed, _reversed, _separate, _side_by_side, _narrow_and_scaled, _low_rank_update])
def test_weights_behind_constant_operators(stack, tmp_path):
    sketch = Sketch()
    model = sketch.model(sketch.block(stack=stack(sketch)))
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"], report["blocks"]
    assert_agree(model, fused, [FEED])


def _rounded(s, x):
    return s.op("Cast", s.op("Cast", s.op("Relu", x), to=TensorProto.FLOAT16), to=TensorProto.FLOAT)


def _rms_norm(s, x):
    return s.op("Div", x, s.op("Sqrt", s.op("Add", s.op("ReduceMean", s.op("Mul", x, x), [-1]), 1e-6)))


def _own_scale(s, x):
    return s.op("Mul", x, s.op("Gather", s.weights(EXPERTS, 1, HIDDEN), s.ids))


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (_rounded, "Cast"),
        (_rms_norm, "ReduceMean"),
        (_own_scale, "Mul"),
        (lambda s, x: s.op("Softsign", x), "Softsign"),
        (lambda s, x: s.op("Min", s.op("Mul", x, s.op("Sigmoid", x)), 0.5), "Min"),
        (lambda s, x: s.op("Sub", s.op("Add", s.op("Relu", x), 64.0), 64.0), "Sub"),
    ],
)
def test_any_other_step_stays_between_the_products(step, kept, tmp_path):
    sketch = Sketch()
    model = sketch.model(sketch.block(activation=step))
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"], report["blocks"]
    assert "row-wise steps" in report["blocks"][0]["description"]
    assert kept in {node.op_type for node in fused.graph.node}
    assert_agree(model, fused, [FEED], 1e-3 if step is _rounded else 2e-5)
