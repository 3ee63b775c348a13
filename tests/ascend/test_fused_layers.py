"""Attention, RMS norms and rotary embeddings: what goes to CANN's operators, and what must not."""

import numpy as np
import pytest

import moe_fuse
from moe_fuse.arrays import FLOAT32
from moe_fuse.ascend import conversion, operators
from moe_fuse.ascend.emulation.rounding import Reference
from moe_fuse.ascend.lowering import for_atc, lower
from moe_fuse.ascend.toolchain.preflight import find_problems
from moe_fuse.files import open_model
from tests.ascend.helpers import SOC, normal, parse, run_stock, saved, written
from tests.corpus import EXPORTS

INPUTS = """float[B,4,T,16] q, float[B,2,S,16] k, float[B,2,S,16] v, bool[B,1,T,S] sees, float[B,1,T,S] bias,
    bool[B,4,T,S] each, float[1,1,T,16] cos, float[1,1,T,16] sin, float[B,T,1,8] c, float[B,T,1,8] s,
    float[1,4,T,16] single"""
SEES = np.tril(np.ones((2, 1, 5, 7), bool), 2) & (np.arange(7) >= np.array([0, 4]).reshape(2, 1, 1, 1))  # two blind
FEEDS = {
    **{"q": normal(2, 4, 5, 16), "k": normal(2, 2, 7, 16), "v": normal(2, 2, 7, 16)[::-1], "sees": SEES},
    **{"bias": normal(2, 1, 5, 7), "each": normal(2, 4, 5, 7) > -1, "single": normal(1, 4, 5, 16)},
    **dict(zip(("cos", "sin", "c", "s"), [*normal(2, 1, 1, 5, 16), *normal(2, 2, 5, 1, 8)], strict=True)),
}
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "root": -0.5, "eps": 0.3, "soft": -5, "never": -np.inf}
CONSTANTS = {
    **{name: np.float32(value) for name, value in NUMBERS.items()},
    **{f"i{number}": [number] for number in (0, 1, 2, 3, 4, 8, 16)},
    **{"lowest": np.finfo(np.float32).min, "last": [-1], "copies": [1, 1, 2, 1, 1], "merged": [0, 4, -1, 16]},
    **{"gamma": normal(16), "gammas": normal(4, 1, 16), "heads": [0, 0, 0, 16], "uncounted": [0, -1, 5, 16]},
}


def norm(square="Pow(q, two)", axes="last", tail="r = Sqrt(e)  n = Div(q, r)", weigh="y = Mul(gamma, n)"):
    return f"p = {square}  m = ReduceMean(p, {axes})  e = Add(m, eps)  {tail}  {weigh}"


def rotary(low="i0, i8, last", high="i8, i16, last", join="Concat<axis=-1>(n, low)", x="q", other=""):
    return f"""low = Slice({x}, {low})  high = Slice({x}, {high})  n = Neg(high)  t = {join}
        a = Mul({other or x}, cos)  b = Mul(sin, t)  y = Add(b, a)"""


def by_halves(second="Mul(high, c)", cut="low, high = Split<axis=3, num_outputs=2>(x)"):
    return f"""x = Transpose<perm=[0,2,1,3]>(q)  {cut}  lc = Mul(low, c)  hs = Mul(s, high)  a = Sub(lc, hs)
        hc = {second}  ls = Mul(low, s)  b = Add(ls, hc)  y = Concat<axis=-1>(a, b)"""


def attention(mask="Add(scaled, additive)", low="lowest", axis="i2", after="Identity(p)", along=-1):
    copies = "copies" if axis == "i2" else "other"
    repeat = "{0}1 = Unsqueeze({0}, {1})  {0}2 = Expand({0}1, {2})  {0}3 = Reshape({0}2, merged)"
    return f"""other = Constant<value_ints=[1,2,1,1,1]>()  {repeat.format("k", axis, copies)}
        {repeat.format("v", axis, copies)}  kt = Transpose<perm=[0,1,3,2]>(k3)  half = Div(q, two)
        product = MatMul(half, kt)  scaled = Div(product, three)  additive = Where(sees, zero, {low})  masked = {mask}
        p = Softmax<axis={along}>(masked)  nan = IsNaN(p)  w = {after}  y = MatMul(w, v3)"""


PAIRS = {"low": "i0, i16, last, i2", "high": "i1, i16, last, i2"}
STACK = "Unsqueeze(n, last)  u = Unsqueeze(low, last)  both = Concat<axis=-1>(t, u)  turned = Reshape(both, heads)"
INTERLEAVED = rotary(**PAIRS, join=STACK, x="{0}").replace("Mul(sin, t)", "Mul(sin, turned)")

# The nodes, and the attributes of what they become; or the note on why they stay; or None if they are no such layer.
CASES = {
    "norm": (norm(), {"epsilon": np.float32(0.3)}),
    "norm by a power": (norm("Mul(q, q)", tail="r = Pow(e, root)  n = Mul(r, q)"), {}),
    "norm with weights for each head": (norm(weigh="y = Mul(n, gammas)"), {}),
    "ONNX's norm": ("y = RMSNormalization<epsilon=0.125>(q, gamma)", {"epsilon": 0.125}),
    "norm over another axis": (norm(axes="i2"), None),
    "norm of cubes": (norm("Pow(q, three)", tail="r = Abs(e)  t = Sqrt(r)  n = Div(q, t)"), None),
    "norm by another value": (norm("Pow(single, two)"), None),
    "norm times a root": (norm(tail="r = Sqrt(e)  n = Mul(q, r)"), None),
    "norm by two roots": (norm(tail="r = Sqrt(e)  t = Div(two, r)  n = Mul(q, t)"), None),
    "rotary": (rotary(), {"interleaved": 0}),
    "rotary by halves": (by_halves(), {"interleaved": 0}),
    "rotary from pairs": (by_halves(cut=f"low = Slice(x, {PAIRS['low']})  high = Slice(x, {PAIRS['high']})"), {}),
    "rotary interleaved": (INTERLEAVED.format("single"), {"interleaved": 1}),
    "rotary interleaved in a batch": (INTERLEAVED.format("q"), "the batch is not 1"),
    "rotary the other way": (rotary(join="Concat<axis=-1>(low, n)"), None),
    "rotary cut elsewhere": (rotary("i0, i4, last", "i4, i16, last"), None),
    "rotary of pairs joined as halves": (rotary(**PAIRS), None),
    "rotary of two values": (rotary(other="single"), None),
    "rotary with the wrong half": (by_halves("Mul(low, c)"), None),
    "attention": (attention(), {"heads": 4, "key_heads": 2, "scale": np.float32(1 / 6), "has_mask": 1}),
    "attention without a mask": (attention("Identity(scaled)"), {"has_mask": 0}),
    "attention that selects": (attention("Where(sees, scaled, lowest)"), {}),
    "attention that fills": (attention("Not(sees)  m = Where(masked, lowest, scaled)").replace("(masked)", "(m)"), {}),
    "attention that clears NaN": (attention(low="never", after="Where(nan, zero, p)"), {}),
    "attention with no NaN to clear": (attention(after="Where(nan, zero, p)"), {}),
    "attention whose heads take turns": (attention(axis="i1"), {"key_heads": 4}),
    "ONNX's attention": ("y = Attention<is_causal=1>(q, k, v)", {"heads": 4, "scale": 0.25}),
    "attention whose query heads are open": (
        attention().replace("half = Div(q,", "open = Reshape(q, uncounted)  half = Div(open,"),
        {"heads": 4},
    ),
    "attention with a bias": (attention("Add(scaled, bias)"), "not proven to hold only 0 and the lowest"),
    "attention with a soft mask": (attention(low="soft"), "not proven to hold only 0 and the lowest"),
    "attention with a mask for each head": (attention("Where(each, scaled, lowest)"), "from head to head"),
    "attention with a cap": (attention("Tanh(scaled)"), "more than a scale and one mask"),
    "attention over the tokens": (attention("Identity(scaled)", along=2), "not over the positions"),
    "attention that fills NaN": (attention(low="never", after="Where(nan, one, p)"), "changed after its softmax"),
    "attention that drops weights": (attention(after="Where(sees, zero, p)"), "changed after its softmax"),
    "ONNX's attention with a mask": ("y = Attention(q, k, v, sees)", {"key_heads": 2}),
}


def model_of(nodes):
    return parse(f"({INPUTS}) => (float[?,?,?,?] y) {{ {nodes} }}", 23, **CONSTANTS)


def layers_in(model):
    return [operators.kernel_of(node) for node in model.graph.node if node.domain == operators.DOMAIN]


@pytest.mark.parametrize("name", CASES)
def test_a_layer_is_fused_only_where_it_stays_the_same(name, tmp_path):
    (nodes, outcome), is_attention = CASES[name], "attention" in name
    source = saved(model_of(nodes), tmp_path)
    draft = lower(source, "fp16" if is_attention else None)
    assert find_problems(for_atc(draft.proto)) == []
    reasons = [note for note in draft.notes if "stays unfused" in note]
    if isinstance(outcome, dict):
        (layer,) = layers_in(draft.proto)
        assert outcome.items() <= vars(layer).items() and not reasons
    else:
        assert not layers_in(draft.proto) and [outcome in note for note in reasons] == [True] * bool(outcome)
    (found,), (expected,) = (run_stock(path, FEEDS) for path in (written(draft, tmp_path), source.path))
    np.testing.assert_allclose(found, expected, atol=4e-3 if is_attention else 1e-5)


@pytest.mark.parametrize(
    ("nodes", "options", "reason"),
    [
        (attention(), {}, "takes no float32"),
        (attention().replace("y =", "o =") + " y, ids = TopK(o, i16)", {"dtype": "fp16"}, "decides a routing"),
        (attention(), {"dtype": "fp16", "soc": "Ascend310P3"}, "the 310P has no usable FusedInferAttentionScore"),
        (rotary(), {"soc": "Ascend310P3"}, "the 310P has no usable RotaryPositionEmbedding"),
        ("a = Slice(q, i0, i8, last)  y = Attention(a, a, a)", {"dtype": "fp16"}, "a multiple of 16 up to 512, not 8"),
    ],
    ids=["float32", "before a choice", "310P", "310P rotary", "width"],
)
def test_a_layer_that_does_not_fit_is_named(nodes, options, reason, tmp_path):
    draft = lower(saved(model_of(nodes), tmp_path), **options)
    assert not layers_in(draft.proto) and reason in draft.notes[-1] and "at node" in draft.notes[-1]


def test_attention_never_sees_a_row_that_is_all_hidden(tmp_path):
    draft = lower(saved(model_of(attention()), tmp_path), "bf16")
    node = next(node for node in draft.proto.graph.node if node.domain)
    draft.proto.graph.output.add(name=node.input[3])
    _, hidden = Reference(draft.proto, written(draft, tmp_path).parent).run(FEEDS)
    assert (hidden == (~SEES & SEES.any(-1, keepdims=True))).all() and not SEES.any(-1).all()


def test_a_16_bit_cache_takes_no_way_through_float32(tmp_path):
    nodes = """wide = Cast<to=1>(past)  new = MatMul(x, w)  all = Concat<axis=0>(wide, new)  y = MatMul(all, w)
        present = Cast<to=10>(all)"""
    graph = f"(float[T,4] x, float16[P,4] past) => (float[?,4] y, float16[?,4] present) {{ {nodes} }}"
    draft = lower(source := saved(parse(graph, w=normal(4, 4)), tmp_path), "fp16")
    wide = [node.output[0] for node in draft.proto.graph.node if draft.types[node.output[0]].tensor_type.elem_type == 1]
    assert wide == ["y"]
    feeds = {"x": normal(2, 4), "past": normal(3, 4, dtype=np.float16)}
    for found, expected in zip(*(run_stock(p, feeds) for p in (written(draft, tmp_path), source.path)), strict=True):
        np.testing.assert_allclose(found.astype(FLOAT32), expected, atol=2e-2)


def test_a_whole_model_builds_the_plugin_and_its_self_test_names_each_layer(
    command, calls, on_npu, monkeypatch, tmp_path
):
    moe_fuse.fuse(EXPORTS["qwen3moe_gather_fp16"].path, source := tmp_path / "fused.onnx")
    output, plugin = tmp_path / "out", "ops/framework/onnx_plugin/moe_fuse_cann_plugin.cc"
    outcome = command("ascend", source, "-o", output, "--soc", SOC)
    assert "1 FusedInferAttentionScore, 5 RmsNorm, 2 RotaryPositionEmbedding" in " ".join(outcome.out.split())
    assert (output / plugin).is_file() and on_npu(output / "selftest.py").status == 0
    kinds = [f"MoeFuseCann{kind}" for kind in ("Attention", "RmsNorm", "Rotary")]
    monkeypatch.setenv("NPU_BREAKS", " ".join(kinds))
    verdict = on_npu(output / "selftest.py").out.splitlines()[-1].partition("at fault: ")[2]
    assert {fault.partition("(")[0] for fault in verdict.split("; ")} == set(kinds)

    conversion.emit(source, output, soc=SOC, fused_layers=False, checked=False)
    lowered = open_model(output / "model.atc.onnx").proto
    assert not (output / plugin).exists() and all(type(op) in operators.KERNELS.values() for op in layers_in(lowered))
