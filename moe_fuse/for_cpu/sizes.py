"""Works out the sizes that an exported graph computes, and where its reshapes move the axes of a cache."""

import math
import operator
from dataclasses import dataclass, replace

from onnx import NodeProto

from moe_fuse.generating import interface
from moe_fuse.graph.facts import attributes_of
from moe_fuse.graph.index import Index

# The free sizes stand as powers of a number far above any fixed one. Two sums of products of sizes are then equal as
# integers only if they are equal as polynomials, that is, for every call.
_BASE = 2**128
TOKENS, PAST, BATCH = _BASE, _BASE**8, _BASE**64
POSITIONS = PAST + TOKENS

_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}

Factor = tuple[str, int]  # what an index counts, and how far; an axis is a list of them, the slowest first


class Unproven(Exception):
    """The graph does something that is not known to equal the faster form."""


@dataclass(frozen=True)
class View:
    """A value that is one layer's extended keys or values, rearranged, repeated and scaled."""

    extension: NodeProto  # the Concat of the past and the new rows
    axes: tuple[tuple[Factor, ...], ...]
    scale: float = 1.0

    @property
    def shape(self) -> list[int]:
        return [math.prod(size for _, size in axis) for axis in self.axes]


class Sizes:
    """Relies on the interface of an export alone, and on no shape that the graph declares inside."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.inputs = {
            interface.IDS: [BATCH, TOKENS],
            interface.POSITIONS: [BATCH, TOKENS],
            interface.MASK: [BATCH, POSITIONS],
        }
        for value in index.graph.input:
            fixed = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            if interface.holds_positions(value.name):
                if [bool(size) for size in fixed] != [False, True, False, True]:
                    raise Unproven(f"{value.name} does not have a free batch and length")
                self.inputs[value.name] = [BATCH, fixed[1], PAST, fixed[3]]
            elif value.name.startswith(interface.PAST) and not all(fixed[1:]):
                raise Unproven(f"{value.name} grows beside the keys and values")

    def node(self, name: str, *kinds: str) -> NodeProto:
        if (node := self.index.made_by(name, *kinds)) is None:
            raise self.unexpected(name)
        return node

    def unexpected(self, name: str) -> Unproven:
        producer = self.index.producers.get(name)
        return Unproven(
            f"the {producer.op_type} that makes {name} is of no known form" if producer else f"{name} is fed"
        )

    def scalar(self, name: str) -> float | None:
        value = self.index.constant(name)
        return float(value.item()) if value is not None and value.size == 1 and value.ndim <= 1 else None

    def integers(self, name: str) -> list[int]:
        """The elements of a scalar or a vector."""
        if (value := self.index.constant(name)) is not None and value.dtype.kind == "i" and value.ndim <= 1:
            return [int(element) for element in value.ravel()]
        node = self.node(name, "Shape", "Squeeze", "Reshape", "Concat", "Slice", *_ARITHMETIC)
        if node.op_type == "Shape":
            shape, options = self.inputs.get(node.input[0]) or self.view(node.input[0]).shape, attributes_of(node)
            return shape[options.get("start") : options.get("end")]
        first, *rest = map(self.integers, node.input)
        if node.op_type == "Concat":
            return [size for part in (first, *rest) for size in part]
        if node.op_type == "Slice" and len(rest) < 4:
            return first[rest[0][0] : rest[1][0]]
        if node.op_type == "Squeeze" or (node.op_type == "Reshape" and len(rest[0]) <= 1):
            return first
        if node.op_type in _ARITHMETIC and len(first) == len(rest[0]) == 1:
            return [_ARITHMETIC[node.op_type](first[0], rest[0][0])]
        raise self.unexpected(name)

    def view(self, name: str) -> View:
        node = self.node(name, "Concat", "Unsqueeze", "Expand", "Reshape", "Transpose", "Mul")
        if node.op_type == "Concat":
            return self._extended(node)
        view = self.view(node.input[0])
        axes = list(view.axes)
        if node.op_type == "Mul":
            if (factor := self.scalar(node.input[1])) is None:
                raise self.unexpected(name)
            return replace(view, scale=view.scale * factor)
        if node.op_type == "Transpose":
            axes = [axes[axis] for axis in attributes_of(node).get("perm", range(len(axes))[::-1])]
        elif node.op_type == "Unsqueeze":
            added = self.integers(node.input[1])
            for axis in sorted(axis % (len(view.axes) + len(added)) for axis in added):
                axes.insert(axis, ())
        elif node.op_type == "Expand":
            shape = self.integers(node.input[1])
            if len(shape) != len(axes):
                raise self.unexpected(name)
            axes = [axis or _factors("repeat", size) for axis, size in zip(axes, shape, strict=True)]
        else:
            axes = self._regrouped(name, view, self.integers(node.input[1]))
        return replace(view, axes=tuple(axes))

    def _extended(self, node: NodeProto) -> View:
        past = node.input[0]
        if (
            not past.startswith(interface.PAST)
            or past not in self.inputs
            or (len(node.input), node.output[0]) != (2, interface.present_of(past))
            or attributes_of(node)["axis"] not in (2, -2)
        ):
            raise self.unexpected(node.output[0])
        _, heads, _, width = self.inputs[past]
        sizes = {"batch": BATCH, "head": heads, "position": POSITIONS, "width": width}
        return View(node, tuple(_factors(*factor) for factor in sizes.items()))

    def _regrouped(self, name: str, view: View, shape: list[int]) -> list[tuple[Factor, ...]]:
        """A Reshape that cuts only between factors."""
        factors, axes = [factor for axis in view.axes for factor in axis], []
        if 0 in shape:
            raise self.unexpected(name)
        for size in shape:
            wanted = math.prod(view.shape) // -math.prod(shape) if size == -1 else size
            axis: list[Factor] = []
            while factors and math.prod(part for _, part in axis) < wanted:
                axis.append(factors.pop(0))
            if math.prod(part for _, part in axis) != wanted:
                raise self.unexpected(name)
            axes.append(tuple(axis))
        if factors:
            raise self.unexpected(name)
        return axes


def _factors(meaning: str, size: int) -> tuple[Factor, ...]:
    return () if size == 1 else ((meaning, size),)
