"""Replaces a model and its data file together, so that a crash at any moment leaves one whole version.

Both are written under hidden names. The data then takes a name that no file has, so the earlier output is still whole,
and the model is renamed last: that one step switches versions. A journal names the data files of both versions, so
that this run, or the next after a kill, can delete the one that lost.
"""

import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from moe_fuse.errors import MoeFuseError
from moe_fuse.files import formats, walk


class Staging:
    """The hidden files of one output. The journal is also the lock that keeps a second run out."""

    def __init__(self, path: Path, protected: Sequence[Path]) -> None:
        folder = Path(os.path.realpath(path.parent))  # `absent/..` must not hide the input from the check below
        self._path = folder / path.name
        if self._path.exists() and not self._path.is_file():
            raise MoeFuseError(f"the output {path} is a folder or a device; name a file, such as model.fused.onnx")
        hidden = [folder / f".{path.name}.{suffix}" for suffix in ("data.partial", "partial", "journal")]
        self.data_path, self._model_path, self._journal = hidden
        self._protected = protected
        if any(map(self._is_protected, [self._path, *hidden])):
            raise MoeFuseError(f"the output {path} would overwrite the input or its data; choose another with -o")
        self._new_folders = [parent for parent in self._path.parents if not parent.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = self._acquire_lock()
        self._sweep()

    def free_data_name(self) -> str:
        numbered = (f"{self._path.name}.{number}.data" for number in itertools.count(1))
        names = itertools.chain([f"{self._path.name}.data"], numbered)
        return next(name for name in names if not os.path.lexists(self._path.with_name(name)))

    def commit(self, model: bytes, data_name: str | None) -> None:
        """Publishes `model`, and the finished data file as `data_name` if the model has one."""
        with self._model_path.open("xb") as file:
            file.write(model)
            file.flush()
            os.fsync(file.fileno())
        self._journal.write_bytes(b"\0".join([*self._published_data(), os.fsencode(data_name or "")]))
        if data_name:
            self.data_path.rename(self._path.with_name(data_name))
            self._sync_folder()
        self._model_path.replace(self._path)
        self._sync_folder()

    def close(self) -> None:
        """Removes everything but the published version, whichever that is."""
        try:
            self._sweep()
            self._journal.unlink()
        finally:
            os.close(self._lock)
        with contextlib.suppress(OSError):  # a folder that holds something stays
            for folder in self._new_folders:
                folder.rmdir()

    def _acquire_lock(self) -> int:
        lock = os.open(self._journal, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock), self._journal.stat()):  # its last holder may just have deleted it
                return lock
        os.close(lock)
        raise MoeFuseError(f"another run is writing {self._path}; wait for it, or choose another output with -o")

    def _sweep(self) -> None:
        self.data_path.unlink(missing_ok=True)
        self._model_path.unlink(missing_ok=True)
        ours = re.compile(re.escape(os.fsencode(self._path.name)) + rb"(\.\d+)?\.data")
        if journalled := set(filter(ours.fullmatch, self._journal.read_bytes().split(b"\0"))):
            for name in journalled - self._published_data():
                stale = self._path.with_name(os.fsdecode(name))
                if not self._is_protected(stale):
                    stale.unlink(missing_ok=True)

    def _published_data(self) -> set[bytes]:
        """The data locations of the model that now has the output's name, which may be any file or none."""
        if not self._path.exists() or self._path.stat().st_size > formats.MAX_MODEL_BYTES:
            return set()
        try:
            proto = onnx.ModelProto.FromString(self._path.read_bytes())
        except DecodeError:
            return set()
        entries = (entry for tensor, _ in walk.tensors(proto) for entry in tensor.external_data)
        return {os.fsencode(entry.value) for entry in entries if entry.key == "location"}

    def _is_protected(self, path: Path) -> bool:
        return path.exists() and any(map(path.samefile, self._protected))

    def _sync_folder(self) -> None:
        """Makes the renames so far outlast a power cut."""
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
