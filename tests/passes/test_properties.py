"""Both directions: what keeps a block's meaning keeps it fusable, and what changes it is never fused to another."""

import numpy as np
import onnx
import pytest

from moe_fuse import MoeFuseError
from moe_fuse.checking import block
from moe_fuse.checking.subject import Verdict
from tests.corpus import EXPORTS, for_exports
from tests.passes.editing import Editor
from tests.passes.mutations import MUTATIONS
from tests.passes.rewrites import REWRITES
from tests.passes.running import EXACT, TOLERANCES, assert_agree, assert_same_results, fuse, results, statuses

# One of each form, with no attention around it to soak up the mutations.
BARE_BLOCKS = [
    "mixtral_block_loop_dynamo",
    "deepseekv2_block_gather_dynamo",
    "deepseekv2_block_sorted_ts",
    "llama4_block_dense_dynamo",
    "hand_dense_linears",
    "hand_dense_einsum",
    "hand_gather_gelu",
    "hand_gather_swiglu",
]


@for_exports(lambda export: export.expect == "fuse")
def test_rewrites_that_keep_the_meaning_still_fuse(export, tmp_path, seed=0):
    model = onnx.load(export.path)
    editor = Editor(model, export.inputs(), seed)
    for rewrite in REWRITES:
        rewrite(editor)
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"] * export.blocks, report["blocks"]
    assert_agree(export.path, fused, [export.inputs()], TOLERANCES.get(export.dtype, EXACT))


def check_mutation(export, mutation, seed, folder):
    """Returns whether all of the mutant's blocks were fused."""
    model, feed = onnx.load(export.path), export.inputs()
    editor = Editor(model, feed, seed)
    mutation(editor, editor.some(lambda node: node.op_type != "Constant", 1))
    try:
        report, fused = fuse(model, folder)
    except MoeFuseError:
        assert results(model, [feed]) == [None], "only a model that cannot run may be refused"
        return False
    assert all(block["reason"] for block in report["blocks"] if block["status"] != "fused")
    if fused is None:
        return False
    [(name, x)] = feed.items()
    feeds = [{name: value} for value in (x, x * 300, x[:1, :1], np.tile(x[:1, :1], (1, 600, 1)))]
    assert_same_results(model, fused, feeds)
    return statuses(report) == ["fused"] * export.blocks


@pytest.mark.parametrize("name", BARE_BLOCKS)
def test_the_rules_alone_reproduce_a_mutation_or_decline_it(name, tmp_path, monkeypatch):
    monkeypatch.setattr(block, "check", lambda *_: Verdict(0, 0, ()))
    fused = [check_mutation(EXPORTS[name], mutation, seed, tmp_path) for mutation in MUTATIONS for seed in range(2)]
    assert any(fused)
