"""`--devices`."""

import json
import sys

import numpy as np
import pytest

import moe_fuse
from moe_fuse.ascend import conversion, limits
from moe_fuse.ascend.lowering import lower
from moe_fuse.ascend.lowering.sizes import types_at
from moe_fuse.ascend.lowering.stages import Layers
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import open_model
from moe_fuse.graph import facts
from moe_fuse.models import demo
from tests.ascend.helpers import SOC, run_stock, worst_token_error
from tests.corpus import EXPORTS


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    demo.save(folder / "model.onnx", demo.Size(layers=5, experts=4, top_k=2, hidden=32, expert_width=64))
    moe_fuse.fuse(folder / "model.onnx", folder / "fused.onnx")
    return folder / "fused.onnx"


def weight_bytes(model):
    return sum(np.prod(tensor.dims) * 4 for tensor in model.graph.initializer)


@pytest.mark.parametrize(
    ("shapes", "kind"),
    [
        pytest.param({"input_shape": "input_ids:1,9"}, "static", marks=pytest.mark.release),
        ({"input_shape": "input_ids:1,-1", "dynamic_dims": "1;9"}, "listed"),
        ({}, "ranged"),
    ],
)
def test_stages_join_by_name_and_each_runs_on_its_own_device(
    layered, shapes, kind, command, on_npu, monkeypatch, tmp_path
):
    options = [word for name, value in shapes.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert command("ascend", layered, "-o", tmp_path, "--soc", SOC, "--devices", 3, *options).status == 0
    values = {"input_ids": np.arange(9)[None]}
    (expected,) = run_stock(layered, values)
    for stage in json.loads((tmp_path / "conversion.json").read_text())["stages"]:
        assert conversion.Shapes(**stage["shapes"]).kind == kind
        feeds = {name: values[name] for name in stage["shapes"]["inputs"]}
        assert conversion.Shapes(**stage["shapes"]).accepts({name: array.shape for name, array in feeds.items()})
        values.update(
            zip(stage["outputs"], run_stock(tmp_path / stage["folder"] / "model.atc.onnx", feeds), strict=True)
        )
    assert worst_token_error(values["logits"], expected) < 1e-5

    assert "cannot open NPU 1" in on_npu(tmp_path / "selftest.py").err
    monkeypatch.setenv("NPU_COUNT", "4")
    assert on_npu(tmp_path / "selftest.py", "--device", 1).status == 0
    assert sys.modules["acl"].loaded_on == [1, 2, 3]


def test_the_cut_is_the_most_even_one(layered):
    layers = Layers(lower(open_model(layered)))
    sizes = [weight_bytes(model) for model in layers.cut(5)]
    best = min(max(sum(sizes[:cut]), sum(sizes[cut:])) for cut in range(1, 5))
    assert max(map(weight_bytes, layers.cut(2))) == pytest.approx(best, rel=0.02)
    with pytest.raises(MoeFuseError, match="takes 1 to 5"):
        layers.cut(6)


def test_a_model_that_does_not_fit_is_told_how_many_devices_would(layered, monkeypatch, tmp_path):
    largest, _ = Layers(lower(open_model(layered))).balance(3)
    monkeypatch.setitem(limits.MEMORY_GIB, SOC, (largest + 1) / 0.9 / 2**30)
    notes = [conversion.emit(layered, tmp_path, soc=SOC, devices=n, checked=False).notes for n in (None, 3)]
    assert [any("--devices 3 would" in note for note in each) for each in notes] == [True, False]
    assert not (tmp_path / "model.atc.onnx").exists()


@pytest.mark.parametrize("name", ["mixtral_loop_ts", "mixtral_gather_dynamo", "qwen3moe_loop_optimum"])
def test_the_shapes_of_real_exports_follow_without_a_run(name, tmp_path):
    moe_fuse.fuse(EXPORTS[name].path, tmp_path / "fused.onnx")
    draft, feeds = lower(open_model(tmp_path / "fused.onnx")), EXPORTS[name].inputs()
    types = types_at(draft, {name: values.shape for name, values in feeds.items()})
    results = [node.output[0] for node in draft.proto.graph.node]
    assert [name for name in results if None in (facts.shape_of(types, name) or ())] == []
    assert (
        tuple(facts.shape_of(types, draft.proto.graph.output[0].name)) == run_stock(EXPORTS[name].path, feeds)[0].shape
    )
