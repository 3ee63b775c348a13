"""A model runs node by node as it does whole, and no gathered tensor is ever written out."""

import numpy as np
import pytest

from moe_fuse.checking import stepwise
from moe_fuse.checking.gathered import Gathered
from moe_fuse.checking.sessions import OnnxRuntime, RunError
from moe_fuse.files import open_model
from tests.corpus import EXPORTS, FURTHER_EXPORTS, for_exports
from tests.soundness.net import END, Net

T = K = 16  # alike, so that no axis can be told by its size
N = 12


def turned(net, w):
    return net.Transpose(w, perm=[0, 1, 3, 2])


def dequantised(net, ids):
    codes, scales = net.rng.integers(-99, 99, (8, K, N), np.int8), net.random(8, 1, N)
    return net.Mul(net.real(net.Gather(codes, ids)), net.Gather(scales, ids))


# `x` is [T,K], `rows` is [T,1,1,K] and `w` is [T,2,K,N].
SPELLINGS = {
    "matmul": lambda net, rows, w, ids: net.MatMul(rows, w),
    "weights first": lambda net, rows, w, ids: net.MatMul(turned(net, w), turned(net, rows)),
    "einsum": lambda net, rows, w, ids: net.Einsum(net.x, w, equation="th,tkhw->tkw"),
    "einsum over slots": lambda net, rows, w, ids: net.Einsum(w, net.x, equation="tkhw,th->wt"),
    "ellipsis": lambda net, rows, w, ids: net.Einsum(net.Unsqueeze(net.x, [1]), w, equation="...h,...hw"),
    "multiply and sum": lambda net, rows, w, ids: net.ReduceSum(net.Mul(turned(net, rows), w), [2]),
    "multiply and mean": lambda net, rows, w, ids: net.ReduceMean(net.Mul(turned(net, w), rows), [-1], keepdims=0),
    "flat": lambda net, rows, w, ids: net.MatMul(
        net.Reshape(net.Expand(rows, [1, 2, 1, 1]), [-1, 1, K]), net.Reshape(w, [-1, K, N])
    ),
    "one slot": lambda net, rows, w, ids: net.MatMul(net.Unsqueeze(net.x, [1]), net.Gather(w, 1, axis=1)),
    "halves": lambda net, rows, w, ids: net.MatMul(rows, net.Split(w, axis=3, num_outputs=2, outputs=2)[1]),
    "every other": lambda net, rows, w, ids: net.MatMul(rows, net.Slice(w, [1], [END], [-1], [2])),
    "gather nd": lambda net, rows, w, ids: net.MatMul(rows, net.GatherND(net.random(8, K, N), net.Unsqueeze(ids, [2]))),
    "experts last": lambda net, rows, w, ids: net.Einsum(
        net.x, net.Gather(net.random(K, N, 8), ids, axis=2), equation="th,hwtk->tkw"
    ),
    "dequantised": lambda net, rows, w, ids: net.MatMul(rows, dequantised(net, ids)),
    "dense": lambda net, rows, w, ids: net.ReduceSum(net.Mul(rows, net.random(8, N, K)), [3]),
    "in a function": lambda net, rows, w, ids: net.call(
        lambda: net.refer(net.LeakyRelu(net.MatMul(rows, w)), "alpha", "slope"), slope=0.5
    ),
}


def spelled(spelling):
    net = Net(axes=(T,))
    _, ids = net.route()
    rows, w = net.Unsqueeze(net.x, [1, 2]), net.Gather(net.random(8, K, N), ids)
    return net.model(spelling(net, rows, w, ids)), net.feed(T)


def assert_same(model, feed):
    names = [model.proto.graph.output[0].name]
    [expected], [actual] = OnnxRuntime(model, kernels=False).run(feed, names), stepwise.Stepwise(model).run(feed, names)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_matrix_is_copied_for_a_token(name, opened, monkeypatch):
    monkeypatch.setattr(stepwise, "_LARGE_BYTES", 0)
    monkeypatch.setattr(Gathered, "whole", None)
    model, feed = spelled(SPELLINGS[name])
    assert stepwise.bytes_copied(model, 8, 2) >= 2 * K * N * 4
    assert_same(opened(model), feed)


@for_exports(
    lambda export: export.name in ("gptoss_gather_dynamo", "own_gather_per_slot_dynamo", "own_gather_einsum_if"),
    EXPORTS | FURTHER_EXPORTS,
)
def test_real_exports(export, monkeypatch):
    monkeypatch.setattr(stepwise, "_LARGE_BYTES", 0)
    assert_same(open_model(export.path), export.inputs())


def test_an_unknown_step_is_computed_if_it_fits_and_else_refused(opened, monkeypatch):
    monkeypatch.setattr(stepwise, "_LARGE_BYTES", 0)
    model, feed = spelled(lambda net, rows, w, ids: net.MatMul(rows, net.CumSum(w, 0)))
    assert_same(opened(model), feed)
    monkeypatch.setattr(stepwise, "_MOST_BYTES", 1000)
    with pytest.raises(RunError, match="of weights at once"):
        stepwise.Stepwise(opened(model)).run(feed, ["y"])


def test_the_loop_form_copies_nothing():
    net = Net()
    assert stepwise.bytes_copied(net.model(net.loop(*net.route())), 8, 2) == 0
