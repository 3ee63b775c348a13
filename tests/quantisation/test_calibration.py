"""Rounding with and without calibration data."""

from pathlib import Path

import numpy as np
import pytest

import moe_fuse
from moe_fuse.calibration.statistics import Sample, Statistics
from moe_fuse.quantisation.compensation import quantise_for
from moe_fuse.quantisation.rounding import quantise

MODEL = Path(__file__).parents[2] / "models" / "corpus" / "mixtral_block_loop_dynamo.onnx"


def correlated(seed, rows, width):
    """Most of their energy lies in a few directions, as that of real activations does."""
    basis = np.random.default_rng(0).standard_normal((width, width)) / np.arange(1, width + 1)[:, None]
    return (np.random.default_rng(seed).standard_normal((rows, width)) @ basis).astype(np.float32)


def test_the_search_beats_a_step_that_just_holds_the_extreme():
    matrix = np.random.default_rng(0).standard_normal((200, 32), np.float32)
    step = np.take_along_axis(matrix, np.abs(matrix).argmax(1)[:, None], 1) / -8
    plain = np.rint(matrix / step).clip(-8, 7) * step
    assert np.square(quantise(matrix, 4, 32).values() - matrix).sum() < 0.93 * np.square(plain - matrix).sum()


@pytest.mark.parametrize(("bits", "block_size"), [(4, 32), (8, 64)])
def test_compensation_helps_on_inputs_that_it_has_not_seen(bits, block_size):
    matrix = np.random.default_rng(0).standard_normal((20, 150), np.float32)
    matrix[3] = 0
    seen, unseen = correlated(1, 1000, 150), correlated(2, 200, 150)
    rounded = quantise_for(matrix, seen.T @ seen + np.eye(150), bits, block_size), quantise(matrix, bits, block_size)
    ours, plain = (np.linalg.norm(unseen @ (each.values() - matrix).T) for each in rounded)
    assert ours < 0.5 * plain
    assert not rounded[0].values()[3].any()


@pytest.mark.parametrize("rounding", [quantise, lambda matrix, *rest: quantise_for(matrix, np.eye(256), *rest)])
def test_rounding_does_not_shrink_a_matrix(rounding):
    matrix = np.random.default_rng(0).standard_normal((128, 256), np.float32)
    assert np.vdot(rounding(matrix, 4, 32).values(), matrix) / np.vdot(matrix, matrix) == pytest.approx(1, abs=2e-3)


def statistics(x, is_shared):
    """The first of two experts gets every token."""
    return Statistics([Sample(x, np.arange(len(x)), np.ones(len(x)), np.array([0, len(x), len(x)]), is_shared)])


def error_on(x, matrix, covariance=None):
    rounded = quantise(matrix, 4, 32) if covariance is None else quantise_for(matrix, covariance, 4, 32)
    return np.linalg.norm(x @ (rounded.values() - matrix).T)


def test_an_expert_without_tokens_leans_on_its_layer():
    matrix, unseen = np.random.default_rng(0).standard_normal((32, 96), np.float32), correlated(2, 200, 96)
    seen = statistics(correlated(1, 1000, 96), is_shared=True)
    assert seen.tokens == [1000, 0]
    own, layer = (error_on(unseen, matrix, seen.covariance(expert)) for expert in range(2))
    assert own < layer < 0.7 * error_on(unseen, matrix)


def test_a_huge_neuron_is_served_and_does_not_hide_the_others():
    """As a language model's first token has."""
    matrix, x = np.random.default_rng(0).standard_normal((32, 96), np.float32), correlated(1, 1200, 96)
    x[::100, 7] = 2000
    covariance = statistics(x[:1000], is_shared=False).covariance(0)
    for unseen in (x[1000::100], x[1001:1100]):
        assert error_on(unseen, matrix, covariance) < 0.8 * error_on(unseen, matrix)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
def test_degenerate_inputs_still_give_a_close_matrix(size, is_shared):
    matrix = np.random.default_rng(0).standard_normal((8, 70), np.float32)
    x = np.zeros((500, 70), np.float32)
    x[:, :20] = size
    assert error_on(np.eye(70), matrix, statistics(x, is_shared).covariance(0)) < 0.2 * np.linalg.norm(matrix)


@pytest.fixture(scope="module")
def original():
    return moe_fuse.session(MODEL, threads=1)


def feed(original, seed, tokens):
    (slot,) = original.get_inputs()
    return {slot.name: correlated(seed, tokens, slot.shape[-1])[None]}


def test_a_calibrated_model_is_closer_and_repeatable(original, tmp_path):
    np.savez(tmp_path / "data.npz", **feed(original, 1, 1000))
    unseen, errors = feed(original, 2, 200), []
    for name, data in (("a", tmp_path / "data.npz"), ("b", tmp_path / "data.npz"), ("plain", None)):
        report = moe_fuse.fuse(MODEL, tmp_path / f"{name}.onnx", weights="int4", calibrate=data)
        (block,) = report["blocks"]
        assert sum(block.get("calibration_tokens", [])) == (1000 * block["top_k"] if data else 0)
        result = moe_fuse.session(report["output"], threads=1).run(None, unseen)[0]
        errors.append(np.linalg.norm(result - original.run(None, unseen)[0]))
    assert errors[0] == errors[1] < 0.7 * errors[2]


def test_experts_that_the_data_misses_are_still_rounded_well(original, tmp_path):
    np.savez(tmp_path / "data.npz", **feed(original, 1, 1))
    ours, plain = (
        moe_fuse.fuse(MODEL, tmp_path / "m.onnx", weights="int4", calibrate=data)["blocks"][0]
        for data in (tmp_path / "data.npz", None)
    )
    assert 0 in ours["calibration_tokens"]
    assert ours["error"] < 1.5 * plain["error"]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda arrays: {"other": np.ones(3)}, "lacks the input"),
        (lambda arrays: {name: x[:, :0] for name, x in arrays.items()}, "no tokens"),
        (lambda arrays: {name: x * np.inf for name, x in arrays.items()}, "not finite"),
    ],
)
def test_bad_data_writes_nothing(original, tmp_path, spoil, reason):
    np.savez(tmp_path / "data.npz", **spoil(feed(original, 1, 9)))
    with pytest.raises(moe_fuse.MoeFuseError, match=reason):
        moe_fuse.fuse(MODEL, tmp_path / "m.onnx", weights="int4", calibrate=tmp_path / "data.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]


@pytest.mark.parametrize(("weights", "reason"), [("auto", "add --weights"), ("int4", "give an .npz")])
def test_calibration_that_cannot_apply_is_refused(tmp_path, weights, reason):
    with pytest.raises(moe_fuse.MoeFuseError, match=reason):
        moe_fuse.fuse(MODEL, tmp_path / "m.onnx", weights=weights, calibrate="self")
