"""A model's external data files: checked, then mapped read-only on demand."""

import os
import resource
import weakref
from pathlib import Path

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import formats
from moe_fuse.files.tensors import Extent

_SHARED_STORE = ".huggingface-shared-blobs"  # marks the blobs that the repositories of a cache share


class DataFiles:
    def __init__(self, model: Path, ends: dict[str, int]) -> None:
        """`ends` gives, for each location, the number of bytes that the model expects there."""
        folders = _data_folders(model) if ends else []
        self.paths = {location: _checked(model, folders, location, end) for location, end in ends.items()}
        self._maps: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
        _allow_open_files(len(self.paths))

    def read(self, extent: Extent) -> Array:
        """The bytes, mapped. A file stays mapped only while an array refers to it."""
        if not extent.length:
            return np.empty(0, np.uint8)
        whole = self._maps.get(extent.location)
        if whole is None:
            path = self.paths[extent.location]
            try:
                whole = self._maps[extent.location] = np.memmap(path, mode="r")
            except OSError as error:
                raise MoeFuseError(f"cannot map {path}: {error.strerror}; check the file and `ulimit -a`") from error
        return np.asarray(whole)[extent.offset : extent.offset + extent.length]


def _data_folders(model: Path) -> list[Path]:
    """Where a link may lead: the model's folder, that of its target, and the stores of Hugging Face's cache."""
    folders = [model.parent.resolve(), model.resolve().parent]
    hops = [model]
    while hops[-1].is_symlink():
        hops.append(hops[-1].parent / hops[-1].readlink())
    for hop in hops:
        for part in (hop.parent.resolve() / hop.name).parents:
            if part.name in ("snapshots", "blobs") and "--" in part.parent.name:
                shared = part.parents[1] / "blobs"
                folders += [part.with_name("blobs"), *([shared] if (shared / _SHARED_STORE).is_file() else [])]
    return [Path(os.path.realpath(folder)) for folder in folders]


def _checked(model: Path, folders: list[Path], location: str, end: int) -> Path:
    advice = "save the model again with its data beside it"
    if Path(location).is_absolute():
        raise MoeFuseError(f"{model} names its data by the absolute path {location!r}; {advice}")
    path = model.parent / location
    target = Path(os.path.realpath(path))
    if os.pardir in Path(os.path.normpath(location)).parts or not any(map(target.is_relative_to, folders)):
        raise MoeFuseError(f"the data file {location!r} lies outside the folder of {model}; {advice}")
    if target.is_symlink():
        raise MoeFuseError(f"the data file {location!r} is a link that leads back to itself; {advice}")
    if not target.is_file():
        raise MoeFuseError(f"the data file {location!r} is missing; copy or download it into the folder of {model}")
    formats.refuse_lfs_pointer(path)
    size = target.stat().st_size
    if size < end:
        raise MoeFuseError(
            f"the data file {location!r} is cut short: it has {size} bytes and {model} needs {end}; "
            "copy or download it again"
        )
    return target


def _allow_open_files(count: int) -> None:
    """Each live map holds a descriptor, and with one file per tensor a block can need more than the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
