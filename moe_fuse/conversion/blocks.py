"""Reads the blocks of a fused model back: their nodes, and each expert's matrix."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto, TensorProto, helper

from moe_fuse.arrays import FLOAT32, Array, DType
from moe_fuse.files import ModelFile
from moe_fuse.graph import facts, walk
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch, MoERouter, operator_of
from moe_fuse.operators.storage import Matrix, Packed, read_back


class Unconvertible(Exception):
    """The block stays as it is. The message says why."""


class FusedModel:
    """An index over the graph and its subgraphs, whose values must have unique names."""

    def __init__(self, source: ModelFile) -> None:
        self.source, self.opset = source, facts.opset_of(source.proto)
        graph = source.proto.graph
        self.nodes = list(walk.nodes(graph))
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.reads = Counter(name for node in self.nodes for name in node.input)
        self.reads.update(value.name for inner in walk.graphs(graph) for value in inner.output)
        replaceable = {value.name for value in graph.input}
        self._tensors = {t.name: t for g in walk.graphs(graph) for t in g.initializer if t.name not in replaceable}
        literals = (node for node in self.nodes if node.op_type == "Constant" and node.domain in walk.STANDARD_DOMAINS)
        self._tensors |= {node.output[0]: a.t for node in literals for a in node.attribute if a.name == "value"}

    def constant(self, name: str) -> Array | None:
        return self.source.array(self._tensors[name]) if name in self._tensors else None

    def blocks(self) -> list["Block"]:
        """A block is the nodes that follow one plan."""
        by_offsets, by_inverse = {}, {}
        for node in self.nodes:
            if operator_of(node) in (MoERouter, MoEDispatch):
                plan = dict(zip((operator_of(node) or MoERouter).outputs, node.output, strict=False))
                by_offsets[plan.get("offsets")] = by_inverse[plan.get("inverse")] = Block(node)
        for node in self.nodes:
            if operator_of(node) is GroupedMatmul and (block := by_offsets.get(inputs_of(node).get("offsets"))):
                block.products.append(node)
            elif operator_of(node) is MoECombine and (block := by_inverse.get(inputs_of(node).get("inverse"))):
                block.combines.append(node)
        return [block for block in by_offsets.values() if block.products]

    def result_type(self, node: NodeProto) -> DType:
        """The last Cast of the node's body tells it, even where inference stops at another domain's operator."""
        key = walk.function_key(node)
        for function in (f for f in self.source.proto.functions if walk.function_key(f) == key):
            producers = {name: inner for inner in function.node for name in inner.output}
            last = producers.get(function.output[0])
            while last is not None and last.op_type == "Identity":
                last = producers.get(last.input[0])
            if last is not None and last.op_type == "Cast":
                return helper.tensor_dtype_to_np_dtype(facts.attributes_of(last)["to"])
        if (dtype := facts.dtype_of(self._types, node.input[0])) is None:
            raise Unconvertible(f"the type of {node.input[0]!r} is unknown; run ONNX's shape inference first")
        return dtype

    @functools.cached_property
    def _types(self) -> facts.Types:
        return facts.infer_types(self.source.proto)


@dataclass
class Block:
    router: NodeProto  # a MoERouter or a MoEDispatch
    products: list[NodeProto] = field(default_factory=list)
    combines: list[NodeProto] = field(default_factory=list)

    @property
    def experts(self) -> int:
        return int(facts.attributes_of(self.router)["experts"])

    @property
    def top_k(self) -> int:
        gathering = (node for node in self.products if "order" in inputs_of(node))
        return GroupedMatmul.from_node(next(gathering, self.products[0])).k


class Product:
    """One GroupedMatmul node. Indexing it gives an expert's plain [N,K] matrix, in float32."""

    def __init__(self, model: FusedModel, node: NodeProto, experts: int) -> None:
        self.node, self.op, self.inputs = node, GroupedMatmul.from_node(node), inputs_of(node)
        self.experts, self.dtype = experts, model.result_type(node)
        self._stored: dict[str, Array] = {}
        for role in (role for role in (*Packed._fields, "bias") if role in self.inputs):
            values = model.constant(self.inputs[role])
            if values is None or values.shape[:1] != (experts,):
                raise Unconvertible(f"{self.inputs[role]!r} is not a stored tensor with an entry for each expert")
            self._stored[role] = values
        self.bias = self._stored.get("bias")
        try:
            fits = self[0].shape == (self.op.weight_rows, self.op.in_features)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            fits = False
        if not fits or (self.bias is not None and self.bias.shape[1:] != (self.op.weight_rows,)):
            raise Unconvertible(f"the weights of node {node.name!r} do not fit its attributes")

    def matrix(self, expert: int) -> Matrix:
        """As it is stored: codes and scales, or floats of the stored type."""
        parts = {role: stack[expert] for role, stack in self._stored.items() if role in Packed._fields}
        return read_back(self.op, Packed(**parts))

    def matrices(self) -> Iterator[Matrix]:
        return map(self.matrix, range(self.experts))

    def __getitem__(self, expert: int) -> Array:
        return values_of(self.matrix(expert)).astype(FLOAT32, copy=False)


@dataclass
class Rewrite:
    """What takes the place of some nodes. The builder's nodes go where the last of them was."""

    old: list[NodeProto]
    builder: Builder
    tensors: list[TensorProto] = field(default_factory=list)
    storage: str = ""  # as the report names it
    losses: tuple[str, ...] = ()  # keys of `tolerances.LOSSY`


def inputs_of(node: NodeProto) -> dict[str, str]:
    """The inputs that one of our nodes has, by role."""
    roles = operator.inputs if (operator := operator_of(node)) else ()
    return {role: name for role, name in zip(roles, node.input, strict=False) if name}


def values_of(matrix: Matrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.values()


def bind(builder: Builder, roles: dict[str, str]) -> None:
    """Nodes written for a function body read their inputs by role. This makes them read the graph's values."""
    for node in builder.nodes:
        node.input[:] = [roles.get(name, name) for name in node.input]
