import json
import shlex
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import moe_fuse
from tests.compare.samples import editing
from tests.corpus import EXPORTS, FURTHER_EXPORTS


def read_report():
    report = json.loads(Path("report.json").read_text())
    assert report["format"] == 1
    for block in report["blocks"]:
        assert {"status", "node", "experts", "top_k"} <= block.keys()
        assert ("reason" in block) == (block["status"] != "fused")
    return report


def statuses():
    return [block["status"] for block in read_report()["blocks"]]


def test_it_fuses_and_leaves_the_input_alone(run):
    before = Path("model.onnx").read_bytes()
    status, out, err = run("model.onnx", "--report", "report.json")
    assert (status, err) == (0, "")
    assert "Fused 3 of 3 MoE blocks" in out
    assert "top 2 of 8" in out
    assert statuses() == ["fused"] * 3
    assert Path("model.fused.onnx").is_file()
    assert Path("model.onnx").read_bytes() == before


def test_the_summary_names_the_data_file_of_each_run(run):
    for _ in range(2):
        out = run("model.onnx", "-o", "out/model.onnx").out
        written = next(line for line in out.splitlines() if line.startswith("Wrote ")).removeprefix("Wrote ")
        assert written.split(" and ") == sorted(map(str, Path("out").glob("model*")))


def test_the_printed_lines_can_be_pasted_whatever_the_file_is_called(run):
    name = Path("model.onnx").rename("-专家's $(model).onnx")
    lines = [line for line in run(f"./{name}").out.splitlines() if line.startswith("    ")]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("    moe-fuse")]
    assert [command[0] for command in commands] == ["diff", "bench", "ascend"]
    assert run(*commands[0]).status == 0

    names = {}
    exec(textwrap.dedent("\n".join(lines[: -len(commands)])), names)
    assert isinstance(names["session"], onnxruntime.InferenceSession)
    feed = dict(np.load("inputs.npz"))
    with_kernels = moe_fuse.session(name.with_suffix(".fused.onnx"))
    np.testing.assert_array_equal(names["session"].run(None, feed), with_kernels.run(None, feed))


def test_a_lossy_run_gives_each_block_its_error(run):
    out = run("model.onnx", "--weights", "int4", "--report", "report.json").out
    rows = [line.split() for line in out.splitlines() if "(lossy)" in line]
    errors = [f"{block['error']:.1e}" for block in read_report()["blocks"]]
    assert [(row[0], row[-1]) for row in rows] == list(zip("012", errors, strict=True))


@pytest.mark.parametrize(
    ("model", "words", "expected"),
    [
        ("model.fused.onnx", "already fused", []),
        (EXPORTS["neg_topk_attention"].path, "No MoE block", []),
        (EXPORTS["broken_deepseekv3_missing_experts"].path, "every block was declined", ["declined"]),
    ],
)
def test_nothing_fused_is_exit_3_with_a_report_and_no_model(run, model, words, expected):
    run("model.onnx")
    status, out, err = run(model, "-o", "out.onnx", "--report", "report.json")
    assert (status, err) == (3, "")
    assert words in out
    assert statuses() == expected
    assert all(block["reason"] in out for block in read_report()["blocks"])
    assert not list(Path().glob("*out.onnx*"))


def test_a_declined_block_stops_only_a_strict_run(run):
    with editing("model.onnx") as model:
        nodes = (node for node in model.graph.node if node.name.startswith("layers.1.moe"))
        hidden = next(node for node in nodes if node.op_type == "Sigmoid").output[0]
        model.graph.output.append(helper.make_tensor_value_info(hidden, TensorProto.FLOAT, None))
    status, _, err = run("model.onnx", "--strict", "--report", "report.json")
    assert status == 1
    assert "without --strict" in err
    assert statuses() == ["fused", "declined", "fused"]
    assert not Path("model.fused.onnx").exists()

    assert "Fused 2 of 3" in run("model.onnx").out
    assert run("diff", "model.onnx", "model.fused.onnx").status == 0


def test_names_are_neither_markup_nor_escape_codes(run):
    with editing(EXPORTS["phimoe_loop_ts"].path, "named.onnx") as model:
        for node in model.graph.node:
            node.name += "[/bold]:smile:\x1b[2J\n"
    assert r"[/bold]:smile:\x1b[2J\n" in run("named.onnx").out


def test_inspect_writes_nothing(run):
    files = set(Path().iterdir())
    status, out, _ = run("inspect", "model.onnx")
    assert status == 0
    assert out.endswith("3 of 3 MoE blocks can be fused. Next: moe-fuse model.onnx\n")
    assert json.loads(run("inspect", "model.onnx", "--json").out) == moe_fuse.inspect("model.onnx")
    assert set(Path().iterdir()) == files


def test_inspect_shows_how_a_fused_model_was_made(run):
    run("model.onnx", "--weights", "int8")
    out = run("inspect", "model.fused.onnx").out
    assert "already fused" in out
    assert out.count("int8 (lossy)") == 3


def test_the_summary_promises_a_stock_onnxruntime_only_where_it_loads(run):
    promise = "runs on a stock onnxruntime"
    assert promise in run("model.onnx", "--weights", "bf16").out
    summary = run(FURTHER_EXPORTS["own_stack_and_weigh_dynamo_bf16"].path, "-o", "bf16.onnx").out
    assert promise not in summary
    assert "CPU provider cannot load it" in summary
