"""`moe-fuse generate` on an NPU, or on the emulator, from the folder that `moe-fuse ascend` made of an export."""

import json
import os
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.ascend.choices import ChipBackend
from moe_fuse.ascend.emulation.simulation import Simulation
from moe_fuse.ascend.lowering import from_atc
from moe_fuse.ascend.lowering.draft import Constant
from moe_fuse.ascend.toolchain import folder, offline
from moe_fuse.ascend.toolchain.host import npu
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import open_model
from moe_fuse.generating import interface
from moe_fuse.generating.model import LanguageModel
from moe_fuse.generating.settings import Settings, read_json

# Given token ids and the number of tokens before them, returns the last one's logits.
_Extend = Callable[[list[int], int], Array]


def load(converted: str | PathLike[str], backend: ChipBackend) -> LanguageModel:
    root = Path(converted)
    conversion = read_json(root / folder.SUMMARY)
    if "decoding" not in conversion:
        raise MoeFuseError(
            f"{root} holds no language model for Ascend; make one with `moe-fuse ascend EXPORT -o DIR`, with no shapes"
        )
    extend = _OnDevice(root) if backend == "om" else _Emulated(root, conversion)
    return LanguageModel(root, Settings(root), _MovingCache(extend, conversion["decoding"]))


class _MovingCache:
    """It moves up with each call, so it can only go on, or start again."""

    def __init__(self, extend: _Extend, decoding: Mapping[str, Any]) -> None:
        self.step: int = max(decoding["steps"])
        self.limit: int | None = decoding["context"]
        self._extend, self._held = extend, 0

    def reaches_back(self, past: int) -> bool:
        return past == self._held

    def extend(self, ids: Array, past: int, all_logits: bool) -> Array:
        self._held = -1  # if a call fails, its contents are unknown
        pieces = enumerate(ids[:, None]) if all_logits else [(0, ids)]
        logits = np.stack([self._extend(piece.tolist(), past + start) for start, piece in pieces])
        self._held = past + len(ids)
        return logits


class _Emulated:
    def __init__(self, root: Path, conversion: Mapping[str, Any]) -> None:
        self._decoding, self._stages, self._caches = conversion["decoding"], [], {}
        for stage in conversion["stages"]:
            model = open_model(root / stage["folder"] / folder.MODEL)
            weights = {tensor.name: Constant.of(model.array(tensor)) for tensor in model.proto.graph.initializer}
            self._stages.append((Simulation(from_atc(model.proto), weights, conversion["soc"]), stage["outputs"]))
        for name in self._decoding["caches"]:
            self._caches[name] = np.zeros(int(conversion["shapes"]["inputs"][name][0]), np.float32)

    def __call__(self, ids: list[int], past: int) -> Array:
        for feeds in npu.calls_for(self._decoding["steps"], ids, past):
            values = feeds | self._caches
            for simulation, outputs in self._stages:
                values.update(zip(outputs, simulation.run(values, outputs), strict=True))
            self._caches = {name: values[result] for name, result in self._decoding["caches"].items()}
        return np.asarray(values[interface.LOGITS][0, -1])


class _OnDevice:
    """The folder's own runner, in CANN's Python. Its answers have a pipe of their own, since ACL may print."""

    def __init__(self, root: Path) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        answers, theirs = os.pipe()
        self._answers = os.fdopen(answers, "rb")
        try:
            self._process = subprocess.Popen(
                [offline.PYTHON, root.absolute() / folder.GENERATOR, "--serve", str(theirs)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs],
                start_new_session=True,  # Ctrl-C ends an answer, not the model
            )
        except OSError as error:
            raise offline.no_python(error) from error
        finally:
            os.close(theirs)
        self._calls = 0
        weakref.finalize(self, self._process.communicate)

    def __call__(self, ids: list[int], past: int) -> Array:
        self._calls += 1
        assert self._process.stdin is not None
        try:
            os.write(self._process.stdin.fileno(), f"{json.dumps([self._calls, ids, past])}\n".encode())
            # The answer to an interrupted call is still in the pipe.
            while heading := self._answers.readline():
                call, size = json.loads(heading)
                logits = self._answers.read(size)
                if call == self._calls:
                    return np.frombuffer(logits, np.float32)
        except BrokenPipeError:
            pass
        status = self._process.wait()
        self._log.seek(0)
        raise offline.runner_error(status, self._log.read().decode(errors="replace"))
