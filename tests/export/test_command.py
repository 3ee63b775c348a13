"""`moe-fuse export`: its options, its refusals, and what it leaves behind. Static shapes trace quickest."""

import json
import re

import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig

from moe_fuse.files import staged_folder
from moe_fuse.models.export import pipeline
from moe_fuse.models.export.checkpoint import load_model
from tests.export.checkpoints import save_checkpoint

STAGE = re.compile(r"\[ *\d+ s\] ")
STATIC = ("--context", 8)


@pytest.fixture
def checkpoint(tmp_path):
    save_checkpoint(tmp_path / "checkpoint", "qwen3_moe")
    return tmp_path / "checkpoint"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def names(folder):
    return sorted(entry.name for entry in folder.iterdir() if entry.name != ".moe-fuse.sha256")


def set_quantisation(checkpoint, **settings):
    config = checkpoint / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def assert_refused(result, reason):
    status, output, errors = result
    assert (status, output) == (2, "")
    assert reason in errors
    assert len([line for line in errors.splitlines() if not STAGE.match(line)]) == 1


def test_float16_into_the_working_folder_after_a_killed_run(run_export, checkpoint, out, monkeypatch):
    (out / ".moe-fuse.partial" / "scratch").mkdir(parents=True)
    monkeypatch.chdir(out)
    status, output, errors = run_export(checkpoint, "-o", ".", "--dtype", "fp16", *STATIC)
    assert status == 0
    assert all(map(STAGE.match, errors.splitlines()))
    assert "Tracing" in errors
    assert "Fused 1 of 1" in output
    assert "The fused model agrees with PyTorch" in output
    assert names(out) == ["config.json", "export.json", "generation_config.json", "model.onnx", "model.onnx.data"]
    assert onnx.load("model.onnx").graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_a_lossy_export_reports_its_error(run_export, checkpoint, out):
    status, output, _ = run_export(checkpoint, "-o", out, "--weights", "int4", "--keep-unfused", *STATIC)
    assert status == 0
    exact, lossy = map(float, next(line for line in output.splitlines() if "calls of" in line).split()[-2:])
    assert exact < 1e-5 < 1e-3 < lossy
    assert (out / "unfused" / "export.json").is_file()


def test_a_file_that_appears_meanwhile_is_kept(run_export, checkpoint, out, monkeypatch):
    def write_and_trace(*arguments, trace=pipeline.trace):
        (out / "config.json").write_text("mine")
        return trace(*arguments)

    monkeypatch.setattr(pipeline, "trace", write_and_trace)
    assert_refused(run_export(checkpoint, "-o", out, *STATIC), "not written by moe-fuse")
    assert (names(out), (out / "config.json").read_text()) == (["config.json"], "mine")


@pytest.mark.parametrize("weights", ["auto", "int4"])
def test_a_faulty_trace_is_not_published(run_export, checkpoint, out, monkeypatch, weights):
    def trace_with_wrong_experts(model, *options, trace=pipeline.trace):
        model.model.layers[0].mlp.experts.down_proj.data *= 1.05
        return trace(model, *options)

    monkeypatch.setattr(pipeline, "trace", trace_with_wrong_experts)
    status, _, errors = run_export(checkpoint, "-o", out, "--weights", weights, *STATIC)
    assert status == 1
    assert "from PyTorch's" in errors
    assert names(out) == ["unfused"]


def test_pytorchs_weights_are_freed(run_export, checkpoint, out, monkeypatch):
    storages = []

    def load_and_watch(*arguments):
        model = load_model(*arguments)
        storages.extend(StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters())
        return model

    monkeypatch.setattr(pipeline, "load_model", load_and_watch)
    assert run_export(checkpoint, "-o", out, *STATIC)[0] == 0
    assert {storage.expired() for storage in storages} == {True}


def test_an_interrupted_export_leaves_nothing(run_export, checkpoint, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "trace", interrupt)
    assert run_export(checkpoint, "-o", out)[0] == 130
    assert not out.exists()


@pytest.mark.parametrize(
    ("family", "reason"),
    [("llama", "without experts"), ("switch_transformers", "only decoders"), ("qwen3_next", "more than a KV cache")],
)
def test_unsupported_models_are_refused_before_their_weights_are_read(run_export, tmp_path, out, family, reason):
    AutoConfig.for_model(family, num_hidden_layers=4).save_pretrained(tmp_path / family)
    assert_refused(run_export(tmp_path / family, "-o", out), reason)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--batch", 2], "add --context"),
        (["--context", 4, "--tokens", 4], "larger than --tokens"),
        (["--context", 4, "--ort-fusions"], "drop one"),
        (["--for", "cpu", "--dtype", "fp16"], "drop --context"),
        (["--calibrate", "self"], "add --weights"),
        (["--weights", "fp32", "--compute", "int8"], "cannot multiply"),
    ],
)
def test_contradictory_options_are_refused_first(run_export, tmp_path, out, options, reason):
    assert_refused(run_export(tmp_path / "absent", "-o", out, *options), reason)


def test_damaged_checkpoints_are_refused(run_export, checkpoint, out):
    weights = checkpoint / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(weights).items() if "lm_head" not in name}, weights)
    assert_refused(run_export(checkpoint, "-o", out), "lm_head.weight")
    weights.write_bytes(weights.read_bytes()[:5000])
    assert_refused(run_export(checkpoint, "-o", out), "cannot load the weights")
    set_quantisation(checkpoint, quant_method="gptq", bits=4)
    assert_refused(run_export(checkpoint, "-o", out), "quantised with gptq")
    assert_refused(run_export(checkpoint / "absent", "-o", out), "no folder")


def test_a_used_folder_is_left_alone(run_export, checkpoint, out):
    before = names(checkpoint)
    assert_refused(run_export(checkpoint, "-o", checkpoint), "not an empty folder")
    assert_refused(run_export(checkpoint, "-o", checkpoint / "config.json"), "not a folder")
    assert names(checkpoint) == before
    with staged_folder(out) as staged:
        assert_refused(run_export(checkpoint, "-o", out), "another")
        assert staged.path.is_dir()


def test_fp8_checkpoints_are_widened(checkpoint):
    tensors = load_file(checkpoint / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 8 for size in tensors[name].shape], 0.5)
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors, checkpoint / "model.safetensors")
    set_quantisation(checkpoint, quant_method="fp8", weight_block_size=[8, 8])
    loaded = load_model(str(checkpoint), "fp32").model.layers[0].mlp.experts.down_proj[3]
    torch.testing.assert_close(loaded, tensors["model.layers.0.mlp.experts.3.down_proj.weight"].float() * 0.5)


def test_mxfp4_checkpoints_are_widened(tmp_path):
    save_checkpoint(tmp_path, "gpt_oss")
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if "experts" in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        # Each half of the byte is 1.5, and the scale is 2 ** (126 - 127).
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x33, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 126, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    set_quantisation(tmp_path, quant_method="mxfp4")
    loaded = load_model(str(tmp_path), "fp32").model.layers[0].mlp.experts.gate_up_proj
    torch.testing.assert_close(loaded, torch.full((4, 32, 64), 0.75))
