"""Small models made of our operators, run on a stock onnxruntime."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from moe_fuse.arrays import BFLOAT16, FLOAT32
from moe_fuse.operators import bodies, storage
from moe_fuse.operators.builder import Builder


def value_info(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def model_of(builder, inputs, outputs, constants=None):
    initializers = [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()]
    graph = helper.make_graph(builder.nodes, "test", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", builder.opset)], ir_version=7)
    bodies.attach(model, builder.functions.values())
    return model


def with_zero_points(matrix, bits):
    """Random codes of the shape of `matrix`, in blocks of 32, with scales drawn from it."""
    rng, scales = np.random.default_rng(0), matrix[:, ::32] / 2**bits
    codes, zero_points = (rng.integers(0, 2**bits, like.shape, np.uint8) for like in (matrix, scales))
    return storage.Quantised(codes, scales, zero_points, bits, 32)


def pack(chosen, matrices):
    """A node's weight inputs by name, and the plain matrices that they stand for."""
    experts = [chosen.pack(matrix) for matrix in matrices]
    parts = zip(storage.Packed._fields, zip(*experts, strict=True), strict=True)
    packed = {name: np.stack(slices) for name, slices in parts if slices[0] is not None}
    return packed, [storage.unpack(chosen.op, expert) for expert in experts]


def stock_session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options)


def run_body(op, opset, expected, **arrays):
    """Checks and runs one node whose outputs have the types of `expected`. Inputs that are None are left out."""
    arrays = {name: array for name, array in arrays.items() if array is not None}
    builder = Builder(opset, "test/")
    # onnxruntime exchanges no bfloat16 with NumPy, so such values cross as float32.
    feeds = {name: array.astype(_crossing(array.dtype)) for name, array in arrays.items()}
    operands = {name: (builder.cast(name, array.dtype), array.dtype) for name, array in arrays.items()}
    outputs = []
    for name, like in zip(bodies.call(builder, op, **operands), expected, strict=True):
        crossing = builder.cast(name, FLOAT32) if like.dtype == BFLOAT16 else name
        outputs.append(value_info(crossing, _crossing(like.dtype), [None] * like.ndim))
    inputs = [value_info(name, array.dtype, [None] * array.ndim) for name, array in feeds.items()]
    model = model_of(builder, inputs, outputs)
    onnx.checker.check_model(model, full_check=True)
    return stock_session(model).run(None, feeds)


def _crossing(dtype):
    return FLOAT32 if dtype == BFLOAT16 else dtype
