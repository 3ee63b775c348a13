import os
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
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS))
    monkeypatch.delenv("ASCEND_CUSTOM_OPP_PATH", raising=False)
    return folder
