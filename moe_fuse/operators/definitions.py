"""Each operator's signature and attributes. A field is the ONNX attribute of the same name."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import onnx
from typing_extensions import Self

from moe_fuse.choices import Compute as Compute
from moe_fuse.choices import WeightChoice as WeightChoice
from moe_fuse.errors import MoeFuseError
from moe_fuse.quantisation.formats import FORMATS, Format

DOMAIN = "moe_fuse"
VERSION = 2

Scoring = Literal["softmax", "sigmoid", "none"]
ActivationKind = Literal["none", "relu", "relu2", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh"]

PLAN = ("order", "inverse", "offsets")


@dataclass(frozen=True)
class Operator:
    """The attributes of one node. The class is named as the operator is."""

    inputs: ClassVar[tuple[str, ...]]
    outputs: ClassVar[tuple[str, ...]]
    # Nodes that need different function bodies are named `MoERouter`, `MoERouter_2` and so on. The kernel library
    # knows this many names; a node beyond them runs its body.
    names: ClassVar[int] = 8

    def attributes(self) -> dict[str, Any]:
        """The attributes that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @classmethod
    def from_node(cls, node: onnx.NodeProto) -> Self:
        values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        decoded: dict[str, Any] = {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}
        return cls(**decoded)


@dataclass(frozen=True)
class MoERouter(Operator):
    inputs = ("logits", "selection_bias", "expert_scale")
    outputs = ("mix", "ids", *PLAN)

    experts: int
    k: int
    scoring: Scoring = "softmax"
    select_on: Literal["scores", "logits"] = "scores"
    groups: int = 1
    kept_groups: int = 1
    group_top: int = 1
    group_mask: Literal["exclude", "zero"] = "exclude"
    normalize: int = 0
    epsilon: float = 0.0
    min_sum: float = -math.inf
    scale: float = 1.0


@dataclass(frozen=True)
class MoEDispatch(Operator):
    inputs = ("ids",)
    outputs = PLAN

    experts: int


@dataclass(frozen=True)
class GroupedMatmul(Operator):
    inputs = ("x", "weights", "offsets", "order", "mix", "bias", "scales", "zero_points")
    outputs = ("y",)
    names = 64

    in_features: int
    out_features: int
    k: int = 1
    activation: ActivationKind = "none"
    alpha: float = 1.0
    gated: int = 0
    gate_max: float = math.inf
    up_min: float = -math.inf
    up_max: float = math.inf
    up_offset: float = 0.0
    weight_layout: str = "plain"
    bits: int = 0
    block_size: int = 0
    compute: Compute = "fp32"

    @property
    def weight_rows(self) -> int:
        """N: the rows of one expert's plain matrix, gate rows first."""
        return self.out_features * (2 if self.gated else 1)

    @property
    def format(self) -> Format | None:
        """What the codes are; None where the weights are stored as float32, float16 or bfloat16."""
        known: dict[tuple[str, int], Format | None] = {("plain", 0): None, ("panels", 0): None}
        known |= {(each.layout, each.bits): each for each in FORMATS.values()}
        if (self.weight_layout, self.bits) not in known:
            storage = f"weight_layout {self.weight_layout!r} with bits={self.bits}"
            raise MoeFuseError(f"{storage} is unknown to this moe-fuse; upgrade it, or fuse the original again")
        return known[self.weight_layout, self.bits]


@dataclass(frozen=True)
class MoECombine(Operator):
    inputs = ("rows", "inverse", "mix")
    outputs = ("y",)


@dataclass(frozen=True)
class DenseMatmul(Operator):
    inputs = ("x", "weights", "scales")
    outputs = ("y",)
    names = 32

    in_features: int
    out_features: int
    bits: int = 0
    block_size: int = 0
    compute: Compute = "fp32"
    dtype: str = "float32"  # of x and y, for turning the node back into a MatMul

    def grouped(self) -> GroupedMatmul:
        """The node of one expert that stores its weights in the same way."""
        op = GroupedMatmul(self.in_features, self.out_features, weight_layout="panels")
        return dataclasses.replace(op, bits=self.bits, block_size=self.block_size, compute=self.compute)


@dataclass(frozen=True)
class DenseGather(Operator):
    inputs = ("ids", "weights", "scales")
    outputs = ("y",)

    rows: int
    width: int
    bits: int = 0
    block_size: int = 0

    def grouped(self) -> GroupedMatmul:
        """The node of one expert that stores its weights in the same way."""
        return DenseMatmul(self.width, self.rows, self.bits, self.block_size).grouped()


@dataclass(frozen=True)
class CachedAttention(Operator):
    inputs = ("query", "key", "value", "past_keys", "past_values", "visible", "cos", "sin", "sinks")
    outputs = ("y", "keys", "values")

    scale: float = 1.0
    window: int = 0


OPERATORS: dict[str, type[Operator]] = {
    operator.__name__: operator
    for operator in (MoERouter, MoEDispatch, GroupedMatmul, MoECombine, DenseMatmul, DenseGather, CachedAttention)
}


def split_name(name: str) -> tuple[str, int]:
    """`GroupedMatmul_2` as `("GroupedMatmul", 2)`. A plain name has the number 1."""
    numbered = re.fullmatch(r"(.+)_([0-9]{1,9})", name)
    return (numbered[1], int(numbered[2])) if numbered else (name, 1)


def operator_of(node: onnx.NodeProto | None) -> type[Operator] | None:
    """Which of our operators the node is, under any of its names; None for every other node."""
    return OPERATORS.get(split_name(node.op_type)[0]) if node is not None and node.domain == DOMAIN else None
