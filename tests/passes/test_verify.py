"""The numbers veto a reading that is wrong, however it came about."""

from dataclasses import replace

import numpy as np
import pytest

from moe_fuse.passes import read
from moe_fuse.passes.weights import mapped
from tests.corpus import EXPORTS
from tests.passes.running import fuse, statuses


def _with_layers(block, change):
    return replace(block, experts=tuple(tuple(map(change, expert)) for expert in block.experts))


def _last_expert_slightly_off(block):
    *others, (first, *rest) = block.experts
    off = replace(first, matrix=mapped(np.multiply, block.dtype, first.matrix, np.array(1.001, block.dtype)))
    return replace(block, experts=(*others, (off, *rest)))


def _without_clamps(block):
    return _with_layers(block, lambda layer: replace(layer, op=replace(layer.op, gate_max=np.inf)))


def _not_renormalised(block):
    return replace(block, router=replace(block.router, op=replace(block.router.op, normalize=0)))


@pytest.mark.parametrize("name", ["gptoss_gather_dynamo", "gptoss_sorted_hf", "gptoss_contrib_moe"])
@pytest.mark.parametrize("fault", [_last_expert_slightly_off, _without_clamps, _not_renormalised])
def test_a_misread_block_is_declined(name, fault, tmp_path, monkeypatch):
    honest = read.Reader.read
    monkeypatch.setattr(read.Reader, "read", lambda *arguments: fault(honest(*arguments)))
    report, fused = fuse(EXPORTS[name].path, tmp_path)
    assert (statuses(report), fused) == (["declined"], None)
    assert "differs from the original" in report["blocks"][0]["reason"]
    assert not any(tmp_path.iterdir())


def test_lossy_weights_do_not_hide_a_misreading(tmp_path, monkeypatch):
    honest = read.Reader.read
    monkeypatch.setattr(read.Reader, "read", lambda *arguments: _last_expert_slightly_off(honest(*arguments)))
    report, _ = fuse(EXPORTS["gptoss_gather_dynamo"].path, tmp_path, weights="int4")
    assert "differs from the original" in report["blocks"][0]["reason"]


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"weights": "fp16"}, 1e-4, 2e-3),
        ({"weights": "bf16"}, 1e-3, 2e-2),
        ({"weights": "int8", "compute": "int8"}, 2e-3, 4e-2),
        ({"weights": "int4"}, 5e-2, 0.6),
    ],
)
def test_a_lossy_run_reports_the_error_of_each_block(options, least, most, tmp_path):
    report, _ = fuse(EXPORTS["mixtral_gather_dynamo"].path, tmp_path, **options)
    assert [block["lossy"] and least < block["error"] < most for block in report["blocks"]] == [True, True]
