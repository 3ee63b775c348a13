"""Finds the CPU kernel library and opens onnxruntime sessions with it."""

import ctypes
from importlib import metadata
from pathlib import Path

import onnxruntime as ort

from moe_fuse.errors import MoeFuseError

_LIBRARY = "moe_fuse/libmoe_fuse.so"


def library_path() -> Path:
    """The file to give to `register_custom_ops_library`, from any language."""
    # An editable install leaves this module in the source tree, but the library is always with the distribution.
    path = Path(str(metadata.distribution("moe-fuse").locate_file(_LIBRARY)))
    if not path.is_file():
        raise MoeFuseError(f"the CPU kernel library {path} is missing; reinstall moe-fuse")
    return path


def cpu_level() -> str:
    """The instruction set that the kernels use here: the best that the CPU has, unless MOE_FUSE_CPU names another."""
    ask = ctypes.CDLL(str(library_path())).MoeFuseCpuLevel
    ask.restype = ctypes.c_char_p
    problem = ctypes.create_string_buffer(256)
    level: bytes | None = ask(problem, ctypes.c_size_t(len(problem)))
    if level is None:
        raise MoeFuseError(problem.value.decode(errors="replace"))
    return level.decode()


def session_options(kernels: bool = True, threads: int = 0) -> ort.SessionOptions:
    """Without `kernels`, fused nodes run their function bodies. Zero threads means onnxruntime's default."""
    return _configure(ort.SessionOptions(), kernels, threads)


def session(
    path: str | Path | bytes, *, kernels: bool = True, threads: int = 0, options: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    """Opens a model file, or a serialised model, on the CPU. The kernels are added to `options`, if given."""
    options = _configure(options or ort.SessionOptions(), kernels, threads)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _configure(options: ort.SessionOptions, kernels: bool, threads: int) -> ort.SessionOptions:
    if threads:
        options.intra_op_num_threads = threads
    if kernels:
        cpu_level()  # a wrong MOE_FUSE_CPU gets our one-line error, not onnxruntime's
        options.register_custom_ops_library(str(library_path()))
    return options
