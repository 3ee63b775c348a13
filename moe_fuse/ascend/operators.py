"""The ONNX nodes that the Ascend kernels implement, as specified in docs/ascend-kernels.md.

A class is named as its node type and its GE type. ATC's parser rounds float attributes to six digits and drops
zeros, so every attribute is a required integer: a choice is its position in its `Literal`, a type is ONNX's number
for it, and a float `x` is `x_bits`, its float32 bit pattern. Optional inputs come last and are left off, never empty.
"""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import numpy as np
import onnx
from onnx import helper
from typing_extensions import Self

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, DType
from moe_fuse.operators import definitions
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import ActivationKind, GroupedMatmul, MoEDispatch, MoERouter, Operator

DOMAIN = "moe_fuse.ascend"
VERSION = 2

_INT8: DType = np.dtype(np.int8)
_INT32: DType = np.dtype(np.int32)
_MSOPGEN_TYPES = {FLOAT32: "float", FLOAT16: "float16", BFLOAT16: "bfloat16", _INT8: "int8", _INT32: "int32"}


def _attribute_name(field: dataclasses.Field[Any]) -> str:
    return f"{field.name}_bits" if field.type is float else field.name


def _encode(field: dataclasses.Field[Any], value: Any) -> int:
    if field.type is float:
        return int(np.float32(value).view(np.uint32))
    if field.type is DType:
        return int(helper.np_dtype_to_tensor_dtype(value))
    return int(value) if field.type is int else get_args(field.type).index(value)


def _decode(field: dataclasses.Field[Any], number: int) -> Any:
    if field.type is float:
        return float(np.uint32(number).view(np.float32))
    if field.type is DType:
        return helper.tensor_dtype_to_np_dtype(number)
    return number if field.type is int else get_args(field.type)[number]


@dataclass(frozen=True)
class Kernel(Operator):
    """The attributes of one Ascend node."""

    by_name: ClassVar[dict[str, type["Kernel"]]] = {}  # with those of `vendor`
    optional_input: ClassVar[str | None] = None  # the first; any after it are optional too
    # The types of `inputs` and then of `outputs`, once for each variant that is built.
    signatures: ClassVar[Sequence[tuple[DType, ...]]]

    def __init_subclass__(cls) -> None:
        Kernel.by_name[cls.__name__] = cls

    def attributes(self) -> dict[str, Any]:
        return {_attribute_name(field): _encode(field, getattr(self, field.name)) for field in dataclasses.fields(self)}

    @classmethod
    def from_node(cls, node: onnx.NodeProto) -> Self:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        return cls(**{field.name: _decode(field, numbers[_attribute_name(field)]) for field in dataclasses.fields(cls)})

    @classmethod
    def stem(cls) -> str:
        """The name of the kernel function and of its source files."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    def add_to(self, builder: Builder, inputs: Sequence[str], outputs: Sequence[str] = ()) -> str:
        """Adds this node, naming the outputs that have no name, and returns the first."""
        given = dict(zip(self.outputs, outputs, strict=False))
        names = [given.get(output) or builder.name(output) for output in self.outputs]
        present = [name for name in inputs if name]
        return builder.node(type(self).__name__, present, names, domain=DOMAIN, **self.attributes())[0]


_FLOATS = (FLOAT16, BFLOAT16, FLOAT32)


@dataclass(frozen=True)
class MoeFuseRouter(Kernel, MoERouter):
    """`MoERouter`."""

    optional_input = "selection_bias"
    signatures = tuple((dtype, FLOAT32, FLOAT32, FLOAT32, _INT32, _INT32, _INT32, _INT32) for dtype in _FLOATS)


@dataclass(frozen=True)
class MoeFuseDispatch(Kernel, MoEDispatch):
    """`MoEDispatch`."""

    signatures = ((_INT32, _INT32, _INT32, _INT32),)


@dataclass(frozen=True)
class MoeFuseGather(Kernel):
    """`y[r] = x[order[r] / k] * mix.flat[order[r]]`, multiplied in float32."""

    inputs = ("x", "order", "mix")
    outputs = ("y",)
    optional_input = "mix"
    signatures = tuple((dtype, _INT32, FLOAT32, dtype) for dtype in _FLOATS)

    k: int


@dataclass(frozen=True)
class MoeFuseGroupedMatmul(Kernel):
    """`y[r] = weights[e] @ x[r] + bias[e]` for the expert e that owns row r, summed in float32. Weights are [E,N,K]."""

    inputs = ("x", "weights", "offsets", "bias")
    outputs = ("y",)
    optional_input = "bias"
    signatures = (
        *((dtype, dtype, _INT32, FLOAT32, dtype) for dtype in _FLOATS),
        *((dtype, dtype, _INT32, FLOAT32, FLOAT32) for dtype in (FLOAT16, BFLOAT16)),
    )

    output_type: DType


@dataclass(frozen=True)
class MoeFuseNarrowMatmul(Kernel):
    """The same product, with weights that are `(code - zero point) * scale` in blocks along K.

    With K rounded up to 64, `codes` is [E,N,K] of signed integers, two to a byte and the low half first if they have
    4 bits. `scales` is [E,planes,N,K/block_size]: `scale_terms` planes that add up to the scales, then the zero points.
    """

    inputs = ("x", "codes", "scales", "offsets", "bias")
    outputs = ("y",)
    optional_input = "bias"
    signatures = tuple((x, _INT8, BFLOAT16, *rest) for x, _, *rest in MoeFuseGroupedMatmul.signatures)

    output_type: DType
    bits: int
    block_size: int
    scale_terms: int
    has_zero_points: int


Product = MoeFuseGroupedMatmul | MoeFuseNarrowMatmul


@dataclass(frozen=True)
class MoeFuseActivation(Kernel):
    """The last step of `GroupedMatmul`: float32 products [R,N] to [R,N], or to [R,N/2] when gated."""

    inputs = ("products",)
    outputs = ("y",)
    signatures = tuple((FLOAT32, dtype) for dtype in _FLOATS)

    output_type: DType
    activation: ActivationKind
    gated: int
    alpha: float
    gate_max: float
    up_min: float
    up_max: float
    up_offset: float


@dataclass(frozen=True)
class MoeFuseCombine(Kernel, definitions.MoECombine):
    """`MoECombine`."""

    optional_input = "mix"
    signatures = tuple((dtype, _INT32, FLOAT32, dtype) for dtype in _FLOATS)


KERNELS = dict(Kernel.by_name)  # our own
LOWERED = (MoERouter, MoEDispatch, GroupedMatmul, definitions.MoECombine)  # the `moe_fuse` nodes that they compute


def kernel_of(node: onnx.NodeProto) -> Kernel:
    """Reads a node of `DOMAIN`."""
    return Kernel.by_name[node.op_type].from_node(node)


def plan_of(node: onnx.NodeProto) -> str | None:
    """For a grouped product, the value that divides its rows among the experts. The products of a block share it."""
    inputs = Kernel.by_name[node.op_type].inputs if node.domain == DOMAIN else ()
    return next((name for role, name in zip(inputs, node.input, strict=False) if role in ("offsets", "ends")), None)


def expand(builder: Builder, node: onnx.NodeProto, dtype: DType, narrow: MoeFuseNarrowMatmul | None = None) -> None:
    """Adds the Ascend nodes that compute a `moe_fuse` node, under the same output names.

    For a `GroupedMatmul`, `dtype` is the type of `x`, and the caller has made `weights` plain [E,N,K] of that type,
    or has made `weights` and `scales` the codes and scales of `narrow`. The node's storage attributes are not read.
    """
    op = definitions.OPERATORS[node.op_type].from_node(node)
    if isinstance(op, GroupedMatmul):
        _expand_grouped_matmul(builder, op, node, dtype, narrow or MoeFuseGroupedMatmul(dtype))
    else:
        (kernel,) = (kernel for kernel in KERNELS.values() if issubclass(kernel, type(op)))
        kernel(**dataclasses.asdict(op)).add_to(builder, node.input, node.output)


def _expand_grouped_matmul(
    builder: Builder, op: GroupedMatmul, node: onnx.NodeProto, dtype: DType, product: Product
) -> None:
    named = dict.fromkeys(op.inputs, "") | dict(zip(op.inputs, node.input, strict=False))
    rows = named["x"]
    if named["order"]:
        rows = MoeFuseGather(op.k).add_to(builder, [rows, named["order"], named["mix"]])
    scales = [named["scales"]] if isinstance(product, MoeFuseNarrowMatmul) else []
    operands = [rows, named["weights"], *scales, named["offsets"], named["bias"]]
    if op.activation == "none" and not op.gated and op.gate_max == np.inf:
        dataclasses.replace(product, output_type=dtype).add_to(builder, operands, node.output)
        return
    products = dataclasses.replace(product, output_type=FLOAT32).add_to(builder, operands)
    activation = MoeFuseActivation(
        dtype, op.activation, op.gated, op.alpha, op.gate_max, op.up_min, op.up_max, op.up_offset
    )
    activation.add_to(builder, [products], node.output)


def msopgen_description() -> list[dict[str, Any]]:
    """The content of the JSON file from which `msopgen gen -i` makes an operator project."""
    return [_describe(kernel) for kernel in KERNELS.values()]


def _describe(kernel: type[Kernel]) -> dict[str, Any]:
    optional = kernel.inputs[kernel.inputs.index(kernel.optional_input) :] if kernel.optional_input else ()
    tensors = [
        {
            "name": name,
            "param_type": "optional" if name in optional else "required",
            "format": ["ND"] * len(dtypes),
            "type": [_MSOPGEN_TYPES[dtype] for dtype in dtypes],
        }
        for name, *dtypes in zip(kernel.inputs + kernel.outputs, *kernel.signatures, strict=True)
    ]
    return {
        "op": kernel.__name__,
        "input_desc": tensors[: len(kernel.inputs)],
        "output_desc": tensors[len(kernel.inputs) :],
        "attr": [
            {"name": _attribute_name(field), "param_type": "required", "type": "int"}
            for field in dataclasses.fields(kernel)
        ],
    }
