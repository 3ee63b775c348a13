"""The command under refusals, signals and a full disk. tests/files tries every cause and every moment."""

import shutil
import signal
import subprocess
import sys
import time

import onnx
import pytest
from onnx import TensorProto, helper

import moe_fuse
from benchmarks.scale_models import Sizes, write_gather_model
from moe_fuse.cli import main
from moe_fuse.files import open_model
from tests.files.samples import DATA, edit, listing, set_entry
from tests.files.test_reader import FOREIGN


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def with_graph(change):
    def damage(path):
        model = onnx.load(path, load_external_data=False)
        change(model.graph)
        path.write_bytes(model.SerializeToString())

    return damage


def add_cycle(graph):
    graph.node.extend([helper.make_node("Neg", ["a"], ["b"]), helper.make_node("Neg", ["b"], ["a"])])
    graph.output.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, None))


def add_huge_constant(graph):
    graph.initializer.append(helper.make_tensor("huge_shape", TensorProto.INT64, [2], [10**6, 10**6]))
    graph.node.append(helper.make_node("ConstantOfShape", ["huge_shape"], ["huge"]))
    graph.output.append(helper.make_tensor_value_info("huge", TensorProto.FLOAT, None))


REFUSALS = {
    "does not exist": lambda path: path.unlink(),
    "cut short or damaged": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    **{cause: lambda path, content=content: path.write_bytes(content) for cause, content in FOREIGN.items()},
    "is missing": lambda path: path.with_name(DATA).unlink(),
    "it has 3 bytes": lambda path: path.with_name(DATA).write_bytes(b"abc"),
    "absolute": lambda path: edit(path, lambda tensor: set_entry(tensor, "location", path.with_name(DATA))),
    "outside": lambda path: edit(path, lambda tensor: set_entry(tensor, "location", f"../{DATA}")),
    "its shape": lambda path: edit(path, lambda tensor: tensor.dims.append(2)),
    "cycle": with_graph(add_cycle),
    "which nothing defines": with_graph(lambda graph: graph.initializer.pop()),
    "limit": with_graph(add_huge_constant),
}


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert (caught.value.code, out, err.count("\n")) == (2, "", 1)
    return err


@pytest.mark.parametrize("command", ["fuse", "inspect", "ascend"])
@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_is_one_line_and_status_2(source, capsys, cause, command):
    REFUSALS[cause](source)
    before = contents(source.parent)
    options = ["-o", source.with_name("out"), "--soc", "Ascend910B3", "--emit-only"] if command == "ascend" else []
    assert cause in refusal(capsys, command, source, *options).replace(str(source.parent), "")
    assert contents(source.parent) == before


@pytest.mark.parametrize("option", ["-o", "--report"])
@pytest.mark.parametrize("name", ["model.onnx", DATA])
def test_nothing_may_overwrite_the_input(source, capsys, option, name):
    before = contents(source.parent)
    assert "choose another" in refusal(capsys, source, option, source.with_name(name))
    assert contents(source.parent) == before


@pytest.fixture
def large_source(tmp_path):
    """Large enough for its output to have a data file."""
    path = tmp_path / "source" / "model.onnx"
    path.parent.mkdir()
    write_gather_model(path, Sizes(experts=8, k=2, hidden=256, width=256), layers=6, filled=range(8))
    return path


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_stopped_run_loses_nothing_and_a_rerun_succeeds(large_source, tmp_path, signal_number, status):
    output = tmp_path / "out" / "fused.onnx"
    moe_fuse.fuse(large_source, output, portable=True)
    source_before, earlier = contents(large_source.parent), contents(output.parent)

    command = [sys.executable, "-m", "moe_fuse", large_source, "-o", output]
    # A shell's background job ignores SIGINT, and so would its children.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        partial = output.with_name(".fused.onnx.data.partial")
        while process.poll() is None and not (partial.exists() and partial.stat().st_size):
            time.sleep(0.001)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]

    assert process.returncode == status
    assert contents(large_source.parent) == source_before
    left = contents(output.parent)
    assert left == earlier if signal_number == signal.SIGINT else left.items() > earlier.items()
    assert moe_fuse.fuse(large_source, output)["output"]
    assert listing(output.parent) == [path.name for path in open_model(output).files]


def with_own_mounts(folder, script, *arguments):
    """Runs a shell script in which $0 is Python."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    command = [*unshare, "sh", "-c", script, sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


FROM_A_READ_ONLY_DISK = """
mount --bind -o ro source source
"$0" -m moe_fuse source || "$0" -m moe_fuse source -o fused.onnx
"""


def test_a_read_only_source_needs_only_another_output(source, tmp_path):
    result = with_own_mounts(tmp_path, FROM_A_READ_ONLY_DISK)
    assert result.stderr.endswith("Read-only file system; choose another output with -o\n")
    assert "Fused 2 of 2" in result.stdout


ON_A_SMALL_DISK = """
mount -t tmpfs -o size=$1 tmpfs disk && cp earlier/* disk
"$0" -m moe_fuse source -o disk/fused.onnx
status=$?
cp -r disk after
exit $status
"""


@pytest.mark.parametrize("free_bytes", [0, 10 << 20])
def test_a_full_disk_keeps_the_earlier_output(large_source, tmp_path, free_bytes):
    size = moe_fuse.fuse(large_source, tmp_path / "earlier" / "fused.onnx")["after"]["bytes"]
    (tmp_path / "disk").mkdir()

    result = with_own_mounts(tmp_path, ON_A_SMALL_DISK, str(size + free_bytes))

    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert "No space left on device" in result.stderr
    assert contents(tmp_path / "after") == contents(tmp_path / "earlier")
