"""`moe-fuse export`: its options, its refusals, and what it leaves behind. Static shapes trace quickest."""

import json
import re

import onnx
import onnx_ir
import pytest
from safetensors.torch import load_file, save_file

from moe_fuse.files import staged_folder
from moe_fuse.models.export import pipeline
from tests.export.checkpoints import save_checkpoint
from tests.export.families import tiny_config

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
    def write_and_trace(*arguments, trace=pipeline.trace_outline, **options):
        (out / "config.json").write_text("mine")
        return trace(*arguments, **options)

    monkeypatch.setattr(pipeline, "trace_outline", write_and_trace)
    assert_refused(run_export(checkpoint, "-o", out, *STATIC), "not written by moe-fuse")
    assert (names(out), (out / "config.json").read_text()) == (["config.json"], "mine")


@pytest.mark.parametrize("weights", ["auto", "int4"])
def test_a_faulty_trace_is_not_published(run_export, checkpoint, out, monkeypatch, weights):
    def attach_wrong_experts(exported, *options, attach=pipeline.attach_weights):
        attach(exported, *options)
        down = exported.program.graph.initializers["model.layers.0.mlp.experts.down_proj"]
        down.const_value = onnx_ir.tensor(down.const_value.numpy() * 1.05)

    monkeypatch.setattr(pipeline, "attach_weights", attach_wrong_experts)
    status, _, errors = run_export(checkpoint, "-o", out, "--weights", weights, *STATIC)
    assert status == 1
    assert re.search(r"layers.0.output is \S+ from PyTorch's", errors)
    assert names(out) == ["unfused"]


def test_an_interrupted_export_leaves_nothing(run_export, checkpoint, out, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "trace_outline", interrupt)
    assert run_export(checkpoint, "-o", out)[0] == 130
    assert not out.exists()


@pytest.mark.parametrize(
    ("family", "reason"),
    [("llama", "without experts"), ("switch_transformers", "has an encoder"), ("dbrx", "branches on the values")],
)
def test_unsupported_models_are_refused_before_their_weights_are_read(run_export, tmp_path, out, family, reason):
    tiny_config(family).save_pretrained(tmp_path / family)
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
