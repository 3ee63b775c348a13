"""`convert` among our own storages."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import moe_fuse
from moe_fuse.arrays import BFLOAT16
from moe_fuse.conversion import repacking
from moe_fuse.files import open_model
from moe_fuse.operators.definitions import GroupedMatmul, operator_of
from moe_fuse.report import recorded_blocks
from tests.conversion.blocks import block, in_branch
from tests.install.run_fixtures import FIXTURES
from tests.neighbours.nets import UNLIKE, answer, assert_answers_alike, assert_close, fused, net


def products(model):
    stored = {tensor.name: (tensor.data_type, tensor.dims[:], tensor.raw_data) for tensor in model.graph.initializer}
    nodes = (node for node in model.graph.node if operator_of(node) is GroupedMatmul)
    return [(node.op_type, node.attribute[:], [stored.get(name) for name in node.input]) for node in nodes]


def from_a_bfloat16_checkpoint():
    model = net(*UNLIKE)
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor).astype(BFLOAT16).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ({}, {"weights": "int4"}),
        ({}, {"weights": "mxfp4", "compute": "int8"}),
        ({"weights": "fp8"}, {"weights": "fp8", "compute": "bf16"}),
        ({}, {"portable": True}),
        ({"portable": True}, {}),
        ({"weights": "fp32"}, {"compute": "int8"}),
        ({"compute": "bf16"}, {"weights": "fp16"}),
    ],
)
def test_converting_gives_the_bytes_of_fusing_straight(convert, start, end):
    original = from_a_bfloat16_checkpoint()
    (_, converted), straight = convert(fused(original, **start), **end), fused(original, **end)
    assert products(converted) == products(straight)
    assert len(converted.graph.initializer) == len(straight.graph.initializer)
    assert sorted(f.name for f in converted.functions) == sorted(f.name for f in straight.functions)
    np.testing.assert_array_equal(answer(converted, kernels=True), answer(straight, kernels=True))


def test_diff_knows_what_a_conversion_lost(convert, tmp_path):
    onnx.save(net(*UNLIKE), tmp_path / "model.onnx")
    report, model = convert(fused(net(*UNLIKE)), weights="int8")
    assert [(entry["weights"], entry["lossy"]) for entry in recorded_blocks(model)] == [("int8", True)] * 2
    assert moe_fuse.diff(tmp_path / "model.onnx", report["output"])["passed"]

    report, _ = convert(model, weights="int4")
    assert "rounded already" in report["blocks"][0]["notes"][0]
    report, widened = convert(model, weights="fp32")
    assert report["blocks"][0]["lossy"]
    assert "grew" in report["notes"][0]
    assert_answers_alike(widened, model)


@pytest.mark.parametrize("weights", ["fp8", "mxfp4"])
def test_narrow_floats_go_every_way(convert, weights, tmp_path):
    onnx.save(net(*UNLIKE), tmp_path / "model.onnx")
    report, model = convert(fused(net(*UNLIKE)), weights=weights)
    assert {(entry["weights"], entry["lossy"]) for entry in report["blocks"]} == {(weights, True)}
    assert moe_fuse.diff(tmp_path / "model.onnx", report["output"])["passed"]
    assert products(convert(model)[1]) == products(model)
    for options in ({"weights": "bf16"}, {"to": "plain"}):
        assert_close(answer(convert(model, **options)[1]), answer(model), 1e-5)
    assert f"QMoE has no {weights} weights" in convert(model, to="contrib")[0]["blocks"][0]["reason"]


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_a_released_file_is_brought_up_to_date(convert, path):
    _, model = convert(path)
    assert not any(item.overload for item in (*model.functions, *model.graph.node))
    stored = np.load(path.with_suffix(".npz"))
    assert_close(answer(model, {"x": stored["x"]}, kernels=True), stored["y"], float(stored["tolerance"]))


def test_a_block_in_a_branch_with_other_nodes_in_its_experts(convert):
    model = in_branch(block(between="Softsign", bias=True))
    report, converted = convert(model, weights="int8")
    assert report["after"]["bytes"] < report["before"]["bytes"] / 2
    assert_close(answer(converted), answer(model), 0.03)


def test_the_check_notices_wrong_weights(convert, monkeypatch):
    monkeypatch.setattr(repacking.Storage, "pack", lambda self, m, _, pack=repacking.Storage.pack: pack(self, m[::-1]))
    report, model = convert(block())
    assert model is None
    assert "past the tolerance" in report["blocks"][0]["reason"]


def test_an_export_folder_becomes_a_folder(tmp_path):
    folder, output = tmp_path / "export", tmp_path / "small"
    (folder / "unfused").mkdir(parents=True)
    onnx.save(block(), folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    for name in ("export.json", "tokenizer.json", "unfused/model.onnx"):
        (folder / name).write_text(json.dumps(name))
    for weights in ("int8", "int4"):
        assert moe_fuse.convert(folder, output, weights=weights)["output"] == str(output / "model.onnx")
        (output / "notes.txt").write_text("mine")
    sizes = {path.name: path.stat().st_size for path in output.glob("[!.]*")}
    assert sizes == {
        "export.json": 13,
        "tokenizer.json": 16,
        "notes.txt": 4,
        "model.onnx.data": 0,
        "model.onnx": open_model(output).size,
    }
    with pytest.raises(moe_fuse.MoeFuseError, match="would overwrite the input"):
        moe_fuse.convert(output, output)


@pytest.mark.parametrize(
    "options",
    [{"to": "Plain"}, {"weights": "INT8"}, {"to": "plain", "weights": "int8"}, {"to": "contrib", "portable": True}],
)
def test_wrong_options_raise(convert, options):
    with pytest.raises(moe_fuse.MoeFuseError, match=r"cannot|drop"):
        convert(block(), **options)
