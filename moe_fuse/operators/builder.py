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
        """Adds a node with the given output names. Attributes may include `domain` and `overload`."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(kind, inputs, outputs, self.name(kind), **attributes))
        return list(outputs)

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.node(kind, operands, [self.name(kind.lower())], **attributes)[0]

    def cast(self, value: str, dtype: DType) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))
