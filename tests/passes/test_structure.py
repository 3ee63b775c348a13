"""What surrounds a block: other readers, other blocks, subgraphs, and graphs that are unsound."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import moe_fuse
from moe_fuse import MoeFuseError
from moe_fuse.passes import read
from tests.passes.running import assert_agree, fuse, statuses
from tests.passes.sketch import EXPERTS, FEED, HIDDEN, Sketch

EVERY_OUTPUT = slice(None)


def test_logits_ids_and_weights_that_others_read_stay(tmp_path):
    sketch = Sketch()
    y = sketch.block()
    load = sketch.op("ReduceMean", sketch.op("Softmax", sketch.logits), [0])
    model = sketch.model(y, sketch.logits, sketch.ids, sketch.mix, load)
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"]
    assert_agree(model, fused, [FEED], outputs=EVERY_OUTPUT)


def test_results_for_each_slot_keep_the_order_of_an_unsorted_choice(tmp_path):
    sketch = Sketch()
    logits = sketch.op("MatMul", "x", sketch.weights(HIDDEN, EXPERTS))
    _, sketch.ids = sketch.node("TopK", [logits, [3]], ["best", "ids"], sorted=0)
    model = sketch.model(sketch.product(sketch.op("Unsqueeze", "x", [1, 2])))
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["experts-fused"]
    assert_agree(model, fused, [FEED])


def test_a_reader_of_an_inner_shape_does_not_keep_the_experts(tmp_path):
    sketch = Sketch()
    model = sketch.model(sketch.block(), sketch.op("Shape", sketch.hidden))
    _, fused = fuse(model, tmp_path)
    assert "Relu" not in {node.op_type for node in fused.graph.node}
    assert_agree(model, fused, [FEED, {"x": FEED["x"][:1]}], outputs=EVERY_OUTPUT)


def test_a_reader_of_the_experts_hidden_values_declines_the_block(tmp_path):
    sketch = Sketch()
    report, _ = fuse(sketch.model(sketch.block(), sketch.hidden), tmp_path)
    assert "also used elsewhere" in report["blocks"][0]["reason"]


def test_a_weight_that_others_read_stays(tmp_path):
    sketch = Sketch()
    stack = sketch.weights(EXPERTS, HIDDEN, HIDDEN)
    model = sketch.model(sketch.block(stack=stack), sketch.op("MatMul", "x", stack))
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"]
    assert_agree(model, fused, [FEED], outputs=EVERY_OUTPUT)


def _one_odd_block():
    sketch = Sketch()
    first = sketch.block()
    second, hidden = sketch.block(first), sketch.hidden
    return sketch.model(sketch.block(second), hidden)


def test_a_declined_block_does_not_stop_the_others(tmp_path):
    report, fused = fuse(_one_odd_block(), tmp_path)
    assert statuses(report) == ["fused", "declined", "fused"]
    assert report["blocks"][1]["node"].startswith("Relu")
    assert_agree(_one_odd_block(), fused, [FEED])


def test_nor_does_a_fault_in_the_pass(tmp_path, monkeypatch):
    steps = iter([lambda *_: {}["key"], read.describe])
    monkeypatch.setattr(read, "describe", lambda *given: next(steps)(*given))
    sketch = Sketch()
    onnx.save(sketch.model(sketch.block(sketch.block())), tmp_path / "model.onnx")
    report = moe_fuse.fuse(tmp_path / "model.onnx")
    assert statuses(report) == ["declined", "fused"]
    assert "KeyError" in report["blocks"][0]["reason"]


def test_strict_writes_nothing_if_a_block_is_declined(tmp_path):
    report, fused = fuse(_one_odd_block(), tmp_path, strict=True)
    assert (statuses(report), fused) == (["fused", "declined", "fused"], None)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_block_in_a_branch(tmp_path):
    outer, inner, other = Sketch(), Sketch(prefix="then/"), Sketch(prefix="else/")
    branches = {"then_branch": inner.graph(inner.block()), "else_branch": other.graph(other.op("Neg", "x"))}
    for branch in branches.values():
        branch.output[0].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    model = outer.model(outer.op("If", outer.op("Greater", outer.op("ReduceSum", "x", keepdims=0), 0.0), **branches))
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"]
    assert_agree(model, fused, [FEED, {"x": -FEED["x"]}])


def test_a_block_in_a_function_that_is_called_twice(tmp_path):
    outer, inner = Sketch(), Sketch(prefix="inner/")
    model = outer.model(outer.op("Block", outer.op("Block", "x", domain="own"), domain="own"))
    model.functions.append(
        helper.make_function("own", "Block", ["x"], [inner.block()], inner.nodes, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused", "fused"]
    assert "Block" not in {function.name for function in fused.functions}
    assert_agree(model, fused, [FEED])


def _loop(outer, body, count, start, carried):
    """A Loop whose body takes `step` and `state`."""
    kinds = {"step": (TensorProto.INT64, []), "going": (TensorProto.BOOL, []), "state": (TensorProto.FLOAT, None)}
    inputs = [helper.make_tensor_value_info(name, *kind) for name, kind in kinds.items()]
    graph = body.graph(body.op("Identity", "going"), carried, inputs=inputs)
    for output, like in zip(graph.output, inputs[1:], strict=True):
        output.type.CopyFrom(like.type)
    return outer.op("Loop", count, np.array(True), start, body=graph)


def test_a_block_in_a_loop_body(tmp_path):
    outer, body = Sketch(), Sketch(prefix="body/")
    model = outer.model(_loop(outer, body, 3, "x", body.block("state")))
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"]
    assert_agree(model, fused, [FEED])


def test_a_loop_over_the_experts_is_declined_by_name(tmp_path):
    outer, body = Sketch(), Sketch(prefix="body/")
    mix, ids = outer.route("x")
    share = body.op("ReduceSum", body.op("Where", body.op("Equal", ids, "step"), mix, 0.0), [1])
    rows = body.op("MatMul", "x", body.op("Gather", outer.weights(EXPERTS, HIDDEN, HIDDEN), "step"))
    total = body.op("Add", "state", body.op("Mul", rows, share))
    report, _ = fuse(outer.model(_loop(outer, body, EXPERTS, outer.op("Mul", "x", 0.0), total)), tmp_path)
    assert statuses(report) == ["declined"]
    assert "Loop" in report["blocks"][0]["reason"]


def test_weights_that_are_inputs_are_declined(tmp_path):
    sketch = Sketch()
    model = sketch.model(sketch.block(stack="stack"))
    model.graph.input.append(helper.make_tensor_value_info("stack", TensorProto.FLOAT, [EXPERTS, HIDDEN, HIDDEN]))
    report, _ = fuse(model, tmp_path)
    assert "'stack'" in report["blocks"][0]["reason"]


def test_an_old_opset_is_declined(tmp_path):
    sketch = Sketch(opset=10)
    mix, _ = sketch.route("x")
    weighted = sketch.op(
        "Mul", sketch.product(sketch.op("Unsqueeze", "x", axes=[1, 2])), sketch.op("Unsqueeze", mix, axes=[2, 3])
    )
    report, _ = fuse(sketch.model(sketch.op("ReduceSum", weighted, axes=[1, 2], keepdims=0)), tmp_path)
    assert "opset 11 or later" in report["blocks"][0]["reason"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda sketch, y: sketch.nodes[1].input.__setitem__(0, y), "cycle"),
        (lambda sketch, y: sketch.nodes[1].input.__setitem__(0, "nowhere"), "nothing defines"),
        (lambda sketch, y: sketch.nodes.append(onnx.NodeProto(op_type="Neg", input=["x"], output=[y])), "two nodes"),
    ],
)
def test_an_unsound_graph_is_refused(damage, words, tmp_path):
    sketch = Sketch()
    y = sketch.block()
    damage(sketch, y)
    with pytest.raises(MoeFuseError, match=words):
        fuse(sketch.model(y), tmp_path)


def test_a_long_chain_needs_no_recursion(tmp_path):
    sketch, x = Sketch(), "x"
    stack = sketch.weights(EXPERTS, HIDDEN, HIDDEN)
    for _ in range(1500):
        x, stack = sketch.op("Neg", x), sketch.op("Identity", stack)
    report, _ = fuse(sketch.model(sketch.block(x, stack=stack)), tmp_path)
    assert statuses(report) == ["fused"]
