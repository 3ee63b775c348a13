"""Opens a model without loading its external data, or says why it cannot be used."""

import copy
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import formats, nodes, tensors
from moe_fuse.files.data import DataFiles
from moe_fuse.graph import walk


@dataclass
class ModelFile:
    """A validated model. External tensors stay on disk, but for small ones, which `proto` holds inline."""

    path: Path
    proto: onnx.ModelProto = field(repr=False)
    data: DataFiles
    on_disk: bool = True

    @property
    def files(self) -> list[Path]:
        """The model and its data files."""
        return [self.path, *dict.fromkeys(self.data.paths.values())] if self.on_disk else []

    @property
    def size(self) -> int:
        """The bytes on disk, data included; for a model in memory, those of its tensors."""
        if not self.on_disk:
            return sum(tensors.byte_size(tensor) for tensor, _ in walk.tensors(self.proto))
        return sum(path.stat().st_size for path in self.files)

    def raw(self, tensor: TensorProto) -> Array:
        """The stored bytes of a tensor of numbers."""
        if tensors.is_external(tensor):
            return self.data.read(tensors.extent_of(tensor))
        return tensors.inline_bytes(tensor)

    def array(self, tensor: TensorProto) -> Array:
        """The values, read-only. External data is mapped, not copied."""
        array = (
            tensors.decode(tensor, self.raw(tensor)) if tensors.is_external(tensor) else numpy_helper.to_array(tensor)
        )
        array.flags.writeable = False
        return array


def open_model(path: str | os.PathLike[str]) -> ModelFile:
    """Opens an .onnx file, or the one that a folder holds."""
    path = formats.as_path(path)
    try:
        return _open(formats.model_in(path) if path.is_dir() else path)
    except OSError as error:
        raise MoeFuseError(
            f"cannot read {error.filename or path}: {error.strerror}; check the path and its permissions"
        ) from error


def copy_model(proto: onnx.ModelProto) -> ModelFile:
    """A validated copy of a model in memory."""
    if not proto.HasField("graph") or not proto.opset_import:
        raise MoeFuseError("the model lacks a graph or an opset")
    proto, path = copy.deepcopy(proto), Path("the model")
    if external := _validate(proto):
        raise MoeFuseError(
            f"tensor {external[0].name!r} is in a data file, and a model in memory has no folder; "
            "load the model with its external data, or give its path to moe_fuse.fuse"
        )
    return ModelFile(path, proto, DataFiles(path, {}), on_disk=False)


def _validate(proto: onnx.ModelProto) -> list[TensorProto]:
    """Returns the external tensors."""
    nodes.check(proto)
    nodes.number_repeated_names(proto)
    stored = [tensor for tensor, _ in walk.tensors(proto)]
    for tensor in stored:
        tensors.check_size(tensor)
    return list(filter(tensors.is_external, stored))


def _open(path: Path) -> ModelFile:
    proto = _parse(path)
    external = _validate(proto)
    ends: dict[str, int] = defaultdict(int)
    for location, offset, length in map(tensors.extent_of, external):
        ends[location] = max(ends[location], offset + length)
    model = ModelFile(path, proto, DataFiles(path, ends))
    for tensor in external:
        if tensors.byte_size(tensor) < tensors.SMALL_BYTES:
            tensors.set_inline(tensor, model.raw(tensor))
    return model


def _parse(path: Path) -> onnx.ModelProto:
    if path.is_symlink() and not path.exists():
        raise MoeFuseError(f"{path} is a link that leads to no file; check the path")
    if not path.exists():
        raise MoeFuseError(f"{path} does not exist; check the path")
    if not path.is_file():
        raise MoeFuseError(f"{path} is not a regular file; save the model to disk and name that file")
    formats.refuse_foreign(path)
    fault = f"{path} is not an ONNX model, or is cut short or damaged"
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise MoeFuseError(f"{fault}; export or download it again") from error
    # A file that was cut between two fields still parses.
    if not proto.HasField("graph") or not proto.opset_import:
        raise MoeFuseError(f"{fault}: it lacks a graph or an opset; export or download it again")
    return proto
