"""Operators that ATC lacks, spelled in operators that it has.

ONNX's own function for RMSNormalization computes its axes at run time, and ATC needs them constant.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto

from moe_fuse.arrays import FLOAT32, Array, DType
from moe_fuse.ascend import graphs
from moe_fuse.ascend.draft import Constant, Draft
from moe_fuse.operators.bodies.experts import epilogue
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import ActivationKind, GroupedMatmul
from moe_fuse.passes import quantised
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.weights import Lazy

CONTRIB = "com.microsoft"
_AXES_AS_INPUT = 18  # the opset from which reductions take their axes so


class Site:
    """The node that is being replaced, and the means to do it."""

    def __init__(self, draft: Draft, types: graphs.Types, builder: Builder, node: NodeProto) -> None:
        self.draft, self.types, self.builder, self.node = draft, types, builder, node
        self.op = builder.op
        self.attributes: dict[str, Any] = graphs.attributes_of(node)

    @property
    def dtype(self) -> DType:
        return self.input_dtype(0)

    def input(self, position: int) -> str:
        return self.node.input[position] if position < len(self.node.input) else ""

    def input_dtype(self, position: int) -> DType:
        if (dtype := graphs.dtype_of(self.types, self.input(position))) is None:
            raise Declined("has an input of unknown type")
        return dtype

    def rank(self, position: int) -> int:
        if (shape := graphs.shape_of(self.types, self.input(position))) is None:
            raise Declined("has an input of unknown rank")
        return len(shape)

    def constant(self, position: int) -> Array | None:
        if not self.input(position):
            return None
        if self.input(position) not in self.draft.constants:
            raise Declined("has an input that is not constant")
        return self.draft.constants[self.input(position)].array()

    def cast(self, value: str, source: DType, target: DType) -> str:
        return value if source == target else self.builder.cast(value, target)

    def wide(self, position: int) -> str:
        """An input as float32, in which onnxruntime computes these operators too."""
        return self.cast(self.input(position), self.input_dtype(position), FLOAT32)

    def narrow(self, value: str) -> str:
        return self.cast(value, FLOAT32, self.dtype)

    def plus(self, value: str, position: int) -> str:
        """Adds an optional input to a float32 value."""
        return self.op("Add", value, self.wide(position)) if self.input(position) else value

    def mean(self, value: str, axes: list[int]) -> str:
        if self.builder.opset >= _AXES_AS_INPUT:
            return self.op("ReduceMean", value, axes)
        return self.op("ReduceMean", value, axes=axes)

    def weight(self, values: Lazy) -> str:
        """Adds a constant that stands for quantised weights."""
        self.draft.notes.append(f"Widened the quantised weights of {self.node.op_type} nodes to {values.dtype.name}.")
        constant = Constant(values.dtype, values.shape, lambda: [values.read()])
        return self.draft.add_constant(self.builder.name("weight"), constant)


# Returns the node's outputs, with an empty name for one that it does not compute, or raises Declined.
Equivalent = Callable[[Site], list[str]]


def _activate(site: Site, x: str, kind: ActivationKind, alpha: float = 1.0) -> list[str]:
    return [site.narrow(epilogue(site.builder, GroupedMatmul(0, 0, activation=kind, alpha=alpha), x))]


def _gelu(site: Site) -> list[str]:
    approximate = site.node.op_type == "FastGelu" or site.attributes.get("approximate") == b"tanh"
    return _activate(site, site.plus(site.wide(0), 1), "gelu_tanh" if approximate else "gelu")


def _swish(site: Site) -> list[str]:
    alpha = site.attributes.get("alpha", 1.702 if site.node.op_type == "QuickGelu" else 1.0)
    return _activate(site, site.wide(0), "silu", alpha)


def _normalise(site: Site, x: str, epsilon: float, *, centre: bool) -> str:
    axis = site.attributes.get("axis", -1)
    axes = list(range(axis if axis < 0 else axis - site.rank(0), 0))
    if centre:
        x = site.op("Sub", x, site.mean(x, axes))
    variance = site.op("Add", site.mean(site.op("Pow", x, 2.0), axes), site.attributes.get("epsilon", epsilon))
    return site.op("Div", x, site.op("Sqrt", variance))


def _rms_norm(site: Site) -> list[str]:
    normal = _normalise(site, site.wide(0), 1e-5, centre=False)
    return [site.cast(site.op("Mul", normal, site.wide(1)), FLOAT32, site.input_dtype(1))]


def _skip_layer_norm(site: Site) -> list[str]:
    """The inputs are x, skip, gamma, beta (unless simplified) and a bias. The fourth output is the sum."""
    centre = site.node.op_type == "SkipLayerNormalization"
    total = site.plus(site.plus(site.wide(0), 1), 4 if centre else 3)
    result = site.op("Mul", _normalise(site, total, 1e-12, centre=centre), site.wide(2))
    return [site.narrow(site.plus(result, 3) if centre else result), "", "", site.narrow(total)]


def _fused_matmul(site: Site) -> list[str]:
    if site.attributes.get("transBatchA") or site.attributes.get("transBatchB"):
        raise Declined("transposes its batch axes")
    operands = list(site.node.input)
    for position, flag in enumerate(("transA", "transB")):
        if site.attributes.get(flag) and (rank := site.rank(position)) > 1:
            operands[position] = site.op("Transpose", operands[position], perm=[*range(rank - 2), rank - 1, rank - 2])
    product, alpha = site.op("MatMul", *operands), site.attributes.get("alpha", 1.0)
    return [product if alpha == 1 else site.op("Mul", product, np.array(alpha, site.dtype))]


def _tensor_scatter(site: Site) -> list[str]:
    """Writes `update` into a cache along one axis, at a position of its own for each entry of the batch."""
    cache, update, starts = map(site.input, range(3))
    rank = site.rank(0)
    axis = site.attributes.get("axis", -2) % rank
    shape = site.op("Shape", update)
    steps = site.op("Range", 0, site.op("Gather", shape, axis), 1)
    positions = site.op("Reshape", steps, [-1 if other == axis else 1 for other in range(rank)])
    if starts:
        positions = site.op("Add", positions, site.op("Reshape", starts, [-1] + [1] * (rank - 1)))
    if site.attributes.get("mode") == b"circular":
        positions = site.op("Mod", positions, site.op("Gather", site.op("Shape", cache), axis))
    return [site.op("ScatterElements", cache, site.op("Expand", positions, shape), update, axis=axis)]


def _reduce_booleans(site: Site) -> list[str]:
    """ReduceMax and ReduceMin take booleans from opset 20."""
    if site.dtype != np.bool_:
        raise Declined("needs no change")
    numbers = site.builder.cast(site.input(0), np.dtype(np.int32))
    return [
        site.op("Greater", site.op(site.node.op_type, numbers, *site.node.input[1:], **site.attributes), np.int32(0))
    ]


def _cast_like(site: Site) -> list[str]:
    return [site.builder.cast(site.input(0), site.input_dtype(1))]


def _dequantize_linear(site: Site) -> list[str]:
    node = Node(site.node, 0, None, site.node.op_type, tuple(site.node.input), tuple(site.node.output))
    return [site.weight(quantised.dequantize_linear(node, *map(site.constant, range(3))))]


def _matmul_n_bits(site: Site) -> list[str]:
    """The inputs are x, codes, scales, zero points, a group index (obsolete) and a bias."""
    if site.input(4):
        raise Declined("has a group index")
    width, depth, block = (site.attributes[name] for name in ("N", "K", "block_size"))
    packed = map(site.constant, (1, 2, 3))
    matrix = quantised.packed_matrices((width, depth), site.attributes.get("bits", 4), block, *packed)
    product = site.op("MatMul", site.input(0), site.weight(matrix.transpose((1, 0))))
    return [site.op("Add", product, site.input(5)) if site.input(5) else product]


EQUIVALENTS: dict[tuple[str, str], Equivalent] = {
    ("", "CastLike"): _cast_like,
    ("", "DequantizeLinear"): _dequantize_linear,
    ("", "Gelu"): _gelu,
    ("", "RMSNormalization"): _rms_norm,
    ("", "ReduceMax"): _reduce_booleans,
    ("", "ReduceMin"): _reduce_booleans,
    ("", "SimplifiedLayerNormalization"): _rms_norm,
    ("", "Swish"): _swish,
    ("", "TensorScatter"): _tensor_scatter,
    (CONTRIB, "BiasGelu"): _gelu,
    (CONTRIB, "FastGelu"): _gelu,
    (CONTRIB, "FusedMatMul"): _fused_matmul,
    (CONTRIB, "Gelu"): _gelu,
    (CONTRIB, "MatMulNBits"): _matmul_n_bits,
    (CONTRIB, "QuickGelu"): _swish,
    (CONTRIB, "SkipLayerNormalization"): _skip_layer_norm,
    (CONTRIB, "SkipSimplifiedLayerNormalization"): _skip_layer_norm,
}
