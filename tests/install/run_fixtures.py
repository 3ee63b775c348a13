"""Runs the stored fused blocks. Also a program for other environments: `python run_fixtures.py LIBRARY`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph

FOLDER = Path(__file__).with_name("format1")
FIXTURES = sorted(path.with_suffix(".onnx") for path in FOLDER.glob("*.npz"))
LATER_FIXTURES = sorted(FOLDER.with_name("format2").glob("*.onnx"))


def check_kernels(path, library):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.register_custom_ops_library(str(library))
    for model in (path, without_bodies(path)):
        check_answer(path, ort.InferenceSession(model, options))


def check_bodies(path):
    check_answer(path, ort.InferenceSession(path))


def check_answer(path, session):
    stored = np.load(path.with_suffix(".npz"))
    (y,) = session.run(None, {"x": stored["x"]})
    error = np.linalg.norm(y - stored["y"]) / np.linalg.norm(stored["y"])
    assert error <= stored["tolerance"], f"{path.name} is off by {error:.2g}"


def without_bodies(path):
    """onnxruntime would fall back on a body without a word if the library lacked its kernel."""
    model = onnx.load(path)
    del model.functions[:]
    return model.SerializeToString()


def outcome_of_bodies(path):
    """An onnxruntime that knows no overloads must refuse the model when it loads."""
    try:
        session = ort.InferenceSession(path)
    except (Fail, InvalidGraph):
        return "refused"
    check_answer(path, session)
    return "ran"


if __name__ == "__main__":
    for fixture in LATER_FIXTURES:
        check_bodies(fixture)
    for fixture in FIXTURES + LATER_FIXTURES:
        check_kernels(fixture, sys.argv[1])
    print("kernels: ran")
    print("bodies:", *sorted(set(map(outcome_of_bodies, FIXTURES))))
