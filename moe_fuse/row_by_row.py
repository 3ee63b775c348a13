"""Lets onnxruntime run a gather-form block in little memory, for the check of an export with large static shapes.

`MatMul(Gather(weights, ids), rows)` copies a matrix for every token and choice at once. A Loop does the same product
with one copy at a time.
"""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from moe_fuse.operators.builder import Builder


class _Gathered(NamedTuple):
    gather: onnx.NodeProto
    values: list[str]  # the gather's output, and what it is transposed to
    transposed: bool = False


def multiply_row_by_row(graph: onnx.GraphProto, opset: int, stacks: Container[str]) -> None:
    """Respells each such product. `stacks` names the constants with three axes."""
    producers = {name: node for node in graph.node for name in node.output}
    readers = Counter(name for node in graph.node for name in node.input)

    def gathered(name: str) -> _Gathered | None:
        if name not in producers or readers[name] > 1:
            return None
        node = producers[name]
        settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type in ("Gather", "GatherND") and node.input[0] in stacks and not any(settings.values()):
            return _Gathered(node, [name])
        order = settings.get("perm", [])
        if order and order[:-2] == list(range(len(order) - 2)) and (inner := gathered(node.input[0])):
            return _Gathered(inner.gather, [*inner.values, name], inner.transposed != (order[-1] < order[-2]))
        return None

    nodes, replaced = [], set[str]()
    for node in graph.node:
        if node.op_type == "MatMul" and (found := gathered(node.input[0]) or gathered(node.input[1])):
            nodes += _loop(node, found, opset)
            replaced.update(found.values)
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(node for node in nodes if replaced.isdisjoint(node.output))


def _loop(product: onnx.NodeProto, matrices: _Gathered, opset: int) -> list[onnx.NodeProto]:
    (stack, ids), result, side = matrices.gather.input, product.output[0], int(product.input[1] in matrices.values)
    outer, body = Builder(opset, f"{result}/rows/"), Builder(opset, f"{result}/row/")
    op, rows = outer.op, product.input[1 - side]
    if matrices.gather.op_type == "GatherND":
        ids = op("Squeeze", ids, [-1])
    ids = op("Expand", ids, op("Slice", op("Shape", rows), [0], [-2]))
    batch, each = op("Shape", ids), op("Gather", op("Shape", rows), [-2, -1])
    rows = op("Reshape", op("Expand", rows, op("Concat", batch, each, axis=0)), op("Concat", [-1], each, axis=0))
    ids = op("Reshape", ids, [-1])

    turn = helper.make_tensor_value_info(body.name("turn"), TensorProto.INT64, [])
    going = helper.make_tensor_value_info(body.name("going"), TensorProto.BOOL, [])
    matrix = body.op("Gather", stack, body.op("Gather", ids, turn.name))
    operands = [body.op("Transpose", matrix) if matrices.transposed else matrix, body.op("Gather", rows, turn.name)]
    outputs = [body.op("Identity", going.name), body.op("MatMul", operands[side], operands[1 - side])]
    step = helper.make_graph(body.nodes, "row", [turn, going], [onnx.ValueInfoProto(name=name) for name in outputs])

    answers = op("Loop", op("Size", ids), "", body=step)
    shape = op("Concat", batch, op("Gather", op("Shape", answers), [1, 2]), axis=0)
    outer.node("Reshape", [answers, shape], [result])
    return outer.nodes
