"""Runs an .om on an NPU, through the vendor's runner, ais_bench."""

import copy
import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from moe_fuse.arrays import BFLOAT16, Array
from moe_fuse.ascend import folder, graphs
from moe_fuse.ascend.shapes import Shapes, spell
from moe_fuse.errors import CheckError, MoeFuseError

# The Python that CANN is set up for, which need not be ours.
_RUNNER = ("python3", "-m", "ais_bench")
_PREFERRED_SIZE = 16
_OUTPUT_BYTES = 256 << 20


class OfflineModel:
    """An .om has the inputs and outputs of its source graph, in the same order."""

    name = "an NPU, through ais_bench"

    def __init__(self, path: Path, graph: onnx.GraphProto) -> None:
        if not path.is_file() or path.suffix != ".om":
            raise MoeFuseError(f"{path} is not an .om file; name the one that `moe-fuse ascend` or convert.sh made")
        self._path = path.absolute()
        self._shapes = _compiled_shapes(path)
        self._inputs = [value.name for value in graphs.fed_inputs(graph)]
        self._outputs = [value.name for value in graph.output]
        self._types = {value.name: value.type for value in (*graph.input, *graph.output)}
        if self._shapes.inputs.keys() != set(self._inputs):
            raise MoeFuseError(
                f"{path} has the inputs {list(self._shapes.inputs)}; name the model that it was made from"
            )
        if any(graphs.dtype_of(self._types, name) == BFLOAT16 for name in self._types):
            raise MoeFuseError(
                "ais_bench's .npy files cannot hold bfloat16; convert a float32 export with --dtype bf16"
            )

    def run(self, feeds: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        arrays = {name: np.asarray(feeds[name], graphs.dtype_of(self._types, name)) for name in self._inputs}
        with tempfile.TemporaryDirectory() as scratch:
            files = [f"input{number}.npy" for number in range(len(arrays))]
            for file, array in zip(files, arrays.values(), strict=True):
                np.save(Path(scratch, file), array)
            flags = ["--input", ",".join(files), "--output", ".", "--output_dirname", "results", "--outfmt", "NPY"]
            self._call(["--model", str(self._path), *flags, *self._shape_flags(arrays)], scratch)
            results = [Path(scratch, "results", f"input0_{self._outputs.index(name)}.npy") for name in names]
            if not all(map(Path.is_file, results)):
                raise CheckError(f"ais_bench did not write the model's outputs; read {self._log}")
            return [np.load(result) for result in results]

    @property
    def _log(self) -> Path:
        return self._path.with_name("ais_bench.log")

    def _shape_flags(self, arrays: dict[str, Array]) -> list[str]:
        given = spell({name: list(map(str, array.shape)) for name, array in arrays.items()})
        if not self._shapes.accepts({name: array.shape for name, array in arrays.items()}):
            raise MoeFuseError(
                f"{self._path} was compiled for {' '.join(self._shapes.atc_flags())}, which rules out {given}; "
                "pass --inputs that fit"
            )
        if self._shapes.kind == "ranged":
            return ["--dymShape", given, "--outputSize", ",".join([str(_OUTPUT_BYTES)] * len(self._outputs))]
        return ["--dymDims", given] if self._shapes.kind == "listed" else []

    def _call(self, flags: list[str], scratch: str) -> None:
        search = [*map(str, self._path.parent.glob("opp/vendors/*/")), os.environ.get("ASCEND_CUSTOM_OPP_PATH")]
        environment = os.environ | {"ASCEND_CUSTOM_OPP_PATH": ":".join(filter(None, search))}
        with self._log.open("wb") as log:
            status = subprocess.call([*_RUNNER, *flags], cwd=scratch, env=environment, stdout=log, stderr=log)
        if b"No module named ais_bench" in self._log.read_bytes():
            raise MoeFuseError(
                "the first python3 on PATH has no ais_bench; install it from Huawei's Ascend/tools repository"
            )
        if status:
            raise CheckError(f"ais_bench failed; check the NPU with `npu-smi info`, and read {self._log}")


def pin_shapes(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of `model` whose inputs have sizes that the .om at `path` accepts."""
    pinned, example = copy.deepcopy(model), _compiled_shapes(path).example(_PREFERRED_SIZE)
    for value in pinned.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, example.get(value.name, ()), strict=False):
            if size is not None:
                axis.dim_value = size
    return pinned


def _compiled_shapes(path: Path) -> Shapes:
    summary = path.with_name(folder.SUMMARY)
    try:
        return Shapes(**json.loads(summary.read_bytes())["shapes"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise MoeFuseError(f"cannot read {summary}; keep the .om in the folder that `moe-fuse ascend` wrote") from error
