"""Routing from tables, inputs and whole sequences, and what a user must consent to."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.passes.running import assert_agree, fuse, statuses
from tests.soundness.net import Net


def _check(net, result, folder, status, *feeds, **options):
    model = net.case(result).model
    report, fused = fuse(model, folder, **options)
    assert statuses(report) == [status], report["blocks"]
    if fused:
        assert_agree(model, fused, feeds)
    return report["blocks"][0]


def _with_ids(net, name, *shape):
    net.inputs.append(helper.make_tensor_value_info(name, TensorProto.INT64, shape))
    return name


@pytest.mark.parametrize("form", ["gather", "loop"])
def test_ids_from_an_input_may_repeat_or_be_negative(form, tmp_path):
    net = Net()
    ids = _with_ids(net, "ids", "tokens", 2)
    result = getattr(net, form)(net.pick(net.Sigmoid(net.logits), ids), ids)
    _check(net, result, tmp_path, "experts-fused", net.feed(4) | {"ids": np.array([[0, 7], [3, 3], [-1, 2], [5, -8]])})


@pytest.mark.parametrize(("second", "status"), [(1, "experts-fused"), (0, "declined")])
def test_a_dense_table_needs_ids_that_cannot_repeat(second, status, tmp_path):
    net = Net()
    ids = net.Gather((np.arange(8)[:, None] + [0, second]) % 8, _with_ids(net, "words", "tokens"))
    result = net.dense(net.pick(net.Sigmoid(net.logits), ids), ids)
    _check(net, result, tmp_path, status, net.feed(8) | {"words": np.arange(8)})


def test_one_choice_for_a_whole_sequence(tmp_path):
    net = Net(("batch", "length"))
    best, ids = net.top_k(net.MatMul(net.ReduceMean("x", [1], keepdims=0), net.random(16, 8)))
    rows = net.MatMul(net.Unsqueeze("x", [1]), net.Gather(net.random(8, 16, 16), ids))
    result = net.Reshape(net.ReduceSum(net.Mul(rows, net.Unsqueeze(best, [2, 3])), [1]), [-1, 16])
    _check(net, result, tmp_path, "experts-fused", net.feed(3, 5), net.feed(1, 1))


def test_a_tie_to_the_last_id_is_kept_unless_the_user_accepts_ours(tmp_path):
    for options, status in (({}, "experts-fused"), ({"ties": "lower"}, "fused")):
        net = Net()
        ids = net.ArgMax(net.logits, axis=1, select_last_index=1)
        block = _check(net, net.gather(net.pick(net.logits, ids), ids), tmp_path, status, net.feed(9), **options)
        assert ("--ties lower" in block.get("reason", "")) == (not options)


def test_weights_that_a_caller_may_override_need_freezing(tmp_path):
    net = Net()
    model = net.case(net.gather(*net.route())).model
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    [block] = fuse(model, tmp_path)[0]["blocks"]
    assert "all the model's weights" in block["reason"]
    assert "--freeze-inputs" in block["reason"]
    report, fused = fuse(model, tmp_path, freeze_inputs=True)
    assert statuses(report) == ["fused"]
    assert_agree(model, fused, [net.feed(9)])


def test_a_finite_mask_before_a_softmax_is_named(tmp_path):
    net = Net()
    best, ids = net.top_k(net.logits)
    masked = net.ScatterElements(net.Expand(-1e4, net.Shape(net.logits)), ids, best, axis=1)
    assert "-10000, not minus infinity" in _check(net, net.dense(net.Softmax(masked)), tmp_path, "declined")["reason"]


def test_ids_that_mark_positions_are_no_block(tmp_path):
    """Sparse attention lets each token see a few others."""
    net = Net()
    scores = net.MatMul(net.MatMul(net.x, net.random(16, 16)), net.Transpose(net.x))
    seen = net.Abs(_with_ids(net, "seen", "tokens", 2))
    mask = net.ScatterElements(net.Expand(-1e9, net.Shape(scores)), seen, net.Expand(0.0, net.Shape(seen)), axis=1)
    report, _ = fuse(net.case(net.MatMul(net.Softmax(net.Add(scores, mask)), net.x)).model, tmp_path)
    assert report["blocks"] == []
