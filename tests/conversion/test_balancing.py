"""Scaling the neurons before they are rounded."""

import numpy as np
import pytest

import moe_fuse
from moe_fuse.conversion import balancing
from tests.conversion.blocks import SWIGLU, block
from tests.neighbours.nets import HIDDEN

SEEN, UNSEEN = np.random.default_rng(0).standard_normal((2, 200, HIDDEN), np.float32)


def run(model):
    return moe_fuse.session(model.SerializeToString(), threads=1).run(None, {"x": UNSEEN})[0]


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"weighs": "input"},
        {"bias": True},
        {"between": "Tanh"},
        {"first": {"activation": "tanh"}},
        {"first": SWIGLU | {"up_offset": 1.0}},
        {"first": SWIGLU | {"up_max": 0.5}},
        {"first": SWIGLU | {"up_min": -0.5}},
    ],
)
def test_the_result_stays_whatever_the_factors(convert, tmp_path, monkeypatch, form):
    monkeypatch.setattr(balancing, "_factors", lambda down, _: np.geomspace(0.5, 2, down.shape[1], dtype=np.float32))
    np.savez(tmp_path / "data.npz", x=SEEN)
    expected = run(block(**form))
    actual = run(convert(block(**form), weights="int8", calibrate=tmp_path / "data.npz")[1])
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_it_helps_where_neurons_are_unequal(convert, tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", x=SEEN)
    model, errors = block(), []
    weights = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 3)
    unequal = np.frombuffer(weights.raw_data, np.float32).reshape(weights.dims).copy()
    unequal[:, ::8] *= 4
    weights.raw_data = unequal.tobytes()
    for most in (balancing._MOST, 1):
        monkeypatch.setattr(balancing, "_MOST", most)
        errors.append(
            np.linalg.norm(run(convert(model, weights="int4", calibrate=tmp_path / "data.npz")[1]) - run(model))
        )
    assert errors[0] < 0.98 * errors[1]  # most of the error is that of the gate and up matrices
