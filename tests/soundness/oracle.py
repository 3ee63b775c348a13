"""Says whether two models agree on onnxruntime. Of the product it uses only the kernel library under test."""

import copy
import functools
import itertools

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as state

import moe_fuse

RUNTIME_ERRORS = (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException)
# By the model's type: the error allowed in a row, and a change to the input that is as small as rounding.
_BOUNDS = {"float32": (2e-4, 3e-6), "float16": (2e-2, 2e-3)}
_SHAKES = 24


@functools.cache
def _options(kernels):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    if kernels:
        options.register_custom_ops_library(str(moe_fuse.library_path()))
    return options


def open_session(model, kernels=False):
    """`model` is a path or bytes."""
    return ort.InferenceSession(model, _options(kernels), providers=["CPUExecutionProvider"], enable_fallback=False)


def rounding_as_declared(model, kernels=False):
    """onnxruntime keeps float16 values in float32 from one node to the next, unless two Identity nodes lie between."""
    model = copy.deepcopy(model)
    for scope in (model.graph, *(function for function in model.functions if function.domain != "moe_fuse")):
        for position, node in reversed(list(enumerate(scope.node))):
            for slot, name in enumerate(node.output):
                node.output[slot] = f"{name}/0"
                scope.node.insert(position + 1, onnx.helper.make_node("Identity", [f"{name}/1"], [name]))
                scope.node.insert(position + 1, onnx.helper.make_node("Identity", [f"{name}/0"], [f"{name}/1"]))
    return open_session(model.SerializeToString(), kernels)


def answers(session, feed):
    """None if the model refuses the feed, as a damaged original may."""
    try:
        return session.run(None, feed)
    except RUNTIME_ERRORS:
        return None


def _rows(array):
    return np.atleast_2d(array).reshape(-1, np.atleast_1d(array).shape[-1]).astype(np.float64)


def _distances(expected, actual):
    """Relative, row by row. A row near zero is measured against a tenth of the median row."""
    smallest = np.finfo(expected.dtype).tiny if expected.dtype.kind == "f" else 0  # below it, a type has fewer digits
    expected, actual = _rows(expected), _rows(actual)
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(expected, axis=1)
        usable = sizes[np.isfinite(sizes) & (sizes > 0)]
        floor = max(np.median(usable) / 10, float(smallest) * expected.shape[1] ** 0.5) if usable.size else 1
        distances = np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, floor)
    return np.where(np.isfinite(sizes), np.nan_to_num(distances, nan=np.inf, posinf=np.inf), 0)


def _shaken(feed, turn, rounding):
    """Equal numbers stay equal, so an exact tie is never mistaken for a near one."""
    x = feed["x"].astype(np.float64)
    return feed | {"x": (x * (1 + rounding * np.sin(x * 1e9 * turn + turn))).astype(feed["x"].dtype)}


def disagreement(original, fused, feed, strict=False, as_declared=None):
    """Words for it, or None. Rows where the original is not finite are left out.

    Unless `strict` is set, so are those that the original itself moves as far when its input changes by rounding.
    `as_declared` opens both with every value rounded to its type. Those answers are as good as onnxruntime's own.
    """
    if (wanted := answers(original, feed)) is None:
        return None
    try:
        found = fused.run(None, feed)
    except RUNTIME_ERRORS as failure:
        return f"it fails where the original runs: {' '.join(str(failure).split())[:200]}"
    tolerance, rounding = _BOUNDS[feed["x"].dtype.name]
    for number, (expected, actual) in enumerate(zip(wanted, found, strict=True)):
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            return f"output {number} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        if not expected.size:
            continue
        distances = _distances(expected, actual)
        wrong = distances > (tolerance if expected.dtype.kind == "f" else 0)
        rounded, ours = (answers(s, feed) for s in as_declared()) if wrong.any() and as_declared else (None, None)
        if rounded and ours and rounded[number].shape == ours[number].shape == actual.shape:
            wrong &= _distances(rounded[number], ours[number]) > tolerance
        if rounded and rounded[number].shape == actual.shape:
            wrong &= _distances(rounded[number], actual) > tolerance
            # Where the original's own two answers lie about as far apart, an overflow or underflow decides.
            wrong &= _distances(expected, rounded[number]) < np.minimum(distances / 2, 1)
        originals = [original, *(as_declared()[:1] if rounded else ())]
        for session, turn in itertools.product(originals, range(1, 0 if strict else _SHAKES)):
            if wrong.any() and (shaken := answers(session, _shaken(feed, turn, rounding))):
                moved = shaken[number]
                wrong &= moved.shape == expected.shape and _distances(expected, moved) < distances / 2
        if wrong.any():
            first = np.argmax(wrong)
            return (
                f"{wrong.sum()} of {len(wrong)} rows of output {number} are off, row {first} by {distances[first]:.2g}"
            )
    return None
