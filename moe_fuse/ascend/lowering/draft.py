"""A model on its way to ATC. Its large constants are held apart as recipes, which run only when they are needed."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from moe_fuse.arrays import Array, DType, Shape
from moe_fuse.ascend.lowering.vocabulary import OPSET
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import ModelFile, tensors
from moe_fuse.graph import edit, facts, names, walk
from moe_fuse.operators import definitions
from moe_fuse.operators.builder import Builder

ATC_DOMAIN = "ai.onnx"  # the standard domain, as older ATC releases need it spelled beside another
_PART_VALUES = 1 << 22


@dataclass(frozen=True)
class Constant:
    dtype: DType
    shape: Shape
    parts: Callable[[], Iterable[Array]]  # the values in order, in pieces of any shape

    @classmethod
    def of(cls, values: Array) -> "Constant":
        return cls(values.dtype, values.shape, lambda: [values])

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
    """`proto` has no local function and no Constant node, its names are unique across subgraphs, and it is in order.

    A large constant is an initializer of the main graph, since ATC finds external data only there, and has no data.
    """

    def __init__(self, source: ModelFile) -> None:
        self.proto = with_constants_lifted(_inline_functions(source))
        self.constants: dict[str, Constant] = {}
        self.types: facts.Types = {}  # as declared; the rewriting adds what follows
        self.notes: list[str] = []  # what the user should know about the changes
        self.obstacles: dict[str, str] = {}  # by node: why it could not be rewritten
        self._numbers = itertools.count()
        names.make_values_unique(self.proto.graph)
        edit.prune(self.proto.graph)
        name_nodes(self.proto.graph)
        for graph in list(walk.graphs(self.proto.graph)):
            self.types |= {value.name: copy.copy(value.type) for value in (*graph.value_info, *graph.output)}
            self.types |= {value.name: copy.copy(value.type) for value in graph.input}
            found = list(graph.initializer)
            graph.ClearField("initializer")
            graph.ClearField("value_info")
            for tensor in found:
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                self.add_constant(
                    tensor.name, Constant(dtype, tuple(tensor.dims), partial(_whole, source, tensor)), graph
                )

    def add_constant(self, name: str, constant: Constant, graph: GraphProto | None = None) -> str:
        """A small one stays in `graph`, where ATC's shape inference can see it, and is written as raw data."""
        kind = helper.np_dtype_to_tensor_dtype(constant.dtype)
        self.constants[name], self.types[name] = constant, helper.make_tensor_type_proto(kind, constant.shape)
        if constant.is_large:
            self.proto.graph.initializer.add(
                name=name, data_type=kind, dims=constant.shape, data_location=TensorProto.EXTERNAL
            )
        else:
            (graph or self.proto.graph).initializer.append(numpy_helper.from_array(constant.array(), name))
        return name

    def prefix_for(self, node: NodeProto) -> str:
        """It starts with the node's name, so that a message about a new node leads back to the user's model."""
        return f"{node.name.partition('/atc.')[0]}/atc.{next(self._numbers)}/"

    def builder_for(self, node: NodeProto) -> Builder:
        return Builder(OPSET, self.prefix_for(node))


def name_nodes(graph: GraphProto) -> None:
    """ATC wires a graph by names. Inputs become nodes there, and an empty output would feed every empty input."""
    free = names.Names(value.name for value in graph.input)
    values = names.Names(names.names_in(graph))
    for node in sorted(walk.nodes(graph), key=lambda node: not node.name):  # the user's names have priority
        node.name = free.claim(node.name or node.op_type)
        if not all(node.output):
            node.output[:] = [name or values.claim(f"{node.name}/unused") for name in node.output]


def with_constants_lifted(model: ModelProto) -> ModelProto:
    """A copy in which every constant is an initializer, and neither an input nor an output. ATC takes it so anyway."""
    import onnx_ir as ir  # it loads sympy, which those who only run a lowered model can do without
    from onnx_ir.passes import common as ir_passes

    lifted = ir.from_proto(model)
    for graph in lifted.graphs():
        for position, value in enumerate(graph.outputs):
            if value.is_initializer() or ((producer := value.producer()) and producer.op_type == "Constant"):
                result = ir.Value(name=value.name, type=value.type, shape=value.shape)
                value.name = f"{value.name}/atc.constant"
                graph.append(ir.node("Identity", [value], outputs=[result]))
                graph.outputs[position] = result
    ir_passes.RemoveInitializersFromInputsPass()(lifted)
    try:
        ir_passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(lifted)
    except ValueError as error:
        raise CheckError(f"ATC reads no sparse tensor ({error}); store it dense") from error
    return ir.to_proto(lifted)


def _whole(source: ModelFile, tensor: TensorProto) -> list[Array]:
    return [source.array(tensor)]


def _inline_functions(source: ModelFile) -> ModelProto:
    """A copy of the model. ATC ignores local functions, and our own nodes get new ones."""
    model = copy.deepcopy(source.proto)
    if sparse := [tensor.values.name for graph in walk.graphs(model) for tensor in graph.sparse_initializer]:
        raise CheckError(f"ATC reads no sparse tensor, and {sparse[0]!r} is one; store it dense")
    edit.remove_where(model.functions, lambda function: function.domain == definitions.DOMAIN)
    for node in walk.nodes(model):
        if operator := definitions.operator_of(node):
            node.op_type, node.overload = operator.__name__, ""
    edit.rename_domain(model, ATC_DOMAIN, "")
    edit.prune(model.graph)
    if not model.functions:
        return model
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise MoeFuseError(f"cannot inline the functions of {source.path}: {error}; export without them") from error
