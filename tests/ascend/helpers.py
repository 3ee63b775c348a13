"""Small models, and ways to run them, for the tests of the conversion."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from moe_fuse.ascend import folder
from moe_fuse.files import open_model
from moe_fuse.report import silent

SOC = "Ascend910B3"


def parse(graph, opset=18, functions="", **weights):
    """A model from ONNX's text syntax, with `weights` as initializers."""
    imports = f'"": {opset}' + "".join(f', "{name}": 1' for name in ("com.microsoft", "local") if f"{name}." in graph)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {graph} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def saved(model, tmp_path, name="model.onnx"):
    onnx.save(model, tmp_path / name)
    return open_model(tmp_path / name)


def written(draft, tmp_path):
    (tmp_path / "written").mkdir()
    return folder.write_model(tmp_path / "written", draft.proto, draft.constants, silent)


def run_stock(path, feeds):
    """On an onnxruntime that knows nothing of moe-fuse."""
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def worst_token_error(found, expected):
    found, expected = (np.asarray(array, np.float64) for array in (found, expected))
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
