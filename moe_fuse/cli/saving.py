"""Writes a report or a page whole or not at all, and never over a file that the command reads or writes."""

import os
from collections.abc import Iterable
from pathlib import Path

from moe_fuse.errors import MoeFuseError

_MODEL_SUFFIXES = (".onnx", ".data", ".onnx_data", ".om", ".npz")


def check_destination(path: Path, option: str, protected: Iterable[Path]) -> None:
    """Call it before the work starts, so that a long run does not end in a refusal."""
    target = path.resolve()
    clashes = (
        target == other.resolve() or (path.exists() and other.exists() and path.samefile(other)) for other in protected
    )
    if target.suffix in _MODEL_SUFFIXES or any(clashes):
        raise MoeFuseError(f"{option} {path} names a model or its data; choose another file")
    if path.is_dir():
        raise MoeFuseError(f"{option} {path} is a folder; name a file")
    folder = next(parent for parent in target.parents if parent.exists())
    if not _is_stream(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise MoeFuseError(f"{option} {path} cannot be written in {folder}; choose another folder")


def save_text(path: Path, text: str) -> None:
    if _is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(target)
    except OSError as error:
        raise MoeFuseError(f"cannot write {path}: {error.strerror}; free some space or choose another file") from error
    finally:
        draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, which a rename would destroy."""
    return path.exists() and not path.is_file()
