"""`ascend` and convert.sh remove or replace only what they wrote."""

import hashlib
import shutil
import subprocess

import pytest

from moe_fuse.ascend.toolchain import unrecorded
from moe_fuse.files.folders import RECORD
from tests.ascend.helpers import SOC


@pytest.fixture
def convert(command, calls, fused_block, tmp_path):
    def run(*options, model=fused_block, soc=SOC):
        return command("ascend", model, "-o", tmp_path / "out", "--soc", soc, "--no-check", *options)

    return run


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: all((folder / name).read_text() == "mine" for name in names)


def test_added_files_outlast_a_rebuild_and_a_stale_om_does_not(convert, tmp_path):
    output = tmp_path / "out"
    assert convert().status == 0
    added = ("ops/op_kernel/mine.cpp", "model_v1_best.om", "opp/vendors/moe_fuse/mine", "selftest/mine.npz")
    survive = plant(output, *added)
    assert convert("--emit-only", "--dtype", "fp16").status == 0 and not (output / "model.om").exists()
    assert convert(soc="Ascend910B1").status == 0 and survive()


@pytest.mark.parametrize("name", ["convert.sh", "selftest.py", "ops/operators.json", "model.om", "atc.log", "opp/x"])
def test_a_file_in_the_way_is_named_and_kept(convert, tmp_path, name):
    survives = plant(tmp_path / "out", name)
    outcome = convert()
    assert outcome.status == 2 and "was not written by moe-fuse" in outcome.err and survives()


def test_an_om_that_the_user_replaced_is_theirs(convert, tmp_path):
    assert convert().status == 0
    survives = plant(tmp_path / "out", "model.om")
    assert convert("--emit-only").status == 0
    assert subprocess.run(["bash", tmp_path / "out/convert.sh"], capture_output=True).returncode == 2 and survives()


def test_the_input_is_never_replaced(convert, fused_block, tmp_path):
    (tmp_path / "out").mkdir()
    model = shutil.copy(fused_block, tmp_path / "out/model.atc.onnx")
    assert "would overwrite the input" in convert(model=model).err


def test_a_link_that_leads_to_itself_is_an_error(convert, tmp_path):
    (tmp_path / "out").symlink_to("out")
    assert convert().status == 2


def test_a_folder_of_the_first_release_is_recognised(convert, tmp_path, monkeypatch):
    output = tmp_path / "out"
    assert convert().status == 0
    for path in (output / RECORD, output / "selftest.py", output / "npu.py", *output.glob("selftest/*")):
        path.unlink()
    assert convert("--emit-only", "--dtype", "fp16").status == 2

    def digest(content):
        return hashlib.sha256(content).hexdigest()[:8]

    sources = [digest(path.read_bytes()) for path in output.glob("ops/**/*.*")]
    monkeypatch.setattr(unrecorded, "_OPERATOR_FILES", " ".join(sources))
    monkeypatch.setattr(unrecorded, "_SCRIPT", digest((output / "convert.sh").read_bytes().partition(b"\nfail() {")[2]))
    survives = plant(output, "ops/mine.cpp")
    assert convert("--dtype", "fp16").status == 0 and survives()
    assert len(list(output.glob("model.atc.weights.*"))) == 1
