"""How the bodies sit in a model."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from moe_fuse.arrays import FLOAT16, FLOAT32
from moe_fuse.files.compatibility import newest_opset
from moe_fuse.operators import bodies, reference
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch, MoERouter, operator_of
from tests.operators.graphs import model_of, stock_session, value_info

INT32 = np.dtype(np.int32)
ROUTER = MoERouter(experts=6, k=2)
MATMUL = GroupedMatmul(6, 5, k=2, activation="relu")
WEIGHTS = np.random.default_rng(0).standard_normal((6, 5, 6), np.float32)
X = np.random.default_rng(1).standard_normal((7, 6), np.float32)


def add_block(builder, ids=None):
    """A block on `x`, which is its own logits."""
    mix, _, *plan = bodies.call(builder, ROUTER, logits=("x", FLOAT32))
    if ids:
        plan = bodies.call(builder, MoEDispatch(ROUTER.experts), ids=(ids, INT32))
    order, inverse, offsets = ((name, INT32) for name in plan)
    (rows,) = bodies.call(builder, MATMUL, x=("x", FLOAT32), weights=("w", FLOAT32), offsets=offsets, order=order)
    return bodies.call(builder, MoECombine(), rows=(rows, FLOAT32), inverse=inverse, mix=(mix, FLOAT32))[0]


def block_model(builder, output, *inputs):
    inputs = [value_info("x", FLOAT32, ["tokens", 6]), *inputs]
    return model_of(builder, inputs, [value_info(output, FLOAT32, [None, None])], {"w": WEIGHTS})


def expected_output():
    mix, ids = reference.route(ROUTER, X)
    order, inverse, offsets = reference.dispatch(ids, ROUTER.experts)
    return reference.combine(reference.grouped_matmul(MATMUL, X, WEIGHTS, offsets, order), inverse, mix)


@pytest.mark.parametrize("opset", [bodies.OLDEST_OPSET, 18, newest_opset()])
def test_blocks_run_inside_if_branches(opset):
    outer, inner, other = (Builder(opset, prefix) for prefix in ("outer/", "then/", "else/"))
    results = add_block(inner), other.op("Neg", add_block(other))
    then_branch, else_branch = (
        helper.make_graph(builder.nodes, "branch", [], [value_info(result, FLOAT32, [None, None])])
        for builder, result in zip((inner, other), results, strict=True)
    )
    outer.functions = inner.functions | other.functions
    output = outer.op("If", "flag", then_branch=then_branch, else_branch=else_branch)
    model = block_model(outer, output, value_info("flag", bool, []))

    onnx.checker.check_model(model, full_check=True)
    session = stock_session(model)
    for flag, sign in [(True, 1), (False, -1)]:
        (y,) = session.run(None, {"x": X, "flag": np.array(flag)})
        np.testing.assert_allclose(y, sign * expected_output(), atol=1e-6)


def test_shapes_are_inferred_through_a_block():
    builder = Builder(18, "")
    model = onnx.shape_inference.infer_shapes(block_model(builder, add_block(builder)), data_prop=True)
    shapes = [value.type.tensor_type.shape.dim for value in (*model.graph.value_info, *model.graph.output)]
    # mix, ids, order, inverse, offsets, rows, y
    assert [[dim.dim_value for dim in shape] for shape in shapes] == [[0, 2], [0, 2], [0], [0, 2], [7], [0, 5], [0, 5]]
    assert shapes[-1][0] == shapes[0][0]


@pytest.mark.parametrize("bad_id", [-1, ROUTER.experts])
def test_an_id_out_of_range_is_an_error(bad_id):
    builder = Builder(18, "")
    session = stock_session(block_model(builder, add_block(builder, "ids"), value_info("ids", INT32, [None, 2])))
    ids = np.ones((len(X), 2), np.int32)
    session.run(None, {"x": X, "ids": ids})
    ids[3, 1] = bad_id
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"x": X, "ids": ids})


def test_nodes_share_a_body_only_when_attributes_and_types_agree():
    builder = Builder(18, "")
    for op, dtype in [(MoERouter(6, 2), FLOAT32), (MoERouter(6, 2), FLOAT32), (MoERouter(6, 3), FLOAT32)]:
        bodies.call(builder, op, logits=("x", dtype))
    for dtype in (FLOAT32, FLOAT16):
        bodies.call(builder, MoECombine(), rows=("x", dtype), inverse=("inverse", INT32))
    model = model_of(builder, [], [])
    names = ["MoERouter", "MoERouter", "MoERouter_2", "MoECombine", "MoECombine_2"]
    assert [(node.op_type, node.overload) for node in model.graph.node] == [(name, "") for name in names]
    assert [(function.name, function.overload) for function in model.functions] == [(name, "") for name in names[1:]]
    assert list(map(operator_of, model.graph.node)) == 3 * [MoERouter] + 2 * [MoECombine]

    later = Builder(18, "later/")
    for k in (4, 3):
        bodies.call(later, MoERouter(6, k), logits=("x", FLOAT32))
    model.graph.node.extend(later.nodes)
    bodies.attach(model, later.functions.values())
    assert [node.op_type for node in model.graph.node] == [*names, "MoERouter_3", "MoERouter_2"]


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18])
def test_axes_are_spelt_for_the_opset(opset):
    builder = Builder(opset, "")
    halves = builder.node("Split", [builder.op("Unsqueeze", "x", [0])], ["a", "b"], axis=2)
    _, rest = builder.node("Split", [builder.op("Softmax", halves[0]), [1, 2]], ["c", "d"], axis=2)
    mean = builder.op("ReduceMean", builder.op("ReduceMax", rest, axes=[0], keepdims=0), [-1])
    model = block_model(builder, builder.op("ReduceSum", mean, np.array([0])))
    onnx.checker.check_model(model, full_check=True)
    scores = np.exp(X[:, :3]) / np.exp(X[:, :3]).sum(1, keepdims=True)
    np.testing.assert_allclose(stock_session(model).run(None, {"x": X})[0], scores[:, 1:].mean(1).sum(), rtol=1e-5)


def test_a_whole_number_in_a_float_field_is_stored_as_a_float():
    builder = Builder(18, "")
    bodies.call(builder, MoERouter(6, 2, scale=2), logits=("x", FLOAT32))
    assert helper.make_attribute("scale", 2.0) in builder.nodes[0].attribute


def test_attaching_twice_adds_nothing():
    builder = Builder(18, "")
    model = block_model(builder, add_block(builder))
    before = model.SerializeToString()
    bodies.attach(model, builder.functions.values())
    assert model.SerializeToString() == before


@pytest.mark.parametrize(("ir_version", "raised", "inputs"), [(3, 8, ["x"]), (7, 8, ["x", "w"]), (11, 11, ["x", "w"])])
def test_raising_the_ir_version_keeps_the_meaning_of_listed_initializers(ir_version, raised, inputs):
    builder = Builder(13, "")
    model = block_model(builder, add_block(builder), helper.make_tensor_value_info("w", TensorProto.FLOAT, [6, 5, 6]))
    model.ir_version = ir_version
    bodies.attach(model, [])
    assert model.ir_version == raised
    assert [value.name for value in model.graph.input] == inputs
