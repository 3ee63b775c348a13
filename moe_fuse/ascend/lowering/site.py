"""What a rule is given: the node that it may replace, and the means to do so."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from moe_fuse.ascend.lowering.draft import Constant, Draft
from moe_fuse.ascend.lowering.inference import Inference
from moe_fuse.ascend.lowering.vocabulary import OPSET
from moe_fuse.graph import facts
from moe_fuse.operators.builder import Builder

CONTRIB = "com.microsoft"
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
END = int(np.iinfo(np.int64).max)  # of a Slice


class NoEquivalentError(Exception):
    """Its text continues "the node could not be rewritten, since ..."."""


class Site(Builder):
    """Collects the nodes that replace `node`. They are written for OPSET, and are offered to the rules in turn."""

    def __init__(self, draft: Draft, known: Inference, graph: GraphProto, node: NodeProto, opset: int) -> None:
        super().__init__(OPSET, draft.prefix_for(node))
        self.draft, self.known, self.graph = draft, known, graph
        self.original, self.kind, self.original_opset = node, node.op_type, opset
        self.attributes: dict[str, Any] = facts.attributes_of(node)

    def constant(self, literal: Any) -> str:
        array = np.asarray(literal)
        if array.dtype == np.float64 and not isinstance(literal, np.ndarray | np.generic):
            array = array.astype(FLOAT32)
        return self.add_constant(Constant.of(array))

    def add_constant(self, constant: Constant) -> str:
        return self.draft.add_constant(self.name("constant"), constant, self.graph)

    def input(self, position: int) -> str:
        return self.original.input[position] if position < len(self.original.input) else ""

    def dtype(self, position: int = 0) -> DType:
        if (dtype := facts.dtype_of(self.draft.types, self.input(position))) is None:
            raise NoEquivalentError(f"the type of {self.input(position)!r} is unknown")
        return dtype

    def has_dtype(self, dtype: DType | None = None, position: int = 0) -> bool:
        """Whether an input's type is known, and is `dtype` if that is given."""
        found = facts.dtype_of(self.draft.types, self.input(position))
        return found is not None and (dtype is None or found == dtype)

    def known_shape(self, position: int = 0) -> list[int | None] | None:
        return facts.shape_of(self.draft.types, self.input(position))

    def rank(self, position: int = 0) -> int:
        if (shape := self.known_shape(position)) is None:
            raise NoEquivalentError(f"the rank of {self.input(position)!r} is unknown")
        return len(shape)

    def length(self, position: int, axis: int) -> int:
        shape = self.known_shape(position)
        if not shape or (length := shape[axis]) is None:
            raise NoEquivalentError(f"the size of axis {axis} of {self.input(position)!r} is not fixed")
        return length

    def recipe(self, position: int) -> Constant:
        if self.input(position) not in self.draft.constants:
            raise NoEquivalentError(f"{self.input(position)!r} is not a constant")
        return self.draft.constants[self.input(position)]

    def value(self, position: int) -> Array:
        return self.recipe(position).array()

    def integers(self, attribute: str, position: int) -> list[int]:
        """A list that is an attribute in older opsets and an input in newer ones. Empty if it is absent."""
        if self.input(position):
            return [int(number) for number in self.value(position).reshape(-1)]
        return list(self.attributes.get(attribute, ()))

    def number(self, literal: Any, position: int = 0) -> Array:
        """A literal in the type of an input."""
        return np.asarray(literal).astype(self.dtype(position))

    def size(self, value: str, axes: int | Sequence[int]) -> str:
        """At run time: a scalar for one axis, a vector for a list."""
        return self.op("Gather", self.op("Shape", value), np.array(axes, INT64))

    def several(self, kind: str, count: int, *operands: Any, **attributes: Any) -> list[str]:
        return self.node(kind, operands, [self.name(kind.lower()) for _ in range(count)], **attributes)

    def converted(self, value: str, source: DType, target: DType) -> str:
        return value if source == target else self.cast(value, target)

    def wide_dtype(self, position: int = 0) -> DType:
        """16-bit floats are computed in float32, as onnxruntime does."""
        return FLOAT32 if self.dtype(position) in (FLOAT16, BFLOAT16) else self.dtype(position)

    def wide(self, position: int = 0) -> str:
        return self.converted(self.input(position), self.dtype(position), self.wide_dtype(position))

    def wide_number(self, literal: Any) -> Array:
        return np.asarray(literal, self.wide_dtype())

    def narrow(self, value: str) -> str:
        return self.converted(value, self.wide_dtype(), self.dtype())

    def plus(self, value: str, position: int) -> str:
        """Adds an optional input to a wide value."""
        return self.op("Add", value, self.wide(position)) if self.input(position) else value


# Returns the node's outputs, with an empty name for one that it does not compute, or None if the node is fine as it
# is. A node of the rule's own operator among the replacements is final.
Rule = Callable[[Site], list[str] | None]
