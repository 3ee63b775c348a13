"""`--for cpu`: the rewritten graph against PyTorch, and the graphs that it must leave alone."""

import functools
import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import moe_fuse
from moe_fuse.files import open_model
from moe_fuse.for_cpu import cache, rewrite_for_cpu
from moe_fuse.for_cpu.sizes import Unproven
from moe_fuse.generating import caches, interface
from moe_fuse.graph.index import Index
from moe_fuse.models import generation
from moe_fuse.models.export.options import StaticShape
from tests.export.checkpoints import FAMILIES, save_checkpoint, save_tokenizer
from tests.export.test_generation import PADDED_BATCH, assert_same_generation

IDS = np.random.default_rng(0).integers(64, size=600)


@pytest.fixture(scope="module")
def for_cpu(exported, tmp_path_factory):
    @functools.cache
    def convert_once(family, weights="auto"):
        model, source, _ = exported(family)
        folder = tmp_path_factory.mktemp(family)
        return model, folder, moe_fuse.convert(source, folder, for_="cpu", weights=weights)

    return convert_once


@torch.no_grad()
def pytorch_logits(model, ids):
    return model(torch.tensor(ids[None])).logits[0].numpy()


def errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_pytorchs(for_cpu, family, kernels):
    model, folder, report = for_cpu(family)
    assert ("written in place" in report["for_cpu"][1]) == (family != "deepseek_v3")
    ours, expected = moe_fuse.load(folder, threads=1, kernels=kernels), pytorch_logits(model, IDS[:40])
    assert interface.chained_path(folder / "model.onnx").is_file()
    parts = [ours.feed(IDS[:30], all_logits=True), ours.feed(IDS[30:31]), ours.feed(IDS[31:40])]
    assert errors(np.concatenate(parts), expected[[*range(31), 39]]).max() < 1e-5


def test_the_head_sees_only_the_tokens_that_are_asked_for(for_cpu):
    _, folder, _ = for_cpu("deepseek_v3")
    graph = caches.CopiedCache(moe_fuse.session(folder / "model.onnx", threads=1), batch=1)
    assert [len(graph.extend(IDS[:7], 0, all_logits)) for all_logits in (True, False)] == [7, 1]


def test_a_growing_cache_gives_back_what_has_left_the_window(for_cpu, monkeypatch):
    monkeypatch.setattr(caches, "_FIRST_ROOM", 16)
    monkeypatch.setattr(caches.InPlaceCache, "step", 64)
    model, folder, _ = for_cpu("gpt_oss")
    ours, expected = moe_fuse.load(folder, threads=1), pytorch_logits(model, IDS)
    assert np.median(errors(ours.feed(IDS, all_logits=True), expected)[-50:]) < 1e-5
    windowed, full = (ours._decoder._cache._buffers[f"input.cache.layers.{n}.keys"][1] for n in (0, 1))
    assert not windowed[0, 0, :512].any()
    assert full[0, 0, :600].all()
    # Going back behind the window starts again.
    assert ours._decoder.rewind(IDS[:590].tolist()) == 589
    assert ours._decoder.rewind(IDS[:300].tolist()) == 0
    assert errors(ours.feed(IDS[:300]), expected[299]).max() < 1e-5


def test_transformers_runs_a_padded_batch(for_cpu):
    model, folder, _ = for_cpu("gpt_oss")
    assert_same_generation(generation.load(folder), model, **PADDED_BATCH)


@pytest.mark.parametrize("weights", [None, "auto", "int8"])
def test_onnxruntime_genai_generates(exported, for_cpu, weights):
    genai = pytest.importorskip("onnxruntime_genai")
    _, folder, _ = for_cpu("gpt_oss", weights) if weights else exported("gpt_oss")
    assert json.loads((folder / "genai_config.json").read_text())["search"]["past_present_share_buffer"] == bool(
        weights
    )
    engine = genai.Model(str(folder))
    options = genai.GeneratorParams(engine)
    options.set_search_options(max_length=15)
    generator = genai.Generator(engine, options)
    generator.append_tokens([4, 9, 11])
    while not generator.is_done():
        generator.generate_next_token()
    ours = moe_fuse.load(folder, threads=1)
    list(ours.generate("w4 w9 w11", 12, raw=True))
    assert list(generator.get_sequence(0))[3:] == ours.answer.tokens


def test_export_chooses_and_calibrates(run_command, tmp_path):
    model = save_checkpoint(tmp_path / "in", "qwen3_moe", tie_word_embeddings=True, max_position_embeddings=16)
    save_tokenizer(tmp_path / "in")
    status, output, _ = run_command(
        "export", tmp_path / "in", "-o", tmp_path / "out", "--for", "cpu", "--weights", "int4"
    )
    assert status == 0
    assert "--compute int8 --dense int8 --calibrate self" in output
    assert "Stored 5 other matrices as int8" in output
    assert "Calibrated: each expert saw" in output
    cache_types = {v.type.tensor_type.elem_type for v in onnx.load(tmp_path / "out" / "model.onnx").graph.input[3:5]}
    assert cache_types == {onnx.TensorProto.FLOAT16}
    logits = moe_fuse.load(tmp_path / "out").feed(IDS[:16], all_logits=True)
    assert 1e-3 < np.median(errors(logits, pytorch_logits(model, IDS[:16]))) < 0.15


@pytest.mark.parametrize(("content", "reason"), [(b"", "has 0 tokens"), (b"w1 w2", "has 2 tokens"), (b"\xff", "UTF-8")])
def test_bad_calibration_text_writes_nothing(exported, tmp_path, content, reason):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(moe_fuse.MoeFuseError, match=reason):
        moe_fuse.convert(exported("mixtral")[1], tmp_path / "out", weights="int4", calibrate=tmp_path / "text")
    assert not (tmp_path / "out").exists()


def test_calibration_text_reaches_every_block(exported, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{token}" for token in IDS), "utf-8-sig")
    report = moe_fuse.convert(
        exported("mixtral")[1], tmp_path / "out", for_="cpu", weights="int4", calibrate=tmp_path / "text"
    )
    assert [sum(block["calibration_tokens"]) for block in report["blocks"]] == [2 * 512, 2 * 512]


def test_a_static_export_is_refused(exported, tmp_path):
    with pytest.raises(moe_fuse.MoeFuseError, match="without --context"):
        moe_fuse.convert(exported("gpt_oss", StaticShape(context=24, batch=2, tokens=4))[1], tmp_path, for_="cpu")


def upstream(index, name, kind):
    """The nearest node of that kind."""
    pending = [name]
    while (node := index.producers.get(pending.pop(0))) is None or node.op_type != kind:
        pending += node.input if node else []
    return node


def constant(index, value):
    index.graph.initializer.append(numpy_helper.from_array(np.asarray(value), "edited"))
    return "edited"


def repeat_heads_in_turn(index, softmax):
    index.readers["output.cache.layers.0.keys"][0].input[1] = constant(index, [1])


def soften_the_mask(index, softmax):
    index.producers[index.producers[softmax.input[0]].input[1]].input[1] = constant(index, np.float32(-20))


def normalise_over_tokens(index, softmax):
    softmax.attribute[0].i = 2


def fill_blind_tokens_with_ones(index, softmax):
    index.readers[index.readers[softmax.output[0]][0].output[0]][0].input[1] = constant(index, np.float32(1))


def put_new_keys_first(index, softmax):
    index.producers["output.cache.layers.0.keys"].input.reverse()


def cap_the_scores(index, softmax):
    total = index.producers[softmax.input[0]]
    index.graph.node.append(helper.make_node("Tanh", [total.input[0]], ["capped"]))
    total.input[0] = "capped"


def return_the_weights(index, softmax):
    index.graph.output.add(name=softmax.output[0])


@pytest.mark.parametrize(
    "change",
    [
        repeat_heads_in_turn,
        soften_the_mask,
        normalise_over_tokens,
        fill_blind_tokens_with_ones,
        put_new_keys_first,
        cap_the_scores,
        return_the_weights,
    ],
)
def test_other_attention_is_left_whole(exported, change):
    source = open_model(exported("mixtral")[1] / "model.onnx")
    index = Index(source.proto.graph, source.array)
    change(index, next(node for node in index.graph.node if node.op_type == "Softmax"))
    before = source.proto.SerializeToString()
    with pytest.raises(Unproven):
        cache.put_cache_in_place(source.proto, source.array)
    assert source.proto.SerializeToString() == before


def test_another_rotation_stays_ahead_of_the_operator(exported):
    source = open_model(exported("qwen3_moe")[1] / "model.onnx")
    upstream(Index(source.proto.graph, source.array), "output.cache.layers.0.keys", "Neg").op_type = "Abs"
    rewrite_for_cpu(source, lossy=False)  # which checks the logits
    assert {"Abs", "CachedAttention"} <= {node.op_type for node in source.proto.graph.node}
    assert interface.IN_PLACE in {entry.key for entry in source.proto.metadata_props}


def test_the_check_stops_a_faulty_rewrite(exported, tmp_path, monkeypatch):
    def with_a_shorter_window(scale, window, operator=cache.CachedAttention):
        return operator(scale, max(window - 1, 0))

    monkeypatch.setattr(cache, "CachedAttention", with_a_shorter_window)
    with pytest.raises(moe_fuse.CheckError, match="changed the logits"):
        moe_fuse.convert(exported("gpt_oss")[1], tmp_path / "out", for_="cpu")
    assert not (tmp_path / "out").exists()
