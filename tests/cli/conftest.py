from typing import NamedTuple

import numpy as np
import pytest

from moe_fuse.cli import main
from moe_fuse.models import demo
from tests.compare.samples import SMALL


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds model.onnx and inputs.npz. What C++ prints is captured too."""
    monkeypatch.chdir(tmp_path)
    demo.save(tmp_path / "model.onnx", SMALL)
    np.savez("inputs.npz", input_ids=np.arange(96).reshape(2, -1))

    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Outcome(stop.value.code, *capfd.readouterr())

    return command
