"""Streams a new model's tensors to disk, then publishes model and data together."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Sequence

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import TensorProto, helper
from typing_extensions import Self

from moe_fuse.arrays import Array, DType, Shape
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import formats, tensors
from moe_fuse.files.reader import ModelFile
from moe_fuse.files.staging import StagedModel, writing
from moe_fuse.files.tensors import Extent
from moe_fuse.graph import walk

SINGLE_FILE_BYTES = 16 << 20  # a model with fewer bytes of weights gets no data file
_ALIGNMENT = 4096  # a page, so that a runtime can map each tensor in place
_WRITE_BYTES = 64 << 20  # Ctrl-C is seen between writes


class ModelWriter:
    """A context manager. Leaving it without `publish` leaves nothing behind, and any earlier output whole.

    Data goes through write calls, never through a writable map: on a full disk that would be a SIGBUS, not an error.
    """

    def __init__(self, path: str | os.PathLike[str], source: ModelFile, *, external: bool = False) -> None:
        """With `external`, even a small model gets a data file."""
        self.path = formats.as_path(path)
        self._source = source
        self._external = external
        self._end = 0
        self._checksums: dict[int, int] = {}  # of each write, by its offset
        with writing(self.path), contextlib.ExitStack() as cleanup:
            self._staging = StagedModel(self.path, source.files)
            cleanup.callback(self._staging.close)
            self._data = cleanup.enter_context(self._staging.data_path.open("xb+", buffering=0))
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with writing(self.path):
            self._cleanup.close()

    def reserve(self, name: str, dtype: DType, shape: Shape) -> TensorProto:
        """Space in the data file. Until `publish`, the tensor names a hidden file in the output's folder."""
        tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(dtype), dims=shape)
        with writing(self.path):
            tensors.set_extent(tensor, self._allocate(tensors.byte_size(tensor)))
        return tensor

    def fill(self, tensor: TensorProto, index: int, part: Array) -> None:
        """Writes `tensor[index]`."""
        count, *shape = tensor.dims
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if not 0 <= index < count or (part.dtype, list(part.shape)) != (dtype, shape):
            raise ValueError(f"{part.dtype}{list(part.shape)} is not part {index} of {dtype}{list(tensor.dims)}")
        with writing(self.path):
            self._write(part.ravel().view(np.uint8), tensors.extent_of(tensor).offset + index * part.nbytes)

    def store(self, name: str, values: Array) -> TensorProto:
        """Reserves a tensor and fills it at once."""
        tensor = self.reserve(name, values.dtype, values.shape)
        with writing(self.path):
            self._write(values.ravel().view(np.uint8), tensors.extent_of(tensor).offset)
        return tensor

    def array(self, tensor: TensorProto) -> Array:
        """The values of a reserved or a source tensor, read-only and mapped."""
        with writing(self.path):
            return (
                tensors.decode(tensor, self._raw(tensor)) if self._is_reserved(tensor) else self._source.array(tensor)
            )

    def discard(self, reserved: Sequence[TensorProto]) -> None:
        """Gives up the most recently reserved tensors. Their arrays must not be read again."""
        self._end = min((tensors.extent_of(tensor).offset for tensor in reserved), default=self._end)
        self._checksums = {offset: value for offset, value in self._checksums.items() if offset < self._end}

    def embed(self, proto: onnx.ModelProto) -> None:
        """Moves the reserved tensors into `proto`, for a model that stays in memory."""
        with writing(self.path):
            for tensor, _ in walk.tensors(proto):
                if self._is_reserved(tensor):
                    tensors.set_inline(tensor, self._raw(tensor))

    def publish(self, proto: onnx.ModelProto) -> int:
        """Writes the model with all its tensors, and returns its bytes on disk. `proto` is edited to match the file."""
        with writing(self.path):
            large = self._inline_small_tensors(proto)
            data_name = self._move_to_data_file(large) if large else None
            model = self._serialise(proto)
            self._staging.commit(model, data_name)
        return len(model) + (self._end if large else 0)

    def _inline_small_tensors(self, proto: onnx.ModelProto) -> list[TensorProto]:
        """Returns the others, which belong in the data file."""
        small: list[TensorProto] = []
        large: list[TensorProto] = []
        for tensor, may_be_external in walk.tensors(proto):
            movable = may_be_external and tensor.data_type != TensorProto.STRING
            (large if movable and tensors.byte_size(tensor) >= tensors.SMALL_BYTES else small).append(tensor)
        if not self._external and sum(map(tensors.byte_size, large)) < SINGLE_FILE_BYTES:
            small, large = small + large, []
        for tensor in filter(tensors.is_external, small):
            tensors.set_inline(tensor, self._raw(tensor))
        return large

    def _move_to_data_file(self, large: list[TensorProto]) -> str:
        """Returns the name that the file will have."""
        extents = []
        copies: dict[Extent | int, Extent] = {}  # tensors that share bytes in the source, as tied weights do, still do
        for number, tensor in enumerate(large):
            origin = tensors.extent_of(tensor) if tensors.is_external(tensor) else number
            if self._is_reserved(tensor):
                copies[origin] = tensors.extent_of(tensor)
            elif origin not in copies:
                copies[origin] = self._allocate(tensors.byte_size(tensor))
                self._write(self._source.raw(tensor), copies[origin].offset)
            extents.append(copies[origin])
        self._data.truncate(self._end)
        os.fsync(self._data.fileno())
        content = repr((self._end, sorted(self._checksums.items())))
        data_name = self._staging.data_name(hashlib.sha256(content.encode()).hexdigest())
        for tensor, extent in zip(large, extents, strict=True):
            tensors.set_extent(tensor, extent._replace(location=data_name))
        return data_name

    def _serialise(self, proto: onnx.ModelProto) -> bytes:
        with contextlib.suppress(EncodeError):
            model = proto.SerializeToString()
            if len(model) <= formats.MAX_MODEL_BYTES:
                return model
        raise MoeFuseError(f"the graph of {self.path} is over the 2 GiB that ONNX allows; split the model")

    def _is_reserved(self, tensor: TensorProto) -> bool:
        return tensors.is_external(tensor) and tensors.extent_of(tensor).location == self._staging.data_path.name

    def _raw(self, tensor: TensorProto) -> Array:
        if not self._is_reserved(tensor):
            return self._source.raw(tensor)
        _, offset, length = tensors.extent_of(tensor)
        return (
            np.asarray(np.memmap(self._data, mode="r", offset=offset, shape=length))
            if length
            else np.empty(0, np.uint8)
        )

    def _allocate(self, length: int) -> Extent:
        offset = -(-self._end // _ALIGNMENT) * _ALIGNMENT
        self._end = offset + length
        self._data.truncate(self._end)
        return Extent(self._staging.data_path.name, offset, length)

    def _write(self, data: Array, offset: int) -> None:
        done = checksum = 0
        while done < len(data):
            piece = data[done : done + _WRITE_BYTES].data
            written = os.pwrite(self._data.fileno(), piece, offset + done)
            done, checksum = done + written, zlib.crc32(piece[:written], checksum)
            self._checksums[offset] = checksum
        # This starts the write-back and keeps the dirty pages cached, so the final sync has little left to do.
        os.posix_fadvise(self._data.fileno(), offset, done, os.POSIX_FADV_DONTNEED)
