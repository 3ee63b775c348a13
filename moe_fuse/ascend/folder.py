"""Writes the output folder: the model and its weights, the operators' sources, and the script that finishes the job."""

import fcntl
import itertools
import json
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from moe_fuse.ascend import operators
from moe_fuse.ascend.draft import Constant
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import tensors
from moe_fuse.report import Progress

MODEL = "model.atc.onnx"
SCRIPT = "convert.sh"
SUMMARY = "conversion.json"
_WEIGHTS = "model.atc.weights"
_STAGING = ".partial"
_SOURCES = Path(__file__).parents[1] / "ascend_sources"
_OVERLAY = ("op_host", "op_kernel", "framework")


@contextmanager
def staging(folder: Path, protected: Sequence[Path]) -> Iterator[Path]:
    """A hidden folder inside `folder`, removed at the end. Holding it keeps a second run out."""
    replaced = [folder / name for name in (MODEL, "ops", _STAGING)] + _weight_folders(folder)
    if any(file.resolve().is_relative_to(path.resolve()) for file in protected for path in replaced):
        raise MoeFuseError(f"writing to {folder} would overwrite the input or its data; choose another folder with -o")
    if (folder / "ops").exists() and not (folder / "ops" / "operators.json").exists():
        raise MoeFuseError(f"{folder / 'ops'} was not written by moe-fuse; choose another folder with -o")
    hidden, is_new = folder / _STAGING, not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            shutil.rmtree(hidden, ignore_errors=True)  # what a killed run left
            hidden.mkdir()
            try:
                yield hidden
            finally:
                shutil.rmtree(hidden)
                if is_new and not any(folder.iterdir()):
                    folder.rmdir()
    except OSError as error:
        raise MoeFuseError(f"cannot write to {folder}: {error.strerror}; choose another folder with -o") from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise MoeFuseError(f"another run is writing {folder}; wait for it, or choose another folder with -o") from None
    else:
        yield
    finally:
        os.close(handle)


def write_model(hidden: Path, model: onnx.ModelProto, constants: dict[str, Constant], progress: Progress) -> Path:
    """Gives each large tensor a file of its own: some releases of ATC's parser multiply an offset by 4096."""
    candidates = (f"{_WEIGHTS}.{number}" for number in itertools.count())
    weights = next(name for name in candidates if not os.path.lexists(hidden.parent / name))
    (hidden / weights).mkdir()
    large = [tensor for tensor in model.graph.initializer if tensors.is_external(tensor)]
    for number, tensor in enumerate(large):
        _write_tensor(hidden, f"{weights}/{number}.bin", tensor, constants[tensor.name])
        progress("Writing weights", number + 1, len(large))
    (hidden / MODEL).write_bytes(model.SerializeToString())
    return hidden / MODEL


def _write_tensor(hidden: Path, location: str, tensor: TensorProto, constant: Constant) -> None:
    with (hidden / location).open("wb") as file:
        file.writelines(piece.view(np.uint8).data for piece in constant.pieces())
        tensor.external_data.add(key="location", value=location)
        tensor.external_data.add(key="length", value=str(file.tell()))


def write_package(hidden: Path, soc: str, atc_flags: Sequence[str]) -> None:
    """`ops/` is laid over a project that msopgen makes, since its build files differ between CANN releases."""
    for name in _OVERLAY:
        shutil.copytree(_SOURCES / name, hidden / "ops" / name, copy_function=shutil.copyfile)
    (hidden / "ops" / "operators.json").write_text(json.dumps(operators.msopgen_description(), indent=2))
    script = resources.files("moe_fuse.ascend").joinpath(SCRIPT).read_text()
    script = script.replace("@SOC@", shlex.quote(soc)).replace("@OPERATORS@", shlex.join(operators.KERNELS))
    (hidden / SCRIPT).write_text(script.replace("@ATC_FLAGS@", "\n  ".join(map(shlex.quote, atc_flags))))
    (hidden / SCRIPT).chmod(0o755)


def publish(hidden: Path) -> None:
    """The weights take a new name and the model moves last, so an earlier model is whole until it is replaced."""
    folder = hidden.parent
    earlier_weights = _weight_folders(folder)
    for stale in (folder / "model.om", *folder.glob("model_*_*.om")):
        stale.unlink(missing_ok=True)
    if (folder / "ops").exists():
        (folder / "ops").rename(hidden / "earlier-ops")
    for name in (*(path.name for path in _weight_folders(hidden)), "ops", SCRIPT, SUMMARY, MODEL):
        (hidden / name).replace(folder / name)
    for weights in earlier_weights:
        shutil.rmtree(weights)


def _weight_folders(folder: Path) -> list[Path]:
    return [path for path in folder.glob(f"{_WEIGHTS}.*") if path.suffix[1:].isdigit()]
