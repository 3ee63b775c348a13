"""The check that needs CANN and an NPU. docs/ascend.md has the command; all that it prints goes into its report."""

import os
import subprocess

import numpy as np
import pytest

from tests.corpus import EXPORTS

SOC = os.environ.get("MOE_FUSE_NPU")

pytestmark = pytest.mark.skipif(not SOC, reason="MOE_FUSE_NPU names no chip")

# Between them they reach every kernel, element type and kind of shape.
CASES = [
    ("hand_gather_swiglu", None, "static"),
    ("hand_gather_gelu", "fp16", "listed"),
    ("llama4_block_dense_dynamo", "bf16", "ranged"),
    ("deepseekv3_gather_dynamo", None, "static"),
    ("gptoss_gather_dynamo", None, "static"),
    ("phimoe_loop_ts", None, "static"),
]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """One folder for all cases, so that the operators are built once."""
    print(os.environ.get("ASCEND_HOME_PATH"), subprocess.getoutput("npu-smi info"))
    return tmp_path_factory.mktemp("npu")


def shape_options(inputs, kind):
    ((name, array),) = inputs.items()
    batch, tokens, *rest = np.shape(array)
    sizes = [batch, {"static": tokens, "listed": -1, "ranged": "1~512"}[kind], *rest]
    listed = ["--dynamic-dims", f"1;{tokens}"] if kind == "listed" else []
    return ["--input-shape", f"{name}:{','.join(map(str, sizes))}", *listed]


@pytest.mark.parametrize(("name", "dtype", "kind"), CASES)
def test_on_the_npu(name, dtype, kind, command, output):
    export = EXPORTS[name]
    precision = ["--dtype", dtype] if dtype else []
    steps = [
        command("ascend", export.path, "-o", output, "--soc", SOC, *precision, *shape_options(export.inputs(), kind))
    ]
    options = ["--backend", "om", "--inputs", export.inputs_path, *precision]
    for offline_model in output.glob("*.om"):
        steps.append(command("diff", export.path, offline_model, *options))
    for log in output.glob("*.log"):
        print(f"--- {log.name}", log.read_text(errors="replace")[-20_000:], sep="\n")
    print(*(step.out + step.err for step in steps), sep="\n")
    assert [step.status for step in steps] == [0, 0]
