"""Finds the CPU kernel library and opens onnxruntime sessions with it."""

import ctypes
import numbers
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import onnxruntime as ort

from moe_fuse.errors import MoeFuseError

_LIBRARY = "moe_fuse/libmoe_fuse.so"
_NO_EARLY_INLINING = "session.disable_aot_function_inlining"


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


class _Options(ort.SessionOptions):  # type: ignore[misc]
    """Options under which an optimised model is saved with its function bodies."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "optimized_model_filepath":
            _keep_bodies_if_saving(self)


def _keep_bodies_if_saving(options: ort.SessionOptions) -> None:
    """Inlining ahead of time also deletes the bodies of nodes that have kernels."""
    if options.optimized_model_filepath:
        try:
            options.get_session_config_entry(_NO_EARLY_INLINING)
        except RuntimeError:
            options.add_session_config_entry(_NO_EARLY_INLINING, "1")


def session_options(kernels: bool = True, threads: int = 0) -> ort.SessionOptions:
    """Without `kernels`, fused nodes run their function bodies. Zero threads means onnxruntime's default."""
    return _configure(_Options() if kernels else ort.SessionOptions(), kernels, threads)


def session(
    path: str | Path | bytes,
    *,
    kernels: bool = True,
    threads: int = 0,
    options: ort.SessionOptions | None = None,
    providers: Sequence[str | tuple[str, dict[str, Any]]] | None = None,
) -> ort.InferenceSession:
    """Opens a model file, or a serialised model, by default on the CPU alone. The kernels are added to `options`.

    Whatever the `providers`, the kernels run on the CPU.
    """
    options = _configure(options or ort.SessionOptions(), kernels, threads)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"] if providers is None else providers)


def _configure(options: ort.SessionOptions, kernels: bool, threads: int) -> ort.SessionOptions:
    if not isinstance(threads, numbers.Integral) or threads < 0:
        raise MoeFuseError(f"threads cannot be {threads!r}; give a number of threads, or 0 for the default")
    if threads:
        options.intra_op_num_threads = threads
    if kernels:
        cpu_level()  # a wrong MOE_FUSE_CPU gets our one-line error, not onnxruntime's
        options.register_custom_ops_library(str(library_path()))
        _keep_bodies_if_saving(options)
    return options
