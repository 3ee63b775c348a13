"""Fuses models and compares them on onnxruntime, apart from the product's own checks."""

import contextlib

import numpy as np
import onnx
import onnxruntime as ort

import moe_fuse
from moe_fuse.files import runnable
from moe_fuse.passes.read import UNFORESEEN

TOLERANCES = {"float16": 1e-2, "bfloat16": 3e-2}
EXACT = 2e-5


def open_session(model, kernels=False):
    """`model` is a path or a proto."""
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    options = moe_fuse.session_options(kernels=kernels, threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Either would let onnxruntime round the activations of quantised weights.
    options.add_session_config_entry("session.disable_prepacking", "1")
    model = runnable(model)
    for attribute in (a for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"):
        attribute.i = 0
    return ort.InferenceSession(model.SerializeToString(), options)


def error(expected, actual):
    """The largest difference, relative to the largest value."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30)


def assert_agree(original, fused, feeds, tolerance=EXACT, outputs=slice(1)):
    """On the kernels and on the function bodies."""
    reference = open_session(original)
    for kernels in (True, False):
        session = open_session(fused, kernels)
        for feed in feeds:
            for expected, actual in zip(
                reference.run(None, feed)[outputs], session.run(None, feed)[outputs], strict=True
            ):
                assert error(expected, actual) <= tolerance, f"kernels={kernels}"


def results(model, feeds, kernels=False):
    """The first output for each feed, or None where the model cannot compute a finite one."""
    outputs = [None] * len(feeds)
    with contextlib.suppress(Exception):  # onnxruntime's errors share no narrower base
        session = open_session(model, kernels)
        for index, feed in enumerate(feeds):
            with contextlib.suppress(Exception):
                outputs[index] = session.run(None, feed)[0]
    return [result if result is not None and result.size and np.isfinite(result).all() else None for result in outputs]


def assert_same_results(original, fused, feeds, tolerance=1e-4):
    """Wherever the original, which may be broken, has one."""
    for expected, actual in zip(results(original, feeds), results(fused, feeds, kernels=True), strict=True):
        if expected is not None:
            assert actual is not None
            assert error(expected, actual) < tolerance


def fuse(model, folder, **options):
    """The report, and the fused model if one was written. `model` is a path or a proto."""
    if isinstance(model, onnx.ModelProto):
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        model = folder / "model.onnx"
    report = moe_fuse.fuse(model, folder / "fused.onnx", **options)
    assert not any(UNFORESEEN in block.get("reason", "") for block in report["blocks"]), report["blocks"]
    return report, onnx.load(report["output"]) if report["output"] else None


def statuses(report):
    return [block["status"] for block in report["blocks"]]


def observe(model, feed):
    """Every tensor of the main graph on one feed."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    given = {output.name for output in model.graph.output}
    names = (name for node in model.graph.node for name in node.output if name and name not in given)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(model)
    values = dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))
    values |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {name: value for name, value in (values | feed).items() if isinstance(value, np.ndarray)}
