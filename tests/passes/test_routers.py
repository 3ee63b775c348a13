"""Router spellings that no kept export has."""

import numpy as np
import pytest

from tests.passes.running import assert_agree, fuse, statuses
from tests.passes.sketch import EXPERTS, FEED, HIDDEN, K, Sketch


def _top_k(s, keys, **attributes):
    return s.node("TopK", [keys, [K]], [s.name("best"), s.name("ids")], **attributes)


def _lp_normalised(s, logits):
    best, ids = _top_k(s, s.op("Sigmoid", logits))
    return s.op("LpNormalization", best, p=1), ids


def _spelled_out_softmax(s, logits):
    powers = s.op("Exp", s.op("Sub", logits, s.op("ReduceMax", logits, [-1])))
    return _top_k(s, s.op("Div", powers, s.op("ReduceSum", powers, [-1])))


def _sigmoid_of_the_best(s, logits):
    best, ids = _top_k(s, logits)
    return s.op("Sigmoid", best), ids


def _scale_for_each_expert(s, logits):
    best, ids = _top_k(s, s.op("Softmax", logits))
    return s.op("Mul", best, s.op("Gather", s.constant(np.float32([1.5, 2, 3, 4])), ids)), ids


def _worst_experts(s, logits):
    return _top_k(s, s.op("Softmax", logits), largest=0)


def _unit_length(s, logits):
    best, ids = _top_k(s, s.op("Softmax", logits))
    return s.op("LpNormalization", best), ids


@pytest.mark.parametrize(
    ("router", "status"),
    [
        (_lp_normalised, "fused"),
        (_spelled_out_softmax, "fused"),
        (_sigmoid_of_the_best, "fused"),
        (_scale_for_each_expert, "fused"),
        (_worst_experts, "experts-fused"),
        (_unit_length, "fused"),
    ],
)
def test_router(router, status, tmp_path):
    class Routed(Sketch):
        def route(self, x):
            mix, self.ids = router(self, self.op("MatMul", x, self.weights(HIDDEN, EXPERTS)))
            return mix, self.ids

    sketch = Routed()
    model = sketch.model(sketch.block())
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == [status], report["blocks"]
    assert_agree(model, fused, [FEED, {"x": FEED["x"][:1]}])
