"""Turns the `moe_fuse` nodes into the nodes of the Ascend kernels, with their weights and their function bodies."""

import dataclasses
from collections.abc import Iterator, Sequence

from onnx import FunctionProto, NodeProto, helper

from moe_fuse.arrays import FLOAT32, DType, Shape
from moe_fuse.ascend import operators
from moe_fuse.ascend.lowering import narrow_weights
from moe_fuse.ascend.lowering.draft import Constant, Draft
from moe_fuse.ascend.lowering.vocabulary import OPSET
from moe_fuse.errors import CheckError
from moe_fuse.graph import edit, facts, walk
from moe_fuse.operators import bodies, definitions, storage
from moe_fuse.operators.bodies import experts, routing
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul
from moe_fuse.quantisation.formats import Quantised

_PACKED_INPUTS = ("weights", "scales", "zero_points")
_Stored = tuple[operators.MoeFuseNarrowMatmul | None, list[str]]


def lower_fused_nodes(draft: Draft) -> None:
    functions: dict[str, FunctionProto] = {}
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
                kernel, constants = _store(draft, node, dtype)
                stored[key] = kernel, [draft.add_constant(builder.name("weights"), each) for each in constants]
            narrow, (node.input[1], *scales) = stored[key]
            node.input[6:7] = scales
        operators.expand(builder, node, dtype, narrow)
        builder.nodes[-1].name = node.name
        for added in builder.nodes:
            function = _record(draft, added)
            added.overload = function.overload
            functions[function.overload] = function
        return builder.nodes

    for graph in walk.graphs(draft.proto.graph):
        edit.set_nodes(graph, [added for node in graph.node for added in replace(node)])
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


def _store(draft: Draft, node: NodeProto, dtype: DType) -> tuple[operators.MoeFuseNarrowMatmul | None, list[Constant]]:
    """Integer weights keep their codes. Any others become [E,N,K] in the type of the rows."""
    op = GroupedMatmul.from_node(node)
    named = dict(zip(op.inputs, node.input, strict=False))
    names = [named.get(role) for role in _PACKED_INPUTS]
    if not all(name in draft.constants for name in names if name):
        raise CheckError(f"the weights of node {node.name!r} are not constants; fuse the original model again")
    stored = draft.constants[named["weights"]]
    shape = (stored.shape[0], op.weight_rows, op.in_features)

    def packed() -> Iterator[storage.Packed]:
        weights = stored.array()
        extras = [draft.constants[name].array() if name else None for name in names[1:]]
        for expert, own in enumerate(weights):
            yield storage.Packed(own, *(None if extra is None else extra[expert] for extra in extras))

    def quantised() -> Iterator[Quantised]:
        return (matrix for each in packed() if isinstance(matrix := storage.read_back(op, each), Quantised))

    if op.bits and (narrow := narrow_weights.kernel_for(next(quantised()), draft.constants[named["scales"]].dtype)):
        return narrow, narrow_weights.constants(narrow, shape, quantised)
    if op.bits or stored.dtype.itemsize < dtype.itemsize:
        kind = f"{op.bits} bits" if op.bits else stored.dtype.name
        draft.notes.append(
            f"Widened the experts' weights from {kind} to {dtype.name}, the type of their input; "
            f"{'--dtype or ' * (dtype == FLOAT32)}--weights would keep them narrow."
        )
    plain = Constant(FLOAT32, shape, lambda: (storage.unpack(op, each) for each in packed()))
    return None, [plain.astype(dtype, node.input[1])]


def function_of(op: operators.Kernel, dtypes: Sequence[DType], shapes: Sequence[Shape]) -> FunctionProto:
    """A node's body, given its inputs. Of their sizes it needs only those of weights, and the width of products."""
    types = dict(zip(op.inputs, dtypes, strict=False))

    def generate(body: Builder) -> list[str]:
        match op:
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
