"""Every export meets its `expect`, and nothing but its blocks changes."""

import onnx
import pytest

import moe_fuse
from moe_fuse.checking.inputs import InputMaker
from tests.corpus import EXPORTS, for_exports
from tests.passes.running import EXACT, TOLERANCES, assert_agree, fuse, statuses

FUSED_OPERATORS = {"MoERouter", "MoEDispatch", "GroupedMatmul", "MoECombine", "GroupedMatmul_2"}


@for_exports(lambda export: export.expect == "fuse" or export.form == "contrib" or "layernorm" in export.name)
def test_fuses_with_its_router_and_agrees(export, tmp_path):
    original = onnx.load(export.path)
    report, fused = fuse(export.path, tmp_path)
    summary = [(block["status"], block["experts"], block["top_k"]) for block in report["blocks"]]
    assert summary == [("fused", export.experts, export.top_k)] * export.blocks
    assert_agree(
        original, fused, [export.inputs(), InputMaker(original).make(1, 0)], TOLERANCES.get(export.dtype, EXACT)
    )

    if export.form != "contrib":  # those fail the checker as they come
        onnx.checker.check_model(report["output"], full_check=True)
    assert fused.graph.input == original.graph.input
    assert fused.graph.output == original.graph.output
    assert fused.opset_import[: len(original.opset_import)] == original.opset_import[:]

    new = [node for node in fused.graph.node if node.name.startswith("moe_fuse.")]
    before = {node.SerializeToString() for node in original.graph.node}
    assert all(node.SerializeToString() in before for node in fused.graph.node if node not in new)
    assert sum(node.op_type == "MoERouter" for node in new) == export.blocks
    assert len(new) <= (32 if "row-wise" in report["blocks"][0]["description"] else 16) * export.blocks

    again = moe_fuse.fuse(report["output"], tmp_path / "again.onnx")
    assert (again["already_fused"], again["blocks"], again["output"]) == (True, [], None)


@for_exports(lambda export: export.expect == "fuse")
def test_the_original_weights_go(export, tmp_path):
    def elements(model):
        literals = [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
        tensors = (onnx.numpy_helper.to_array(tensor) for tensor in [*model.graph.initializer, *literals])
        return sum(tensor.size for tensor in tensors if tensor.dtype.kind == "f")

    _, fused = fuse(export.path, tmp_path, portable=True)
    # Exporters share equal tensors, such as biases, which the fused block stores for each expert.
    assert elements(fused) <= 1.02 * elements(onnx.load(export.path))


@for_exports(lambda export: export.expect == "leave")
def test_a_model_without_moe_is_left(export, tmp_path):
    report, fused = fuse(export.path, tmp_path)
    assert (report["blocks"], fused) == ([], None)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("broken_deepseekv3_missing_experts", ["lacks experts", "of 8", "export again"]),
        ("broken_granitemoe_frozen_split", ["frozen", "export again"]),
        ("near_switch_capacity", ["CumSum", "different tokens"]),
        ("near_odd_activation", ["expert 4 has Tanh", "unlike expert 0"]),
    ],
)
def test_a_declined_block_names_its_node_and_reason(name, words, tmp_path):
    report, fused = fuse(EXPORTS[name].path, tmp_path)
    [block] = report["blocks"]
    assert (block["status"], fused) == ("declined", None)
    assert [word for word in words if word not in block["reason"]] == [], block["reason"]
    assert block["node"] in {node.name for node in onnx.load(EXPORTS[name].path).graph.node}


def test_an_unknown_router_stays_and_its_experts_are_fused(tmp_path):
    export = EXPORTS["phimoe_loop_ts"]
    report, fused = fuse(export.path, tmp_path)
    assert statuses(report) == ["experts-fused"]
    operators = {node.op_type for node in fused.graph.node}
    assert operators & FUSED_OPERATORS == FUSED_OPERATORS - {"MoERouter"}
    assert "NonZero" not in operators
    assert_agree(export.path, fused, [export.inputs(), InputMaker(fused).make(1, 0)])


@pytest.mark.parametrize("name", ["qwen3moe_block_loop_hitlist", "mixtral_block_loop_eager"])
def test_an_original_that_fails_at_some_token_counts_is_reported(name, tmp_path):
    export = EXPORTS[name]
    report, fused = fuse(export.path, tmp_path)
    assert statuses(report) == ["fused"]
    assert "the original fails" in report["blocks"][0]["notes"][0]
    assert_agree(export.path, fused, [export.inputs()])
