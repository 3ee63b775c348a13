"""The stand-ins agree with onnxruntime wherever it can run the node, and with NumPy elsewhere."""

import ml_dtypes
import numpy as np
import pytest

from moe_fuse.checking import specified
from moe_fuse.checking.sessions import OnnxRuntime
from tests.soundness.net import Net

E, W = 4, 32
SWIGLU = {"activation_type": "swiglu", "activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.8}


def run(opened, model, feed):
    runner = OnnxRuntime(opened(model), kernels=False)
    return runner.run(feed, ["y"])[0], runner.notes


def contrib(net, operator, *inputs, **attributes):
    return net.model(net.node(operator, "x", net.logits, *inputs, k=2, domain="com.microsoft", **attributes))


def floats(net, rows=W, **attributes):
    parts = net.random(E, rows, W), net.random(E, rows), net.random(E, W, W), net.random(E, W)
    return contrib(net, "MoE", *parts, **attributes)


def quantised(net, bits, block, zero_points=False, router_weights=False):
    def codes(*shape):
        return net.rng.integers(0, 256, shape, np.uint8)

    def scales(rows):
        return net.rng.uniform(0.2, 0.5, (E, rows, *[W // 16] * block)).astype(np.float32) / 2**bits

    def points(rows):
        return codes(E, rows, W // 16 * bits // 8) if block else codes(E, rows * bits // 8)

    parts = [codes(E, 2 * W, W * bits // 8), scales(2 * W), "", codes(E, W, W * bits // 8), scales(W), "", "", "", ""]
    parts += [points(2 * W), points(W), ""] if zero_points else [""] * 3
    parts += [net.Sigmoid(net.Neg(net.logits))] * router_weights
    options = SWIGLU | {"block_size": 16} if block else SWIGLU
    return contrib(
        net, "QMoE", *parts, expert_weight_bits=bits, swiglu_fusion=1, normalize_routing_weights=1, **options
    )


RUNNABLE = {
    "relu": floats,
    "gelu": lambda net: floats(net, activation_type="gelu", normalize_routing_weights=1),
    "silu": lambda net: floats(net, activation_type="silu"),
    "swiglu": lambda net: floats(net, 2 * W, swiglu_fusion=1, **SWIGLU),
    "int8 by rows": lambda net: quantised(net, 8, False),
    "int8 blocks": lambda net: quantised(net, 8, True),
    "int4 by rows with zero points": lambda net: quantised(net, 4, False, zero_points=True),
    "int4 blocks with zero points": lambda net: quantised(net, 4, True, zero_points=True),
    "router weights": lambda net: quantised(net, 4, True, router_weights=True),
}


@pytest.mark.parametrize("name", RUNNABLE)
def test_against_onnxruntime(name, opened, monkeypatch):
    net = Net(("batch", "length"), experts=E, width=W)
    model, feed = RUNNABLE[name](net), net.feed(2, 9)
    expected, notes = run(opened, model, feed)
    assert not notes
    monkeypatch.setattr(specified._Mixture, "runs_on_cpu", False)
    actual, [note] = run(opened, model, feed)
    assert "specification" in note
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def expected_swiglu(x, gate, up, down):
    """For matrices [E,N,K], with the two best logits renormalised."""
    ids = np.argsort(-x[:, :E])[:, :2]
    mix = np.exp(np.take_along_axis(x, ids, 1))
    gated, linear = (np.einsum("th,tknh->tkn", x, matrices[ids]) for matrices in (gate, up))
    return np.einsum("tkn,tkhn,tk->th", gated / (1 + np.exp(-gated)) * linear, down[ids], mix / mix.sum(1)[:, None])


@pytest.mark.parametrize("spelling", ["halves", "fc3", "fp8 tiles"])
def test_against_numpy(spelling, opened):
    net = Net(experts=E, width=W)
    gate, up, down = (net.random(E, W, W) for _ in range(3))
    options = {"normalize_routing_weights": 1, "activation_type": "silu" if spelling == "fc3" else "swiglu"}
    if spelling == "fc3":
        model = contrib(net, "MoE", gate, "", down, "", up, **options)
    elif spelling == "halves":
        model = contrib(net, "MoE", np.concatenate([gate, up], 1), "", down, swiglu_fusion=2, **options)
    else:
        codes = [matrices.astype(ml_dtypes.float8_e4m3fn) for matrices in (gate, down, up)]
        scales = [net.rng.uniform(1, 2, (E, 2, 2)).astype(np.float32) for _ in codes]
        parts = [part for layer in zip(codes, scales, [""] * 3, strict=True) for part in layer]
        model = contrib(net, "QMoE", *parts, quant_type="fp8", block_size=16, expert_weight_bits=8, **options)
        gate, down, up = (c.astype(float) * np.kron(s, np.ones((16, 16))) for c, s in zip(codes, scales, strict=True))
    feed = net.feed(9)
    np.testing.assert_allclose(run(opened, model, feed)[0], expected_swiglu(feed["x"], gate, up, down), atol=1e-4)


@pytest.mark.parametrize("turned", [0, 1])
def test_the_standard_grouped_matmul(turned, opened):
    net = Net(experts=E)
    weights, bias, feed = net.random(E, 16, 24), net.random(E, 24), net.feed(9)
    stored = weights.swapaxes(1, 2) if turned else weights
    model = net.model(net.GroupedMatMul(net.x, stored, net.route()[1], bias, transB=turned))
    model.opset_import[0].version = 29
    ids = np.argsort(-feed["x"][:, :E])[:, :2]
    expected = np.einsum("th,tkhn->tkn", feed["x"], weights[ids]) + bias[ids]
    np.testing.assert_allclose(run(opened, model, feed)[0], expected, atol=1e-5)
