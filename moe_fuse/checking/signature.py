"""A model's inputs, and the user's .npz checked against them."""

import zipfile
import zlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from moe_fuse.arrays import BFLOAT16, FLOAT32, Array, DType
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile

_FIRST_IR_WITH_DEFAULTS = 4
_HOW_TO_SAVE = "save one array per input with numpy.savez(path, name=array, ...)"


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # a dynamic axis is its name, or "" if it has none

    def accepts(self, array: Array) -> bool:
        if self.shape is None:
            return True
        fixed = ((axis, size) for axis, size in enumerate(self.shape) if isinstance(size, int))
        return array.ndim == len(self.shape) and all(array.shape[axis] == size for axis, size in fixed)


def required_inputs(graph: onnx.GraphProto) -> list[Input]:
    defaults = {tensor.name for tensor in graph.initializer}
    return [_describe(value) for value in graph.input if value.name not in defaults]


def defaults_of(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The initializers that a caller may override."""
    inputs = {value.name for value in model.graph.input} if model.ir_version >= _FIRST_IR_WITH_DEFAULTS else ()
    return {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in inputs}


def check_same_interface(original: ModelFile, fused: ModelFile) -> None:
    graphs = original.proto.graph, fused.proto.graph
    names = {
        "input": [{slot.name for slot in required_inputs(graph)} for graph in graphs],
        "output": [{value.name for value in graph.output} for graph in graphs],
    }
    for kind, (first, second) in names.items():
        if first != second:
            raise MoeFuseError(
                f"only one of {original.path} and {fused.path} has the {kind} {min(first ^ second)!r}; "
                "name a model and the file that moe-fuse made from it"
            )


def checked_feed(graph: onnx.GraphProto, given: str | PathLike[str] | Mapping[str, Array]) -> dict[str, Array]:
    """The arrays of an .npz file or a mapping, converted to the inputs' types."""
    arrays, source = (given, "the feed") if isinstance(given, Mapping) else (_load(given), str(given))
    inputs = {slot.name: slot for slot in required_inputs(graph)}
    inputs |= {value.name: _describe(value) for value in graph.input if value.name in arrays}
    if arrays.keys() != inputs.keys():
        missing, extra = sorted(inputs.keys() - arrays.keys()), sorted(arrays.keys() - inputs.keys())
        fault = f"lacks the input {missing[0]!r}" if missing else f"holds {extra[0]!r}, which is no input of the model"
        raise MoeFuseError(f"{source} {fault}; {_HOW_TO_SAVE}")
    return {name: _converted(np.asarray(arrays[name]), slot, source) for name, slot in inputs.items()}


def _describe(value: onnx.ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise MoeFuseError(f"the input {value.name!r} is not a tensor, so it cannot be fed; export it as one")
    axes = (
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param
        for axis in tensor.shape.dim
    )
    shape = tuple(axes) if tensor.HasField("shape") else None
    return Input(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _load(path: str | PathLike[str]) -> dict[str, Array]:
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise MoeFuseError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise MoeFuseError(f"{path} is not an .npz file of numeric arrays, or is damaged; {_HOW_TO_SAVE}") from error


def _converted(array: Array, slot: Input, source: str) -> Array:
    dtype = FLOAT32 if slot.dtype == BFLOAT16 else slot.dtype  # .npz cannot hold bfloat16
    if not np.can_cast(array.dtype, dtype, "same_kind") or not slot.accepts(array):
        raise MoeFuseError(
            f"{source} holds {slot.name!r} as {array.dtype}{list(array.shape)}, and the model takes "
            f"{slot.dtype}{list(slot.shape or ())}; save it with that type and shape"
        )
    return array.astype(slot.dtype)
