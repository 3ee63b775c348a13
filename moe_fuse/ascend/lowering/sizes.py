"""The shape of every value of a lowered model, for given input shapes, without running it."""

import copy
from collections.abc import Mapping, Sequence

from onnx import NodeProto, helper

from moe_fuse.ascend import operators, vendor
from moe_fuse.ascend.lowering.draft import Constant, Draft
from moe_fuse.ascend.lowering.inference import Inference
from moe_fuse.graph import facts

_Shape = list[int | None]


def types_at(draft: Draft, inputs: Mapping[str, Sequence[int | None]]) -> facts.Types:
    """A size that depends on data, or on arithmetic in floats, stays unknown."""
    sized = copy.copy(draft)
    sized.types, sized.constants = dict(draft.types), dict(draft.constants)

    def resize(name: str, shape: Sequence[int | None]) -> None:
        if name in sized.types:
            sized.types[name] = helper.make_tensor_type_proto(sized.types[name].tensor_type.elem_type, shape)

    for name, shape in inputs.items():
        resize(name, shape)
    known = Inference(sized, trusts_shapes=True)
    for node in draft.proto.graph.node:
        if node.domain == operators.DOMAIN:
            for name, shape in zip(node.output, _kernel_shapes(node, sized.types), strict=False):
                resize(name, shape)
            continue
        known.record(node)
        if (value := known.folded(node)) is not None:
            sized.constants[node.output[0]] = Constant.of(value)
    return sized.types


def _kernel_shapes(node: NodeProto, types: facts.Types) -> list[_Shape]:
    op = operators.kernel_of(node)
    first, second, *_ = (facts.shape_of(types, name) or [None, None] for name in (*node.input, ""))

    def plan(tokens: int | None, k: int | None, experts: int) -> list[_Shape]:
        return [[None if tokens is None or k is None else tokens * k], [tokens, k], [experts + 1]]

    match op:
        case vendor.BuiltIn():
            return op.output_shapes([facts.shape_of(types, name) or [None, None] for name in node.input])
        case operators.MoeFuseRouter():
            return [[first[0], op.k], [first[0], op.k], *plan(first[0], op.k, op.experts)]
        case operators.MoeFuseDispatch():
            return plan(first[0], first[1], op.experts)
        case operators.MoeFuseActivation():
            return [[first[0], first[1] and first[1] // (1 + op.gated)]]
        case operators.MoeFuseGather() | operators.MoeFuseCombine():
            return [[second[0], first[1]]]
        case _:
            return [[first[0], second[1]]]
