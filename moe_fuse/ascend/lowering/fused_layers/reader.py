"""What is certain of a lowered model's values, at every shape of its inputs."""

from collections.abc import Callable, Iterator

import numpy as np
from onnx import numpy_helper

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES, Array, DType
from moe_fuse.ascend.lowering.draft import Draft
from moe_fuse.passes.graph import Graph, Node
from moe_fuse.passes.tracing.outline import Outline
from moe_fuse.passes.tracing.sizes import Sizes
from moe_fuse.passes.tracing.statics import Statics

_FEW = 4  # different elements
_DEEPEST = 40  # nodes before a mask or a factor
_SAMPLE = 256  # elements that tell weights from a mask
_MOVES = ("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Max": np.maximum, "Min": np.minimum},
    **{"Neg": np.negative, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal},
}


class UnknownShapeError(Exception):
    """Nothing can be proven of such a value."""


class Reader:
    """Sizes are the pass's polynomials, so two that are equal here are equal in every call."""

    def __init__(self, draft: Draft) -> None:
        self._constants = draft.constants
        self.graph = Graph(draft.proto)
        self._statics = Statics(self.graph, lambda tensor: draft.constants[tensor.name].array())
        self._possible: dict[str, Array | None] = {}

    def made_by(self, name: str, *kinds: str) -> Node | None:
        node = self.graph.producers.get(name)
        return node if node and node.op in kinds else None

    def operands(self, name: str, kind: str) -> Iterator[tuple[str, str]]:
        """Those of a commutative node, in both orders."""
        if node := self.made_by(name, kind):
            first, second = node.inputs
            yield from ((first, second), (second, first))

    def outline(self, name: str) -> Outline:
        if (outline := self._statics.outline(name)) is None:
            raise UnknownShapeError(name)
        return outline

    def shape(self, name: str) -> Sizes:
        return self.outline(name).shape

    def dtype(self, name: str) -> DType:
        return self.outline(name).dtype

    def integers(self, name: str) -> list[int] | None:
        known = self._statics.contents(name)
        numbers = [] if known is None else known.ravel().tolist()
        return numbers if numbers and all(isinstance(number, int) for number in numbers) else None

    def is_last_axis(self, axes: list[int] | None, name: str) -> bool:
        return axes in ([-1], [len(self.shape(name)) - 1])

    def uncast(self, name: str, rounding: DType | None = None) -> str:
        """The float from which a value was copied or widened, or rounded to the type `rounding`."""
        while node := self.made_by(name, "Cast", "Identity"):
            source = self._statics.outline(node.inputs[0])
            if not source or source.dtype not in FLOAT_TYPES:
                break
            if self.dtype(name) not in (source.dtype, FLOAT32, FLOAT32 if rounding is None else rounding):
                break
            name = node.inputs[0]
        return name

    def scalar(self, name: str) -> float | None:
        outline = self._statics.outline(name)
        values = self.possible(name) if outline and set(outline.shape) <= {1} else None
        return float(values[0]) if values is not None and values.size == 1 else None

    def possible(self, name: str, depth: int = _DEEPEST) -> Array | None:
        """All that a value's elements can be, if that is only a few numbers."""
        if name not in self._possible:
            outline = self._statics.outline(name)
            with np.errstate(all="ignore"):
                found = self._elements(name, outline.dtype, depth - 1) if outline and depth else None
                distinct = None if found is None or not outline else np.unique(found.astype(outline.dtype))
            self._possible[name] = distinct if distinct is not None and distinct.size <= _FEW else None
        return self._possible[name]

    def _elements(self, name: str, dtype: DType, depth: int) -> Array | None:
        if constant := self._constants.get(name):
            return constant.array() if np.unique(next(constant.pieces())[:_SAMPLE]).size <= _FEW else None
        if dtype not in FLOAT_TYPES:
            numbers = [0, 1] if dtype == np.bool_ else self.integers(name)
            return None if numbers is None else np.array(numbers)
        if node := self.made_by(name, "ConstantOfShape"):
            return numpy_helper.to_array(node.attributes["value"]) if "value" in node.attributes else np.zeros(1)
        if not (node := self.made_by(name, "Cast", "Concat", "ScatterND", "Trilu", "Where", *_MOVES, *_ARITHMETIC)):
            return None
        chosen = {"Concat": node.inputs, "ScatterND": node.inputs[::2], "Where": node.inputs[1:]}
        operands = []
        for source in node.inputs if node.op in _ARITHMETIC else chosen.get(node.op, node.inputs[:1]):
            if (values := self.possible(source, depth)) is None:
                return None
            operands.append(values.astype(np.float64))
        if node.op in _ARITHMETIC:
            return _ARITHMETIC[node.op](*np.ix_(*operands))
        return np.concatenate([*operands, [0] * (node.op == "Trilu")])
