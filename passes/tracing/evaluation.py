"""Evaluates values on demand, and the constants of a graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from moe_fuse.arrays import FLOAT_TYPES, Array, DType
from moe_fuse.passes import quantised
from moe_fuse.passes.declined import Declined, OriginalFails
from moe_fuse.passes.graph import Graph, Node, Source
from moe_fuse.passes.tracing import concrete, layout
from moe_fuse.passes.tracing.cells import Cells, Regrouped
from moe_fuse.passes.weights import Lazy, mapped, stored

TensorReader = Callable[[onnx.TensorProto], Array]
_EAGER_ELEMENTS = 64
# What NumPy raises on operands that onnxruntime would refuse too.
INVALID_OPERANDS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class Unknown:
    """A value that cannot be followed. Only a block that needs it is declined."""

    cause: Declined


def is_float(dtype: DType) -> bool:
    return dtype in FLOAT_TYPES or dtype == np.float64


def cast_type(node: Node, other: Any = None) -> DType:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(node.attributes["to"]) if other is None else other.dtype)


class Evaluation:
    """Depth first and without recursion. A subclass says which values it knows outright and how to run a node."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values: dict[str, Any] = {"": None}

    def given(self, name: str) -> Any:
        """The value if it needs no node to be run; otherwise None."""
        raise NotImplementedError

    def run(self, node: Node, inputs: list[Any]) -> Any:
        """The node's output, or a tuple of them."""
        unknown = next((value for value in inputs if isinstance(value, Unknown)), None)
        return unknown or self.compute(node, inputs)

    def __getitem__(self, name: str) -> Any:
        values, pending = self.values, [name]
        while pending:
            wanted = pending.pop()
            if wanted in values:
                continue
            if (value := self.given(wanted)) is not None:
                values[wanted] = value
                continue
            node = self.graph.producers[wanted]
            needs = self.needs(node)
            if missing := [need for need in needs if need not in values]:
                pending += [wanted, *missing]
            else:
                self._store(node, self._try(node, [values[need] for need in needs]))
        return values[name]

    def needs(self, node: Node) -> tuple[str, ...]:
        """An If needs its condition, and then the outputs of the branch that this takes."""
        condition = self.values.get(node.inputs[0]) if node.op == "If" else None
        if not isinstance(condition, np.ndarray):
            return node.inputs
        branch = node.attributes["then_branch" if condition.all() else "else_branch"]
        return (*node.inputs, *(output.name for output in branch.output))

    def compute(self, node: Node, inputs: list[Any]) -> Any:
        """The operators that need no formulas."""
        op = node.op
        if op in layout.MOVES:
            data = inputs[0] if op in layout.RESHAPES else layout.settled(inputs[0])
            return layout.MOVES[op](node, data, *map(concrete.array, inputs[1:]))
        if op in layout.JOINS:
            return layout.JOINS[op](node, *map(layout.settled, inputs))
        if op == "If":
            return tuple(inputs[1:])
        if op == "Shape":
            return np.array(inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")], np.int64)
        if op == "Size":
            return np.prod(inputs[0].shape, dtype=np.int64)
        if op in ("Cast", "CastLike"):
            return _cast(inputs[0], cast_type(node, *inputs[1:]))
        if op in ("DequantizeLinear", "com.microsoft.DequantizeLinear"):
            return quantised.dequantize_linear(node, *inputs)
        if op in concrete.ARITHMETIC and any(isinstance(value, Lazy) for value in inputs):
            return mapped(concrete.ARITHMETIC[op], inputs[0].dtype, *inputs)
        return concrete.evaluate(node, inputs, self.graph.opset)

    def _try(self, node: Node, inputs: list[Any]) -> Any:
        try:
            return self.run(node, inputs)
        except Declined as declined:
            return self.failed(node, inputs, Declined(f"{node.op} {declined.reason}", node))
        except concrete.ExpansionError as error:
            if self.graph.source(node.outputs[0]) is Source.CONSTANTS:
                raise concrete.ExpansionError(f"the constant at node {node.label!r} {error}; export again") from None
            return Unknown(Declined(f"{node.op} {error}", node))
        except INVALID_OPERANDS as error:
            return self.failed(node, inputs, OriginalFails(f"{node.op} fails: {error}", node))

    def failed(self, node: Node, inputs: list[Any], cause: Declined) -> Any:
        return Unknown(cause)

    def _store(self, node: Node, result: Any) -> None:
        if isinstance(result, Unknown):
            result = (result,) * len(node.outputs)
        results = iter(result if isinstance(result, tuple) else (result,))
        for name in node.outputs:
            value = next(results, None)
            if value is None:
                value = Unknown(Declined(f"{node.op} has an output that cannot be followed", node))
            if name:
                self.values[name] = np.asarray(value) if isinstance(value, np.generic) else value


def _cast(value: Any, dtype: DType) -> Any:
    if value.dtype == dtype:
        return value
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    if isinstance(value, Lazy):
        return mapped(np.asarray, dtype, value)
    if not is_float(dtype):
        raise Declined(f"rounds floating-point data to {dtype}")
    if isinstance(value, Regrouped):
        return replace(value, rows=_cast(value.rows, dtype))
    assert isinstance(value, Cells)
    return replace(value, dtype=dtype)


class Constants(Evaluation):
    """Weights stay lazy; small tensors and indices are arrays."""

    def __init__(self, graph: Graph, read_tensor: TensorReader) -> None:
        super().__init__(graph)
        self._read_tensor = read_tensor

    def given(self, name: str) -> Any:
        node = self.graph.producers.get(name)
        if node is None:
            tensor = self.graph.initializers[name]
        elif node.op == "Constant" and "value" in node.attributes:
            tensor = node.attributes["value"]
        else:
            return None
        array = np.asarray(self._read_tensor(tensor))
        is_weight = array.size > _EAGER_ELEMENTS and array.dtype not in (np.int64, np.int32, np.bool_)
        return stored(name, array) if is_weight else array

    def refuse_huge_expansions(self) -> None:
        """Raises for an expression that no runtime could hold, whether or not a block reads it."""
        for node in self.graph.nodes:
            expands = node.op in ("ConstantOfShape", "Expand", "Range", "Tile")
            if expands and self.graph.source(node.outputs[0]) is Source.CONSTANTS:
                self[node.outputs[0]]
