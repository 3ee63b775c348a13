"""The chained graph against the model's own nodes, and what must stay outside a chain."""

import numpy as np
import onnx
import pytest

import moe_fuse
from moe_fuse.for_cpu import write_chained
from moe_fuse.generating.interface import chained_path
from tests.soundness import oracle
from tests.soundness.net import Net


def chained(model, folder):
    """The operators outside the chains, once both graphs have given the same answers."""
    onnx.save(model, path := folder / "model.onnx")
    write_chained(path)
    x = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    expected = oracle.open_session(path).run(None, {"x": x})
    actual = moe_fuse.session(chained_path(path)).run(None, {"x": x})
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    return [node.op_type for node in onnx.load(chained_path(path), format="protobuf").graph.node]


def norm(net, axes=(-1,), exponent=2.0, keepdims=1, other=lambda x: x):
    mean = net.ReduceMean(net.Pow(net.x, exponent), list(axes), keepdims=keepdims)
    return net.Mul(net.Div(other(net.x), net.Sqrt(net.Add(mean, 0.5))), net.random(1, 16)[0])


def test_a_norm_and_a_gate_are_steps(tmp_path):
    net = Net()
    y = net.Gemm(norm(net), net.random(16, 16), transB=1)
    assert set(chained(net.model(y), tmp_path)) == {"Chain", "Identity"}


@pytest.mark.parametrize(
    "build",
    [
        lambda net: norm(net, axes=[0]),
        lambda net: norm(net, exponent=4.0),
        lambda net: norm(net, keepdims=0),
        lambda net: norm(net, other=net.Abs),
        lambda net: net.Gemm(net.x, net.random(16, 16)),
        lambda net: net.Gemm(net.x, net.random(16, 16), transB=1, alpha=2.0),
        lambda net: net.Gemm(net.x, net.random(16, 16), transB=1, transA=1),
        lambda net: net.Gemm(net.x, net.random(16, 16), net.random(1, 16), transB=1),
        lambda net: net.Reshape(net.Mul(net.x, 2.0), net.Mul(net.Shape(net.Add(net.x, 1.0)), [1, 1])),
    ],
)
def test_anything_else_stays_a_node(build, tmp_path):
    net = Net()
    assert {"Div", "Gemm", "Mul"} & set(chained(net.model(build(net)), tmp_path))


@pytest.mark.parametrize("has_kept_step", [False, True])
def test_a_router_stays_outside_if_its_plan_is_read_there(has_kept_step, tmp_path):
    net = Net()

    def expert(rows, gate, up, down):
        return net.MatMul(net.node("Softplus" if has_kept_step else "Relu", net.MatMul(rows, up)), down)

    fused, _ = moe_fuse.fuse_model(net.model(net.gather(*net.route(), expert=expert)))
    outside = chained(fused, tmp_path)
    assert ("MoERouter" in outside) == has_kept_step
    assert "GroupedMatmul" not in outside


def test_an_edited_model_disowns_its_chain(tmp_path):
    net = Net()
    model = net.model(norm(net))
    chained(model, tmp_path)
    model.doc_string = "edited"
    onnx.save(model, tmp_path / "model.onnx")
    assert not chained_path(tmp_path / "model.onnx").exists()
