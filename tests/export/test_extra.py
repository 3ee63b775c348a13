"""The base install has no PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[2] / "models" / "corpus" / "mixtral_gather_dynamo.onnx"


def run_without(packages, *words):
    program = f"import sys; sys.modules.update(dict.fromkeys({packages!r})); from moe_fuse.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *map(str, words)], capture_output=True, text=True)


def test_a_missing_extra_is_named(tmp_path):
    result = run_without(["torch", "transformers"], "export", "checkpoint", "-o", tmp_path / "out")
    assert result.returncode == 2
    _, message = result.stderr.splitlines()
    assert "pip install '.[export]'" in message
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("words", [["export", "--help"], [MODEL, "-o", "fused.onnx"]], ids=["help", "fuse"])
def test_the_rest_needs_no_extra(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_without(["torch", "transformers", "onnxscript"], *words)
    assert result.returncode == 0, result.stderr
