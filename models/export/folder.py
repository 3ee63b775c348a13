"""The output folder. Files are made in a hidden folder inside it, so that publishing them is a rename."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from moe_fuse.errors import MoeFuseError
from moe_fuse.models.export.options import MANIFEST

_STAGING = ".moe-fuse-export"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """`folder` must be new or empty, but for what a killed export left. What is not published is removed."""
    hidden = folder / _STAGING
    try:
        with ExitStack() as cleanup:
            if not folder.exists():
                folder.mkdir(parents=True)
                cleanup.callback(_remove_if_empty, folder)
            descriptor = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not folder.is_dir() or any(entry != hidden for entry in folder.iterdir()):
                raise MoeFuseError(f"{folder} exists and is not an empty folder; remove it, or choose another with -o")
            shutil.rmtree(hidden, ignore_errors=True)
            hidden.mkdir()
            cleanup.callback(shutil.rmtree, hidden)
            yield hidden
    except BlockingIOError as error:
        raise MoeFuseError(f"another export is writing {folder}; wait for it, or choose another with -o") from error
    except OSError as error:
        raise MoeFuseError(
            f"cannot write {folder}: {error.strerror or error}; free some space, or choose another folder with -o"
        ) from error


def publish(staged: Path, folder: Path) -> None:
    """The manifest goes last: a folder that has one is whole."""
    folder.mkdir(exist_ok=True)
    for entry in sorted(staged.iterdir(), key=lambda entry: entry.name == MANIFEST):
        entry.replace(folder / entry.name)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
