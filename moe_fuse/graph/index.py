"""Looks up who makes and who reads each value of a graph, and the values that are constant."""

from collections import defaultdict
from collections.abc import Callable

from onnx import GraphProto, NodeProto, TensorProto

from moe_fuse.arrays import Array
from moe_fuse.graph import walk

ReadTensor = Callable[[TensorProto], Array]


class Index:
    """Of the graph's own nodes, as they are now. A node reads whatever its subgraphs do."""

    def __init__(self, graph: GraphProto, read: ReadTensor) -> None:
        self.graph, self.read = graph, read
        self.outputs = {value.name for value in graph.output}
        self.producers = {name: node for node in graph.node for name in node.output if name}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        replaceable = {value.name for value in graph.input}
        self.constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in replaceable}
        for node in graph.node:
            for name in dict.fromkeys(walk.reads(node)):
                self.readers[name].append(node)
            if is_standard(node, "Constant") and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t

    def made_by(self, name: str, *kinds: str) -> NodeProto | None:
        """The node that makes `name`, if it is one of these standard operators."""
        node = self.producers.get(name)
        return node if node is not None and is_standard(node, *kinds) else None

    def constant(self, name: str) -> Array | None:
        return self.read(self.constants[name]) if name in self.constants else None


def is_standard(node: NodeProto, *kinds: str) -> bool:
    return node.op_type in kinds and node.domain in walk.STANDARD_DOMAINS
