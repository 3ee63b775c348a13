"""Publishes a folder's files, and replaces only those that an earlier run wrote and nobody has changed since.

The folder records them in the format of `sha256sum`, so that a script can check the record and add to it.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from moe_fuse.errors import MoeFuseError
from moe_fuse.files.formats import as_path
from moe_fuse.files.staging import DIGEST_DIGITS, is_among, locked, made, real, replace_file, sync, writing

RECORD = ".moe-fuse.sha256"
_HIDDEN = ".moe-fuse.partial"
_ENTRY = re.compile(rb"^([0-9a-f]{64}) [ *](.+)$", re.MULTILINE)


@contextlib.contextmanager
def staged_folder(folder: Path, protected: Sequence[Path] = ()) -> Iterator["StagedFolder"]:
    """Keeps a second run out of `folder`. Leaving without `publish` leaves it as it was.

    `protected` are the command's inputs, which are never removed or replaced, even if we wrote them.
    """
    target = real(as_path(folder))
    hidden = target / _HIDDEN
    with writing(folder, "folder with -o"):
        if target.exists() and not target.is_dir():
            raise MoeFuseError(f"{folder} is not a folder; choose another with -o")
        if any(real(file).is_relative_to(hidden) for file in protected) or is_among(target / RECORD, protected):
            raise _overwrites_input(folder)
        with made(target), locked(target, os.O_RDONLY, folder):
            shutil.rmtree(hidden, ignore_errors=True)  # what a killed run left
            hidden.mkdir()
            try:
                yield StagedFolder(folder, hidden, protected)
            finally:
                shutil.rmtree(hidden)


class StagedFolder:
    """Write the files under `path` and anything temporary under `scratch`. Names are relative to the folder."""

    def __init__(self, folder: Path, hidden: Path, protected: Sequence[Path]) -> None:
        self.path, self.scratch = hidden / "new", hidden / "scratch"
        self._shown, self._folder, self._protected = folder, hidden.parent, protected
        self._digests: dict[tuple[int, ...], str] = {}
        self._recorded: dict[str, set[str]] = defaultdict(set)
        self.path.mkdir()
        self.scratch.mkdir()
        if (self._folder / RECORD).is_file():
            for digest, name in _ENTRY.findall((self._folder / RECORD).read_bytes()):
                self._recorded[os.path.normpath(os.fsdecode(name))].add(digest.decode())

    def is_empty(self) -> bool:
        return all(entry.name == _HIDDEN for entry in self._folder.iterdir())

    def adopt(self, names: Iterable[str]) -> None:
        """Counts these files as ours. For a folder that has no record, where the caller has other proof."""
        for name in names:
            if digest := self._present(name):
                self._recorded[name].add(digest)

    def check_free(self, names: Iterable[str]) -> None:
        """Refuses if a file that is not ours to replace is in the way. Call it early to spare a long run."""
        for name in names:
            path = self._folder / name
            if is_among(path, self._protected):
                raise _overwrites_input(self._shown)
            parents = (self._folder / parent for parent in Path(name).parents)
            blocking = [p for p in parents if p.is_symlink() or (p.exists() and not p.is_dir())]
            if os.path.lexists(path) and not self._is_ours(name):
                blocking.append(path)
            if blocking:
                raise MoeFuseError(
                    f"{self._shown / blocking[0].relative_to(self._folder)} was not written by moe-fuse, or was "
                    "changed since; move it away, or choose another folder with -o"
                )

    def name_by_content(self, name: str) -> str:
        """Renames a finished file or folder of weights, so that an earlier model's copy never finds others there."""
        path = self.path / name
        content = [(str(file.relative_to(path)), self._digest(file)) for file in _files_under(path)]
        new = f"{name}.{hashlib.sha256(repr(content).encode()).hexdigest()[:DIGEST_DIGITS]}"
        path.rename(self.path / new)
        return new

    def publish(self, *, last: Sequence[str] = ()) -> None:
        """Moves the files in, those in `last` at the end and in its order, then removes our other earlier files."""
        new = {str(file.relative_to(self.path)): self._digest(file) for file in _files_under(self.path)}
        new.pop(RECORD, None)
        moving = [name for name in new if self._present(name) != new[name]]
        self.check_free(moving)
        earlier = {name: self._digest(self._folder / name) for name in self._recorded if self._is_ours(name)}
        ours = {name: new[name] for name in new if name in moving or name in earlier}
        self._record([*earlier.items(), *ours.items()])  # after a kill, both versions are known to be ours
        for name in moving:
            sync(self.path / name)
        for name in sorted(moving, key=lambda name: last.index(name) if name in last else -1):
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).replace(self._folder / name)
        for parent in {(self._folder / name).parent for name in moving}:
            sync(parent)
        for name in earlier.keys() - new.keys():
            if is_among(self._folder / name, self._protected):
                ours[name] = earlier[name]
            else:
                self._remove(name)
        self._record(ours.items())

    def _record(self, entries: Iterable[tuple[str, str]]) -> None:
        lines = (f"{digest}  {name}\n" for name, digest in sorted(set(entries)) if "\n" not in name)
        replace_file(self._folder / RECORD, os.fsencode("".join(lines)), self.path.with_name(RECORD))

    def _remove(self, name: str) -> None:
        (self._folder / name).unlink()
        with contextlib.suppress(OSError):  # a folder that holds something stays
            for parent in Path(name).parents[:-1]:
                (self._folder / parent).rmdir()

    def _is_ours(self, name: str) -> bool:
        return name in self._recorded and self._present(name) in self._recorded[name]

    def _present(self, name: str) -> str | None:
        """The digest of a regular file that lies in the folder itself, not beyond a link or a `..`."""
        path = self._folder / name
        inside = path.is_file() and real(path) == path and path.is_relative_to(self._folder)
        return self._digest(path) if inside else None

    def _digest(self, path: Path) -> str:
        status = path.stat()
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if key not in self._digests:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while piece := file.read(1 << 20):
                    digest.update(piece)
            self._digests[key] = digest.hexdigest()
        return self._digests[key]


def _files_under(path: Path) -> list[Path]:
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())


def _overwrites_input(folder: Path) -> MoeFuseError:
    return MoeFuseError(f"writing to {folder} would overwrite the input or its data; choose another folder with -o")
