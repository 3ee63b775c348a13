"""Fused models of each format, which every later release must run."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import moe_fuse
from moe_fuse.operators.definitions import OPERATORS, operator_of
from tests.install.generate_fixtures import WHOLE_MODEL, WHOLE_REPORT, WHOLE_SOURCE
from tests.install.run_fixtures import FIXTURES, FOLDER, LATER_FIXTURES, check_bodies, check_kernels, without_bodies

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "run_fused.c"
ONNXRUNTIME = os.environ.get("ONNXRUNTIME_ROOT")


@pytest.mark.parametrize("path", FIXTURES + LATER_FIXTURES, ids=lambda path: path.stem)
def test_a_stored_block_gives_its_stored_answer(path):
    check_kernels(path, moe_fuse.library_path())
    check_bodies(path)


@pytest.mark.parametrize("backend", ["cpu", "portable", "ascend-sim"])
def test_a_stored_model_agrees_with_its_source(backend):
    result = moe_fuse.diff(WHOLE_SOURCE.path, WHOLE_MODEL, backend=backend)
    assert result["passed"]
    assert [block["report"] for block in result["blocks"]] == json.loads(WHOLE_REPORT.read_text())["blocks"]


def test_a_stored_model_is_known_as_fused():
    assert moe_fuse.inspect(WHOLE_MODEL)["already_fused"]


def test_a_report_has_every_field_of_the_stored_one(tmp_path):
    stored, new = json.loads(WHOLE_REPORT.read_text()), moe_fuse.fuse(WHOLE_SOURCE.path, tmp_path / "fused.onnx")
    assert new["format"] == stored["format"]
    for then, now in [(stored, new), *zip(stored["blocks"], new["blocks"], strict=True)]:
        assert {key: type(now.get(key)) for key in then} == {key: type(value) for key, value in then.items()}


def test_the_stored_models_use_every_operator_and_input():
    nodes = [node for path in FIXTURES + LATER_FIXTURES for node in onnx.load(path).graph.node if node.domain]
    used = {
        (operator_of(node).__name__, position) for node in nodes for position, name in enumerate(node.input) if name
    }
    assert used == {(name, position) for name, op in OPERATORS.items() for position in range(len(op.inputs))}


@pytest.mark.skipif(not ONNXRUNTIME, reason="ONNXRUNTIME_ROOT names no onnxruntime with headers")
def test_the_c_example_runs_the_kernels_without_python(tmp_path):
    header = next(Path(ONNXRUNTIME, "include").rglob("onnxruntime_c_api.h"))
    program, libraries = tmp_path / "run_fused", Path(ONNXRUNTIME, "lib")
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{header.parent}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["cc", EXAMPLE, "-o", program, *flags, "-lonnxruntime"], check=True)
    (tmp_path / "model.onnx").write_bytes(without_bodies(FOLDER / "panels_bf16.onnx"))
    stored = np.load(FOLDER / "panels_bf16.npz")

    printed = subprocess.check_output(
        [program, moe_fuse.library_path(), tmp_path / "model.onnx", *map(str, stored["x"][0])]
    )

    np.testing.assert_allclose(np.array(printed.split(), float), stored["y"][0], atol=1e-5)
