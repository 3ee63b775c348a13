"""`diff` on real exports: it passes a sound fusion and fails a spoilt one, whatever the form."""

import json

import numpy as np
import pytest

import moe_fuse
from tests.compare.samples import editing, editing_weight, fuse
from tests.corpus import EXPORTS


def is_fusable(export):
    return export.expect == "fuse" or export.form == "contrib" or export.name.startswith("phimoe")


# One of each form and type on every change, and the others for a release.
_USUAL = {(export.form, export.dtype): export for export in EXPORTS.values() if is_fusable(export)}.values()
_EXPORTS = [
    pytest.param(export, id=export.name, marks=[] if export in _USUAL else [pytest.mark.release])
    for export in EXPORTS.values()
    if is_fusable(export)
]


@pytest.mark.parametrize("export", _EXPORTS)
def test_a_sound_fusion_passes_and_five_percent_in_one_expert_fails(export, tmp_path):
    pair = fuse(export.path, tmp_path, portable=True)
    for inputs, backend in ((None, "cpu"), (export.inputs_path, "portable")):
        result = moe_fuse.diff(*pair, inputs=inputs, backend=backend)
        assert result["passed"]
        assert result["notes"] == []
        assert len(result["blocks"]) == export.blocks
        for block in result["blocks"]:
            counts = block["measured"]["tokens_per_expert"]
            assert (len(counts), sum(counts)) == (export.experts, result["tokens"] * export.top_k)
        json.dumps(result, allow_nan=False)

    with editing(pair.fused) as model:
        last_product = [node for node in model.graph.node if node.op_type.startswith("GroupedMatmul")][-1]
        with editing_weight(model, last_product.input[1]) as weights:
            weights[-1] *= np.asarray(1.05, weights.dtype)
    result = moe_fuse.diff(*pair, tokens=256)
    assert not result["passed"]
    assert result["first_departure"] == export.blocks - 1
