"""A small model with weights in every place that can hold them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from moe_fuse.files import ModelWriter, open_model

SIZE = 32
X = np.random.default_rng(0).standard_normal((2, SIZE), np.float32)
DATA = "model.onnx.data"


def matrix(name, seed):
    return numpy_helper.from_array(np.random.default_rng(seed).standard_normal((SIZE, SIZE), np.float32), name)


def _rows(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", SIZE])


def sample(seed=0):
    """Multiplies by an initializer, a Constant, a branch's initializer and a function's Constant."""
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    product = [
        helper.make_node("Constant", [], ["w"], value=matrix("in_function", seed + 1)),
        helper.make_node("MatMul", ["a", "w"], ["b"]),
    ]
    function = helper.make_function("local", "Project", ["a"], ["b"], product, opsets[:1])
    then_nodes = [helper.make_node("MatMul", ["second", "in_branch"], ["then"])]
    branches = {
        "then_branch": helper.make_graph(then_nodes, "then", [], [_rows("then")], [matrix("in_branch", seed + 2)]),
        "else_branch": helper.make_graph([helper.make_node("Neg", ["second"], ["else"])], "else", [], [_rows("else")]),
    }
    nodes = [
        helper.make_node("MatMul", ["x", "weight"], ["first"]),
        helper.make_node("Constant", [], ["constant"], value=matrix("in_constant", seed + 3)),
        helper.make_node("MatMul", ["first", "constant"], ["second"]),
        helper.make_node("If", ["flag"], ["third"], **branches),
        helper.make_node("Project", ["third"], ["fourth"], domain="local"),
        helper.make_node("Reshape", ["fourth", "shape"], ["y"]),
    ]
    small = [numpy_helper.from_array(np.array(value), name) for name, value in [("flag", True), ("shape", [-1, SIZE])]]
    graph = helper.make_graph(nodes, "sample", [_rows("x")], [_rows("y")], [matrix("weight", seed), *small])
    return helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=8)


def save_external(model, path, **options):
    """Saves a copy with every tensor, however small, in `DATA`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"location": DATA, "size_threshold": 0, "convert_attribute": True} | options
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), path, save_as_external_data=True, **options)
    return path


def edit(path, change):
    """Applies `change` to the file's first initializer."""
    model = onnx.load(path, load_external_data=False)
    change(model.graph.initializer[0])
    path.write_bytes(model.SerializeToString())


def set_entry(tensor, key, value):
    next(entry for entry in tensor.external_data if entry.key == key).value = str(value)


def copy(source, output, external=True):
    model = open_model(source)
    with ModelWriter(output, model, external=external) as writer:
        return writer.publish(model.proto)


def run(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options).run(None, {"x": X})[0]


def listing(folder):
    return sorted(path.name for path in folder.iterdir())
