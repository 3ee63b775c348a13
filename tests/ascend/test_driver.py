"""The command and its script, with stand-ins for CANN's tools."""

import json
import shlex
import shutil
import subprocess

import onnx
import pytest

from moe_fuse.ascend.operators import KERNELS
from moe_fuse.ascend.toolchain import examples
from moe_fuse.ascend.toolchain.shapes import choose_shapes
from tests.ascend.helpers import SOC, parse
from tests.corpus import EXPORTS


@pytest.fixture
def convert(command, fused_block, tmp_path):
    def run(*options, model=fused_block, output=tmp_path / "out", soc=SOC):
        return command("ascend", model, "-o", output, "--soc", soc, "--no-check", *options)

    return run


def atc_arguments(calls):
    return (calls / "atc").read_text().split("\0")[:-1]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_builds_installs_and_converts(convert, calls, tmp_path):
    output = tmp_path / "模型 out"
    outcome = convert("--input-shape", "x:1,-1,32", "--dynamic-dims", "1;128", "--", "--log=info", output=output)
    assert outcome.status == 0, outcome.err
    assert f"Wrote {output / 'model.om'}." in outcome.out
    assert atc_arguments(calls) == [
        "--framework=5",
        "--model=model.atc.onnx",
        "--output=model",
        f"--soc_version={SOC}",
        "--input_shape=x:1,-1,32",
        "--dynamic_dims=1;128",
        "--input_format=ND",
        "--precision_mode_v2=origin",
        "--log=info",
    ]
    assert (calls / "opp_path").read_text() == str(output / "opp/vendors/moe_fuse")
    generated = (calls / "msopgen").read_text().splitlines()
    for number, (line, kernel) in enumerate(zip(generated, KERNELS, strict=True)):
        assert f"-f onnx -c ai_core-{SOC} -lan cpp -op {kernel} -m {min(number, 1)} " in line
    assert "The self-test did not run" in outcome.out
    assert "ATC run success" in (output / "atc.log").read_text()


def test_the_operators_are_rebuilt_only_when_they_would_differ(convert, calls):
    builds = []
    for soc in (SOC, SOC, "Ascend910B4"):
        assert convert(soc=soc).status == 0
        builds.append(len((calls / "msopgen").read_text().splitlines()) // len(KERNELS))
    assert builds == [1, 1, 2]


def test_finds_an_om_that_is_named_for_its_host(convert, calls, monkeypatch):
    monkeypatch.setenv("ATC_WRITES", "model_linux_aarch64.om")
    assert "out/model_linux_aarch64.om." in convert("--input-shape", "x:1,1~512,32").out


def test_the_script_finishes_elsewhere_and_names_stay_text(convert, calls, fused_block, tmp_path):
    name = """x'"$(touch ran)`touch ran`\n@SOC@"""
    model = onnx.load(fused_block)
    model.graph.input[0].name = name
    model.graph.node.insert(0, onnx.helper.make_node("Identity", [name], ["x"]))
    onnx.save(model, tmp_path / "named.onnx")
    assert convert("--emit-only", model=tmp_path / "named.onnx").status == 0
    assert not list(calls.iterdir())

    moved = shutil.move(tmp_path / "out", tmp_path / "on the host")
    subprocess.run(["bash", "on the host/convert.sh", "--log=debug"], cwd=tmp_path, check=True)
    assert {f"--input_shape={name}:-1,-1,32", "--log=debug"} <= set(atc_arguments(calls))
    assert (moved / "model.om").exists()
    assert not list(tmp_path.rglob("ran"))


def test_without_cann_everything_is_written_and_the_status_is_2(convert, monkeypatch, tmp_path):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    outcome = convert()
    assert outcome.status == 2
    assert outcome.err.startswith("error: CANN was not found") and outcome.err.count("\n") == 1
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written > {"model.atc.onnx", "ops", "convert.sh", "conversion.json", "selftest.py", "npu.py"}


@pytest.mark.parametrize(
    ("log", "advice"),
    [
        ("E16005: The model has [2] [--domain_version] fields, but only one is allowed.", "one opset import"),
        ("E19010: No parser is registered for Op [a, optype [moe_fuse.ascend::1::MoeFuseRouter]].", "did not load"),
        ("E19010: No parser is registered for Op [a, optype [ai.onnx::17::Split]].", "8.5 or later"),
        ("E19999: Inner Error!\nEZ3003: [PID: 7] No supported Ops kernel and engine are found", "--dtype fp16"),
        ("[PID: 7] Compilation_Error(E40021): Failed to compile Op [a].", "did not compile"),
        ("E10016: Opname [x] specified in [--input_shape] is not found", "check --input-shape"),
        ("E19999: Inner Error!", "E19999: Inner Error!. Run again with --log=debug"),
        ("Segmentation fault", "no error code"),
    ],
)
def test_atcs_errors_become_advice(convert, calls, monkeypatch, tmp_path, log, advice):
    monkeypatch.setenv("ATC_FAILS_WITH", log)
    outcome = convert()
    assert outcome.status == 1
    assert advice in outcome.err and "out/atc.log" in outcome.err and outcome.err.count("\n") == 1
    assert log in (tmp_path / "out/atc.log").read_text()


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("BUILD_EXITS_EARLY", "2", "the operators did not build"),
        ("BUILD_EXITS_EARLY", "0", "made no operator package"),
        ("ATC_WRITES", "something.json", "wrote no .om"),
    ],
)
def test_a_failed_step_leaves_no_earlier_om(convert, calls, monkeypatch, tmp_path, variable, value, complaint):
    assert convert(soc="Ascend910B1").status == 0
    monkeypatch.setenv(variable, value)
    outcome = convert()
    assert outcome.status == 1 and complaint in outcome.err
    assert not list(tmp_path.glob("out/*.om"))


@pytest.mark.parametrize(("soc", "complaint"), [("Ascend910B", "first-generation"), ("Ascend310P3", "no kernels")])
def test_other_chips_are_refused(convert, tmp_path, soc, complaint):
    outcome = convert(soc=soc)
    assert outcome.status == 2 and complaint in outcome.err and SOC in outcome.err
    assert not (tmp_path / "out").exists()


def test_a_rerun_replaces_the_output_and_a_failed_one_keeps_it(convert, tmp_path):
    output = tmp_path / "out"
    assert convert("--emit-only").status == convert("--emit-only", "--dtype", "fp16").status == 0
    assert len(list(output.glob("model.atc.weights.*"))) == 1
    assert json.loads((output / "conversion.json").read_text())["dtype"] == "fp16"
    before = contents(output)
    assert convert("--emit-only", model=EXPORTS["neg_soft_ensemble"].path).status == 3
    assert contents(output) == before


def test_a_converted_model_is_not_converted_again(convert, tmp_path):
    convert("--emit-only")
    outcome = convert(model=tmp_path / "out/model.atc.onnx", output=tmp_path / "again")
    assert outcome.status == 2 and "already" in outcome.err


def test_contrib_attention_is_named_with_advice(convert, tmp_path):
    proto = onnx.load(EXPORTS["gptoss_contrib_qmoe_int4"].path)
    node = next(node for node in proto.graph.node if node.op_type == "GroupQueryAttention")
    node.attribute.append(onnx.helper.make_attribute("smooth_softmax", 1))
    onnx.save(proto, model := tmp_path / "smooth.onnx")
    outcome = convert("--emit-only", model=model)
    assert outcome.status == 1
    assert "node '/model/layers.0/attn/GroupQueryAttention'" in outcome.err and "moe-fuse export" in outcome.err
    assert "since it has the attribute smooth_softmax" in outcome.err
    assert not (tmp_path / "out").exists()
    allowed = convert("--emit-only", "--allow-op", "GroupQueryAttention", model=model)
    assert allowed.status == 0


@pytest.mark.parametrize(
    ("options", "slow"),
    [
        ([], "float32 with unbounded shapes is the slowest"),
        (["--dtype", "bf16"], "Using unbounded shapes"),
        (["--input-shape", "x:2,7,32"], "Using float32 is"),
    ],
)
def test_a_slow_choice_comes_with_the_command_for_a_fast_one(convert, command, tmp_path, options, slow):
    outcome = convert("--emit-only", *options, "--", "--log=info")
    assert slow in outcome.out
    (line,) = (line for line in outcome.out.splitlines() if line.startswith("  moe-fuse ascend"))
    faster = command(*shlex.split(line)[1:])
    assert faster.status == 0 and "For speed" not in faster.out and "--log=info" in line
    summary = json.loads((tmp_path / "out/conversion.json").read_text())
    assert summary["dtype"] == ("bf16" if "bf16" in options else "fp16")
    assert summary["shapes"]["listed"] == ([] if "--input-shape" in options else [[1], [128]])


def test_suggested_shapes_give_a_cache_a_size_that_the_mask_covers():
    model = parse("(int64[B,T] ids, int64[B,S] mask, float[B,2,P,8] past) => (y) { y = Neg(past) }")
    assert examples.suggested_shapes(model, choose_shapes(model.graph.input, None, None), listed=True) == [
        *("--input-shape", "ids:1,-1;mask:1,-1;past:1,2,1024,8", "--dynamic-dims", "1,1025;128,1152")
    ]
    ranged = choose_shapes(model.graph.input, "ids:1,1~8;mask:1,2~64;past:1,2,3~56,8", None)
    feed = examples.feed_within(model, ranged, 16)
    assert [values.shape for values in feed.values()] == [(1, 8), (1, 11), (1, 2, 3, 8)]
