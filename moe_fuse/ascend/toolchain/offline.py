"""Runs an .om on an NPU, with the runner that the self-test uses."""

import json
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from moe_fuse.arrays import BFLOAT16, FLOAT32, Array
from moe_fuse.ascend.toolchain import examples, folder
from moe_fuse.ascend.toolchain.shapes import ANY, Shapes, spell
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.graph import facts

PYTHON = "python3"  # the one that CANN is set up for, which need not be ours
_PREFERRED_TOKENS = 16


class OfflineModel:
    """An .om has the inputs and outputs of its source graph, in the same order. Any stage stands for all."""

    name = "an NPU, through pyACL"

    def __init__(self, path: Path, graph: onnx.GraphProto) -> None:
        if not path.is_file() or path.suffix != ".om":
            raise MoeFuseError(f"{path} is not an .om file; name the one that `moe-fuse ascend` or convert.sh made")
        self._path, self._shapes = path.absolute(), _compiled_shapes(path)
        self._outputs = [value.name for value in graph.output]
        if self._shapes.inputs.keys() != {value.name for value in facts.fed_inputs(graph)}:
            raise MoeFuseError(
                f"{path} has the inputs {list(self._shapes.inputs)}; name the model that it was made from"
            )

    def run(self, feeds: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        arrays = {name: np.asarray(feeds[name]) for name in self._shapes.inputs}
        if not self._shapes.accepts({name: array.shape for name, array in arrays.items()}):
            given = spell({name: list(map(str, array.shape)) for name, array in arrays.items()})
            raise MoeFuseError(
                f"{self._path} was compiled for {' '.join(self._shapes.atc_flags())}, which rules out {given}; "
                "pass --inputs that fit"
            )
        with tempfile.TemporaryDirectory() as scratch:
            inputs, outputs = Path(scratch, "inputs.npz"), Path(scratch, "outputs.npz")
            np.savez(
                inputs, *(array.astype(FLOAT32) if array.dtype == BFLOAT16 else array for array in arrays.values())
            )
            _call_runner(self._path, inputs, outputs)
            with np.load(outputs) as results:
                if len(results) != len(self._outputs):
                    raise MoeFuseError(f"{self._path} has {len(results)} outputs; name the model that it was made from")
                return [results[f"arr_{self._outputs.index(name)}"] for name in names]


def _call_runner(*paths: Path) -> None:
    try:
        done = subprocess.run([PYTHON, folder.HOST / folder.RUNNER, *paths], capture_output=True, errors="replace")
    except OSError as error:
        raise no_python(error) from error
    if done.returncode:
        raise runner_error(done.returncode, done.stderr)


def no_python(error: OSError) -> MoeFuseError:
    return MoeFuseError(f"cannot run {PYTHON}: {error.strerror}; put CANN's Python first on PATH")


def runner_error(status: int, log: str) -> MoeFuseError:
    reason = (log.strip().splitlines() or [f"{PYTHON} ended with status {status}"])[-1]
    if status == MoeFuseError.exit_status:
        return MoeFuseError(reason)
    return CheckError(f"the .om did not run: {reason}; run {folder.SELFTEST} beside it to find the fault")


def pin_shapes(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of `model` whose inputs have sizes that the .om at `path` accepts."""
    shapes = _compiled_shapes(path)
    feed = examples.feed_within(model, shapes, _PREFERRED_TOKENS)
    axes = {name: zip(sizes, feed[name].shape, strict=True) for name, sizes in shapes.inputs.items()}
    free = () if shapes.listed else (ANY,)
    return examples.pinned(
        model, {name: [None if choice in free else size for choice, size in pairs] for name, pairs in axes.items()}
    )


def _compiled_shapes(path: Path) -> Shapes:
    summary = path.with_name(folder.SUMMARY)
    if not summary.exists() and re.fullmatch("stage[0-9]+", path.absolute().parent.name):
        summary = path.absolute().parents[1] / folder.SUMMARY
    try:
        return Shapes(**json.loads(summary.read_bytes())["shapes"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise MoeFuseError(f"cannot read {summary}; keep the .om in the folder that `moe-fuse ascend` wrote") from error
