"""A model on its way to ATC. Its large constants are held apart as recipes, which run only when they are needed."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from moe_fuse.arrays import Array, DType, Shape
from moe_fuse.ascend import graphs, names, operators
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import ModelFile, tensors
from moe_fuse.graph import walk
from moe_fuse.operators import definitions
from moe_fuse.operators.builder import Builder

ATC_DOMAIN = "ai.onnx"  # the standard domain, as older ATC releases need it spelled beside another
_PART_VALUES = 1 << 22
_LITERAL_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}

# Given a node, adds its replacement to the builder and returns true, or returns false to keep the node.
Rule = Callable[[Builder, NodeProto], bool]


@dataclass(frozen=True)
class Constant:
    dtype: DType
    shape: Shape
    parts: Callable[[], Iterable[Array]]  # the values in order, in pieces of any shape

    def array(self) -> Array:
        """A single part is not copied."""
        parts = [part.reshape(-1) for part in self.parts()]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(self.shape)

    def pieces(self) -> Iterator[Array]:
        """The values, flat, a few megabytes at a time."""
        for flat in (part.reshape(-1) for part in self.parts()):
            yield from (flat[start : start + _PART_VALUES] for start in range(0, max(flat.size, 1), _PART_VALUES))

    def astype(self, dtype: DType, name: str) -> "Constant":
        """`name` is for the error that an overflow raises."""
        return Constant(dtype, self.shape, lambda: (_convert(piece, dtype, name) for piece in self.pieces()))

    @property
    def is_large(self) -> bool:
        return self.dtype.kind != "O" and math.prod(self.shape) * self.dtype.itemsize >= tensors.SMALL_BYTES


def _convert(values: Array, dtype: DType, name: str) -> Array:
    with np.errstate(over="ignore"):
        converted = values.astype(dtype, copy=False)
    if dtype == np.float16 and (overflows := np.isinf(converted) & np.isfinite(values)).any():
        raise CheckError(f"{name!r} holds {float(values[overflows][0]):g}, which overflows fp16; use --dtype bf16")
    return converted


class Draft:
    """`proto` calls no local function but ours, its names are unique across subgraphs, and its nodes are in order.

    A large constant is an initializer of the main graph, since ATC finds external data only there, and has no data.
    """

    def __init__(self, source: ModelFile) -> None:
        self.proto = _inline_functions(source)
        self.constants: dict[str, Constant] = {}
        self.notes: list[str] = []  # what the user should know about the changes
        self._numbers = itertools.count()
        graph = self.proto.graph
        inputs = graphs.fed_inputs(graph)
        graph.ClearField("input")
        graph.input.extend(inputs)
        names.name_values(graph)
        names.name_nodes(graph)
        for scope in self.graphs():
            self._take_constants(scope, source)
        graphs.prune(self.proto.graph)

    def graphs(self) -> Iterator[GraphProto]:
        return graphs.graphs_in(self.proto.graph)

    def add_constant(self, name: str, constant: Constant) -> str:
        self.constants[name] = constant
        if constant.is_large:
            kind = helper.np_dtype_to_tensor_dtype(constant.dtype)
            tensor = TensorProto(name=name, data_type=kind, dims=constant.shape, data_location=TensorProto.EXTERNAL)
        else:
            tensor = numpy_helper.from_array(constant.array(), name)
        self.proto.graph.initializer.append(tensor)
        return name

    def builder_for(self, node: NodeProto) -> Builder:
        """Its names start with the node's, so that a message about one of them leads back to the user's model."""
        return Builder(graphs.opset_of(self.proto), f"{node.name}/atc{next(self._numbers)}/")

    def rewrite(self, rule: Rule) -> bool:
        """Offers every node to `rule`, and returns whether any was replaced."""
        changed = False
        for graph in self.graphs():
            nodes: list[NodeProto] = []
            for node in graph.node:
                builder = self.builder_for(node)
                replaced = rule(builder, node)
                nodes += builder.nodes if replaced else [node]
                changed |= replaced
            graphs.set_nodes(graph, nodes)
        return changed

    def _take_constants(self, graph: GraphProto, source: ModelFile) -> None:
        """Rewrites each constant with raw data or none. Of a Constant node, ATC reads only the attribute `value`."""
        is_main = graph is self.proto.graph
        outputs = {value.name for value in graph.output}
        found = {tensor.name: tensor for tensor in graph.initializer}
        nodes = []
        for node in graph.node:
            if node.op_type == "Constant" and (tensor := _value_of(node)) is not None:
                found[node.output[0]] = tensor
            else:
                nodes.append(node)
        graph.ClearField("initializer")
        small = Builder(0, "")
        for name, tensor in found.items():
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            constant = Constant(dtype, tuple(tensor.dims), partial(_whole, source, tensor))
            if is_main or (constant.is_large and name not in outputs):
                self.add_constant(name, constant)
            else:
                self.constants[name] = constant
                small.node("Constant", [], [name], value=numpy_helper.from_array(constant.array()))
        graphs.set_nodes(graph, small.nodes + nodes)


def _whole(source: ModelFile, tensor: TensorProto) -> list[Array]:
    return [source.array(tensor)]


def _value_of(constant: NodeProto) -> TensorProto | None:
    """None for strings and sparse tensors, which the preflight refuses."""
    for attribute in constant.attribute:
        if attribute.name == "value":
            return attribute.t
        if attribute.name in _LITERAL_TYPES:
            return numpy_helper.from_array(
                np.array(helper.get_attribute_value(attribute), _LITERAL_TYPES[attribute.name])
            )
    return None


def _inline_functions(source: ModelFile) -> onnx.ModelProto:
    """A copy of the model. ATC ignores local functions."""
    model = graphs.with_domain_renamed(source.proto, ATC_DOMAIN, "")
    ours = [function for function in model.functions if function.domain in (definitions.DOMAIN, operators.DOMAIN)]
    for node in walk.nodes(model.graph):  # the bodies are written anew, so their numbers mean nothing here
        if operator := definitions.operator_of(node):
            node.op_type = operator.__name__
    if len(ours) == len(model.functions):
        return model
    for function in ours:
        model.functions.remove(function)
    graphs.prune(model.graph)
    try:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise MoeFuseError(f"cannot inline the functions of {source.path}: {error}; export without them") from error
    model.functions.extend(ours)
    return model
