"""A fused model in the hands of other tools."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime as ort
import pytest

import moe_fuse
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoERouter, operator_of, split_name
from tests.conversion.blocks import block, in_branch
from tests.neighbours.nets import (
    FEED,
    HIDDEN,
    UNLIKE,
    answer,
    assert_answers_alike,
    assert_close,
    fused,
    net,
    open_session,
)
from tests.operators.graphs import model_of, value_info


def slim(model, _):
    return pytest.importorskip("onnxslim").slim(model)


def surgeon(model, _):
    return gs.export_onnx(gs.import_onnx(model).fold_constants().cleanup().toposort())


def optimise(model, folder, kernels=True):
    options = moe_fuse.session_options(kernels, threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "optimised.onnx")


@pytest.mark.parametrize("weights", ["auto", "int4"])
@pytest.mark.parametrize("tool", [slim, surgeon, optimise])
def test_a_round_trip_keeps_the_nodes_and_the_answers(tool, weights, tmp_path):
    model = fused(net(*UNLIKE), weights=weights)
    again = tool(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path)
    assert sum(operator_of(node) is not None for node in again.graph.node) == 8
    assert_answers_alike(again, model)


def test_a_model_with_a_branch_survives_graphsurgeon():
    graph = gs.import_onnx(in_branch(block(bias=True))).cleanup().toposort(mode="nodes")
    assert_answers_alike(gs.export_onnx(graph), block(bias=True))


def test_optimising_without_the_kernels_keeps_the_answers(tmp_path):
    assert_answers_alike(optimise(fused(net(*UNLIKE)), tmp_path, kernels=False), net(*UNLIKE))


@pytest.mark.parametrize("tokens", [16, "tokens"])
def test_shapes_are_inferred(tokens):
    model = fused(net(*UNLIKE, tokens=tokens))
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    (output,) = onnx.shape_inference.infer_shapes(model).graph.output
    assert [size.dim_value or size.dim_param for size in output.type.tensor_type.shape.dim] == [tokens, HIDDEN]
    for kernels in (False, True):
        assert open_session(model, kernels).get_outputs()[0].shape == [tokens, HIDDEN]


@pytest.mark.parametrize("shape", [[5, 6], [None, 6], None])
def test_the_kernels_infer_no_size_that_they_do_not_know(shape):
    builder = Builder(18, "")
    results = bodies.call(builder, MoERouter(6, 2), logits=("x", np.dtype(np.float32)))
    outputs = [value_info(builder.op("Shape", name), np.int64, [None]) for name in results]
    session = open_session(model_of(builder, [value_info("x", np.float32, shape)], outputs), kernels=True)
    shapes = session.run(None, {"x": np.ones((5, 6), np.float32)})
    assert [shape.tolist() for shape in shapes] == [[5, 2], [5, 2], [10], [5, 2], [7]]


def test_the_library_knows_as_many_names_as_the_operators_say():
    model = fused(net())
    for node in filter(operator_of, model.graph.node):
        node.op_type = f"{split_name(node.op_type)[0]}_{operator_of(node).names}"
    assert_close(answer(model, kernels=True), answer(net()))


def test_blocks_beyond_the_librarys_names_run_and_are_noted():
    original = net(*({"experts": 3 + number} for number in range(MoERouter.names + 1)))
    model, report = moe_fuse.fuse_model(original)
    assert [note.split(" even")[0] for note in report["notes"]] == [
        "1 MoERouter nodes run their slower function bodies"
    ]
    assert_close(moe_fuse.session(model.SerializeToString(), threads=1).run(None, FEED)[0], answer(original))
    assert len({node.op_type for node in model.graph.node if operator_of(node) is GroupedMatmul}) == 2


def test_options_open_any_number_of_sessions_on_any_providers():
    model, providers = fused(net()).SerializeToString(), [("CPUExecutionProvider", {})]
    for options in (ort.SessionOptions(), moe_fuse.session_options()):
        for _ in range(2):
            session = moe_fuse.session(model, options=options, providers=providers)
            assert_close(session.run(None, FEED)[0], answer(net()))
    with pytest.warns(UserWarning, match="NoSuchProvider"):
        moe_fuse.session(model, providers=["NoSuchProvider", "CPUExecutionProvider"])
