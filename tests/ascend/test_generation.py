"""From an exported folder to generated text, on the emulator and on a stand-in for pyACL."""

import json
import re
import sys

import numpy as np
import onnx
import pytest
import tokenizers

import moe_fuse
from moe_fuse.ascend import conversion, generation
from moe_fuse.ascend.toolchain.host import generate as runner
from moe_fuse.ascend.toolchain.preflight import PreflightError
from moe_fuse.errors import CheckError
from moe_fuse.generating.settings import Settings
from moe_fuse.graph import edit, names
from tests.ascend.helpers import SOC, normal, parse, run_stock, worst_token_error

WORDS = 32
# One attention head with a window of 12, whose values know their position.
LAYER = """
    k{n} = MatMul(h{n}, key{n})  kk{n} = Unsqueeze(k{n}, one)  all{n} = Concat<axis=2>(past{n}, kk{n})
    seen{n} = Squeeze(all{n}, one)  turned{n} = Transpose<perm=[0,2,1]>(seen{n})  s{n} = MatMul(h{n}, turned{n})
    m{n} = Where(visible, s{n}, never)  p{n} = Softmax(m{n})  a{n} = MatMul(p{n}, seen{n})  in{n} = Add(h{n}, a{n})
    h{next} = Add(in{n}, out{n})
"""
GRAPH = """
    (int64[B,T] input_ids, int64[B,S] attention_mask, int64[B,T] position_ids, float[B,1,P,32] past0,
     float[B,1,P,32] past1) => (float[B,T,32] logits, float[B,1,S,32] all0, float[B,1,S,32] all1) {{
    e = Gather(table, input_ids)  ps = Shape(past0)  before = Gather(ps, two)  ms = Shape(attention_mask)
    total = Gather(ms, step)  rows = Range(before, total, step)  columns = Range(zero, total, step)
    column = Unsqueeze(rows, one)  distance = Sub(column, columns)  causal = GreaterOrEqual(distance, zero)
    near = Less(distance, window)  both = And(causal, near)  real = Cast<to=9>(attention_mask)
    given = Unsqueeze(real, one)  visible = And(both, given)
    f = Cast<to=1>({positions})  u = Unsqueeze(f, last)  angle = Mul(u, rates)  wave = Sin(angle)  h0 = Add(e, wave)
    {layers}
    logits = MatMul(h2, head)
}}"""
# Each token adds the embedding of the one before, which is a running state.
HYBRID = GRAPH.replace("past1) => (", "past1, float[B,1,32] past2) => (float[B,1,32] all2, ").replace(
    "h0 = Add(e, wave)",
    """
    run = Concat<axis=1>(past2, e)  earlier = Slice(run, start, last, one)  all2 = Slice(run, last, end, one)
    h0 = Sum(e, wave, earlier)""",
)


def save_export(folder, block, positions="position_ids", text=GRAPH):
    """A folder as `moe-fuse export` writes it, of two layers around copies of a fused block."""
    weights = {name: normal(32, 32, number + 1)[..., 0] / 6 for number, name in enumerate(("key0", "key1", "head"))}
    numbers = {"zero": 0, "step": 1, "two": 2, "window": 12, "one": [1], "last": [-1], "never": np.float32(-1e9)}
    numbers |= {"start": [0], "end": [1 << 40]}
    layers = "".join(LAYER.format(n=n, next=n + 1) for n in (0, 1))
    model = onnx.load(block)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    graph = parse(
        text.format(layers=layers, positions=positions),
        opset,
        table=normal(WORDS, 32),
        rates=normal(32),
        **weights,
        **numbers,
    ).graph
    for n in (0, 1):
        copy = onnx.compose.add_prefix_graph(model.graph, f"block{n}/")
        graph.initializer.extend(copy.initializer)
        graph.node.extend([*copy.node, onnx.helper.make_node("Identity", [f"in{n}"], [copy.input[0].name])])
        graph.node.append(onnx.helper.make_node("Concat", [copy.output[0].name] * 2, [f"out{n}"], axis=2))
    for n, name in enumerate(("layers.0.keys", "layers.1.keys", "layers.2.conv_states.0")):
        names.rename_values(graph, {f"past{n}": f"input.cache.{name}", f"all{n}": f"output.cache.{name}"})
    edit.prune(graph)
    model.graph.CopyFrom(graph)
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "export.json").write_text("{}")
    (folder / "config.json").write_text(json.dumps({"vocab_size": WORDS, "max_position_embeddings": 64}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


PROMPT = " ".join(f"w{n * 7 % WORDS}" for n in range(19))


@pytest.fixture(scope="module")
def export(fused_block, tmp_path_factory):
    return save_export(tmp_path_factory.mktemp("export"), fused_block)


def test_the_emulator_gives_the_cpus_tokens_and_starts_again(export, tmp_path):
    conversion.emit(export, tmp_path, soc=SOC, context=32)
    ours, theirs = generation.load(tmp_path, "ascend-sim"), moe_fuse.load(export)
    for prompt in (PROMPT, "w3 w1"):
        assert "".join(ours.generate(prompt, 6)) == "".join(theirs.generate(prompt, 6))
    assert worst_token_error(*(model.feed([4, 5], all_logits=True) for model in (ours, theirs))) < 1e-2
    with pytest.raises(moe_fuse.MoeFuseError, match="context is full"):
        ours.feed([1] * 30)


def test_on_two_devices_only_tokens_and_logits_cross_the_bus(export, command, on_npu, request, monkeypatch, tmp_path):
    assert command("ascend", export, "-o", tmp_path, "--soc", SOC, "--devices", 2).status == 0
    monkeypatch.setenv("NPU_COUNT", "2")
    expected = command("generate", export, PROMPT, "--max-tokens", 5).out
    (tmp_path / "npu.py").rename(tmp_path / "away")  # the runner is one file
    assert on_npu(tmp_path / "generate.py", PROMPT, "--max-tokens", 5).out == expected
    (tmp_path / "away").rename(tmp_path / "npu.py")
    # For each of the 23 tokens, a row and some of the mask pass between the stages. A cache would be 4 KiB a call.
    assert sys.modules["acl"].traffic[2] < 23 * 256 + 8 * 256
    assert on_npu(tmp_path / "selftest.py").status == 0
    request.getfixturevalue("npu")
    assert command("generate", tmp_path, PROMPT, "--max-tokens", 5, "--backend", "om").out == expected
    monkeypatch.setenv("NPU_COUNT", "0")
    assert "cannot open NPU 0" in command("generate", tmp_path, PROMPT, "--backend", "om").err


def test_a_hybrids_state_goes_from_call_to_call_and_starts_again(fused_block, tmp_path):
    export = save_export(tmp_path / "export", fused_block, text=HYBRID)
    conversion.emit(export, tmp_path / "out", soc=SOC, context=32)
    ids, model = np.arange(3, 22)[None], generation.load(tmp_path / "out", "ascend-sim")
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids - 3}
    feeds |= {f"input.cache.layers.{n}.keys": np.zeros((1, 1, 0, 32), np.float32) for n in (0, 1)}
    feeds["input.cache.layers.2.conv_states.0"] = np.zeros((1, 1, 32), np.float32)
    _, (expected,), *_ = run_stock(export / "model.onnx", feeds)
    assert worst_token_error(model.feed(ids[0].tolist()), expected[-1:]) < 1e-2
    model.reset()
    assert worst_token_error(model.feed(ids[0, :2].tolist(), all_logits=True), expected[:2]) < 1e-2


def test_a_recurrence_is_refused_by_node(fused_block, tmp_path):
    step = "step (float[?,?,?] s, float[?,?] x) => (n, o) {{ n = Sub(x, s)  o = Squeeze(n, one) }}"
    scan = f"all2, earlier = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], body={step}>(past2, e)"
    text = re.sub("run = .*", scan, HYBRID)
    with pytest.raises(PreflightError, match=r"\(Scan\).* linear-attention and state-space layers"):
        conversion.emit(save_export(tmp_path / "export", fused_block, text=text), tmp_path / "out", soc=SOC)


def test_a_model_that_counts_positions_by_its_cache_is_refused(fused_block, tmp_path):
    with pytest.raises(CheckError, match="cache of fixed size"):
        conversion.emit(save_export(tmp_path / "export", fused_block, "rows"), tmp_path / "out", soc=SOC)


def test_a_cache_that_cannot_be_fixed_is_named(fused_block, tmp_path):
    text = HYBRID.replace("float[B,1,32] past2", "float[B,G,32] past2")
    export = save_export(tmp_path / "export", fused_block, text=text)
    with pytest.raises(moe_fuse.MoeFuseError, match=r"'input.cache.layers.2.conv_states.0' grows"):
        conversion.emit(export, tmp_path / "out", soc=SOC, context=32)
    notes = conversion.emit(export, tmp_path / "out", soc=SOC, checked=False).notes
    assert any("will not generate: 'input.cache.layers.2.conv_states.0' grows" in note for note in notes)


@pytest.mark.parametrize(
    ("config", "stops"),
    [
        ({"text_config": {"eos_token_id": None}}, []),
        ({"text_config": {"eos_token_id": None}, "eos_token_id": 0}, [0]),
        ({"text_config": {"eos_token_id": [4, 5]}, "eos_token_id": None}, [4, 5]),
    ],
)
def test_both_runners_find_a_multimodal_checkpoints_stop_tokens(tmp_path, monkeypatch, config, stops):
    (tmp_path / "export.json").write_text("{}")
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": WORDS}))
    monkeypatch.setattr(runner, "FOLDER", tmp_path)
    assert Settings(tmp_path).stop_tokens == runner.stop_tokens() == stops
