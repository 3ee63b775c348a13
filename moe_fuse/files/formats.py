"""Tells what a path holds when it is not an ONNX model, and what to do about it."""

import contextlib
import os
import re
from pathlib import Path

from moe_fuse.errors import MoeFuseError

MAX_MODEL_BYTES = 2**31 - 1  # protobuf's limit; external data does not count
_HEAD_BYTES = 256

_EXPORT = "to get a model, run `moe-fuse export` on the Hugging Face checkpoint's folder or name"
_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
_SIGNATURES = {
    _LFS_POINTER: _LFS_ADVICE,
    rb"GGUF": f"is a GGUF file, not ONNX; {_EXPORT}",
    rb".{4}\x00{4}\{\s*\"": f"is a safetensors file, with weights but no graph; {_EXPORT}",
    rb"PK\x03\x04.*\.pkl|\x80[\x02-\x05]": f"is a PyTorch file, not ONNX; {_EXPORT}, or use torch.onnx.export",
    rb"PK\x03\x04|\x1f\x8b": "is an archive; unpack it and name the .onnx file inside",
    rb".{4}ORTM": "is in onnxruntime's .ort format; name the .onnx file that it was converted from",
    rb"(?i:\s*<(!doctype|html))": "is a web page, not a model; download the file itself, by its raw link",
}


def as_path(path: str | os.PathLike[str]) -> Path:
    """Refuses what can name no file."""
    if not isinstance(path, str | os.PathLike):
        raise MoeFuseError(f"expected a path, not a {type(path).__name__}; moe_fuse.fuse_model takes a model in memory")
    with contextlib.suppress(UnicodeEncodeError):
        if b"\0" not in os.fsencode(path):
            return Path(path)
    raise MoeFuseError(f"{os.fspath(path)!r} is not a valid path")


def model_in(folder: Path) -> Path:
    """The one model that a folder holds. An output of ours beside its source does not count."""
    models = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    outputs = {model.with_suffix(".fused.onnx") for model in models}
    models = [model for model in models if model not in outputs and not model.name.startswith(".")]
    if len(models) == 1:
        return models[0]
    if models:
        names = ", ".join(model.name for model in models)
        raise MoeFuseError(f"{folder} holds {len(models)} models ({names}); name one of them")
    if (folder / "config.json").exists():
        raise MoeFuseError(f"{folder} is a checkpoint with no .onnx file; run `moe-fuse export` on it")
    raise MoeFuseError(f"{folder} is a folder with no .onnx file; name the model itself")


def refuse_foreign(path: Path) -> None:
    """Refuses, from its first bytes and its size, a file that cannot be an ONNX model."""
    head = _head(path)
    if not head:
        raise MoeFuseError(f"{path} is empty; export or download it again")
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise MoeFuseError(f"{path} {advice}")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise MoeFuseError(
            f"{path} is over the 2 GiB that an .onnx file can hold; if it is a model's data, name the .onnx file "
            "beside it, or else export again with external data"
        )


def refuse_lfs_pointer(path: Path) -> None:
    if _head(path).startswith(_LFS_POINTER):
        raise MoeFuseError(f"{path} {_LFS_ADVICE}")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
