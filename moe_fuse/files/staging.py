"""Replaces a model and its data file together, so that a crash at any moment leaves one whole version.

Both are written under hidden names. The data then takes a name that no file has, so the earlier output is still whole,
and the model is renamed last: that one step switches versions. The earlier data is deleted afterwards.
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
    """The hidden files of one output. The hidden model file is also the lock that keeps a second run out."""

    def __init__(self, path: Path, protected: Sequence[Path]) -> None:
        if path.exists() and not path.is_file():
            raise MoeFuseError(f"the output {path} is a folder or a device; name a file, such as model.fused.onnx")
        self.path = path
        self.data_path = path.with_name(f".{path.name}.data.partial")
        self._model_path = path.with_name(f".{path.name}.partial")
        self._protected = protected
        if any(map(self._is_protected, (path, self.data_path, self._model_path))):
            raise MoeFuseError(f"the output {path} would overwrite the input or its data; choose another with -o")
        self._new_folders = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = self._acquire_lock()
        self._remove_unpublished_data()

    def free_data_name(self) -> str:
        numbered = (f"{self.path.name}.{number}.data" for number in itertools.count(1))
        names = itertools.chain([f"{self.path.name}.data"], numbered)
        return next(name for name in names if not os.path.lexists(self.path.with_name(name)))

    def commit(self, model: bytes, data_name: str | None) -> None:
        """Publishes `model`, and the finished data file as `data_name` if the model has one."""
        earlier_data = self._data_of(self.path)
        with self._model_path.open("wb") as file:
            file.write(model)
            file.flush()
            os.fsync(file.fileno())
        if data_name is None:
            self.data_path.unlink(missing_ok=True)
        else:
            self.data_path.rename(self.path.with_name(data_name))
            self._sync_folder()
        self._model_path.replace(self.path)
        self._sync_folder()
        for stale in earlier_data:
            stale.unlink(missing_ok=True)

    def close(self) -> None:
        """Removes whatever was not published."""
        if self._holds(self._lock):
            self._remove_unpublished_data()
            self._model_path.unlink()
            with contextlib.suppress(OSError):  # something else has moved in
                for folder in self._new_folders:
                    folder.rmdir()
        os.close(self._lock)

    def _acquire_lock(self) -> int:
        lock = os.open(self._model_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._holds(lock):
                return lock
        os.close(lock)
        raise MoeFuseError(f"another run is writing {self.path}; wait for it, or choose another output with -o")

    def _holds(self, lock: int) -> bool:
        """False once the locked file has been published under the output's name."""
        return self._model_path.exists() and os.path.samestat(os.fstat(lock), self._model_path.stat())

    def _remove_unpublished_data(self) -> None:
        """A run that stopped between its two renames left data that only its hidden model names."""
        for stale in (self.data_path, *self._data_of(self._model_path)):
            stale.unlink(missing_ok=True)

    def _data_of(self, model: Path) -> set[Path]:
        """The existing data files of `model` that an earlier run wrote for this output; never anyone else's."""
        if not model.exists() or model.stat().st_size > formats.MAX_MODEL_BYTES:
            return set()
        try:
            proto = onnx.ModelProto.FromString(model.read_bytes())
        except DecodeError:
            return set()
        used = {entry.value for tensor, _ in walk.tensors(proto) for entry in tensor.external_data}
        ours = re.compile(re.escape(self.path.name) + r"(\.\d+)?\.data")
        files = (file for file in self.path.parent.iterdir() if file.name in used and ours.fullmatch(file.name))
        return {file for file in files if not self._is_protected(file)}

    def _is_protected(self, path: Path) -> bool:
        return path.exists() and any(map(path.samefile, self._protected))

    def _sync_folder(self) -> None:
        """Makes the renames so far outlast a power cut."""
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
