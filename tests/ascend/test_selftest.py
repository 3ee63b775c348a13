"""selftest.py, on a stand-in for pyACL that computes on the emulator."""

import ast
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.ascend.operators import KERNELS
from moe_fuse.ascend.toolchain import answers, folder
from moe_fuse.ascend.toolchain.preflight import find_problems
from moe_fuse.graph import edit, facts
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import MoEDispatch
from tests.ascend.helpers import SOC, vocabulary_parts


@pytest.fixture(scope="module")
def every_kernel(fused_block, tmp_path_factory):
    """A block behind a mean, with one more output from a dispatch of its ids."""
    model = onnx.load(fused_block)
    builder = Builder(facts.opset_of(model), "extra/")
    for node in model.graph.node:
        node.input[:] = ["centred" if name == "x" else name for name in node.input]
    builder.node("Sub", ["x", builder.op("ReduceMean", "x", [-1])], ["centred"])
    router = next(node for node in model.graph.node if node.op_type == "MoERouter")
    dispatch = MoEDispatch(facts.attributes_of(router)["experts"])
    order, *_ = bodies.call(builder, dispatch, ids=(router.output[1], np.dtype(np.int32)))
    model.graph.output.append(onnx.helper.make_tensor_value_info(order, onnx.TensorProto.INT32, [None]))
    model.graph.node.extend(builder.nodes)
    edit.prune(model.graph)
    bodies.attach(model, builder.functions.values())
    onnx.save(model, path := tmp_path_factory.mktemp("kernels") / "model.onnx")
    return path


@pytest.fixture
def converted(command, calls, every_kernel, tmp_path):
    def convert(*options):
        assert command("ascend", every_kernel, "-o", tmp_path / "out", "--soc", SOC, *options).status == 0
        return tmp_path / "out"

    return convert


def failures(outcome):
    return [line.split()[1].partition("(")[0] for line in outcome.out.splitlines() if line.startswith("FAILED")]


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        (["--input-shape", "x:2,7,32", "--dtype", "bf16"], 1),
        (["--input-shape", "x:1,-1,32", "--dynamic-dims", "64;1;5", "--dtype", "fp16", "--weights", "int4"], 2),
        (["--input-shape", "x:3,20~64,32"], 1),
    ],
)
def test_a_sound_device_passes_whole_and_in_parts(converted, on_npu, options, runs):
    output = converted(*options)
    outcome = on_npu(output / "selftest.py", "--all")
    assert outcome.status == 0 and outcome.out.count("ok      the model") == runs, outcome.out
    used = set(KERNELS) - {"MoeFuseGroupedMatmul" if "--weights" in options else "MoeFuseNarrowMatmul"}
    report = (output / "selftest-report.txt").read_text()
    assert all(f"ok      {kind}(" in report for kind in (*used, "ReduceMean")) and SOC in report


def test_a_fault_in_each_kernel_and_in_a_standard_form_is_named(converted, on_npu, monkeypatch):
    output = converted("--input-shape", "x:1,9,32")
    timed = on_npu(output / "selftest.py", "--time").out
    assert "tiny models" not in timed and "ms a run" in timed
    for kind in (*KERNELS, "ReduceMean"):
        if kind in ("MoeFuseNarrowMatmul", "MoeFuseActivation"):  # in the order of KERNELS
            converted("--input-shape", "x:1,9,32", *["--weights", "int8"] * (kind == "MoeFuseNarrowMatmul"))
        monkeypatch.setenv("NPU_BREAKS", kind)
        outcome = on_npu(output / "selftest.py")
        assert outcome.status == 1 and set(failures(outcome)) == {"the", kind}, outcome.out
        assert f"at fault: {kind}(" in (output / "selftest-report.txt").read_text()


def test_a_kernel_that_stops_the_device_or_atc_is_named_alone(converted, on_npu, monkeypatch):
    output = converted()
    monkeypatch.setenv("NPU_STOPS_AT", "MoeFuseGather")
    monkeypatch.setenv("ATC_FAILS_AT", "MoeFuseCombine")
    monkeypatch.setenv("ATC_FAILS_WITH", "E40021: Failed to compile Op")
    outcome = on_npu(output / "selftest.py")
    assert failures(outcome) == ["the", "MoeFuseGather", "MoeFuseCombine"]
    assert "mdl.execute failed with code 507015" in outcome.out
    assert "E40021" in (output / "selftest-report.txt").read_text()


def test_without_answers_the_parts_are_tested_and_the_users_report_stays(converted, on_npu, monkeypatch):
    output = converted("--no-check")
    (output / "selftest-report.txt").write_text("mine")
    monkeypatch.setenv("NPU_BREAKS", "MoeFuseRouter")
    outcome = on_npu(output / "selftest.py")
    assert failures(outcome) == ["MoeFuseRouter"] and "selftest-report-1.txt" in outcome.out
    assert (output / "selftest-report.txt").read_text() == "mine"
    monkeypatch.setenv("NPU_COUNT", "0")
    assert [on_npu(output / "selftest.py", *flags).status for flags in ([], ["--if-device"])] == [2, 0]


@pytest.mark.release
def test_the_command_runs_it_when_there_is_a_device(command, npu, fused_block, tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_BREAKS", "MoeFuseCombine")
    outcome = command("ascend", fused_block, "-o", tmp_path, "--soc", SOC)
    assert outcome.status == 1 and "at fault: MoeFuseCombine(" in outcome.err and "FAILED  the model" in outcome.out
    monkeypatch.delenv("NPU_BREAKS")
    printed = subprocess.run(["bash", tmp_path / "convert.sh"], capture_output=True, text=True, check=True).stdout
    assert printed.endswith(f"The self-test passed.\n{tmp_path / 'model.om'}\n")


def test_every_form_has_a_tiny_model_that_is_itself_in_the_vocabulary():
    for dtype in (FLOAT32, FLOAT16, BFLOAT16):
        for part in vocabulary_parts(dtype):
            model, example = answers.solved(part)
            assert find_problems(model) == [], part.title
            assert all(np.isfinite(answer).all() and answer.size for answer in example.answers.values()), part.title


def test_large_tensors_are_stored_in_part(tmp_path):
    feed = answers.compressible(np.random.default_rng(0).standard_normal((2048, 2048), np.float32))
    logits = np.random.default_rng(1).standard_normal((64, 1 << 17), np.float32)
    answers.write(tmp_path, [answers.Example({"x": feed}, {"y": logits}, 1e-4, False)], [], [], [])
    (case,) = json.loads((tmp_path / "selftest/plan.json").read_text())["model"]
    with np.load(path := tmp_path / f"selftest/{case['file']}.npz") as stored:
        assert (stored["input_0"] == feed).all() and (stored["answer_0"] == logits[stored["rows_0"]]).all()
    assert path.stat().st_size < (feed.nbytes + logits.nbytes) / 10


def test_the_hosts_files_need_only_numpy_and_python_3_8(tmp_path):
    folder.write_generator(tmp_path)
    needs = {
        folder.HOST / folder.RUNNER: {"numpy"},
        folder.HOST / folder.SELFTEST: {"numpy", "npu"},
        tmp_path / folder.GENERATOR: {"numpy", "tokenizers"},
    }
    for path, packages in needs.items():
        tree = ast.parse(path.read_text(), feature_version=(3, 8))
        imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == packages
