"""Weights that stay in the checkpoint, and layers that are copied instead of traced."""

import json

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import moe_fuse
from moe_fuse.models.export import recipe
from moe_fuse.models.export.checkpoint import load_model, outline_model
from moe_fuse.models.export.deferred import Deferred
from moe_fuse.models.export.options import StaticShape
from moe_fuse.models.export.pipeline import export
from moe_fuse.models.export.rehearsal import rehearse
from moe_fuse.models.export.respelling import respelled
from moe_fuse.models.export.state import Untraceable
from tests.export.checkpoints import save_checkpoint
from tests.export.test_command import set_quantisation

IDS = np.arange(5, 12)
WIDE = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}  # the experts are then streamed


def assert_pytorchs_logits(folder, model):
    with torch.no_grad():
        expected = model(torch.tensor(IDS[None])).logits[0].numpy()
    np.testing.assert_allclose(moe_fuse.load(folder, threads=1).feed(IDS, all_logits=True), expected, atol=2e-4)


def save_fp8(folder):
    save_checkpoint(folder, "qwen3_moe", **WIDE)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.rand([size // 16 for size in tensors[name].shape]) / 100
        tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors")
    set_quantisation(folder, quant_method="fp8", weight_block_size=[16, 16], dequantize=True)


def save_mxfp4(folder):
    save_checkpoint(folder, "gpt_oss", num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "experts" in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    set_quantisation(folder, quant_method="mxfp4", dequantize=True)


def save_shards(folder):
    model = save_checkpoint(folder / "whole", "mixtral", tie_word_embeddings=True)
    model.bfloat16().save_pretrained(folder, max_shard_size="20KB")


@pytest.mark.parametrize("save", [save_shards, save_fp8, save_mxfp4])
def test_deferred_weights_are_those_that_transformers_loads(tmp_path, save):
    save(tmp_path)
    ours = load_model(str(tmp_path), "fp32").state_dict()
    assert all(isinstance(tensor, Deferred) for tensor in ours.values() if tensor.ndim > 1)
    for name, expected in AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).state_dict().items():
        assert torch.equal(ours[name], expected), name
        assert torch.equal(ours[name][-1], expected[-1]), name


def test_a_weight_cannot_be_changed_unnoticed(tmp_path):
    save_checkpoint(tmp_path, "mixtral")
    with pytest.raises(NotImplementedError, match="in place"):
        load_model(str(tmp_path), "fp32").lm_head.weight.data[0].zero_()


@pytest.mark.parametrize(("save", "storage"), [(save_fp8, "fp8"), (save_mxfp4, "mxfp4")])
def test_quantised_experts_keep_their_codes(tmp_path, save, storage):
    save(tmp_path / "in")
    result = export(tmp_path / "in", tmp_path / "out", static=StaticShape(8), keep_unfused=True)
    assert [(block["weights"], block["lossy"]) for block in result.report["blocks"]] == [(storage, False)]
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.float32)
    assert_pytorchs_logits(tmp_path / "out", model)
    assert_pytorchs_logits(tmp_path / "out" / "unfused", model)
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())
    moe_fuse.convert(tmp_path / "out", tmp_path / "wide.onnx", weights="fp32", portable=True)
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(tmp_path / "wide.onnx").graph.initializer]
    down = np.sort(model.model.layers[0].mlp.experts.down_proj.detach().numpy(), axis=None)
    assert any(np.array_equal(np.sort(values, axis=None), down) for values in stored)


def repeats_of(model):
    model.set_experts_implementation("batched_mm")
    with respelled(model), torch.no_grad():
        repeats = rehearse(model, None, single=False).repeats
    return {layer: repeat.template for layer, repeat in repeats.items()}


@pytest.mark.parametrize(
    ("family", "expected"),
    [("mixtral", {1: 0, 2: 0, 3: 0}), ("gpt_oss", {2: 0, 3: 1}), ("deepseek_v3", {2: 1, 3: 1})],
)
def test_layers_repeat_only_their_own_kind(tmp_path, family, expected):
    save_checkpoint(tmp_path, family, num_hidden_layers=4)
    assert repeats_of(outline_model(str(tmp_path), "fp32")) == expected


def _scale(layers):
    layers[1].self_attn.scaling *= 2


def _share_a_weight(layers):
    layers[1].input_layernorm.weight = layers[3].input_layernorm.weight


def _use_the_index(layers):
    for layer in layers:
        layer.self_attn.o_proj.register_forward_hook(lambda *call, at=layer.self_attn: call[2] * (at.layer_idx % 2))


def _pass_on_a_value(layers):
    seen = []
    layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[2]))
    layers[3].mlp.register_forward_hook(lambda *call: call[2] + seen[-1])


@pytest.mark.parametrize(
    ("change", "expected"),
    [(_scale, {2: 0, 3: 0}), (_share_a_weight, {2: 0}), (_use_the_index, {2: 0, 3: 1}), (_pass_on_a_value, {2: 1})],
)
def test_a_layer_that_differs_is_traced(tmp_path, change, expected):
    save_checkpoint(tmp_path, "mixtral", num_hidden_layers=4)
    model = outline_model(str(tmp_path), "fp32")
    change(model.model.layers)
    assert repeats_of(model) == expected


def test_a_branch_on_sizes_is_refused(tmp_path):
    save_checkpoint(tmp_path, "mixtral")
    model = outline_model(str(tmp_path), "fp32")
    model.model.norm.register_forward_hook(lambda *call: call[2] * (2 if call[2].shape[1] > 100 else 1))
    with pytest.raises(Untraceable, match="only while tokens <= 100"):
        recipe.trace(model)
