"""A model fuses alike however its files and its graph are arranged."""

import functools
import hashlib
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import moe_fuse
from moe_fuse.files import open_model, runnable
from tests.corpus import EXPORTS, for_exports
from tests.files.samples import DATA, save_external

one_of_each_form = for_exports(
    lambda export: export.name in ("qwen2moe_loop_ts", "qwen2moe_gather_hf", "gptoss_sorted_hf", "hand_dense_einsum")
)


def outcome(source, output, inputs):
    """What must not vary: each block's status, the fused operators, and the model's results."""
    report = moe_fuse.fuse(source, output)
    assert report["output"], report
    fused = open_model(report["output"]).proto
    operators = sorted((node.op_type, node.overload) for node in fused.graph.node if node.domain == "moe_fuse")
    results = moe_fuse.session(runnable(fused).SerializeToString(), threads=1).run(None, inputs)
    return [block["status"] for block in report["blocks"]], operators, results[0]


@functools.cache
def clean_outcome(export):
    with tempfile.TemporaryDirectory() as folder:
        return outcome(export.path, Path(folder, "fused.onnx"), export.inputs())


def assert_like_clean(export, source, output=None):
    statuses, operators, result = outcome(source, output, export.inputs())
    _, clean_operators, clean_result = clean_outcome(export)
    assert statuses == ["fused"] * export.blocks
    assert operators == clean_operators
    np.testing.assert_allclose(result, clean_result, atol=1e-6 * np.abs(clean_result).max())


def one_data_file(model, folder):
    return save_external(model, folder / "model.onnx")


def one_file_per_tensor(model, folder):
    return save_external(model, folder / "model.onnx", all_tensors_to_one_file=False)


def data_in_a_subfolder(model, folder):
    (folder / "weights").mkdir()
    return save_external(model, folder / "model.onnx", location="weights/all.bin")


def hugging_face_cache(model, folder):
    path = save_external(model, folder / "snapshots" / "0123abcd" / "onnx" / "model.onnx")
    (folder / "blobs").mkdir()
    for file in (path, path.with_name(DATA)):
        blob = file.rename(folder / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        file.symlink_to(os.path.relpath(blob, file.parent))
    return path


def chinese_names_and_spaces(model, folder):
    return save_external(model, folder / "我的 模型" / "混合 专家.onnx", location="权重 数据.bin")


def the_folder_itself(model, folder):
    return one_data_file(model, folder).parent


def a_relative_path(model, folder):
    return os.path.relpath(one_data_file(model, folder))


LAYOUTS = [
    one_data_file,
    one_file_per_tensor,
    data_in_a_subfolder,
    hugging_face_cache,
    chinese_names_and_spaces,
    the_folder_itself,
    a_relative_path,
]


@pytest.mark.parametrize("layout", LAYOUTS)
@for_exports(lambda export: export.name in ("qwen2moe_loop_ts", "qwen2moe_gather_hf"))
def test_file_layouts(tmp_path, export, layout):
    source = layout(onnx.load(export.path), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert_like_clean(export, source)
    assert all(path.read_bytes() == content for path, content in before.items())
    (written,) = {path for path in tmp_path.rglob("*") if path.is_file()} - before.keys()
    assert written.samefile(open_model(source).path.with_suffix(".fused.onnx"))


def test_the_source_folder_is_never_written(source, tmp_path):
    """Root may write to a read-only folder, so its time of modification is checked too."""
    source.parent.chmod(0o555)
    os.utime(source.parent, (0, 0))
    assert_like_clean(EXPORTS["mixtral_gather_dynamo"], source, tmp_path / "fused.onnx")
    assert source.parent.stat().st_mtime == 0


def nameless_nodes(model):
    for node in model.graph.node:
        node.name = ""


def duplicate_node_names(model):
    for number, node in enumerate(model.graph.node):
        node.name = "same" if number % 5 else "same#2"


def unsorted_nodes(model):
    nodes = random.Random(0).sample(list(model.graph.node), len(model.graph.node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def no_shapes(model):
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")


def weights_in_constant_nodes(model):
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    del model.graph.initializer[:]


def initializers_as_inputs_of_ir_3(model):
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def an_ir_version_from_the_future(model):
    model.ir_version = 99


@pytest.mark.parametrize(
    "change",
    [
        nameless_nodes,
        duplicate_node_names,
        unsorted_nodes,
        no_shapes,
        weights_in_constant_nodes,
        initializers_as_inputs_of_ir_3,
        an_ir_version_from_the_future,
    ],
)
@one_of_each_form
def test_graph_variants(tmp_path, export, change):
    model = onnx.load(export.path)
    change(model)
    assert_like_clean(export, one_data_file(model, tmp_path))


@pytest.mark.parametrize("opset", [onnx.defs.onnx_opset_version(), 99])
def test_an_opset_from_the_future(tmp_path, opset):
    export = EXPORTS["gptoss_sorted_hf"]
    model = onnx.load(export.path)
    next(entry for entry in model.opset_import if not entry.domain).version = opset
    statuses, _, result = outcome(one_data_file(model, tmp_path), tmp_path / "fused.onnx", export.inputs())
    assert statuses == ["fused"]
    np.testing.assert_allclose(result, clean_outcome(export)[2], atol=1e-6 * np.abs(result).max())
    assert helper.make_opsetid("", opset) in onnx.load(tmp_path / "fused.onnx").opset_import


@one_of_each_form
def test_everything_around_the_blocks_survives(tmp_path, export):
    model = onnx.load(export.path)
    graph = model.graph
    model.doc_string, model.producer_name, model.model_version, graph.doc_string = "模型", "someone", 7, "the graph"
    model.metadata_props.add(key="licence", value="MIT")
    graph.metadata_props.add(key="stage", value="export")
    model.opset_import.extend([helper.make_opsetid("local", 1), helper.make_opsetid("vendor", 3)])
    opsets = [entry for entry in model.opset_import if not entry.domain]
    for name in ("Used", "Unused"):
        body = [helper.make_node("Neg", ["a"], ["b"])]
        model.functions.append(helper.make_function("local", name, ["a"], ["b"], body, opsets, doc_string=name))
    added = [
        helper.make_node("Used", [graph.output[0].name], ["negated"], "call", "a call", domain="local"),
        helper.make_node("Mystery", ["negated", "extra"], ["last"], "custom", domain="vendor", setting=1.5),
    ]
    added[1].metadata_props.add(key="line", value="12")
    graph.node.extend(added)
    for values, name in [(graph.input, "unread"), (graph.input, "extra"), (graph.output, "last")]:
        values.insert(0, helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"], doc_string=name))

    report = moe_fuse.fuse(one_data_file(model, tmp_path))

    assert [block["status"] for block in report["blocks"]] == ["fused"] * export.blocks
    fused = onnx.load(report["output"])
    for field in ("doc_string", "producer_name", "producer_version", "model_version"):
        assert getattr(fused, field) == getattr(model, field)
    for field in ("name", "doc_string", "metadata_props", "input", "output"):
        assert getattr(fused.graph, field) == getattr(graph, field)
    for field in ("metadata_props", "opset_import", "functions"):
        assert all(entry in getattr(fused, field) for entry in getattr(model, field))
    assert all(node in fused.graph.node for node in added)
