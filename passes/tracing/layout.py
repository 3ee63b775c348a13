"""Operators that only move elements. Each is written once, for arrays, lazy weights and cells alike."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from moe_fuse.arrays import Array, Shape
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import concrete
from moe_fuse.passes.tracing.cells import Cells, Regrouped, aligned, side_by_side
from moe_fuse.passes.weights import Lazy, join, lazy

Tensor = Any  # an array, a `Lazy` or `Cells`: they share `shape`, `dtype`, `reshape`, `transpose` and `take`


def settled(value: Tensor) -> Tensor:
    return value.settle() if isinstance(value, Regrouped) else value


def narrow(value: Tensor, axis: int, kept: range) -> Tensor:
    if kept == range(value.shape[axis]):
        return value
    value = settled(value)
    if kept.step < 0:
        return value.take(np.array(kept, np.int64), axis)
    if isinstance(value, np.ndarray):
        return value[(slice(None),) * axis + (slice(kept.start, kept.stop, kept.step),)]
    return value.narrow(axis, kept)


def broadcast(value: Tensor, shape: Shape) -> Tensor:
    shape = np.broadcast_shapes(value.shape, concrete.bounded(shape))
    if shape == value.shape:
        return value
    return np.broadcast_to(value, shape) if isinstance(value, np.ndarray) else settled(value).broadcast(shape)


def concatenate(values: Sequence[Tensor], axis: int) -> Tensor:
    axis = normalize_axis_index(axis, values[0].ndim)
    cells = [value for value in values if isinstance(value, Cells)]
    if not cells:
        if any(isinstance(value, Lazy) for value in values):
            return join([lazy(value) for value in values], axis)
        return np.concatenate(values, axis)
    # An exporter may give an empty result any width.
    pieces = aligned([value for value in values if value.size] or cells)
    first, codes = pieces[0], np.concatenate([piece.codes for piece in pieces], axis)
    if axis != first.axis or len(pieces) == 1:
        return replace(first, codes=codes)
    if any(value.shape[axis] != first.width for value in values):
        raise Declined("joins rows of different widths")
    joined = side_by_side(first.algebra, np.moveaxis(codes, axis, -1), first.width)
    return replace(first, codes=np.expand_dims(joined, axis), width=first.width * len(pieces))


def _reshape(node: Node, value: Tensor, shape: Array) -> Tensor:
    keep_zero = node.attributes.get("allowzero", 0)
    sizes = [size if size or keep_zero else value.shape[axis] for axis, size in enumerate(shape.tolist())]
    count = math.prod(value.shape)
    if -1 in sizes:
        sizes[sizes.index(-1)] = count // (-math.prod(sizes) or 1)
    if math.prod(sizes) != count or min(sizes, default=0) < 0:
        raise ValueError(f"cannot reshape {list(value.shape)} to {shape.tolist()}")
    return value.reshape(tuple(sizes))


def _flatten(node: Node, value: Tensor) -> Tensor:
    axis = node.attributes.get("axis", 1)
    return value.reshape((math.prod(value.shape[:axis]), math.prod(value.shape[axis:])))


def _squeeze(node: Node, value: Tensor, axes: Array | None = None) -> Tensor:
    ones = [axis for axis, size in enumerate(value.shape) if size == 1]
    dropped = normalize_axis_tuple(concrete.axes_of(node, axes) or ones, len(value.shape))
    if not set(dropped) <= set(ones):
        raise ValueError(f"cannot squeeze axes {list(dropped)} of {list(value.shape)}")
    return value.reshape(tuple(size for axis, size in enumerate(value.shape) if axis not in dropped))


def _unsqueeze(node: Node, value: Tensor, axes: Array | None = None) -> Tensor:
    added, shape = concrete.axes_of(node, axes), list(value.shape)
    for axis in sorted(normalize_axis_tuple(added, len(shape) + len(added))):
        shape.insert(axis, 1)
    return value.reshape(tuple(shape))


def _slice(_: Node, value: Tensor, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Tensor:
    axes = range(len(starts)) if axes is None else axes.tolist()
    steps = [1] * len(starts) if steps is None else steps.tolist()
    for start, end, axis, step in zip(starts.tolist(), ends.tolist(), axes, steps, strict=True):
        value = narrow(value, normalize_axis_index(axis, len(value.shape)), range(value.shape[axis])[start:end:step])
    return value


def _split_sizes(value: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    if sum(sizes) != value.shape[axis]:
        raise ValueError(f"cannot split {value.shape[axis]} into {sizes}")
    return [narrow(value, axis, range(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _split(node: Node, value: Tensor, sizes: Array | None = None) -> tuple[Tensor, ...]:
    axis = normalize_axis_index(node.attributes.get("axis", 0), value.ndim)
    count, length = len(node.outputs), value.shape[axis]
    each = -(-length // count)
    even = [each] * (count - 1) + [length - each * (count - 1)]
    if sizes is None and not even[-1] > 0:
        raise ValueError(f"cannot split {length} into {count} parts")
    return tuple(_split_sizes(value, axis, even if sizes is None else sizes.tolist()))


def _split_to_sequence(node: Node, value: Tensor, sizes: Array | None = None) -> list[Tensor]:
    axis = normalize_axis_index(node.attributes.get("axis", 0), value.ndim)
    if sizes is not None and sizes.ndim:
        return _split_sizes(value, axis, sizes.tolist())
    if sizes is None and not node.attributes.get("keepdims", 1):
        return [value.take(np.array(index), axis) for index in range(value.shape[axis])]
    each, length = 1 if sizes is None else int(sizes), value.shape[axis]
    return _split_sizes(value, axis, [min(each, length - start) for start in range(0, length, each)])


def _concat_from_sequence(node: Node, values: list[Tensor]) -> Tensor:
    axis = node.attributes["axis"]
    stacked = node.attributes.get("new_axis", 0)
    return concatenate([_unsqueeze(node, value, np.array([axis])) if stacked else value for value in values], axis)


def _gather(node: Node, value: Tensor, indices: Array) -> Tensor:
    return value.take(indices, normalize_axis_index(node.attributes.get("axis", 0), value.ndim))


def _gather_nd(node: Node, value: Tensor, indices: Array) -> Tensor:
    batch, depth = node.attributes.get("batch_dims", 0), indices.shape[-1]
    if isinstance(value, Cells) and value.axis is not None and value.axis < batch + depth:
        picked = _gather_nd(node, value, whole_rows(value, indices))
        return picked.reshape(indices.shape[:-1])
    leading = value.shape[: batch + depth]
    coordinates = [*np.indices(indices.shape[:-1], sparse=True)[:batch], *np.moveaxis(indices, -1, 0)]
    flat = np.arange(math.prod(leading)).reshape(leading)[tuple(coordinates)]
    return value.reshape((math.prod(leading), *value.shape[batch + depth :])).take(np.asarray(flat), 0)


def whole_rows(rows: Cells, indices: Array) -> Array:
    """Turns coordinates that list each feature of some rows, as a boolean mask gives them, into those of the rows."""
    if rows.axis == rows.ndim - 1 and math.prod(indices.shape[:-1]) % rows.width == 0:
        by_row = indices.reshape(-1, rows.width, rows.ndim)
        if (by_row[..., -1] == np.arange(rows.width)).all() and (by_row[..., :-1] == by_row[:, :1, :-1]).all():
            return by_row[:, 0, :-1]
    raise Declined("picks single features out of a row")


def _compress(node: Node, value: Tensor, condition: Array) -> Tensor:
    if "axis" not in node.attributes:
        value = settled(value.reshape((value.size,)))
    return _gather(node, value, np.flatnonzero(condition))


def _tile(_: Node, value: Tensor, repeats: Array) -> Tensor:
    concrete.bounded(tuple(size * count for size, count in zip(value.shape, repeats.tolist(), strict=True)))
    for axis, count in enumerate(repeats.tolist()):
        if count != 1:
            shape = value.shape
            spread = broadcast(value.reshape((*shape[:axis], 1, *shape[axis:])), (*shape[:axis], count, *shape[axis:]))
            value = settled(spread.reshape((*shape[:axis], count * shape[axis], *shape[axis + 1 :])))
    return value


def _pad(node: Node, value: Tensor, pads: Array, fill: Array | None = None, axes: Array | None = None) -> Tensor:
    if node.attributes.get("mode", "constant") != "constant" or (pads < 0).any():
        raise Declined("pads in a way that is not supported")
    padded = range(value.ndim) if axes is None else normalize_axis_tuple(axes.tolist(), value.ndim)
    filler = np.asarray(0 if fill is None else fill, value.dtype).reshape(())
    for axis, counts in zip(padded, pads.reshape(2, -1).T.tolist(), strict=True):
        if any(counts):
            sides = [broadcast(filler, (*value.shape[:axis], count, *value.shape[axis + 1 :])) for count in counts]
            value = concatenate([sides[0], value, sides[1]], axis)
    return value


# These leave the elements in their order, so they can take rows that are still `Regrouped`.
RESHAPES: dict[str, Callable[..., Tensor]] = {
    "Dropout": lambda _, value, *training: value,
    "Expand": lambda _, value, shape: broadcast(value, tuple(shape.tolist())),
    "Flatten": _flatten,
    "Identity": lambda _, value: value,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}

# The first input is the data and the others are indices.
MOVES: dict[str, Callable[..., Tensor]] = RESHAPES | {
    "Compress": _compress,
    "ConcatFromSequence": _concat_from_sequence,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "SequenceAt": lambda _, values, position: values[position.item()],
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Tile": _tile,
    "Transpose": lambda node, value: value.transpose(node.attributes.get("perm", range(value.ndim)[::-1])),
}

# Every input is data.
JOINS: dict[str, Callable[..., Tensor]] = {
    "Concat": lambda node, *values: concatenate(values, node.attributes["axis"]),
    "SequenceConstruct": lambda _, *values: list(values),
}
