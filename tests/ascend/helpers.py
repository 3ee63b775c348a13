"""Small models, and ways to run them, for the tests of the conversion."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import defs, helper, numpy_helper

from moe_fuse.ascend.lowering.vocabulary import OPSET, VOCABULARY
from moe_fuse.ascend.toolchain import folder
from moe_fuse.ascend.toolchain.parts import Part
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


# Values that are not the default, so that a plugin which drops one changes the result.
_SETTINGS = {
    "ArgMax": [{"axis": 1, "keepdims": 0}, {"axis": -1, "select_last_index": 0}, {}],
    "ArgMin": [{"axis": 1, "keepdims": 0}, {"axis": -1}],
    "Cast": [{"to": to} for to in (1, 6, 7, 9, 10, 16)],
    "Concat": [{"axis": 1}, {"axis": -1}],
    "CumSum": [{}, {"exclusive": 1}, {"reverse": 1}],
    "GatherND": [{"batch_dims": 0}],
    "LeakyRelu": [{"alpha": 0.1234567}],
    "Mod": [{"fmod": 1}],
    "Pad": [{}, {"mode": "reflect"}, {"mode": "edge"}],
    "ReduceMean": [{"axes": [-1]}, {"axes": [0, 2], "keepdims": 0}],
    "ReduceSum": [{}, {"keepdims": 0}],
    "Reshape": [{}, {"allowzero": 1}],
    "TopK": [{}, {"axis": 1, "largest": 0}],
    "Transpose": [{"perm": [2, 0, 1]}],
    "Trilu": [{}, {"upper": 0}],
}


def vocabulary_parts(dtype):
    """Every operator of the vocabulary that takes `dtype`, with each count of inputs and each attribute."""
    for kind, form in VOCABULARY.items():
        schema = defs.get_schema(kind, OPSET)
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        wanted = [f"tensor({'float' if dtype == np.float32 else dtype})", "tensor(int64)", "tensor(bool)"]
        usual = [{}, {"axis": 1}, {"axis": -1}] if "axis" in form.attributes else [{}]
        if kind == "ConstantOfShape":
            usual = [{}, {"value": numpy_helper.from_array(np.full(1, 3, np.float16 if dtype.kind == "V" else dtype))}]
        for count in (count for count in range(1, 6 if kind != "Concat" else 3) if count in form.inputs):
            formals = [schema.inputs[min(position, len(schema.inputs) - 1)].type_str for position in range(count)]
            found = [next((w for w in wanted if w in allowed.get(name, [name])), None) for name in formals]
            if None in found:
                continue
            dtypes = [dtype if name == wanted[0] else np.dtype(name[7:-1]) for name in found]
            for settings in _SETTINGS.get(kind, usual):
                node = helper.make_node(kind, [], ["y"] * (1 + (kind == "TopK")), **settings)
                yield Part(f"{kind} {settings} {dtypes}", node, dtypes)
