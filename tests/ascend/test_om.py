"""`diff --backend om`, with a stand-in for the vendor's runner."""

import json

import numpy as np
import pytest

from tests.ascend.helpers import SOC, normal
from tests.corpus import EXPORTS

ORIGINAL = EXPORTS["hand_gather_swiglu"].path


@pytest.fixture
def compare(command, calls, fused_block, tmp_path):
    def run(*shape_options, inputs=None):
        assert command("ascend", fused_block, "-o", tmp_path / "out", "--soc", SOC, *shape_options).status == 0
        options = []
        if inputs is not None:
            np.savez(tmp_path / "inputs.npz", x=inputs)
            options = ["--inputs", tmp_path / "inputs.npz"]
        return command("diff", ORIGINAL, tmp_path / "out/model.om", "--backend", "om", *options)

    return run


@pytest.mark.parametrize(
    ("options", "listed", "ranged"),
    [
        (["--input-shape", "x:2,7,32"], None, None),
        (["--input-shape", "x:1,-1,32", "--dynamic-dims", "5;64"], "x:1,5,32", None),
        (["--input-shape", "x:3,20~64,32"], None, "x:3,20,32"),
    ],
)
def test_runs_at_a_shape_that_the_om_takes(compare, calls, tmp_path, options, listed, ranged):
    outcome = compare(*options)
    assert outcome.status == 0, outcome.err
    seen = json.loads((calls / "ais_bench").read_text())
    assert (seen["dymDims"], seen["dymShape"], bool(seen["outputSize"])) == (listed, ranged, bool(ranged))
    assert seen["opp_path"] == str(tmp_path / "out/opp/vendors/moe_fuse")


def test_a_wrong_answer_fails(compare, monkeypatch):
    monkeypatch.setenv("NPU_SCALES_BY", "1.01")
    outcome = compare()
    assert outcome.status == 1 and "ais_bench" in outcome.out


def test_inputs_of_another_shape_are_refused(compare):
    outcome = compare("--input-shape", "x:1,-1,32", "--dynamic-dims", "5;64", inputs=normal(1, 6, 32))
    assert outcome.status == 2 and "rules out x:1,6,32" in outcome.err


def test_the_runners_log_is_kept(compare, monkeypatch, tmp_path):
    monkeypatch.setenv("NPU_IS_BUSY", "1")
    assert "ais_bench.log" in compare().err
    assert "acl open device 0 failed" in (tmp_path / "out/ais_bench.log").read_text()
