"""onnxruntime's GroupQueryAttention treats a KV cache as a buffer, which changes what to feed and what to compare."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx

from moe_fuse.arrays import Array

_PAST, _PRESENT, _LAST_POSITIONS = slice(3, 5), slice(1, 3), 5


class Buffer(NamedTuple):
    positions: int  # the fewest that the operator accepts
    head_size: int  # 0 if the graph does not say


def cache_buffers(graph: onnx.GraphProto) -> dict[str, Buffer]:
    """By input name, the sizes that onnxruntime-genai's graphs leave symbolic."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    buffers: dict[str, Buffer] = {}
    for node in _attention_nodes(graph):
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        positions = numbers.get("local_window_size", 0) if numbers.get("sliding_window_cache") else 0
        shape = shapes.get(node.output[0])
        head_size = shape[-1].dim_value // numbers.get("num_heads", 1) if shape else 0
        buffers |= dict.fromkeys(node.input[_PAST], Buffer(positions, head_size))
    return buffers


def last_positions(graph: onnx.GraphProto) -> dict[str, str]:
    """For each cache output, the value that holds the last written position of each sequence."""
    return {name: node.input[_LAST_POSITIONS] for node in _attention_nodes(graph) for name in node.output[_PRESENT]}


def written_part(cache: Array, last_position: Array) -> Array:
    """The written rows of `cache`, [batch, heads, positions, width]. The rest is uninitialised memory."""
    written = np.arange(cache.shape[2]) <= last_position.reshape(-1, 1)
    return np.asarray(cache.swapaxes(1, 2)[written])


def _attention_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for node in graph.node if node.op_type == "GroupQueryAttention")
