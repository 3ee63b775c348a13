"""Turns the `moe_fuse` nodes into the nodes of the Ascend kernels, with their weights and their function bodies."""

import dataclasses
from collections.abc import Iterator

from onnx import FunctionProto, NodeProto

from moe_fuse.arrays import FLOAT32, Array, DType
from moe_fuse.ascend import graphs, operators
from moe_fuse.ascend.draft import Constant, Draft
from moe_fuse.errors import CheckError
from moe_fuse.operators import bodies, definitions, storage
from moe_fuse.operators.bodies import experts, routing
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul

_PACKED_INPUTS = ("weights", "scales", "zero_points")


def lower_fused_nodes(draft: Draft, types: graphs.Types, opset: int) -> None:
    """The bodies are written for `opset`."""
    functions: dict[str, FunctionProto] = {}
    plain_weights: dict[tuple[object, ...], str] = {}  # layers that share their experts still do

    def replace(builder: Builder, node: NodeProto) -> bool:
        if node.domain != definitions.DOMAIN:
            return False
        if (dtype := graphs.dtype_of(types, node.input[0])) is None:
            raise CheckError(
                f"the type of the input of node {node.name!r} is unknown; run ONNX's shape inference first"
            )
        weights = None
        if node.op_type == GroupedMatmul.__name__:
            weights = _plain_weights(draft, node, dtype)
            key = (dtype, node.input[1], *node.input[6:])
            if key not in plain_weights:
                plain_weights[key] = draft.add_constant(builder.name("weights"), weights)
            node.input[1] = plain_weights[key]
        operators.expand(builder, node, dtype)
        builder.nodes[-1].name = node.name
        for added in builder.nodes:
            function = _function(added, opset, dtype, weights)
            added.overload = function.overload
            functions[function.overload] = function
        return True

    draft.rewrite(replace)
    draft.proto.ClearField("functions")
    draft.proto.functions.extend(functions.values())
    draft.proto.opset_import.add(domain=operators.DOMAIN, version=operators.VERSION)


def _plain_weights(draft: Draft, node: NodeProto, dtype: DType) -> Constant:
    """[E,N,K] in the type of the rows: all that the cube multiplies."""
    op = GroupedMatmul.from_node(node)
    named = dict(zip(op.inputs, node.input, strict=False))
    names = [named.get(role) for role in _PACKED_INPUTS]
    if not all(name in draft.constants for name in names if name):
        raise CheckError(f"the weights of node {node.name!r} are not constants; fuse the original model again")
    stored = draft.constants[named["weights"]]
    if op.bits or stored.dtype.itemsize < dtype.itemsize:
        kind = f"int{op.bits}" if op.bits else stored.dtype.name
        hint = " --dtype bf16 or fp16 would halve them." if dtype == FLOAT32 else ""
        draft.notes.append(
            f"Widened the experts' weights from {kind} to {dtype.name}: the Ascend kernels read them in the type "
            f"of their input.{hint}"
        )

    def matrices() -> Iterator[Array]:
        weights = stored.array()
        extras = [draft.constants[name].array() if name else None for name in names[1:]]
        for expert, own in enumerate(weights):
            yield storage.unpack(
                op, storage.Packed(own, *(None if extra is None else extra[expert] for extra in extras))
            )

    return Constant(FLOAT32, (stored.shape[0], op.weight_rows, op.in_features), matrices).astype(dtype, node.input[1])


def _function(node: NodeProto, opset: int, dtype: DType, weights: Constant | None) -> FunctionProto:
    """`dtype` is the type of the block's rows, which is the only type that a body looks up."""
    op = operators.kernel_of(node)
    types = dict.fromkeys(op.inputs[: len(node.input)], dtype)
    rows, columns = weights.shape[1:] if weights else (0, 0)

    def generate(body: Builder) -> list[str]:
        match op:
            case operators.MoeFuseRouter():
                return routing.router(body, op, types)
            case operators.MoeFuseDispatch():
                return routing.dispatch(body, op, types)
            case operators.MoeFuseCombine():
                return experts.combine(body, op, types)
            case operators.MoeFuseGather():
                return [body.cast(experts.gather_rows(body, op.k, types), dtype)]
            case operators.MoeFuseGroupedMatmul():
                return experts.grouped_matmul(body, GroupedMatmul(columns, rows), types | {"x": op.output_type})
            case _:
                settings = dataclasses.asdict(op)
                del settings["output_type"]
                step = GroupedMatmul(columns, rows // (1 + settings["gated"]), **settings)
                return [body.cast(experts.epilogue(body, step, "products"), dtype)]

    return bodies.define(operators.DOMAIN, op, opset, types, generate)
