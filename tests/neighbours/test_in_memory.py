"""`fuse_model`, and the options that it shares with `fuse`."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import helper

import moe_fuse
from moe_fuse.models import demo
from tests.compare.samples import SMALL
from tests.files.samples import sample, save_external
from tests.neighbours.nets import UNLIKE, answer, assert_answers_alike, assert_close, fused, net


def test_a_proto_is_left_alone_and_fused_as_its_file_is(tmp_path):
    model = net(*UNLIKE)
    result, report = moe_fuse.fuse_model(model, weights="int8")
    assert model == net(*UNLIKE)
    onnx.save(model, tmp_path / "model.onnx")
    written = moe_fuse.fuse(tmp_path / "model.onnx", weights="int8")
    assert result == onnx.load(written["output"])
    assert (report["blocks"], report["output"]) == (written["blocks"], None)
    assert report["after"]["bytes"] < report["before"]["bytes"] / 3


def test_a_graph_gives_a_graph():
    graph = gs.import_onnx(net(*UNLIKE))
    before = gs.export_onnx(graph)
    result = fused(graph)
    assert gs.export_onnx(graph) == before
    assert_answers_alike(gs.export_onnx(result.cleanup().toposort()), before)


def test_a_model_without_a_block_comes_back_as_a_copy():
    model = sample()
    result, report = moe_fuse.fuse_model(model)
    assert (result == model, result is model, report["blocks"], "after" in report) == (True, False, [], False)


def test_a_second_fusion_reuses_and_adds_bodies():
    first, second = fused(net()), net(*UNLIKE)
    second = onnx.compose.add_prefix(second, "second/")
    both = onnx.compose.merge_models(first, second, [("y", "second/x")])
    result = fused(both)
    assert len(result.functions) == len(fused(net(*UNLIKE)).functions)
    assert_answers_alike(result, both)


def test_what_is_no_model_in_memory_is_refused(tmp_path):
    path = save_external(net(), tmp_path / "model.onnx")
    for model, cause in [(path, "takes a path"), (onnx.load(path, load_external_data=False), "in a data file")]:
        with pytest.raises(moe_fuse.MoeFuseError, match=cause):
            moe_fuse.fuse_model(model)
    with pytest.raises(moe_fuse.MoeFuseError, match="fuse_model takes a model in memory"):
        moe_fuse.fuse(net())


@pytest.mark.parametrize(
    "option", [{"weights": "INT8"}, {"weights": None}, {"compute": "BF16"}, {"ties": "low"}, {"freeze_inputs": "no"}]
)
def test_a_wrong_value_raises(option):
    for function, model in [(moe_fuse.fuse, "absent.onnx"), (moe_fuse.fuse_model, net())]:
        with pytest.raises(moe_fuse.MoeFuseError, match=f"{next(iter(option))} cannot be"):
            function(model, **option)


def test_bfloat16_needs_opset_13():
    assert_answers_alike(fused(net(opset=11)), net())
    with pytest.raises(moe_fuse.MoeFuseError, match="opset 12 has no bfloat16"):
        fused(net(opset=12), compute="bf16")


def test_consents_are_recorded_and_frozen_inputs_go():
    model = net()
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    result, report = moe_fuse.fuse_model(model, ties="lower", freeze_inputs=True)
    assert [value.name for value in result.graph.input] == ["x"]
    for record in (report, json.loads(result.metadata_props[0].value)):
        assert (record["ties"], record["freeze_inputs"]) == ("lower", True)
    assert not {"ties", "freeze_inputs", "notes"} & moe_fuse.fuse_model(net())[1].keys()


def test_growth_is_noted():
    _, report = moe_fuse.fuse_model(net({"width": 8}))
    assert report["notes"][0].startswith("the rewritten weights grew 2.50 times, from 16.4 kB (float32) to 41.0 kB")


def test_the_surgery_example(tmp_path):
    demo.save(tmp_path / "model.onnx", SMALL)
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "surgery.py"))
    script["main"](tmp_path / "model.onnx", tmp_path / "edited.onnx")
    feed = {"input_ids": np.arange(12).reshape(2, -1)}
    edited = onnx.load(tmp_path / "edited.onnx")
    assert sum(node.op_type == "MoECombine" for node in edited.graph.node) == SMALL.layers
    assert_close(answer(edited, feed, kernels=True), answer(tmp_path / "model.onnx", feed)[:, -1])
