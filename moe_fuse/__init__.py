"""Fuses the Mixture-of-Experts blocks of ONNX models.

report = moe_fuse.fuse("model.onnx", "model.fused.onnx")
assert moe_fuse.diff("model.onnx", "model.fused.onnx")["passed"]
session = moe_fuse.session("model.fused.onnx")
"""

import importlib
from typing import TYPE_CHECKING, Any

from moe_fuse.errors import CheckError, MoeFuseError

if TYPE_CHECKING:
    from moe_fuse.compare.benchmark import bench
    from moe_fuse.compare.difference import diff
    from moe_fuse.compare.page import html_report
    from moe_fuse.conversion import convert
    from moe_fuse.fusion import fuse, fuse_model, inspect
    from moe_fuse.generating.model import load
    from moe_fuse.runtime import library_path, session, session_options

__all__ = [
    "CheckError",
    "MoeFuseError",
    "bench",
    "convert",
    "diff",
    "fuse",
    "fuse_model",
    "html_report",
    "inspect",
    "library_path",
    "load",
    "session",
    "session_options",
]

# Imported on first use, so that `moe-fuse --help` does not wait for onnx and onnxruntime.
_HOMES = {
    "bench": "compare.benchmark",
    "convert": "conversion",
    "diff": "compare.difference",
    "fuse": "fusion",
    "fuse_model": "fusion",
    "html_report": "compare.page",
    "inspect": "fusion",
    "library_path": "runtime",
    "load": "generating.model",
    "session": "runtime",
    "session_options": "runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
