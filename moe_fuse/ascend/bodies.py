"""What the function bodies of the Ascend nodes share."""

from collections.abc import Callable

from onnx import NodeProto

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.graph import edit, walk
from moe_fuse.operators.bodies import experts
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul


def product_with(
    body: Builder, op: GroupedMatmul, types: dict[str, DType], matrix: Callable[[Builder, str], str]
) -> list[str]:
    """The plain product's loop, in which `matrix` makes an expert's float32 [N,K] instead of looking it up."""
    results = experts.grouped_matmul(body, op, types | {"weights": FLOAT32})

    def replaced(node: NodeProto) -> list[NodeProto]:
        if node.input[:1] != ["weights"]:
            return [node]
        step = Builder(body.opset, "matrix_")
        step.node("Identity", [matrix(step, node.input[1])], node.output)
        return step.nodes

    for loop in (graph for node in body.nodes for graph in walk.subgraphs(node)):
        edit.set_nodes(loop, [new for node in loop.node for new in replaced(node)])
    return results
