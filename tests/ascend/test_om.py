"""`diff --backend om`, with a stand-in for pyACL."""

import numpy as np
import pytest

from tests.ascend.helpers import SOC, normal
from tests.corpus import EXPORTS

ORIGINAL = EXPORTS["hand_gather_swiglu"].path


@pytest.fixture
def compare(command, calls, fused_block, tmp_path, request):
    def run(*shape_options, inputs=None):
        assert command("ascend", fused_block, "-o", tmp_path / "out", "--soc", SOC, *shape_options).status == 0
        request.getfixturevalue("npu")
        options = []
        if inputs is not None:
            np.savez(tmp_path / "inputs.npz", x=inputs)
            options = ["--inputs", tmp_path / "inputs.npz"]
        return command("diff", ORIGINAL, tmp_path / "out/model.om", "--backend", "om", *options)

    return run


@pytest.mark.release
@pytest.mark.parametrize(
    "options", [["--input-shape", "x:1,-1,32", "--dynamic-dims", "5;64"], ["--input-shape", "x:3,20~64,32"]]
)
def test_runs_at_a_shape_that_the_om_takes(compare, options):
    outcome = compare(*options)
    assert outcome.status == 0, outcome.err


def test_a_wrong_answer_fails(compare, monkeypatch):
    monkeypatch.setenv("NPU_BREAKS", "MoeFuseCombine")
    outcome = compare("--input-shape", "x:2,7,32")
    assert outcome.status == 1 and "pyACL" in outcome.out


def test_inputs_of_another_shape_are_refused(compare):
    outcome = compare("--input-shape", "x:1,-1,32", "--dynamic-dims", "5;64", inputs=normal(1, 6, 32))
    assert outcome.status == 2 and "rules out x:1,6,32" in outcome.err


@pytest.mark.release
def test_a_missing_device_is_named(compare, monkeypatch):
    monkeypatch.setenv("NPU_COUNT", "0")
    outcome = compare()
    assert outcome.status == 2 and "cannot open NPU 0" in outcome.err
