"""The check that needs CANN and an NPU. docs/ascend.md has the command; all that it prints goes into its report."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from moe_fuse.models import demo
from tests.corpus import EXPORTS

SOC = os.environ.get("MOE_FUSE_NPU")

pytestmark = pytest.mark.skipif(not SOC, reason="MOE_FUSE_NPU names no chip")

# Between them they reach every kernel, element type and kind of shape.
CASES = [
    ("hand_gather_swiglu", None, "static"),
    ("hand_gather_gelu", "fp16", "listed"),
    ("llama4_block_dense_dynamo", "bf16", "ranged"),
    ("deepseekv3_gather_dynamo", None, "static"),
    ("qwen3moe_gather_fp16", None, "static"),
    ("gptoss_gather_dynamo", None, "static"),
    ("phimoe_loop_ts", None, "static"),
]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """One folder for all cases, so that the operators are built once."""
    toolkit = os.path.realpath(os.environ["ASCEND_HOME_PATH"])
    print(toolkit, subprocess.getoutput("uname -sm; npu-smi info"), sep="\n")
    return tmp_path_factory.mktemp("npu")


@pytest.fixture(autouse=True)
def cann_python(monkeypatch):
    """CANN's tools run the first python3 on the path, and the tests' own environment lacks their packages."""
    own = Path(sys.executable).parent
    monkeypatch.setenv("PATH", os.pathsep.join(folder for folder in os.get_exec_path() if Path(folder) != own))


def shape_options(inputs, kind):
    ((name, array),) = inputs.items()
    batch, tokens, *rest = np.shape(array)
    sizes = [batch, {"static": tokens, "listed": -1, "ranged": "1~512"}[kind], *rest]
    listed = ["--dynamic-dims", f"1;{tokens}"] if kind == "listed" else []
    return ["--input-shape", f"{name}:{','.join(map(str, sizes))}", *listed]


def convert_and_compare(command, model, output, conversion_options, diff_options):
    steps = [command("ascend", model, "-o", output, "--soc", SOC, *conversion_options)]
    steps += [command("diff", model, om, "--backend", "om", *diff_options) for om in output.glob("*.om")]
    for log in (*output.glob("*.log"), *output.glob("selftest-report*")):
        print(f"--- {log.name}", log.read_text(errors="replace")[-20_000:], sep="\n")
    print(*(step.out + step.err for step in steps), sep="\n")
    assert [step.status for step in steps] == [0, 0]


@pytest.mark.parametrize(("name", "dtype", "kind"), CASES)
def test_small_exports(name, dtype, kind, command, output):
    export = EXPORTS[name]
    precision = ["--dtype", dtype] if dtype else []
    shapes = shape_options(export.inputs(), kind)
    convert_and_compare(command, export.path, output, precision + shapes, [*precision, "--inputs", export.inputs_path])


@pytest.mark.parametrize("tokens", [1, 256])
def test_a_larger_block(tokens, command, output, tmp_path):
    """Here the router's cores meet and a product takes several tiles. The original copies a matrix for each choice."""
    model = tmp_path / "model.onnx"
    demo.save(model, demo.Size(layers=1, experts=4, top_k=2, hidden=512, expert_width=256))
    convert_and_compare(command, model, output, ["--input-shape", f"input_ids:1,{tokens}"], [])
