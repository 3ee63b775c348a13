"""Changes to one node that are likely to alter a graph's meaning, or to break it."""

import numpy as np
import onnx
from onnx import helper

_RELATIVES = [
    ("Add", "Sub", "Mul", "Div", "Max", "Min"),
    ("Sigmoid", "Tanh", "Relu", "Erf", "Softplus", "Neg"),
    ("Softmax", "LogSoftmax", "Hardmax"),
    ("ReduceSum", "ReduceMean", "ReduceMax"),
    ("Equal", "Greater", "Less", "GreaterOrEqual"),
]


def _is_float(editor, name):
    return editor.values[name].dtype.kind == "f"


def other_operator(editor, nodes):
    node, family = editor.pick((n, family) for n in nodes for family in _RELATIVES if n.op_type in family)
    node.op_type = editor.pick(op for op in family if op != node.op_type)


def other_attribute(editor, nodes):
    kinds = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS, onnx.AttributeProto.STRING)
    attribute = editor.pick(a for node in nodes for a in node.attribute if a.type in kinds and a.name != "equation")
    if attribute.ints:
        attribute.ints.reverse()
    elif attribute.s:
        attribute.s = editor.pick([b"none", b"mul", b"max"])
    else:
        attribute.i = editor.pick({0, 1, -1} - {attribute.i})


def other_constant(editor, nodes):
    literals = {tensor.name for tensor in editor.graph.initializer}
    literals |= {node.output[0] for node in editor.graph.node if node.op_type == "Constant"}
    places = ((n, i) for n in nodes for i, name in enumerate(n.input) if name in literals and editor.values[name].size)
    node, position = editor.pick(places)
    value = editor.values[node.input[position]].copy()
    index = editor.random.integers(value.size)
    value.flat[index] = value.flat[index] * 1.5 + 0.25 if value.dtype.kind == "f" else value.flat[index] ^ 1
    node.input[position] = editor.constant(value)


def extra_operation(editor, nodes):
    node = editor.pick(node for node in nodes if _is_float(editor, node.output[0]))
    dtype = editor.values[node.output[0]].dtype

    def number(value):
        return editor.constant(value, dtype)

    def rounded(x):
        editor.op("Cast", editor.op("Cast", x, to=onnx.TensorProto.FLOAT16), to=helper.np_dtype_to_tensor_dtype(dtype))

    steps = [
        lambda x: editor.op("Mul", x, number(1.25)),
        lambda x: editor.op("Add", x, number(0.125)),
        lambda x: editor.op("Clip", x, number(-400), number(400)),  # out of the reach of ordinary inputs
        lambda x: editor.op("Relu", x),
        lambda x: editor.op("Neg", x),
        lambda x: editor.op("Mul", x, x),
        lambda x: editor.op("CumSum", x, editor.constant(0)),
        rounded,
    ]
    editor.wrap(node, editor.pick(steps))


def skipped_node(editor, nodes):
    def alike(a, b):
        return (editor.values[a].shape, editor.values[a].dtype) == (editor.values[b].shape, editor.values[b].dtype)

    single = [node for node in nodes if len(node.output) == 1]
    editor.replace(*editor.pick((n, name) for n in single for name in n.input if name and alike(name, n.output[0])))


def other_input(editor, nodes):
    """Reads another tensor of the same shape: another expert's weights, say, or its tokens."""
    node = editor.pick(node for node in nodes if node.input)
    position = editor.pick(index for index, name in enumerate(node.input) if name)
    old = editor.values[node.input[position]]
    lookalikes = (name for name, new in editor.values.items() if (new.shape, new.dtype) == (old.shape, old.dtype))
    different = [name for name in lookalikes if not np.array_equal(editor.values[name], old)]
    node.input[position] = editor.pick(different or node.input)


MUTATIONS = [other_operator, other_attribute, other_constant, extra_operation, skipped_node, other_input]
