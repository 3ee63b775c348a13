import json
from pathlib import Path

import onnx

from tests.conversion.blocks import block


def test_each_outcome_has_its_status(run):
    assert run("convert", "model.onnx", "-o", "new.onnx").status == 3
    onnx.save(block(between="Softsign"), "odd.onnx")
    declined = run("convert", "odd.onnx", "-o", "new.onnx", "--to", "contrib", "--report", "report.json")
    assert declined.status == 3
    assert json.loads(Path("report.json").read_text())["blocks"][0]["reason"] in declined.out
    assert run("convert", "odd.onnx", "-o", "new.onnx", "--to", "contrib", "--strict").status == 1
    assert run("convert", "odd.onnx", "-o", "odd.onnx").status == 2
    assert not Path("new.onnx").exists()

    done = run("convert", "odd.onnx", "-o", "new.onnx", "--to", "plain")
    assert (done.status, "Converted 1 of 1 MoE blocks" in done.out) == (0, True)
