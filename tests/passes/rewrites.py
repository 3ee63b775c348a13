"""Changes to a graph that keep its meaning."""

import string

import onnx

from moe_fuse.graph.names import rename_values
from tests.passes.editing import attributes

SHARE = 0.15


def _any(node):
    return node.op_type != "Constant"


def identities(editor):
    for node in editor.some(_any, SHARE):
        editor.wrap(node, lambda x: editor.op("Identity", x))


def transpose_pairs(editor):
    def there_and_back(x):
        order = editor.random.permutation(editor.values[x].ndim)
        editor.op("Transpose", editor.op("Transpose", x, perm=order.tolist()), perm=order.argsort().tolist())

    for node in editor.some(lambda node: _any(node) and editor.values[node.output[0]].ndim > 1, SHARE):
        editor.wrap(node, there_and_back)


def reshape_pairs(editor):
    def flatten_and_restore(x):
        editor.op("Reshape", editor.op("Reshape", x, editor.constant([-1])), editor.op("Shape", x), allowzero=1)

    def add_an_axis_and_drop_it(x):
        axis = editor.constant([editor.random.integers(editor.values[x].ndim + 1)])
        editor.op("Squeeze", editor.op("Unsqueeze", x, axis), axis)

    # Before opset 14, a Reshape cannot give an expert without tokens its shape back.
    pairs = [add_an_axis_and_drop_it, *[flatten_and_restore] * (editor.opset >= 14)]
    for node in editor.some(_any, SHARE):
        editor.wrap(node, editor.pick(pairs))


def swapped_operands(editor):
    for node in editor.some(lambda node: node.op_type in ("Add", "And", "Equal", "Max", "Min", "Mul", "Or"), 0.5):
        node.input.reverse()


def other_products(editor):
    def is_plain_product(node):
        return node.op_type == "MatMul" and all(editor.values[name].ndim >= 2 for name in node.input)

    for node in editor.some(is_plain_product, 0.6):
        a, b = node.input
        ranks = editor.values[a].ndim, editor.values[b].ndim
        batch = string.ascii_uppercase[: max(ranks) - 2]
        left, right = (batch[len(batch) + 2 - rank :] for rank in ranks)
        if not batch and editor.random.random() < 0.6:
            editor.replace(node, editor.op("Gemm", a, editor.op("Transpose", b), transB=1))
        elif editor.random.random() < 0.5:
            editor.replace(node, editor.op("Einsum", a, b, equation=f"{left}mk,{right}kn->{batch}mn"))
        else:
            editor.replace(node, editor.op("Einsum", b, a, equation=f"{right}kn,{left}mk->{batch}mn"))
    for node in editor.some(lambda node: node.op_type == "Gemm" and attributes(node).get("transB"), 0.5):
        product = editor.op("MatMul", node.input[0], editor.op("Transpose", node.input[1]))
        editor.replace(node, editor.op("Add", product, node.input[2]) if node.input[2:] else product)


def renamed(editor):
    graph = editor.graph
    public = {value.name for value in (*graph.input, *graph.output)}
    names = sorted(
        {*(n for node in graph.node for n in node.output), *(t.name for t in graph.initializer)} - public - {""}
    )
    rename_values(graph, dict(zip(names, map(str, editor.random.permutation(len(names))), strict=True)))
    for node in graph.node:
        node.ClearField("name")


def reordered(editor):
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in editor.graph.node]
    del editor.graph.node[:]
    editor.graph.node.extend(nodes[index] for index in editor.random.permutation(len(nodes)))


def without_shapes(editor):
    if editor.random.random() < 0.5:
        del editor.graph.value_info[:]


# In an order in which each still finds the tensors that were observed.
REWRITES = [
    other_products,
    swapped_operands,
    identities,
    transpose_pairs,
    reshape_pairs,
    without_shapes,
    renamed,
    reordered,
]
