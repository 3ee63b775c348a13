"""Runs a case through onnxruntime. The model has no function body, so only the kernels can answer."""

import numpy as np
import onnxruntime as ort
from onnx import helper

from moe_fuse import runtime
from moe_fuse.operators.definitions import DOMAIN, VERSION


def model_of(case, initializers=()):
    """Values cross the boundary as float32 where they are bfloat16, which onnxruntime's Python API lacks."""
    inputs, outputs, before, after = [], [], [], []
    for name, array in case.inputs.items():
        inputs.append(_value(f"outer_{name}", _outer(array.dtype)))
        before.append(helper.make_node("Cast", [f"outer_{name}"], [name], to=_onnx_type(array.dtype)))
    for name, dtype in zip(case.kind.outputs, case.output_types, strict=True):
        outputs.append(_value(f"outer_{name}", _outer(dtype)))
        after.append(helper.make_node("Cast", [name], [f"outer_{name}"], to=_onnx_type(_outer(dtype))))
    present = {*case.inputs, *(tensor.name for tensor in initializers)}
    operands = [name if name in present else "" for name in case.kind.inputs]
    node = helper.make_node(case.kind.__name__, operands, case.kind.outputs, domain=DOMAIN, **case.attributes)
    graph = helper.make_graph([*before, node, *after], "case", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, VERSION)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def open_case(case, threads=2):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return runtime.session(model_of(case).SerializeToString(), threads=threads, options=options)


def run_case(case, session=None):
    with np.errstate(invalid="ignore"):
        feeds = {f"outer_{name}": array.astype(_outer(array.dtype)) for name, array in case.inputs.items()}
        outputs = (session or open_case(case)).run(None, feeds)
        return [output.astype(dtype) for output, dtype in zip(outputs, case.output_types, strict=True)]


def _outer(dtype):
    return np.dtype(np.float32 if np.dtype(dtype).name == "bfloat16" else dtype)


def _onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value(name, dtype):
    return helper.make_tensor_value_info(name, _onnx_type(dtype), None)
