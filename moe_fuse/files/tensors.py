"""The size of a tensor, and the place of its bytes."""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError

# Shapes and axes must be inline, since shape inference does not read external data.
SMALL_BYTES = 1024
MAX_RANK = 32

_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
_BITS = {
    kind: _PACKED_BITS.get(TensorProto.DataType.Name(kind), 8 * helper.tensor_dtype_to_np_dtype(kind).itemsize)
    for kind in helper.get_all_tensor_dtypes()
}


class Extent(NamedTuple):
    """A run of bytes in a data file, whose location is relative to the model's folder."""

    location: str
    offset: int
    length: int


def damaged(tensor: TensorProto, fault: str) -> MoeFuseError:
    return MoeFuseError(f"tensor {tensor.name!r} {fault}; the model is damaged, so export or download it again")


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def byte_size(tensor: TensorProto) -> int:
    return (math.prod(tensor.dims) * _BITS[tensor.data_type] + 7) // 8


def check_size(tensor: TensorProto) -> None:
    """Refuses a tensor whose type is unknown or whose data contradicts its shape."""
    if tensor.data_type not in _BITS:
        raise MoeFuseError(
            f"tensor {tensor.name!r} has element type {tensor.data_type}, which the installed onnx does not know; "
            "upgrade onnx, or export the model again"
        )
    if len(tensor.dims) > MAX_RANK:
        raise damaged(tensor, f"has {len(tensor.dims)} dimensions, over the limit of {MAX_RANK}")
    if min(tensor.dims, default=0) < 0 or math.prod(filter(None, tensor.dims)) >= 2**56:
        raise damaged(tensor, f"has the impossible shape {list(tensor.dims)}")
    if tensor.data_type == TensorProto.STRING and (is_external(tensor) or tensor.HasField("raw_data")):
        raise damaged(tensor, "holds strings as raw bytes")
    unit, needed = "bytes", byte_size(tensor)
    if is_external(tensor):
        held = extent_of(tensor).length
    elif tensor.HasField("raw_data"):
        held = len(tensor.raw_data)
    else:
        unit, needed = "values", _value_count(tensor)
        held = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    if held != needed:
        raise damaged(tensor, f"holds {held} {unit} but its shape {list(tensor.dims)} needs {needed}")


def _value_count(tensor: TensorProto) -> int:
    """The entries that a typed field such as `float_data` needs."""
    if _BITS[tensor.data_type] in (2, 4):
        return byte_size(tensor)
    return math.prod(tensor.dims) * (2 if tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128) else 1)


def extent_of(tensor: TensorProto) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    # protobuf hands over text that is not UTF-8 as bytes.
    if not isinstance(location, str) or not location or "\0" in location:
        raise damaged(tensor, f"has the invalid data location {location!r}")
    try:
        # To onnxruntime a length of 0 means the tensor's size, as no length does.
        extent = Extent(location, int(entries.get("offset", 0)), int(entries.get("length", 0)) or byte_size(tensor))
    except ValueError:
        raise damaged(tensor, "has a data offset or length that is not a number") from None
    if extent.offset < 0:
        raise damaged(tensor, "has a negative data offset")
    return extent


def set_extent(tensor: TensorProto, extent: Extent) -> None:
    _clear_data(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in extent._asdict().items():
        tensor.external_data.add(key=key, value=str(value))


def set_inline(tensor: TensorProto, data: Array) -> None:
    _clear_data(tensor)
    tensor.raw_data = data.tobytes()


def _clear_data(tensor: TensorProto) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    del getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))[:]


def inline_bytes(tensor: TensorProto) -> Array:
    """The bytes of an inline tensor of numbers, as external data would hold them."""
    raw = tensor if tensor.HasField("raw_data") else numpy_helper.from_array(numpy_helper.to_array(tensor))
    return np.frombuffer(raw.raw_data, np.uint8)


def decode(tensor: TensorProto, data: Array) -> Array:
    """Views `data` as the tensor's values. Types narrower than a byte are unpacked, which copies them."""
    if _BITS[tensor.data_type] < 8:
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()))
    return data.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tuple(tensor.dims))
