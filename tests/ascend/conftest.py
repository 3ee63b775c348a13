import os
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import moe_fuse
from moe_fuse import cli
from tests.corpus import EXPORTS

STAND_INS = Path(__file__).parent / "stand_ins"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs the command line in this process."""

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            cli.main(list(map(str, words)))
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def fused_block(tmp_path_factory):
    """One fused block. Its input is x [batch, sequence, 32]."""
    path = tmp_path_factory.mktemp("block") / "block.fused.onnx"
    moe_fuse.fuse(EXPORTS["hand_gather_swiglu"].path, path)
    return path


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Puts stand-ins for CANN's tools first on the path. They record their calls in the folder that is returned."""
    folder = tmp_path / "calls"
    folder.mkdir()
    monkeypatch.setenv("CALLS", str(folder))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(STAND_INS))
    monkeypatch.setenv("PATH", os.pathsep.join([str(STAND_INS), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", "")
    return folder


@pytest.fixture
def npu(calls, monkeypatch):
    """Gives the programs that are started a device."""
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS / "npu"))


@pytest.fixture
def on_npu(calls, monkeypatch, capsys):
    """Runs a script of the output folder in this process, with a fresh stand-in for pyACL."""

    def run(script, *words):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.syspath_prepend(STAND_INS / "npu")
            patch.syspath_prepend(script.parent)
            patch.setattr(sys, "argv", [str(script), *map(str, words)])
            patch.setattr(sys, "dont_write_bytecode", True)
            sys.modules.pop("acl", None)
            runpy.run_path(str(script), run_name="__main__")
        return Outcome(stop.value.code, *capsys.readouterr())

    yield run
    for name in ("acl", "npu"):
        sys.modules.pop(name, None)
