"""Small rewrites that spare work around the layers."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from moe_fuse.generating import interface
from moe_fuse.graph import edit
from moe_fuse.graph.facts import opset_of
from moe_fuse.graph.index import Index, ReadTensor
from moe_fuse.graph.names import free_prefixes
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, DenseMatmul, operator_of

_BY_ELEMENT = ("Add", "Cast", "Div", "Mul", "Tanh")


def select_logits(model: ModelProto, read: ReadTensor) -> bool:
    """Cuts the tokens ahead of the output head, as a new input says. False if the head is of no known form."""
    graph = model.graph
    if any(value.name == interface.FIRST_LOGIT for value in graph.input):
        return True
    index, chain = Index(graph, read), [interface.LOGITS]

    def is_constant(name: str, most_axes: int) -> bool:
        return name in index.constants and len(index.constants[name].dims) <= most_axes

    while (node := index.made_by(chain[-1], *_BY_ELEMENT)) and all(is_constant(name, 1) for name in node.input[1:]):
        chain.append(node.input[0])
    head = index.producers.get(chain[-1])
    if head is None or index.readers[interface.LOGITS] or any(len(index.readers[name]) != 1 for name in chain[1:]):
        return False
    if operator_of(head) is not DenseMatmul:
        turn = index.made_by(head.input[-1], "Transpose")
        if not index.made_by(chain[-1], "MatMul") or not is_constant((turn or head).input[0 if turn else 1], 2):
            return False

    builder = Builder(opset_of(model), next(free_prefixes(model, f"{DOMAIN}.logits")))
    head.input[0] = builder.op("Slice", head.input[0], interface.FIRST_LOGIT, [np.iinfo(np.int64).max], [1])
    graph.input.append(helper.make_tensor_value_info(interface.FIRST_LOGIT, TensorProto.INT64, [1]))
    graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.int64), interface.FIRST_LOGIT))
    edit.replace_nodes(graph, builder.nodes)
    edit.remove_where(graph.value_info, lambda value: value.name in chain)
    logits = next(value for value in graph.output if value.name == interface.LOGITS)
    logits.type.tensor_type.shape.dim[1].dim_param = "logit_tokens"
    return True


def divide_in_norms(model: ModelProto, read: ReadTensor) -> None:
    """x * (1 / sqrt(s)) becomes x / sqrt(s): only then does onnxruntime run an RMS norm as one node, not seven."""
    index = Index(model.graph, read)
    for node in model.graph.node:
        if index.made_by(node.output[0], "Mul"):
            reciprocal = index.made_by(node.input[1], "Reciprocal")
            if reciprocal and index.made_by(reciprocal.input[0], "Sqrt"):
                node.op_type, node.input[1] = "Div", reciprocal.input[0]
    edit.prune(model.graph)
