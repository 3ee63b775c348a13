"""Writes standard ONNX nodes for one opset."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moe_fuse.arrays import DType

# A value's name, or a literal that becomes a Constant node: Python ints as int64, floats as float32.
Operand = Any

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# A list that was an attribute, and the opset in which it became the second input.
_MOVED_LISTS = {
    "Split": ("split", 13),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), ("axes", 13)),
    **{f"Reduce{kind}": ("axes", 18) for kind in _REDUCTIONS},
}


class Builder:
    """Collects nodes, and the functions that they call. Every new name starts with `prefix`."""

    def __init__(self, opset: int, prefix: str) -> None:
        self.opset = opset
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.functions: dict[tuple[str, str], onnx.FunctionProto] = {}
        self._numbers = itertools.count()

    def name(self, hint: str) -> str:
        return f"{self.prefix}{hint}_{next(self._numbers)}"

    def constant(self, literal: Any) -> str:
        array = np.asarray(literal)
        if array.dtype == np.float64 and not isinstance(literal, np.ndarray | np.generic):
            array = array.astype(np.float32)
        return self.op("Constant", value=numpy_helper.from_array(array))

    def node(self, kind: str, operands: Sequence[Operand], outputs: Sequence[str], **attributes: Any) -> list[str]:
        """Adds a node with the given output names. Attributes may include `domain` and `overload`.

        Axes and the sizes of a Split are literals, as the second operand or by name, and are spelt for the opset.
        """
        if not attributes.get("domain"):
            operands = self._spell(kind, list(operands), len(outputs), attributes)
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(kind, inputs, outputs, self.name(kind), **attributes))
        return list(outputs)

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.node(kind, operands, [self.name(kind.lower())], **attributes)[0]

    def cast(self, value: str, dtype: DType) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _spell(self, kind: str, operands: list[Operand], outputs: int, attributes: dict[str, Any]) -> list[Operand]:
        """Edits `attributes`, and returns the operands."""
        if kind in _MOVED_LISTS:
            name, since = _MOVED_LISTS[kind]
            if self.opset >= since and name in attributes:
                operands.append(np.array(attributes.pop(name), np.int64))
            elif self.opset < since and operands[1:]:
                if isinstance(values := operands.pop(), str):
                    raise ValueError(f"{kind} needs literal {name} at opset {self.opset}")
                attributes[name] = np.ravel(values).tolist()
        if kind == "Split":
            attributes["num_outputs"] = outputs if self.opset >= 18 and not operands[1:] else None
        if kind in ("Softmax", "LogSoftmax") and self.opset < 13:
            attributes.setdefault("axis", -1)  # the default was 1
        return operands
