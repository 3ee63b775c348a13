"""With no inputs given, `diff` finds faults that ordinary tokens do not show, and blames the right block."""

import itertools

import numpy as np
import onnx
import pytest

import moe_fuse
from moe_fuse.compare import recording
from moe_fuse.compare.wording import explanation
from tests.compare.samples import editing, editing_weight, fuse
from tests.corpus import FURTHER_EXPORTS
from tests.soundness.net import BFLOAT, FLOAT, Net


def saved(net, result, path):
    onnx.save(net.model(result), path)
    return path


def variant(path, dtype=np.float32, **changes):
    """A plain block, or one with extra nodes at some places, in which every other value keeps its name."""
    net, extra_numbers = Net(("batch", "length"), dtype=dtype), itertools.count(1000)

    def at(place, value, *others):
        numbers, net.numbers = net.numbers, extra_numbers
        value = changes[place](net, value, *others) if place in changes else value
        net.numbers = numbers
        return value

    best, ids = net.top_k(at("keys", net.logits))
    mix = at("mix", net.Softmax(net.pick(net.logits, ids) if "keys" in changes else net.Identity(best)), ids)
    return saved(net, net.gather(mix, ids, expert=lambda *given: at("results", net.swiglu(*given))), path)


def limited(limit, count):
    return lambda net, mix, ids: net.Where(net.Less(count(net, ids), limit), mix, 0.0)


FAULTS = {
    "a long sequence on the same experts": {"mix": limited(4096, lambda net, ids: net.places(ids))},
    "many short sequences": {"mix": limited(9, lambda net, _: net.size("x"))},
    "many sequences on the same experts": {"mix": limited(500, lambda net, _: net.size("x"))},
    "one token": {"mix": limited(-1, lambda net, _: net.Neg(net.count()))},
    "tied logits": {"keys": lambda net, keys: net.Add(keys, (np.arange(8) * 5e-7).tolist())},
    "saturated logits": {"keys": lambda net, keys: net.Min(keys, 20.0)},
    "low logits": {"keys": lambda net, keys: net.Max(keys, -3.5)},
    "large values": {"results": lambda net, results: net.Clip(results, -3e3, 3e3)},
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return fuse(variant(folder / "model.onnx"), folder)


@pytest.mark.parametrize("trial", FAULTS)
def test_each_trial_finds_its_kind_of_fault(trial, plain, tmp_path):
    odd = variant(tmp_path / "odd.onnx", **FAULTS[trial])
    assert moe_fuse.diff(odd, plain.fused, tokens=64)["passed"]
    result = moe_fuse.diff(odd, plain.fused)
    assert (result["passed"], result["first_departure"]) == (False, 0)
    assert explanation(result)[-1] == f"It shows with {trial}."


def test_a_given_tie_is_no_near_tie(plain, tmp_path):
    x = np.random.default_rng(0).standard_normal((1, 20, 16), np.float32)
    x[0, 0, :8] = 1
    result = moe_fuse.diff(variant(tmp_path / "odd.onnx", **FAULTS["tied logits"]), plain.fused, inputs={"x": x})
    assert result["blocks"][0]["measured"]["misrouted"] == 1


def test_ties_do_not_count_after_consent(tmp_path):
    lower = fuse(variant(tmp_path / "model.onnx"), tmp_path, ties="lower")
    assert moe_fuse.diff(variant(tmp_path / "odd.onnx", **FAULTS["tied logits"]), lower.fused)["passed"]


def test_keys_rounded_to_bfloat16_are_another_router_than_those_in_float16(tmp_path):
    pair = fuse(variant(tmp_path / "model.onnx", np.float16), tmp_path)
    assert moe_fuse.diff(*pair)["passed"]
    odd = variant(tmp_path / "odd.onnx", np.float16, keys=lambda net, keys: net.through(keys, BFLOAT, FLOAT))
    assert "other experts" in moe_fuse.diff(odd, pair.fused)["blocks"][0]["measured"]["problem"]


def test_an_input_with_a_default_must_still_work(plain, tmp_path):
    odd = variant(tmp_path / "odd.onnx", mix=lambda net, mix, _: net.Mul(mix, net.overridable("scale", 1.0)))
    assert "lets a caller set 'scale'" in moe_fuse.diff(odd, plain.fused)["outputs"][0]["problem"]
    with editing(plain.fused, tmp_path / "deaf.onnx") as model:
        model.graph.input.append(onnx.helper.make_tensor_value_info("scale", FLOAT, []))
        model.graph.initializer.append(onnx.helper.make_tensor("scale", FLOAT, [], [1]))
    assert "defaults" in moe_fuse.diff(odd, tmp_path / "deaf.onnx")["blocks"][0]["measured"]["trial"]


def test_another_top_k_is_named(tmp_path):
    nets = Net(), Net()
    two, four = (saved(n, n.gather(*n.route(k)), tmp_path / f"{k}.onnx") for n, k in zip(nets, (2, 4), strict=True))
    assert "choices of experts" in moe_fuse.diff(four, fuse(two, tmp_path).fused)["blocks"][0]["measured"]["problem"]


def spoil(path, block, expert, factor):
    """Scales one expert of a block's last product, through its scales if it has any."""
    with editing(path) as model:
        products = [node for node in model.graph.node if node.op_type.startswith("GroupedMatmul")]
        inputs = products[2 * block + 1].input
        with editing_weight(model, inputs[6] if len(inputs) > 6 else inputs[1]) as values:
            values[expert] *= factor


def test_a_residual_and_seven_other_choices_do_not_hide_a_lossy_expert(tmp_path):
    net = Net(experts=16, width=64, hidden=64)
    mix, ids = net.top_k(net.Sigmoid(net.logits), 8)
    result = net.loop(net.normalised(mix), ids, start=net.Mul(net.x, 30.0))
    pair = fuse(saved(net, result, tmp_path / "model.onnx"), tmp_path, weights="int4")
    assert moe_fuse.diff(*pair)["passed"]
    feed = net.feed(64)
    for factor in (-1, 0):
        spoil(pair.fused, 0, 11, factor)
        measured = moe_fuse.diff(*pair, inputs=feed)["blocks"][0]["measured"]
        assert (measured["passed"], measured["suspect_expert"]) == (False, 11)


def test_a_fault_before_a_block_is_not_laid_on_it(tmp_path):
    net = Net()
    net.x = net.MatMul(net.x, net.random(16, 16))
    before = net.initializers[-1].name
    net.logits = net.MatMul(net.x, net.random(16, 8))
    pair = fuse(saved(net, net.loop(*net.route(), start=net.Tanh(net.x)), tmp_path / "model.onnx"), tmp_path)
    with editing(pair.fused) as model, editing_weight(model, before) as weights:
        weights[0] *= 2
    result = moe_fuse.diff(*pair, tokens=64)
    assert (result["passed"], result["first_departure"]) == (False, None)


@pytest.mark.parametrize("state", ["past_conv.0", "conv_state", "past.0"])
def test_a_state_of_fixed_size_is_made_up(state, tmp_path):
    net = Net()
    net.inputs, net.nodes = [], []
    words, mask = (net.input(name, ["batch", f"{name}s"], np.int64) for name in ("input_ids", "attention_mask"))
    x = net.Mul(net.Gather(net.random(50, 16), words), net.Unsqueeze(net.real(mask), [2]))
    x = net.Concat(net.input(state, ["batch", 16, 3]), net.Transpose(x, perm=[0, 2, 1]), axis=2)
    net.x = net.Reshape(net.Transpose(net.Conv(x, net.random(16, 1, 4), group=16), perm=[0, 2, 1]), [-1, 16])
    net.logits = net.MatMul(net.x, net.random(16, 8))
    result = moe_fuse.diff(*fuse(saved(net, net.gather(*net.route()), tmp_path / "model.onnx"), tmp_path))
    assert (result["passed"], result["notes"]) == (True, [])
    assert all(trial["tokens"] for trial in result["trials"])


def test_it_says_when_the_reference_was_widened(tmp_path):
    pair = fuse(FURTHER_EXPORTS["own_stack_and_weigh_dynamo_bf16"].path, tmp_path)
    result = moe_fuse.diff(*pair)
    assert result["passed"]
    assert "widened to float32" in result["notes"][0]


def test_a_batch_that_would_gather_too_much_runs_node_by_node(plain, monkeypatch):
    monkeypatch.setattr(recording, "_GATHER_BYTES", 0)
    runs, run = [], recording.Stepwise.run
    monkeypatch.setattr(recording.Stepwise, "run", lambda *arguments: runs.append(1) or run(*arguments))
    assert moe_fuse.diff(*plain, tokens=2)["passed"]
    assert len(runs) == 2


def test_a_contrib_expert_is_named_by_the_originals_number(tmp_path):
    def model(name, factor):
        net = Net(hidden=16)
        up, down = net.random(8, 16, 16), net.random(8, 16, 16)
        down[2] *= factor
        return saved(net, net.MoE(net.x, net.logits, up, "", down, k=2, domain="com.microsoft"), tmp_path / name)

    result = moe_fuse.diff(model("model.onnx", 1), fuse(model("changed.onnx", 2), tmp_path).fused, tokens=128)
    assert result["blocks"][0]["measured"]["suspect_expert"] == 2
