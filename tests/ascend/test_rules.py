"""Each rewritten operator must pass the preflight and give what onnxruntime gives for the original."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from moe_fuse.arrays import BFLOAT16
from moe_fuse.ascend.lowering import for_atc, lower
from moe_fuse.ascend.toolchain.preflight import find_problems
from moe_fuse.graph import edit, facts
from moe_fuse.graph.walk import subgraphs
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
    "matrix": normal(32, 7),
    "five": np.abs(normal(5)),
    "filters": normal(6, 5, 3),
    "depthwise": normal(5, 1, 4),
    "patches": normal(6, 1, 2, 3),
    "six": normal(6),
    "places": np.random.default_rng(1).integers(-2, 2, (2, 3, 4)),
    "pairs": np.array([[[0, 1], [-1, 4]], [[0, 1], [1, -1]]]),
    "updates": normal(2, 3, 4),
    "rows": normal(2, 2, 32),
    "ints": np.array([[7, -7, 6], [-1, 0, 9]], np.int32),
    "off_on": np.array([-1, 3], np.float32),
    "table": CODES[: 6 * 16].reshape(6, 16),
    "table_scales": normal(6, 2),
    "one": np.array([1]),
    "last": np.array([-1]),
    "zero": np.array(0),
    "three": np.array(3),
    "outer": np.array([0, 2]),
    "sizes": np.array([10, 20, 2]),
    "flat": np.array([-1]),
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
    model = parse(f"(float[B,T,32] x) => (float[?] y) {{ {nodes} }}", opset, **weights, **more)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def assert_lowers_faithfully(model, tmp_path, feeds):
    source = saved(model, tmp_path)
    draft = lower(source)
    assert find_problems(for_atc(draft.proto)) == []
    (found,), (expected,) = run_stock(written(draft, tmp_path), feeds), run_stock(source.path, feeds)
    np.testing.assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max(), rtol=0, strict=True)
    return draft


@pytest.mark.parametrize(("opset", "nodes"), CASES)
def test_equivalent(opset, nodes, tmp_path):
    draft = assert_lowers_faithfully(model_of(nodes, opset), tmp_path, {"x": X})
    assert any(note.startswith("Rewrote") for note in draft.notes)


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
    assert any(problem.culprit != "the model" for problem in find_problems(model))
    assert_lowers_faithfully(model, tmp_path, {"x": X})


REDUCTIONS = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare")
EQUATIONS = [
    "btd,bsd->bts",
    "btd,bsd",
    "...d,...d->...",
    "b...,b...",
    "btd,bsd->ds",
    "btd,bsd,bsk->kt",
    "btd,btd->",
    "btd,bse->tdse",
    "btd->db",
]
MORE_CASES = [
    *((18, f"y = Reduce{kind}<keepdims={len(kind) % 2}>(x, outer)") for kind in REDUCTIONS),
    *((12, f"y = Reduce{kind}<axes=[-1], keepdims={1 - len(kind) % 2}>(x)") for kind in REDUCTIONS),
    *((18, f"y = Reduce{kind}<noop_with_empty_axes=1>(x)") for kind in ("Max", "Sum", "SumSquare")),
    (17, "y = ReduceMax<keepdims=0>(x)"),
    (17, "i = NonZero(one) e = Squeeze(i) u = Unsqueeze(x, e) y = ReduceMin(u)"),
    (18, "a = Neg(one) b = Cast<to=7>(a) c = Reshape(b, flat) y = ReduceMean(x, c)"),
    (18, "a = Exp(x) y = ReduceLogSum(a, one)"),
    (18, "s = Shape(x) p = ReduceProd(s) y = Reshape(x, p)"),
    (18, "f = Sigmoid(x) g = Sqrt(f) y = ReduceProd<keepdims=0>(g, last)"),
    (18, "i = Cast<to=7>(x) m = ReduceMin(i, outer) y = Cast<to=1>(m)"),
    (18, "r = Round(x) i = ArgMax<axis=1, select_last_index=1, keepdims=0>(r) y = Cast<to=1>(i)"),
    (18, "i = ArgMin<axis=-1>(x) y = GatherElements<axis=2>(x, i)"),
    *(
        (18, f'y = ScatterElements<axis={axis}, reduction="{how}">(x, places, updates)')
        for axis, how in ((0, "add"), (-1, "add"), (1, "max"), (-2, "min"), (2, "mul"))
    ),
    (18, 'i = Reshape(places, flat) u = Reshape(updates, flat) y = ScatterElements<reduction="add">(gamma, i, u)'),
    *((18, f'y = ScatterND<reduction="{how}">(x, pairs, rows)') for how in ("add", "max", "min")),
    (18, "g = GatherND(x, pairs) y = ScatterND(x, pairs, g)"),
    (18, "g = GatherElements<axis=1>(x, places) y = ScatterElements<axis=1>(x, places, g)"),
    (11, "i = Mul(places, three) y = OneHot(i, three, off_on)"),
    (18, "y = OneHot<axis=1>(places, three, off_on)"),
    (18, "y = OneHot<axis=-3>(places, three, off_on)"),
    *(
        (18, f'y = Einsum<equation="{it}">({", ".join(("x", "skip", "skip")[: it.count(",") + 1])})')
        for it in EQUATIONS
    ),
    (18, "a = MatMul(x, gamma) b = MatMul(a, five) y = MatMul(b, b)"),
    (18, "a = Flatten<axis=2>(x) b = Gemm(a, matrix) y = Gemm<transA=1, alpha=2.0, beta=0.5>(b, a, gamma)"),
    (17, "a, mean, scale = LayerNormalization<axis=1>(x, plane, plane) b = Add(a, mean) y = Mul(b, scale)"),
    (15, "y = BatchNormalization<epsilon=0.1>(x, five, five, five, five)"),
    (18, "a = InstanceNormalization(x, five, five) y = LpNormalization<axis=1>(a)"),
    (18, "a = GlobalAveragePool(x) b = GlobalMaxPool(x) y = Mean(a, b, x)"),
    (18, "y = Conv<pads=[2,1], strides=[2], dilations=[3]>(x, filters, six)"),
    (18, 'y = Conv<group=5, auto_pad="SAME_LOWER", strides=[3]>(x, depthwise)'),
    (18, "u = Unsqueeze(x, one) y = Conv<pads=[0,1,2,0], strides=[2,3]>(u, patches, six)"),
    (19, "u = Unsqueeze(x, one) y = AveragePool<kernel_shape=[2,3], pads=[1,1,0,2], strides=[1,2]>(u)"),
    (18, 'y = MaxPool<kernel_shape=[4], auto_pad="SAME_UPPER">(x)'),
    (11, "a = Softmax(x) b = LogSoftmax<axis=2>(a) c = Unsqueeze<axes=[1]>(b) y = Squeeze<axes=[1]>(c)"),
    (11, "a, b = Split<axis=2, split=[30,2]>(x) c, d = Split<axis=2>(a) y = Max(c, d, c)"),
    (18, 'low = Constant<value_float=0.5>() a = Clip(x, low) b = Clip(x, "", low) y = Sum(a, b, x)'),
    (18, 'two = Add(one, one) y = Slice(x, one, two, "", one)'),
    (19, 'p = Concat<axis=0>(one, one) y = Pad<mode="edge">(x, p, "", last)'),
    (
        18,
        "d = Cast<to=6>(outer) e = Add(d, d) f = Unsqueeze(e, one) g = Cast<to=6>(three) h = Sub(f, g)"
        " q = Div(ints, h) y = Cast<to=1>(q)",
    ),
    (18, "a = Pow(x, three) b = Elu(a) c = HardSwish(b) d = Mish(c) y = PRelu(d, gamma)"),
    (20, "f = Floor(x) r = Reciprocal(f) i = IsInf<detect_negative=0>(r) d = Dropout(x) y = Where(i, d, skip)"),
    (
        18,
        "s = SplitToSequence<axis=2>(x, sizes) a = SequenceAt(s, zero)"
        " p = Neg(three) b = SequenceAt(s, p) y = Add(a, b)",
    ),
    (18, "s = SplitToSequence<axis=1>(x, three) p = Constant<value_int=-1>() y = SequenceAt(s, p)"),
    (18, "s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, three)"),
    (18, "s = SequenceConstruct(x, skip) y = ConcatFromSequence<axis=-1, new_axis=1>(s)"),
    (24, "h = Cast<to=10, saturate=1>(x) y = Cast<to=1>(h)"),
    (21, "y = com.microsoft.GatherBlockQuantized<block_size=16, bits=4>(table, outer, table_scales)"),
    (18, "y = Constant<value_floats=[1.0, 2.0]>()"),
]


@pytest.mark.parametrize(("opset", "nodes"), MORE_CASES)
def test_lowers_into_the_vocabulary(opset, nodes, tmp_path):
    assert_lowers_faithfully(model_of(nodes, opset), tmp_path, {"x": X})


def test_indices_are_counted_from_the_start_only_where_they_may_be_negative(tmp_path):
    model = model_of(
        "v, i = TopK(x, one) a = GatherElements<axis=2>(x, i) n = Neg(i) y = GatherElements<axis=2>(x, n) z = Neg(a)",
        18,
    )
    model.graph.output.add(name="z")
    nodes = lower(saved(model, tmp_path)).proto.graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    assert sorted(makers[node.input[1]] for node in nodes if node.op_type == "GatherElements") == ["Cast", "Where"]


def test_an_output_that_no_input_reaches_is_tied_to_one(tmp_path):
    draft = assert_lowers_faithfully(model_of("y = Neg(gamma)", 18), tmp_path, {"x": X})
    assert any("x" in node.input for node in draft.proto.graph.node)


def test_an_allowed_operator_stays_whole_unless_a_release_misreads_it(tmp_path):
    source = saved(model_of("c = Conv(x, filters) y = ReduceMax(c, one)", 18), tmp_path)
    kinds = {node.op_type for node in lower(source, allowed=["Conv", "ReduceMax"]).proto.graph.node}
    assert kinds == {"Conv", "TopK"}


@pytest.mark.parametrize(
    ("opset", "nodes", "reason"),
    [
        (18, "a = NonZero(one) b = Reshape(a, flat) [bad] y = ReduceMean(x, b)", "'b' is not a constant"),
        (18, "[bad] y = ReduceProd(x, one)", "the size of axis 1 of 'x' is not fixed"),
        (18, '[bad] y = Einsum<equation="btt->b">(x)', "it takes a diagonal"),
        (26, "[bad] y = CumProd(x, zero)", "CumProd is not among the forms"),
    ],
)
def test_what_has_no_equivalent_is_refused_by_node(opset, nodes, reason, tmp_path):
    draft = lower(saved(model_of(nodes, opset), tmp_path))
    (problem,) = find_problems(for_atc(draft.proto), obstacles=draft.obstacles)
    assert str(problem).startswith("node 'bad'") and reason in str(problem)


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
    model = model_of('a, "", deviation = LayerNormalization(x, gamma) b = Mul(a, deviation) y = Neg(b)', 17)
    for node in model.graph.node:
        node.name = "x"
    onnx_nodes = list(model.graph.node)
    edit.set_nodes(model.graph, reversed(onnx_nodes))
    allowed = ["LayerNormalization"]
    draft = lower(saved(model, tmp_path), allowed=allowed)
    assert len(find_problems(for_atc(model), allowed=allowed)) == 4
    assert find_problems(for_atc(draft.proto), allowed=allowed) == []
    assert [node.op_type for node in draft.proto.graph.node] == [node.op_type for node in onnx_nodes]


def test_a_type_that_opset_17_lacks_goes_through_float32(tmp_path):
    model = parse("(bfloat16[4] x) => (bfloat16[4] y) { y = Cos(x) }", 22)
    draft = lower(saved(model, tmp_path))
    assert [node.op_type for node in draft.proto.graph.node] == ["Cast", "Cos", "Cast"]
    assert facts.dtype_of(facts.infer_types(draft.proto), "y") == BFLOAT16
