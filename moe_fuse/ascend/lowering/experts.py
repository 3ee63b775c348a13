"""Turns the `moe_fuse` nodes into the nodes of the Ascend kernels, with their weights and their function bodies."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import FunctionProto, NodeProto, helper

from moe_fuse.arrays import FLOAT32, Array, DType, Shape
from moe_fuse.ascend import operators, vendor
from moe_fuse.ascend.lowering import narrow_weights
from moe_fuse.ascend.lowering.draft import Constant, Draft
from moe_fuse.ascend.lowering.vocabulary import OPSET
from moe_fuse.errors import CheckError
from moe_fuse.graph import edit, facts, walk
from moe_fuse.operators import bodies, definitions, storage
from moe_fuse.operators.bodies import experts, routing
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoERouter
from moe_fuse.quantisation.formats import Quantised

_PACKED_INPUTS = ("weights", "scales", "zero_points")
_Stored = tuple[operators.MoeFuseNarrowMatmul | None, list[str]]


def lower_fused_nodes(draft: Draft) -> None:
    stored: dict[tuple[object, ...], _Stored] = {}  # layers that share their experts still do

    def replace(node: NodeProto) -> list[NodeProto]:
        if definitions.operator_of(node) not in operators.LOWERED:
            return [node]
        if (dtype := facts.dtype_of(draft.types, node.input[0])) is None:
            raise CheckError(
                f"the type of the input of node {node.name!r} is unknown; run ONNX's shape inference first"
            )
        builder, narrow = draft.builder_for(node), None
        if node.op_type == GroupedMatmul.__name__:
            key = (dtype, node.input[1], *node.input[6:])
            if key not in stored:
                kernel, constants = _store(Matrices(draft, node), dtype)
                stored[key] = kernel, [draft.add_constant(builder.name("weights"), each) for each in constants]
            narrow, (node.input[1], *scales) = stored[key]
            node.input[6:7] = scales
        elif node.op_type == MoERouter.__name__ and not all(node.input):  # a later input would take the bias's place
            zeros = np.zeros(MoERouter.from_node(node).experts, FLOAT32)
            node.input[1] = draft.add_constant(builder.name("bias"), Constant.of(zeros))
        operators.expand(builder, node, dtype, narrow)
        builder.nodes[-1].name = node.name
        return builder.nodes

    for graph in walk.graphs(draft.proto.graph):
        edit.set_nodes(graph, [added for node in graph.node for added in replace(node)])
    attach_bodies(draft)


def attach_bodies(draft: Draft) -> None:
    """So that a stock onnxruntime runs the model. ATC needs each node under its plain name, so they are overloads."""
    functions: dict[str, FunctionProto] = {}
    for node in walk.nodes(draft.proto.graph):
        if node.domain == operators.DOMAIN:
            function = _record(draft, node)
            node.overload = function.overload
            functions[function.overload] = function
    draft.proto.ClearField("functions")
    draft.proto.functions.extend(functions.values())
    draft.proto.opset_import.add(domain=operators.DOMAIN, version=operators.VERSION)


def _record(draft: Draft, node: NodeProto) -> FunctionProto:
    """Notes the type of what passes between the kernels of one fused node, and returns the node's function."""
    op = operators.kernel_of(node)
    found = (facts.dtype_of(draft.types, name) for name in node.input)
    dtypes = [usual if dtype is None else dtype for dtype, usual in zip(found, op.signatures[0], strict=False)]
    shapes = [tuple(size or 0 for size in facts.shape_of(draft.types, name) or ()) for name in node.input]
    if node.output[0] not in draft.types:
        width = shapes[1][1] if isinstance(op, operators.Product) else None
        kind = helper.np_dtype_to_tensor_dtype(getattr(op, "output_type", dtypes[0]))
        draft.types[node.output[0]] = helper.make_tensor_type_proto(kind, [None, width])
    return function_of(op, dtypes, shapes)


class Matrices:
    """The experts of a GroupedMatmul, which are read one at a time."""

    def __init__(self, draft: Draft, node: NodeProto) -> None:
        self._draft, self.op, self.name = draft, GroupedMatmul.from_node(node), node.input[1]
        named = dict(zip(self.op.inputs, node.input, strict=False))
        names = [named.get(role) for role in _PACKED_INPUTS]
        if not all(name in draft.constants for name in names if name):
            raise CheckError(f"the weights of node {node.name!r} are not constants; fuse the original model again")
        self._stored = draft.constants[self.name]
        self.scales, self._zero_points = (draft.constants[name] if name else None for name in names[1:])
        self.shape = (self._stored.shape[0], self.op.weight_rows, self.op.in_features)

    def _packed(self) -> Iterator[storage.Packed]:
        extras = [extra.array() if extra else None for extra in (self.scales, self._zero_points)]
        for expert, own in enumerate(self._stored.array()):
            yield storage.Packed(own, *(None if extra is None else extra[expert] for extra in extras))

    def values(self) -> Iterator[Array]:
        return (storage.unpack(self.op, each) for each in self._packed())

    def quantised(self) -> Iterator[Quantised]:
        return (matrix for each in self._packed() if isinstance(matrix := storage.read_back(self.op, each), Quantised))

    def note_widening(self, dtype: DType) -> None:
        if self.op.format or self._stored.dtype.itemsize < dtype.itemsize:
            kind = self.op.format.name if self.op.format else self._stored.dtype.name
            hint = " --dtype bf16 or fp16 would halve them." if dtype == FLOAT32 else ""
            self._draft.notes.append(
                f"Widened the experts' weights from {kind} to {dtype.name}, their input's type.{hint}"
            )


def _store(matrices: Matrices, dtype: DType) -> tuple[operators.MoeFuseNarrowMatmul | None, list[Constant]]:
    """Integer weights keep their codes. Any others become [E,N,K] in the type of the rows."""
    if matrices.scales and (narrow := narrow_weights.kernel_for(next(matrices.quantised()), matrices.scales.dtype)):
        return narrow, narrow_weights.constants(narrow, matrices.shape, matrices.quantised)
    matrices.note_widening(dtype)
    return None, [Constant(FLOAT32, matrices.shape, matrices.values).astype(dtype, matrices.name)]


def function_of(op: operators.Kernel, dtypes: Sequence[DType], shapes: Sequence[Shape]) -> FunctionProto:
    """A node's body, given its inputs. Of their sizes it needs only those of weights, and the width of products."""
    types = dict(zip(op.inputs, dtypes, strict=False))

    def generate(body: Builder) -> list[str]:
        match op:
            case vendor.BuiltIn():
                return op.body(body, dtypes[0], list(shapes))
            case operators.MoeFuseRouter():
                return routing.router(body, op, types)
            case operators.MoeFuseDispatch():
                return routing.dispatch(body, op, types)
            case operators.MoeFuseCombine():
                return experts.combine(body, op, types)
            case operators.MoeFuseGather():
                return [body.cast(experts.gather_rows(body, op.k, types), dtypes[0])]
            case operators.MoeFuseGroupedMatmul():
                _, rows, columns = shapes[1]
                return experts.grouped_matmul(body, GroupedMatmul(columns, rows), types | {"x": op.output_type})
            case operators.MoeFuseNarrowMatmul():
                return narrow_weights.body(body, op, types, shapes)
            case _:
                settings = dataclasses.asdict(op)
                dtype = settings.pop("output_type")
                step = GroupedMatmul(0, shapes[0][1] // (1 + settings["gated"]), **settings)
                return [body.cast(experts.epilogue(body, step, "products"), dtype)]

    return bodies.define(operators.DOMAIN, op, OPSET, types, generate)
