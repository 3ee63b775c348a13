import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from moe_fuse.arrays import BFLOAT16, FLOAT32
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import compatibility, open_model, runnable
from moe_fuse.graph import walk
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul
from tests.files.samples import SIZE, X, copy, run, sample
from tests.operators.graphs import model_of, value_info


def rounded_sample(dtype):
    """The sample with weights rounded to bfloat16, and every float of type `dtype`."""
    model = sample()
    for tensor, _ in walk.tensors(model):
        if tensor.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor).astype(BFLOAT16).astype(dtype)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    for graph in walk.graphs(model):
        for value in (*graph.input, *graph.output):
            value.type.tensor_type.elem_type = kind
    model.graph.node[0].input[0] = "cast"
    model.graph.node.insert(0, helper.make_node("Cast", ["x"], ["cast"], to=kind))
    return model


def test_a_model_that_loads_is_only_copied():
    assert runnable(sample()) == sample()


def test_versions_from_the_future_are_lowered():
    model = sample()
    model.ir_version = model.opset_import[0].version = model.functions[0].opset_import[0].version = 99
    np.testing.assert_array_equal(run(runnable(model)), run(sample()))
    assert model.ir_version == model.opset_import[0].version == 99


@pytest.mark.parametrize(
    ("operator", "attributes", "lowered"),
    [
        ("Reshape", {}, True),
        ("Reshape", {"allowzero": 1}, False),  # added in opset 14
        ("Gelu", {}, False),  # added in opset 20
        ("ReduceMean", {"axes": [0]}, False),  # an input since opset 18
    ],
)
def test_an_opset_is_lowered_only_where_the_meaning_holds(monkeypatch, operator, attributes, lowered):
    monkeypatch.setattr(compatibility, "newest_opset", lambda: 13)
    graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"], "culprit", **attributes)], "one", [], [])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
    if lowered:
        assert runnable(model).opset_import[0].version == 13
    else:
        with pytest.raises(MoeFuseError, match=f"'culprit' uses '{operator}' as of opset 20"):
            runnable(model)


@pytest.mark.parametrize("external", [False, True])
def test_bfloat16_is_widened(tmp_path, output, external):
    onnx.save(rounded_sample(BFLOAT16), tmp_path / "model.onnx")
    copy(tmp_path / "model.onnx", output, external)
    output.write_bytes(runnable(open_model(output).proto).SerializeToString())
    np.testing.assert_allclose(run(output), run(rounded_sample(FLOAT32)), atol=1e-2, rtol=1e-5)


def test_the_weights_of_fused_nodes_keep_their_type():
    builder = Builder(18, "")
    weights = np.eye(SIZE, dtype=BFLOAT16)[None]
    offsets = np.array([0, len(X)], np.int32)
    inputs = {"x": ("x", BFLOAT16), "weights": ("w", BFLOAT16), "offsets": ("offsets", offsets.dtype)}
    (y,) = bodies.call(builder, GroupedMatmul(SIZE, SIZE), **inputs)
    ends = ([value_info(name, BFLOAT16, X.shape)] for name in ("x", y))
    model = runnable(model_of(builder, *ends, {"w": weights, "offsets": offsets}))
    assert model.graph.initializer[0].data_type == TensorProto.BFLOAT16
    np.testing.assert_array_equal(run(model), X)


def test_an_old_onnxruntime_is_spared_overloads_and_the_data_folder(monkeypatch, source, tmp_path):
    monkeypatch.setattr(compatibility.ort, "__version__", "1.18.0")
    model = onnx.load(source)
    model.functions[0].overload = next(node for node in model.graph.node if node.domain).overload = "one"
    adapted = runnable(model)
    assert not any(item.overload for item in (*adapted.functions, *adapted.graph.node))
    np.testing.assert_array_equal(run(adapted), run(sample()))

    monkeypatch.chdir(tmp_path)
    stored = onnx.load(source, load_external_data=False)
    compatibility.locate_data(None, stored, source.parent)
    assert stored.graph.initializer[0].external_data[0].value == "source/model.onnx.data"
