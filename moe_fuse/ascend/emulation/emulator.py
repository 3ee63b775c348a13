"""Runs an Ascend node's plugin, host and kernel code on the CPU, under the chip's rules."""

import ctypes
import functools
import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from moe_fuse.arrays import Array
from moe_fuse.ascend.limits import CHIPS
from moe_fuse.ascend.operators import DOMAIN, VERSION, Kernel
from moe_fuse.choices import DEFAULT_SOC
from moe_fuse.errors import CheckError, MoeFuseError


class EmulatorError(CheckError):
    """The host code refused a node, or a kernel broke a rule of the chip."""


class CoreCounts(NamedTuple):
    """One core's traffic with global memory, and its work on the cube."""

    bytes_read: int
    bytes_written: int
    multiply_adds: int
    padded_multiply_adds: int  # with each side of a tile rounded up to the cube's 16
    bytes_read_past_l2: int


class Launch(NamedTuple):
    outputs: list[Array]
    cores: list[CoreCounts]  # all the chip's cores of the kernel's kind, idle ones too


# These mirror kernels/ascend/emulator/run_node.cpp.
class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int32),
        ("type", ctypes.c_int32),
    )


_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(_Tensor))
_Report = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint64))


class _Request(ctypes.Structure):
    _fields_ = (
        ("origin", ctypes.c_char_p),
        ("attributes", ctypes.c_char_p),
        ("inputs", ctypes.POINTER(_Tensor)),
        ("input_count", ctypes.c_size_t),
        ("cube_cores", ctypes.c_uint32),
        ("vector_cores", ctypes.c_uint32),
        ("allocate", _Allocate),
        ("report", _Report),
    )


def library_path() -> Path:
    """The emulator as it was built with the package."""
    return Path(str(metadata.distribution("moe-fuse").locate_file("moe_fuse/libmoe_fuse_emulator.so")))


@functools.cache
def _load(library: Path | None) -> ctypes.CDLL:
    path = library or library_path()
    if not path.is_file():
        raise MoeFuseError(f"the Ascend emulator {path} is missing; reinstall moe-fuse")
    loaded = ctypes.CDLL(str(path))
    loaded.MoeFuseEmulate.restype = ctypes.c_bool
    return loaded


def _parser_json(op: Kernel) -> bytes | None:
    """The attributes as ATC's parser shows them to a plugin: a zero has no value, and no attributes no text."""
    entries = [
        {**({"i": value} if value else {}), "name": name, "type": onnx.AttributeProto.INT}
        for name, value in op.attributes().items()
    ]
    return json.dumps({"attribute": entries}, indent=2).encode() if entries else None


def _describe(array: Array) -> _Tensor:
    sizes = (ctypes.c_int64 * array.ndim)(*array.shape)
    return _Tensor(array.ctypes.data, sizes, array.ndim, helper.np_dtype_to_tensor_dtype(array.dtype))


def run(op: Kernel, inputs: Sequence[Array], soc: str = DEFAULT_SOC, library: Path | None = None) -> Launch:
    """Runs one node on a chip of `limits.CHIPS`. `library` names another build of the emulator."""
    launch = Launch([], [])

    def allocate(tensor: Any) -> int | None:
        output = tensor.contents
        try:
            launch.outputs.append(np.empty(output.sizes[: output.rank], helper.tensor_dtype_to_np_dtype(output.type)))
        except MemoryError:  # an exception cannot cross the library
            return None
        return launch.outputs[-1].ctypes.data

    def report(counts: Any) -> None:
        launch.cores.append(CoreCounts(*counts[: len(CoreCounts._fields)]))

    kind = type(op).__name__
    arrays = [np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"]) for array in inputs]
    tensors = (_Tensor * len(arrays))(*map(_describe, arrays))
    origin = f"{DOMAIN}::{VERSION}::{kind}".encode()
    request = _Request(
        origin, _parser_json(op), tensors, len(arrays), *CHIPS[soc], _Allocate(allocate), _Report(report)
    )
    problem = ctypes.create_string_buffer(512)
    if not _load(library).MoeFuseEmulate(ctypes.byref(request), problem, ctypes.c_size_t(len(problem))):
        raise EmulatorError(f"{kind} failed on the emulator: {problem.value.decode()}")
    return launch
