from pathlib import Path

import pytest

import moe_fuse


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def refusal(run, *arguments):
    """The one line of a command that must stop with exit 2 and change nothing."""
    before = contents()
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert "; " in err, "no advice follows the cause"
    assert contents() == before
    return err


@pytest.mark.parametrize("command", ["{}", "inspect {}", "diff {} model.onnx", "bench model.onnx {}"])
def test_a_bad_file_gets_one_line(run, command):
    Path("empty.onnx").touch()
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:50_000])
    Path("text.onnx").write_text("This is no model.")
    for name in ("missing.onnx", "empty.onnx", "cut.onnx", "text.onnx", "inputs.npz"):
        assert name in refusal(run, *command.format(name).split())


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("model.onnx -o model.onnx", "model.onnx"),
        ("model.onnx --report model.onnx", "names a model"),
        ("model.onnx --report link.json", "names a model"),
        ("model.onnx -o out --report out", "names a model"),
        ("model.onnx --report .", "is a folder"),
        ("model.onnx --report model.onnx/report.json", "cannot be written"),
        ("model.onnx --portable --weights int8", "drop one"),
        ("diff model.onnx model.fused.onnx --html inputs.npz", "names a model"),
        ("diff model.onnx model.fused.onnx --backend om", "not an .om"),
        ("diff model.onnx model.fused.onnx --backend ascend-sim --soc H100", "H100"),
        ("bench model.onnx model.fused.onnx --tokens many", "1,16,128"),
        ("bench model.onnx model.fused.onnx --tokens 0", "1 or more"),
        ("demo --keep .", "not empty"),
        ("demo --keep model.onnx", "model.onnx"),
    ],
)
def test_bad_options_get_one_line(run, command, words):
    run("model.onnx")
    Path("link.json").hardlink_to("model.onnx")
    assert words in refusal(run, *command.split())


def test_bad_usage_points_to_the_help(run):
    for arguments, words in ((["difff", "a", "b"], "'diff'"), (["model.onnx", "--weights", "int3"], "'int4'")):
        status, _, err = run(*arguments)
        assert status == 2
        assert words in err
        assert "-h' for help" in err


def test_ctrl_c_ends_without_a_traceback(run, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(moe_fuse, "fuse", interrupted)
    status, _, err = run("model.onnx")
    assert (status, err.count("\n")) == (130, 1)
