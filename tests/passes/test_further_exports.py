"""Exports of other families, spellings and optimisers than the corpus's."""

import onnx
import onnx_graphsurgeon
import onnxruntime as ort
import onnxslim
import pytest

from moe_fuse.checking.inputs import InputMaker
from tests.corpus import FURTHER_EXPORTS, for_exports
from tests.passes.running import EXACT, TOLERANCES, assert_agree, fuse, statuses

STATUSES = {"fuse": "fused", "fuse-experts": "experts-fused"}
# What the report must say of each export that is not fused whole.
REASONS = {
    "longcat_flash_v527_batched_mm_hf": "changed after the choice",
    "mixtral_loop_ts_dynamic_int8": "DynamicQuantizeLinear is not understood",
    "nemotron_h_v527_eager_ts": "frozen while tracing",
    "own_near_capacity_ts": "capacity",
    "own_near_cumulative_capacity_ts": "the router stays as it is: CumSum",
    "own_near_expert_choice_ts": "ranks tokens against each other",
    "own_near_last_expert_wins_ts": "overwrites",
    "own_near_merged_weights_ts": "understood",
    "own_near_widths_ts": "unlike expert 0",
    "own_threshold_mask_ts": "--ties lower",
}


@for_exports(lambda export: export.name not in REASONS, among=FURTHER_EXPORTS)
def test_fuses_and_agrees(export, tmp_path):
    report, fused = fuse(export.path, tmp_path)
    assert statuses(report) == [STATUSES.get(export.expect, "fused")] * export.blocks
    onnx.checker.check_model(report["output"])
    feeds = [export.inputs(), *(InputMaker(fused).make(1, seed) for seed in range(4))]
    assert_agree(export.path, fused, feeds, TOLERANCES.get(export.dtype, EXACT))


@for_exports(lambda export: export.name in REASONS, among=FURTHER_EXPORTS)
def test_a_near_miss_is_declined_or_kept_exactly(export, tmp_path):
    report, fused = fuse(export.path, tmp_path)
    assert len(report["blocks"]) == export.blocks
    assert all(REASONS[export.name] in block["reason"] for block in report["blocks"]), report["blocks"]
    if fused:
        assert_agree(export.path, fused, [export.inputs()])


def test_a_threshold_is_a_top_k_once_the_user_accepts_our_ties(tmp_path):
    export = FURTHER_EXPORTS["own_threshold_mask_ts"]
    report, fused = fuse(export.path, tmp_path, ties="lower")
    assert statuses(report) == ["fused"]
    assert_agree(export.path, fused, [export.inputs()])


def _onnxslim(model, folder):
    return onnxslim.slim(model)


def _onnxruntime(model, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    options.log_severity_level = 4
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def _graphsurgeon(model, folder):
    if any(attribute.name == "value_float" for node in model.graph.node for attribute in node.attribute):
        pytest.skip("onnx-graphsurgeon turns this model's scalars into float64, which breaks it")
    graph = onnx_graphsurgeon.import_onnx(model).fold_constants().cleanup().toposort()
    return onnx_graphsurgeon.export_onnx(graph, ir_version=model.ir_version)


@pytest.mark.parametrize("optimiser", [pytest.param(_onnxslim, marks=pytest.mark.release), _onnxruntime, _graphsurgeon])
@for_exports(lambda export: export.expect == "fuse")
def test_an_optimised_corpus_file_still_fuses(export, optimiser, tmp_path):
    optimised = optimiser(onnx.load(export.path), tmp_path)
    report, fused = fuse(optimised, tmp_path)
    assert statuses(report) == ["fused"] * export.blocks, report["blocks"]
    assert_agree(optimised, fused, [export.inputs()], TOLERANCES.get(export.dtype, EXACT))
