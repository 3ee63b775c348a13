"""Reads the attention around a Softmax. Every node on the way is accounted for, or the layer stays as it is.

The mask is not interpreted: the operator is given the graph's own, as booleans.
"""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from moe_fuse.arrays import Array
from moe_fuse.for_cpu.sizes import BATCH, PAST, POSITIONS, TOKENS, Sizes, Unproven, View
from moe_fuse.graph.facts import attributes_of
from moe_fuse.graph.index import is_standard

_LOWEST = float(np.finfo(np.float32).min)
_LAST_AXIS = ([-1], [3])


@dataclass(frozen=True)
class Rotation:
    cos: str  # [batch, 1, tokens, width]
    sin: str
    halved: bool  # they have half of the width, and serve both halves of a head


@dataclass(frozen=True)
class Attention:
    """`query`, `key`, `value` and `output` are [batch, heads, tokens, width]."""

    query: str
    key: str
    value: str
    output: str
    past_keys: str
    past_values: str
    visible: str
    scale: float
    window: int
    rotation: Rotation | None
    sinks: Array | None


class AttentionReader(Sizes):
    def read(self, softmax: NodeProto) -> Attention:
        self._require(softmax, [attributes_of(softmax).get("axis", -1)] in _LAST_AXIS)
        scores, weights, sinks = softmax.input[0], softmax.output[0], None
        if self.index.made_by(scores, "Sub"):
            scores, sinks = self._sinks(scores)
            cut = self._reader(weights, "Slice")
            self._require(cut, self._range_of(cut) == (0, -1))
            weights = cut.output[0]
        product, mask = self.node(scores, "Add").input
        visible = self._visible(mask)
        product, scale = self._unscaled(product)
        query, keys_name = self.node(product, "MatMul").input
        query, query_scale = self._unscaled(query)
        weighing = self._reader(weights, "MatMul")
        keys, values = self.view(keys_name), self.view(weighing.input[1])
        self._require(weighing, _is_laid_out(keys, "width", "position") and _is_laid_out(values, "position", "width"))
        self._require(weighing, keys.axes[1] == values.axes[1] and values.scale == 1)
        # A sink takes all the weight of a token that sees nothing. Without one, the graph must clear that token.
        output = weighing.output[0] if sinks is not None else self._cleared(weighing.output[0], visible)
        query, key, rotation = self._unrotated(query, keys.extension.input[1], keys.shape[2])
        return Attention(
            query=query,
            key=key,
            value=values.extension.input[1],
            output=output,
            past_keys=keys.extension.input[0],
            past_values=values.extension.input[0],
            visible=visible,
            scale=scale * query_scale * keys.scale,
            window=self._window(self.node(visible, "Expand").input[0]),
            rotation=rotation,
            sinks=sinks,
        )

    def _require(self, node: NodeProto, holds: bool) -> None:
        if not holds:
            raise self.unexpected(node.output[0])

    def _reader(self, name: str, kind: str) -> NodeProto:
        reader, *others = self.index.readers[name] or [self.index.producers[name]]
        self._require(reader, not others and is_standard(reader, kind) and name in reader.input)
        return reader

    def _unscaled(self, name: str) -> tuple[str, float]:
        node = self.index.made_by(name, "Mul")
        factor = node and self.scalar(node.input[1])
        return (node.input[0], factor) if node and factor else (name, 1.0)

    def _range_of(self, node: NodeProto) -> tuple[int, int]:
        """Of a Slice along the last axis."""
        start, end, *rest = map(self.integers, node.input[1:])
        self._require(node, bool(rest) and rest[0] in _LAST_AXIS and rest[1:] in ([], [[1]]))
        return start[0], end[0]

    def _joined(self, name: str) -> tuple[str, str]:
        """The two parts of a Concat along the last axis."""
        node = self.node(name, "Concat")
        self._require(node, len(node.input) == 2 and [attributes_of(node)["axis"]] in _LAST_AXIS)
        return node.input[0], node.input[1]

    def _reduced(self, name: str, kind: str) -> str:
        node = self.node(name, kind)
        keeps = attributes_of(node).get("keepdims", 1)
        self._require(node, keeps and len(node.input) == 2 and self.integers(node.input[1]) in _LAST_AXIS)
        return node.input[0]

    def _as_floats(self, name: str) -> str:
        node = self.node(name, "Cast")
        self._require(node, attributes_of(node)["to"] == TensorProto.FLOAT)
        return node.input[0]

    def _sinks(self, name: str) -> tuple[str, Array]:
        """One more score for each head. Subtracting the highest changes no softmax."""
        shift = self.node(name, "Sub")
        self._require(shift, self._reduced(shift.input[1], "ReduceMax") == shift.input[0])
        scores, column = self._joined(shift.input[0])
        spread = self.node(column, "Expand")
        sinks = self.index.constant(spread.input[0])
        if sinks is None or sinks.shape != (1, sinks.size, 1, 1) or not np.isfinite(sinks).all():
            raise self.unexpected(column)
        self._require(spread, self.integers(spread.input[1]) in ([BATCH, n, TOKENS, 1] for n in (1, sinks.size)))
        return scores, sinks.ravel()

    def _visible(self, mask: str) -> str:
        """The booleans behind a mask that adds 0 or the lowest number."""
        node = self.node(mask, "Where", "Mul")
        self._require(node, self.scalar(node.input[-1]) == _LOWEST)
        if node.op_type == "Where":
            self._require(node, self.scalar(node.input[1]) == 0)
            visible = node.input[0]
        else:
            visible = self.node(self._as_floats(node.input[0]), "Not").input[0]
        spread = self.node(visible, "Expand")
        self._require(spread, self.integers(spread.input[1]) == [BATCH, 1, TOKENS, POSITIONS])
        return visible

    def _cleared(self, name: str, visible: str) -> str:
        clear = self._reader(name, "Where")
        blind = self.node(clear.input[0], "Less")
        self._require(clear, self.scalar(clear.input[1]) == 0 and self.scalar(blind.input[1]) == 1)
        self._require(blind, self._as_floats(self._reduced(blind.input[0], "ReduceSum")) == visible)
        return clear.output[0]

    def _window(self, name: str) -> int:
        """W, if one of the mask's conditions is `position > own position - W`; otherwise 0."""
        if both := self.index.made_by(name, "And"):
            return max(map(self._window, both.input))
        with contextlib.suppress(Unproven):
            position, bound = self.node(name, "Greater").input
            own, window = self.node(bound, "Sub").input
            if (self._counter(position), self._counter(own)) == ((0, POSITIONS, -1), (PAST, POSITIONS, -2)):
                return max(0, int(self.scalar(window) or 0))
        return 0

    def _counter(self, name: str) -> tuple[int, int, int]:
        """The start, the end and the axis (from the last) of a run of consecutive integers."""
        added = []
        while node := self.index.made_by(name, "Unsqueeze"):
            added.append(self.integers(node.input[1]))
            name = node.input[0]
        counts = [True]
        for axes in reversed(added):
            for axis in sorted([axis % (len(counts) + len(axes)) for axis in axes]):
                counts.insert(axis, False)
        shift = [0]
        if node := self.index.made_by(name, "Add"):
            name, shift = node.input[0], self.integers(node.input[1])
        start, end, step = map(self.integers, self.node(name, "Range").input)
        if step != [1] or len(shift) != 1:
            raise self.unexpected(name)
        return start[0] + shift[0], end[0] + shift[0], counts.index(True) - len(counts)

    def _unrotated(self, query: str, key: str, width: int) -> tuple[str, str, Rotation | None]:
        """A rotation of another kind stays in the graph, ahead of the operator."""
        with contextlib.suppress(Unproven):
            (plain_query, rotation), (plain_key, other) = (self._rotation(name, width) for name in (query, key))
            if rotation == other and width % 2 == 0:
                return plain_query, plain_key, rotation
        return query, key, None

    def _rotation(self, name: str, width: int) -> tuple[str, Rotation]:
        def products(total: str, kind: str) -> list[str]:
            return [factor for term in self.node(total, kind).input for factor in self.node(term, "Mul").input]

        if self.index.made_by(name, "Add"):  # x cos + (-high, low) sin
            x, cos, turned, sin = products(name, "Add")
            negated, low = self._joined(turned)
            self._require(self.node(name, "Add"), self._halved(low, self.node(negated, "Neg").input[0], width) == x)
            rotation = Rotation(cos, sin, halved=False)
        else:  # (low cos - high sin, high cos + low sin)
            first, second = self._joined(name)
            low, cos, high, sin = products(first, "Sub")
            self._require(self.node(second, "Add"), products(second, "Add") == [high, cos, low, sin])
            x, rotation = self._halved(low, high, width), Rotation(cos, sin, halved=True)
        for angles in (self.node(rotation.cos, "Unsqueeze"), self.node(rotation.sin, "Unsqueeze")):
            self._require(angles, self.integers(angles.input[1]) == [1])
        return x, rotation

    def _halved(self, low: str, high: str, width: int) -> str:
        """The value whose halves these are."""
        if split := self.index.made_by(low, "Split"):
            even = len(split.input) == 1 and [attributes_of(split).get("axis", 0)] in _LAST_AXIS
            self._require(split, even and list(split.output) == [low, high])
            return split.input[0]
        first, second = self.node(low, "Slice"), self.node(high, "Slice")
        start, end = self._range_of(second)
        self._require(first, first.input[0] == second.input[0] and self._range_of(first) == (0, width // 2))
        self._require(second, start == width // 2 and end >= width)
        return first.input[0]


def _is_laid_out(view: View, *matrix: str) -> bool:
    """Whether it is a matrix for each head of the query, neighbouring heads sharing a cached one."""
    meanings = [tuple(meaning for meaning, _ in axis) for axis in view.axes]
    heads = ((), ("head",), ("repeat",), ("head", "repeat"))
    return any(
        meanings == [("batch",), order, *((meaning,) for meaning in matrix)] for order in heads
    ) and math.isfinite(view.scale)
