"""What is to replace a block, free of any exporter's spelling. `read` writes this and `rewrite` reads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moe_fuse.arrays import Array, DType
from moe_fuse.checking.subject import Cut
from moe_fuse.operators.definitions import GroupedMatmul, Operator
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.weights import Lazy


@dataclass(frozen=True)
class Existing:
    """A value of the model, which therefore stays."""

    name: str
    dtype: DType
    has_rows: bool = True  # otherwise it is the same for all tokens


@dataclass(frozen=True, eq=False)
class Standard:
    """The output of a new ONNX node."""

    op: str
    inputs: tuple[Operand, ...]
    dtype: DType
    attributes: Mapping[str, Any] = field(default_factory=dict)
    has_rows: bool = True


@dataclass(frozen=True, eq=False)
class Fused:
    """A new node of ours."""

    op: Operator
    inputs: Mapping[str, Operand]
    matrices: tuple[Lazy, ...] = ()  # of a GroupedMatmul: [N,K] for each expert
    bias: Array | None = None  # float32 [E,N]


@dataclass(frozen=True)
class Output:
    node: Fused
    name: str
    dtype: DType
    has_rows: bool = True


Operand = Existing | Standard | Output | np.ndarray


@dataclass(frozen=True)
class Part:
    """One value of the model, computed anew."""

    output: str
    value: Operand
    plan: Fused  # the MoERouter or MoEDispatch
    shapes: Mapping[str, Operand]  # outputs of Shape nodes that read values which go
    cut: Cut  # for the check


@dataclass(frozen=True)
class Block:
    gate: Node
    experts: int
    top_k: int
    parts: tuple[Part, ...]  # several where other work, such as attention, lies between the experts' products
    router_kind: str
    router_stays: Declined | None  # why, if it does
    tokens: str  # the experts' input
    original_ids: str | None  # the original's T*k choices, where it has them in one tensor
    notes: tuple[str, ...] = ()

    def summary(self) -> str:
        nodes = [node for part in self.parts for node in operands_of(part.value) if isinstance(node, Fused)]
        layers = [node.op for node in nodes if isinstance(node.op, GroupedMatmul)]
        first = layers[0]
        widths = " > ".join(map(str, [first.in_features, *(layer.out_features for layer in layers)]))
        kind = ("gated " if first.gated else "") + ("linear" if first.activation == "none" else first.activation)
        extras = ["biases"] * any(node.bias is not None for node in nodes)
        reads_rows = (node.inputs.get("x", node.inputs.get("rows")) for node in nodes if "order" not in node.inputs)
        if any(isinstance(value, Standard) for value in reads_rows):
            kind, extras = "own" if kind == "linear" else kind, [*extras, "row-wise steps"]
        return f"{self.router_kind} router, {kind} experts {widths}{' with ' * bool(extras)}{' and '.join(extras)}"


def operands_of(*roots: Operand | Fused) -> Iterator[Operand | Fused]:
    """Each once, after those that it reads."""
    seen: set[int] = set()

    def visit(value: Operand | Fused) -> Iterator[Operand | Fused]:
        if id(value) not in seen:
            seen.add(id(value))
            inputs = getattr(value, "inputs", [value.node] if isinstance(value, Output) else [])
            for earlier in inputs.values() if isinstance(inputs, Mapping) else inputs:
                yield from visit(earlier)
            yield value

    for root in roots:
        yield from visit(root)


def standard(op: str, *inputs: Any, dtype: DType | None = None, **attributes: Any) -> Standard:
    """Lists among the inputs become constants. The type is by default that of the first input."""
    operands = tuple(np.array(value, np.int64) if isinstance(value, list) else value for value in inputs)
    has_rows = any(getattr(operand, "has_rows", False) for operand in operands)
    return Standard(op, operands, operands[0].dtype if dtype is None else dtype, attributes, has_rows)


def converted(value: Operand, dtype: DType) -> Operand:
    if value.dtype == dtype:
        return value
    return value.astype(dtype) if isinstance(value, np.ndarray) else standard("Cast", value, dtype=dtype)
