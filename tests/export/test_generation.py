"""Exported folders, in transformers' runner, against the checkpoints in PyTorch."""

import runpy
import sys
from pathlib import Path

import onnx
import pytest
import torch
from transformers import AutoTokenizer, DynamicCache
from transformers.exporters import ExportedModel

import moe_fuse
from moe_fuse.models import generation
from moe_fuse.models.export.options import StaticShape
from tests.export.checkpoints import FAMILIES

MOE_BLOCKS = {"mixtral": 2, "qwen3_moe": 1, "deepseek_v3": 1, "gpt_oss": 2}
PADDED_BATCH = {
    "input_ids": torch.tensor([[5, 9, 33, 2, 60], [0, 0, 17, 41, 8]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]),
}


def assert_same_generation(ours, theirs, **inputs):
    options = {"max_new_tokens": 12, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (model.generate(**inputs, **options) for model in (ours, theirs))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_block_is_fused(exported, family):
    _, folder, result = exported(family)
    assert [block["status"] for block in result.report["blocks"]] == ["fused"] * MOE_BLOCKS[family]
    nodes = [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]
    assert nodes.count("MoERouter") == MOE_BLOCKS[family]
    assert 0 < max(result.errors.values()) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_pytorchs(exported, family):
    model, folder, _ = exported(family)
    ours = generation.load(folder)
    assert_same_generation(ours, model, input_ids=torch.tensor([[7]]))
    assert_same_generation(ours, model, **PADDED_BATCH)


def test_beam_search_and_function_bodies(exported):
    model, folder, _ = exported("mixtral")
    assert_same_generation(generation.load(folder, kernels=False), model, num_beams=3, **PADDED_BATCH)


def test_the_folder_opens_in_transformers_runner_alone(exported):
    model, folder, _ = exported("qwen3_moe")
    runner = ExportedModel.from_pretrained(folder, session_options=moe_fuse.session_options())
    cache = DynamicCache()
    with torch.no_grad():
        model(torch.tensor([[3, 4]]), cache=cache, use_cache=True)
        step = {
            "input_ids": torch.tensor([[5]]),
            "attention_mask": torch.ones(1, 3, dtype=torch.int64),
            "position_ids": torch.tensor([[2]]),
            "cache": cache,
        }
        torch.testing.assert_close(runner(**step).logits, model(**step).logits, rtol=0, atol=1e-4)


def test_axes_have_names(exported):
    _, folder, _ = exported("qwen3_moe")
    session = moe_fuse.session(folder / "model.onnx")
    shapes = {value.name: value.shape for value in (*session.get_inputs(), *session.get_outputs())}
    assert shapes["input_ids"] == ["batch", "tokens"]
    assert shapes["input.cache.layers.0.keys"] == ["batch", 2, "past", 8]
    assert shapes["logits"] == ["batch", "tokens", 64]


def test_a_static_export_generates_from_any_prompt(exported):
    model, folder, _ = exported("gpt_oss", StaticShape(context=24, batch=2, tokens=4))
    session = moe_fuse.session(folder / "model.onnx")
    assert all(isinstance(size, int) for value in session.get_inputs() for size in value.shape)
    assert_same_generation(generation.load(folder), model, **PADDED_BATCH)


def test_a_static_export_names_its_limits(exported):
    _, folder, _ = exported("gpt_oss", StaticShape(context=24, batch=2, tokens=4))
    ours = generation.load(folder)
    with pytest.raises(moe_fuse.MoeFuseError, match="larger --context"):
        ours.generate(**PADDED_BATCH, max_new_tokens=30)
    with pytest.raises(moe_fuse.MoeFuseError, match="batches of 2, not 1"):
        ours.generate(torch.tensor([[7]]), max_new_tokens=1)


def test_onnxruntimes_own_attention(exported):
    model, folder, result = exported("qwen3_moe", ort_fusions=True)
    assert [block["status"] for block in result.report["blocks"]] == ["fused"]
    assert "GroupQueryAttention" in [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]
    assert_same_generation(generation.load(folder), model, **{name: rows[1:] for name, rows in PADDED_BATCH.items()})


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(moe_fuse.MoeFuseError, match="moe-fuse export"):
        generation.load(tmp_path)


def test_the_example_prints_pytorchs_answer(exported, monkeypatch, capsys):
    model, folder, _ = exported("mixtral")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = model.generate(torch.tensor([[4, 9]]), max_new_tokens=64)[0, 2:]
    monkeypatch.setattr(sys, "argv", ["generate.py", str(folder), "w4 w9"])
    capsys.readouterr()
    runpy.run_path(Path(__file__).parents[2] / "examples" / "generate.py")
    assert capsys.readouterr().out.split() == tokenizer.decode(expected).split()
