"""Each rewritten operator must pass the preflight and give what onnxruntime gives for the original."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from moe_fuse.arrays import BFLOAT16
from moe_fuse.ascend import graphs
from moe_fuse.ascend.lowering import for_atc, lower
from moe_fuse.ascend.preflight import find_problems
from moe_fuse.passes.functions import subgraphs
from tests.ascend.helpers import normal, parse, run_stock, saved, written

X = normal(2, 5, 32)
CODES = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
WEIGHTS = {
    "gamma": normal(32),
    "beta": normal(33)[1:],
    "bias": normal(34)[2:],
    "plane": normal(5, 32),
    "skip": normal(1, 2, 5, 32)[0],
    "angles": normal(2, 5, 4),
    "mask": normal(5, 5),
    "cache": normal(2, 9, 32),
    "past": normal(2, 2, 3, 16),
    "starts": np.array([3, 1]),
    "late_starts": np.array([7, 1]),
    "nibbles": CODES[: 40 * 16].reshape(40, 2, 8),
    "bytes": CODES[: 40 * 32].reshape(40, 2, 16),
    "scales": normal(40, 2),
    "zeros": CODES[-40:].reshape(40, 1),
    "offset": normal(40),
    "signed": CODES[: 32 * 40].view(np.int8).reshape(32, 40),
    "signed_zeros": CODES[-40:].view(np.int8),
    "block_scales": normal(2, 40),
}

CASES = [
    (20, "y = Gelu(x)"),
    (20, 'y = Gelu<approximate="tanh">(x)'),
    (24, "y = Swish<alpha=0.5>(x)"),
    (23, "y = RMSNormalization<epsilon=0.1>(x, gamma)"),
    (23, "y = RMSNormalization<axis=1>(x, plane)"),
    (23, "y = RotaryEmbedding<num_heads=4>(x, angles, angles)"),
    (23, "y = RotaryEmbedding<num_heads=2, interleaved=1, rotary_embedding_dim=8>(x, angles, angles)"),
    (23, "y = Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>(x, skip, skip)"),
    (24, "y = Attention<q_num_heads=2, kv_num_heads=2, scale=0.1>(x, skip, skip, mask)"),
    (24, 'y, k, v = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(x, skip, skip, "", past, past)'),
    (24, "y = TensorScatter(cache, x, starts)"),
    (24, 'y = TensorScatter<mode="circular">(cache, x, late_starts)'),
    (
        20,
        "more = Greater(x, gamma) all = ReduceMin(more) any = ReduceMax(more) b = Xor(all, any) y = Where(b, x, skip)",
    ),
    (21, "two = Constant<value_int=2>() scale = CastLike(two, x) y = Mul(x, scale)"),
    (18, "y = ReduceL2(x)"),
    (13, "codes = DequantizeLinear(signed, offset, signed_zeros) w = Neg(codes) y = MatMul(x, w)"),
    (21, "codes = DequantizeLinear<axis=0, block_size=16>(signed, block_scales) w = Neg(codes) y = MatMul(x, w)"),
    (14, "a = SimplifiedLayerNormalization<epsilon=0.1>(x, gamma) y = com.microsoft.QuickGelu(a)"),
    (17, "a = com.microsoft.Gelu(x) b = com.microsoft.BiasGelu(a, bias) y = com.microsoft.FastGelu(b, bias)"),
    (17, "y = com.microsoft.SkipLayerNormalization(x, skip, gamma, beta, bias)"),
    (21, 'a, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias) y = Mul(a, sum)'),
    (17, "y = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, skip)"),
    (21, "y = com.microsoft.MatMulNBits<K=32, N=40, bits=4, block_size=16>(x, nibbles, scales, zeros)"),
    (21, 'y = com.microsoft.MatMulNBits<K=32, N=40, bits=8, block_size=16>(x, bytes, scales, "", "", offset)'),
]


def model_of(nodes, opset, **more):
    weights = {name: array for name, array in WEIGHTS.items() if name in re.findall(r"\w+", nodes)}
    return parse(f"(float[B,T,32] x) => (float[?,?,?] y) {{ {nodes} }}", opset, **weights, **more)


def assert_lowers_faithfully(model, tmp_path, feeds):
    source = saved(model, tmp_path)
    draft = lower(source)
    assert find_problems(for_atc(draft.proto)) == []
    (found,), (expected,) = run_stock(written(draft, tmp_path), feeds), run_stock(source.path, feeds)
    np.testing.assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max(), rtol=0)
    return draft


@pytest.mark.parametrize(("opset", "nodes"), CASES)
def test_equivalent(opset, nodes, tmp_path):
    draft = assert_lowers_faithfully(model_of(nodes, opset), tmp_path, {"x": X})
    assert graphs.opset_of(draft.proto) == min(opset, 18)
    assert any(note.startswith("Rewrote") for note in draft.notes) != ("ReduceMax" in nodes)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape<start=1>(x) y = Expand(gamma, s)",
        "s = Shape<start=-9, end=-1>(x) f = Cast<to=1>(s) y = ReduceSumSquare(f)",
        "a, b, c = Split<axis=-1, num_outputs=3>(x) y = Concat<axis=2>(c, a)",
        "a, b, c = Split<axis=1, num_outputs=3>(x) y = Concat<axis=1>(c, b)",
        "y = Transpose(x)",
        "y = Clip(x)",
        "a = Flatten<axis=2>(x) y = Gemm<alpha=0.3, transB=1>(a, plane)",
        "s = Shape(x) mask_ = ConstantOfShape<value=bool[1] {1}>(s) y = Where(mask_, x, skip)",
        "n = Constant<value=int64[4] {7, -7, 6, -1}>() d = Constant<value=int64[2,1] {3, -3}>() r = Mod(n, d)"
        " y = Cast<to=1>(r)",
    ],
)
def test_what_a_plugin_misreads_is_refused_as_it_is_and_respelled(nodes, tmp_path):
    model = model_of(nodes, 18)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert len(find_problems(model)) == 1
    assert_lowers_faithfully(model, tmp_path, {"x": X})


def test_local_functions_are_inlined(tmp_path):
    functions = """
        <domain: "local", opset_import: ["": 20]> Inner (a) => (b) { b = Gelu(a) }
        <domain: "local", opset_import: ["": 20, "local": 1]> Outer (a) => (b) { c = local.Inner(a) b = Add(a, c) }"""
    model = model_of("a = local.Outer(x) y = local.Outer(a)", 20, functions=functions)
    draft = assert_lowers_faithfully(model, tmp_path, {"x": X})
    assert not draft.proto.functions


@pytest.mark.parametrize("flag", [False, True])
def test_branches_with_the_same_names_keep_their_own_weights(flag, tmp_path):
    branch = "branch () => (float[?,?,?] out) { a = MatMul(x, w) out = Gelu(a) }"
    graph = f"(float[B,T,32] x, bool c) => (float[?,?,?] y) {{ y = If<then_branch={branch}, else_branch={branch}>(c) }}"
    model = parse(graph, 20)
    for size, subgraph in enumerate(subgraphs(model.graph.node[0]), 40):
        subgraph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, [32, size], normal(32, size)))
    draft = assert_lowers_faithfully(model, tmp_path, {"x": X, "c": np.array(flag)})
    assert sorted(tensor.dims[1] for tensor in draft.proto.graph.initializer) == [40, 41]


def test_names_order_and_empty_outputs_are_repaired(tmp_path):
    model = model_of('a, "", deviation = LayerNormalization(x, gamma) b = Mul(a, deviation) y = Neg(b)', 18)
    for node in model.graph.node:
        node.name = "x"
    onnx_nodes = list(model.graph.node)
    graphs.set_nodes(model.graph, reversed(onnx_nodes))
    draft = lower(saved(model, tmp_path))
    assert len(find_problems(for_atc(model))) == 4
    assert find_problems(for_atc(draft.proto)) == []
    assert [node.op_type for node in draft.proto.graph.node] == [node.op_type for node in onnx_nodes]


def test_a_type_that_opset_18_lacks_goes_through_float32(tmp_path):
    model = parse("(bfloat16[4] x) => (bfloat16[4] y) { y = Cos(x) }", 22)
    draft = lower(saved(model, tmp_path))
    assert [node.op_type for node in draft.proto.graph.node] == ["Cast", "Cos", "Cast"]
    assert graphs.dtype_of(graphs.infer_types(draft.proto), "y") == BFLOAT16


def test_a_newer_operator_without_an_equivalent_is_named(tmp_path):
    model = model_of("axis = Constant<value_int=1>() [running] y = CumProd(x, axis)", 26)
    (problem,) = find_problems(for_atc(lower(saved(model, tmp_path)).proto))
    assert str(problem).startswith("node 'running' (CumProd): ATC has no CumProd at opset 18; export without it")
