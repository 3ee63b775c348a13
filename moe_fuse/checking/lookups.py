"""Where a graph picks rows of a table. That gives the range of token ids, and the memory that a token costs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from moe_fuse.arrays import FLOAT32, Shape

_GATHERS = ("Gather", "GatherND", "GatherBlockQuantized")
_KEEP_ROWS = ("Cast", "CastLike", "DequantizeLinear", "Identity", "Transpose")  # as exporters use them on weights
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class _Lookup(NamedTuple):
    table: Shape
    indices: str  # followed back through changes of layout


def id_limits(graph: onnx.GraphProto) -> dict[str, int]:
    """For each value that indexes a table, the rows of the smallest such table."""
    largest_first = sorted(_lookups(graph), key=lambda lookup: -lookup.table[0])
    return {lookup.indices: lookup.table[0] for lookup in largest_first}


def bytes_copied_per_choice(graph: onnx.GraphProto) -> int:
    """The gather form copies a whole weight matrix for each token and chosen expert; other forms give 0."""
    matrices = (math.prod(lookup.table[1:]) for lookup in _lookups(graph) if len(lookup.table) > 2)
    return max(matrices, default=0) * FLOAT32.itemsize


def _lookups(graph: onnx.GraphProto) -> Iterator[_Lookup]:
    producers = {name: node for node in graph.node for name in node.output}
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    shapes |= {node.output[0]: tuple(node.attribute[0].t.dims) for node in graph.node if node.op_type == "Constant"}

    def origin(name: str, through: tuple[str, ...]) -> str:
        seen = set()  # a damaged graph may have a cycle
        while name in producers and producers[name].op_type in through and name not in seen:
            seen.add(name)
            name = producers[name].input[0]
        return name

    for node in graph.node:
        if node.op_type in _GATHERS and (table := shapes.get(origin(node.input[0], _KEEP_ROWS))):
            yield _Lookup(table, origin(node.input[1], _KEEP_VALUES))
