"""Publishes files whole or not at all: each is written under a hidden name, synced, and then renamed.

This holds the steps and the outputs that are named one by one; `folders.py` builds on them.
"""

import contextlib
import errno
import fcntl
import filecmp
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from moe_fuse.errors import MoeFuseError
from moe_fuse.files import formats
from moe_fuse.graph import walk

DIGEST_DIGITS = 16  # in a name that follows from content
_LONGEST_STEM = 200  # bytes, of the 255 that a name may have
_MODEL_SUFFIXES = (".onnx", ".data", ".onnx_data", ".om", ".npz")


@contextlib.contextmanager
def writing(path: Path, choice: str = "output with -o") -> Iterator[None]:
    """Turns the system's errors into ours."""
    try:
        yield
    except OSError as error:
        remedy = "free some space or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "choose"
        raise MoeFuseError(f"cannot write {path}: {error.strerror or error}; {remedy} another {choice}") from error


def real(path: Path) -> Path:
    """Unlike `Path.resolve`, it does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Under any name or link, and whether or not it exists yet."""
    return any(
        real(path) == real(other) or (path.exists() and other.exists() and path.samefile(other)) for other in others
    )


def sync(path: Path) -> None:
    """Makes a file's content, or the renames in a folder, outlast a power cut."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def replace_file(path: Path, content: bytes, draft: Path) -> None:
    """`draft` is a free name on the same disk."""
    with draft.open("xb") as file:
        try:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    sync(path.parent)


@contextlib.contextmanager
def made(folder: Path) -> Iterator[None]:
    """Makes the folder and its parents. Those that are new and still empty at the end are removed."""
    new = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for parent in new:
            with contextlib.suppress(OSError):
                parent.rmdir()


@contextlib.contextmanager
def locked(lock: Path, flags: int, output: Path) -> Iterator[None]:
    """Keeps a second run away from `output`. `lock` is opened with `flags`."""
    handle = os.open(lock, flags | os.O_NOFOLLOW, 0o666)
    try:
        held = False
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = os.path.samestat(os.fstat(handle), lock.stat())  # its last holder may just have deleted it
        if not held:
            raise MoeFuseError(f"another run is writing {output}; wait for it, or choose another output with -o")
        yield
    finally:
        os.close(handle)


def check_destination(path: Path, option: str, protected: Iterable[Path]) -> None:
    """For a report or a page. Call it before the work starts, so that a long run does not end in a refusal."""
    with writing(path, f"file with {option}"):
        target = real(path)
        if target.suffix in _MODEL_SUFFIXES or is_among(path, protected):
            raise MoeFuseError(f"{option} {path} names a model or its data; choose another file")
        if path.is_dir():
            raise MoeFuseError(f"{option} {path} is a folder; name a file")
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # fails on a loop of links
        folder = next(parent for parent in target.parents if parent.exists())
        if not _is_stream(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise MoeFuseError(f"{option} {path} cannot be written in {folder}; choose another folder")


def save_text(path: Path, text: str) -> None:
    content = text.encode(errors="replace")
    with writing(path, "file"):
        if _is_stream(path):
            path.write_bytes(content)
            return
        target = real(path)
        with made(target.parent):
            replace_file(target, content, target.with_name(f".moe-fuse.{os.urandom(8).hex()}.partial"))


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, which a rename would destroy."""
    return path.exists() and not path.is_file()


def _stem_for(name: str) -> str:
    """Starts the names of a model's other files, which must be UTF-8 and have room for a suffix."""
    raw = os.fsencode(name)
    stem = raw[:_LONGEST_STEM].decode(errors="ignore")
    return stem if stem.encode() == raw else f"{stem}-{zlib.crc32(raw):08x}"


class StagedModel:
    """Replaces a model and its data file together, so that a crash at any moment leaves one whole version.

    The data is named after its content, so the earlier output stays whole, and no copy of an earlier model can come to
    read other weights. The model is renamed last: that one step switches versions. A journal, which is also the lock,
    names the data files of both versions, so that this run, or the next after a kill, can delete the one that lost.
    """

    def __init__(self, path: Path, protected: Sequence[Path]) -> None:
        folder = real(path.parent)  # `absent/..` must not hide the input from the check below
        self._path = folder / path.name
        if self._path.exists() and not self._path.is_file():
            raise MoeFuseError(f"the output {path} is a folder or a device; name a file, such as model.fused.onnx")
        self._stem = _stem_for(path.name)
        hidden = [folder / f".{self._stem}.{suffix}" for suffix in ("data.partial", "partial", "journal")]
        self.data_path, self._model_path, self._journal = hidden
        self._protected = protected
        if any(is_among(name, protected) for name in (self._path, *hidden)):
            raise MoeFuseError(f"the output {path} would overwrite the input or its data; choose another with -o")
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(made(folder))
            cleanup.enter_context(locked(self._journal, os.O_RDWR | os.O_CREAT, path))
            self._sweep()
            self._cleanup = cleanup.pop_all()

    def data_name(self, digest: str) -> str:
        """For the finished data file. A name is passed over if a file with other content has it."""
        numbers = itertools.count(int(digest[:DIGEST_DIGITS], 16))
        paths = (self._path.with_name(f"{self._stem}.{number:0{DIGEST_DIGITS}x}.data") for number in numbers)
        return next(path.name for path in paths if not os.path.lexists(path) or self._is_same_data(path))

    def commit(self, model: bytes, data_name: str | None) -> None:
        """Publishes `model`, and the finished data file as `data_name` if the model has one."""
        is_new = data_name and not self._path.with_name(data_name).exists()
        new = [data_name] if data_name and is_new else []
        self._journal.write_bytes(b"\0".join([*self._published_data(), *map(os.fsencode, new)]))
        for name in new:
            self.data_path.rename(self._path.with_name(name))
            sync(self._path.parent)
        replace_file(self._path, model, self._model_path)

    def close(self) -> None:
        """Removes everything but the published version, whichever that is."""
        with self._cleanup:
            self._sweep()
            self._journal.unlink()

    def _is_same_data(self, path: Path) -> bool:
        filecmp.clear_cache()
        return not path.is_symlink() and filecmp.cmp(path, self.data_path, shallow=False)

    def _sweep(self) -> None:
        self.data_path.unlink(missing_ok=True)
        self._model_path.unlink(missing_ok=True)
        # Other tools write `<model>.data` too, so only a name with a digest shows that the file is ours.
        ours = re.compile(re.escape(os.fsencode(self._stem)) + rb"\.[0-9a-f]{%d}\.data" % DIGEST_DIGITS)
        if journalled := set(filter(ours.fullmatch, self._journal.read_bytes().split(b"\0"))):
            for name in journalled - self._published_data():
                stale = self._path.with_name(os.fsdecode(name))
                if not is_among(stale, self._protected):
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
