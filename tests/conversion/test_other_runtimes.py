"""`--to contrib` and `--to plain`."""

import numpy as np
import onnx
import pytest

from moe_fuse.graph import walk
from tests.conversion.blocks import SWIGLU, block, in_branch
from tests.install.run_fixtures import FOLDER
from tests.neighbours.nets import FEED, answer, assert_close

# Whole numbers, so that most tokens' experts tie.
TIED = {"x": np.rint(FEED["x"])}
CLAMPED = SWIGLU | {"alpha": 1.7, "gate_max": 2.0, "up_min": -2.0, "up_max": 2.0, "up_offset": 1.0}
EXPRESSIBLE = {
    "softmax": {},
    "clamped": {"router": {"normalize": 1}, "first": CLAMPED, "bias": True},
    "groups": {"router": {"scoring": "sigmoid", "groups": 4, "kept_groups": 2, "normalize": 1, "scale": 2.5}},
    "own scores": {"router": {"scoring": "none"}, "scores": "Sigmoid", "first": {"activation": "relu"}},
    "own router": {"kept": True, "scores": "Softmax", "first": {"activation": "gelu_tanh"}},
    "unweighted": {"weighs": None, "opset": 11},
}
INEXPRESSIBLE = {
    "may be negative": {"router": {"scoring": "none"}, "scores": "Tanh"},
    "steps other than": {"between": "Softsign"},
    "gated relu": {"first": {"activation": "relu", "gated": 1}},
    "exact gelu": {"first": {"activation": "gelu"}},
    "different clamps": {"first": SWIGLU | {"gate_max": 1.0}},
    "scale the experts' input": {"weighs": "input"},
}
ALL = EXPRESSIBLE | INEXPRESSIBLE


def operators(model):
    return {(node.domain, node.op_type) for node in walk.nodes(model)}


def foreign(model):
    return {kind for domain, kind in operators(model) if domain} | {function.name for function in model.functions}


@pytest.mark.parametrize("name", EXPRESSIBLE)
def test_contrib_gives_the_same_answers_and_ties(convert, name):
    model = block(**EXPRESSIBLE[name])
    _, converted = convert(model, to="contrib")
    assert foreign(converted) == {"MoE"}
    assert [entry.domain for entry in converted.opset_import] == ["", "com.microsoft"]
    onnx.checker.check_model(converted, full_check=True)
    for feed in (FEED, TIED):
        assert_close(answer(converted, feed), answer(model, feed))


@pytest.mark.parametrize("reason", INEXPRESSIBLE)
def test_contrib_names_what_it_cannot_express(convert, reason):
    report, model = convert(block(**INEXPRESSIBLE[reason]), to="contrib")
    (entry,) = report["blocks"]
    assert (model, entry["status"], entry["node"].startswith("block/MoERouter")) == (None, "declined", True)
    assert reason in entry["reason"]


@pytest.mark.parametrize(("weights", "bound"), [("int8", 0.03), ("int4", 1e-5)])
def test_quantised_weights_become_qmoe_with_their_codes(convert, weights, bound):
    model = block(bias=True)
    _, quantised = convert(model, weights=weights)
    _, converted = convert(quantised, to="contrib")
    assert foreign(converted) == {"QMoE"}
    assert_close(answer(converted, TIED), answer(quantised, TIED), bound)
    np.testing.assert_array_equal(answer(convert(model, to="contrib", weights=weights)[1]), answer(converted))


@pytest.mark.parametrize("to", ["contrib", "plain"])
def test_a_block_in_a_branch(convert, to):
    assert_close(answer(convert(in_branch(block()), to=to)[1]), answer(block()))


@pytest.mark.parametrize("name", ALL)
def test_plain_has_only_simple_standard_operators(convert, name):
    model = block(**ALL[name])
    _, converted = convert(model, to="plain")
    assert not foreign(converted) | {kind for _, kind in operators(converted)} & {"Loop", "NonZero", "SequenceInsert"}
    onnx.checker.check_model(converted, full_check=True)
    for feed in (TIED, {"x": FEED["x"][:1]}):
        assert_close(answer(converted, feed), answer(model, feed))


def test_plain_widens_quantised_weights_and_says_so(convert):
    path = FOLDER / "panels_int4_zero_points.onnx"
    report, converted = convert(path, to="plain")
    assert "grew" in report["notes"][0]
    feed = {"x": np.load(path.with_suffix(".npz"))["x"]}
    assert_close(answer(converted, feed), answer(path, feed))


@pytest.mark.parametrize("name", ["groups", "own router", "clamped"])
def test_plain_runs_on_openvino(convert, name, monkeypatch):
    monkeypatch.setenv("CI", "true")  # which turns off its telemetry
    openvino = pytest.importorskip("openvino")
    model = block(**ALL[name])
    report, _ = convert(model, to="plain")
    compiled = openvino.Core().compile_model(report["output"], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for feed in (FEED, TIED, {"x": FEED["x"][:1]}):
        assert_close(compiled(feed)[0], answer(model, feed))
