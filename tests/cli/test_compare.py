import json
from pathlib import Path

from tests.compare.samples import Pair, with_changed_expert

PAIR = Pair("model.onnx", "model.fused.onnx")


def test_diff_passes_and_prints_one_json_document(run):
    run("model.onnx")
    status, out, err = run("diff", *PAIR, "--inputs", "inputs.npz", "--json", "--html", "pages/report.html")
    assert (status, err) == (0, "")
    assert json.loads(out)["tokens"] == 96
    assert "<h1>PASS</h1>" in Path("pages/report.html").read_text(encoding="utf-8")


def test_a_failed_diff_is_exit_1_and_says_where_and_what_next(run):
    with_changed_expert(PAIR, Path(), layer=2, expert=7)
    status, out, _ = run("diff", *PAIR, "--html", "report.html")
    assert status == 1
    assert "FAIL: Block 2 departs first, at node layers.2.moe/MatMul" in out
    assert "went to expert 7" in out
    assert "--backend portable" in out.splitlines()[-1]
    assert "<h1>FAIL</h1>" in Path("report.html").read_text(encoding="utf-8")
    assert run("bench", *PAIR).status == 1
    assert run("bench", *PAIR, "--tolerance", 0.1, "--tokens", 1, "--seconds", 0).status == 0


def test_a_lossy_model_that_fails_is_told_its_choices(run):
    run("model.onnx", "--weights", "int4")
    status, out, _ = run("diff", *PAIR, "--tolerance", 1e-3)
    assert status == 1
    assert "wider --weights" in out.splitlines()[-1]


def test_bench_prints_a_row_for_each_token_count(run):
    run("model.onnx")
    status, out, _ = run("bench", *PAIR, "--tokens", "1,7", "--seconds", 0)
    assert status == 0
    assert [line.split()[0] for line in out.splitlines() if line.count(" ms") == 3] == ["1", "7"]
    assert json.loads(run("bench", *PAIR, "--tokens", 3, "--seconds", 0, "--json").out)["timings"][0]["tokens"] == 3


def test_the_demo_fuses_compares_and_times(run):
    status, out, err = run("demo", "--keep", "kept")
    assert (status, err) == (0, "")
    assert out.index("Fused 4 of 4") < out.index("PASS") < out.index("speed-up")
    assert Path("kept/demo.fused.onnx").is_file()
