"""Operators that only move elements. Each is written once, for every kind of value that the pass knows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing.sizes import Size, Sizes, divide, never_negative, product_of, unknown
from moe_fuse.passes.weights import Lazy, join, lazy

# An array, a `Lazy`, an `Outline` or a `Traced`. All have `shape`, `dtype`, `reshape`, `transpose` and `take`.
# The last two also have `cut`, `broadcast` and `concatenate`, and take sizes that are symbols.
Tensor = Any

MOST_ROWS = 10**9  # no axis is this long, so a Slice that ends here is open


def axis_index(axis: int, rank: int) -> int:
    return range(rank)[axis]


def axes_of(node: Node, axes: Array | None) -> list[int]:
    """Opsets differ in whether the axes are an input or an attribute."""
    return list(node.attributes.get("axes", [])) if axes is None else axes.ravel().tolist()


def is_constant(value: Tensor) -> bool:
    return isinstance(value, np.ndarray | Lazy)


def narrow(value: Tensor, axis: int, kept: range) -> Tensor:
    if kept == range(value.shape[axis]):
        return value
    if kept.step < 0:
        return value.take(np.array(kept, np.int64), axis)
    if isinstance(value, np.ndarray):
        return value[(slice(None),) * axis + (slice(kept.start, kept.stop, kept.step),)]
    return value.narrow(axis, kept)


def cut(value: Tensor, axis: int, start: Size, stop: Size, step: int = 1) -> Tensor:
    """One axis of a Slice."""
    length = value.shape[axis]
    if isinstance(length, int) and isinstance(start, int) and isinstance(stop, int):
        if step < 0:  # unlike Python, ONNX clamps a start before the first element to that element
            start = max(start, -length)
        return narrow(value, axis, range(length)[start:stop:step])
    if (start, step) == (0, 1) and (stop == length or (isinstance(stop, int) and stop >= MOST_ROWS)):
        return value
    return value.cut(axis, start, stop, step)


def broadcast(value: Tensor, shape: Sizes) -> Tensor:
    if not is_constant(value):
        return value.broadcast(shape)
    whole = np.broadcast_shapes(value.shape, tuple(map(_number, shape)))
    return np.broadcast_to(value, whole) if isinstance(value, np.ndarray) else value.broadcast(whole)


def concatenate(values: Sequence[Tensor], axis: int) -> Tensor:
    axis = axis_index(axis, len(values[0].shape))
    if symbolic := next((value for value in values if not is_constant(value)), None):
        return symbolic.concatenate(values, axis)
    if any(isinstance(value, Lazy) for value in values):
        return join([lazy(value) for value in values], axis)
    return np.concatenate(values, axis)


def unsqueeze(value: Tensor, axes: Sequence[int]) -> Tensor:
    shape = list(value.shape)
    for axis in sorted({axis_index(axis, len(value.shape) + len(axes)) for axis in axes}):
        shape.insert(axis, 1)
    return value.reshape(tuple(shape))


def _number(size: Size) -> int:
    if not isinstance(size, int):
        raise Declined("has a size that is not a constant")
    return size


def _reshape(node: Node, value: Tensor, shape: Array) -> Tensor:
    keeps_zero, count = node.attributes.get("allowzero", 0), product_of(value.shape)
    sizes = [value.shape[axis] if size == 0 and not keeps_zero else size for axis, size in enumerate(shape.tolist())]
    sizes = [size if size == -1 or never_negative(size) else unknown() for size in sizes]
    if -1 in sizes:
        rest = divide(count, -product_of(sizes))
        sizes[sizes.index(-1)] = unknown() if rest is None else rest
    if is_constant(value) and product_of(sizes) != count:
        raise ValueError(f"cannot reshape {list(value.shape)} to {shape.tolist()}")
    return value.reshape(tuple(sizes))


def _flatten(node: Node, value: Tensor) -> Tensor:
    axis = node.attributes.get("axis", 1)
    return value.reshape((product_of(value.shape[:axis]), product_of(value.shape[axis:])))


def _squeeze(node: Node, value: Tensor, axes: Array | None = None) -> Tensor:
    # Without axes, the rank of the result depends on whether a size happens to be 1.
    named = axes_of(node, axes) or [axis for axis, size in enumerate(value.shape) if _number(size) == 1]
    dropped = {axis_index(axis, len(value.shape)) for axis in named}
    if any(isinstance(value.shape[axis], int) and value.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"cannot squeeze axes {sorted(dropped)} of {list(value.shape)}")
    return value.reshape(tuple(size for axis, size in enumerate(value.shape) if axis not in dropped))


def _slice(_: Node, value: Tensor, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Tensor:
    axes = range(len(starts)) if axes is None else axes.tolist()
    steps = [1] * len(starts) if steps is None else steps.tolist()
    for start, end, axis, step in zip(starts.tolist(), ends.tolist(), axes, steps, strict=True):
        value = cut(value, axis_index(axis, len(value.shape)), start, end, _number(step))
    return value


def _split_sizes(value: Tensor, axis: int, sizes: list[Size]) -> list[Tensor]:
    if not is_constant(value):
        return list(value.split(axis, sizes))
    if sum(sizes) != value.shape[axis]:
        raise ValueError(f"cannot split {value.shape[axis]} into {sizes}")
    return [cut(value, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _split(node: Node, value: Tensor, sizes: Array | None = None) -> tuple[Tensor, ...]:
    axis, count = axis_index(node.attributes.get("axis", 0), len(value.shape)), len(node.outputs)
    length = value.shape[axis]
    if given := node.attributes.get("split") if sizes is None else sizes.tolist():
        parts = given
    elif isinstance(length, int):
        each = -(-length // count)
        parts = [each] * (count - 1) + [length - each * (count - 1)]
    else:
        parts = [divide(length, count) or unknown()] * (count - 1) + [divide(length, count) or unknown()]
    if len(parts) != count or any(isinstance(part, int) and part < 0 for part in parts):
        raise ValueError(f"cannot split {length} into {count} parts")
    return tuple(_split_sizes(value, axis, parts))


def _split_to_sequence(node: Node, value: Tensor, sizes: Array | None = None) -> list[Tensor]:
    axis = axis_index(node.attributes.get("axis", 0), len(value.shape))
    if sizes is not None and sizes.ndim:
        return _split_sizes(value, axis, sizes.tolist())
    each, length = 1 if sizes is None else _number(sizes.item()), _number(value.shape[axis])
    if sizes is None and not node.attributes.get("keepdims", 1):
        return [value.take(np.array(index), axis) for index in range(length)]
    return _split_sizes(value, axis, [min(each, length - start) for start in range(0, length, each)])


def _concat_from_sequence(node: Node, values: list[Tensor]) -> Tensor:
    axis, stacked = node.attributes["axis"], node.attributes.get("new_axis", 0)
    return concatenate([unsqueeze(value, [axis]) if stacked else value for value in values], axis)


def _gather(node: Node, value: Tensor, indices: Array) -> Tensor:
    return value.take(indices, axis_index(node.attributes.get("axis", 0), len(value.shape)))


def _tile(_: Node, value: Tensor, repeats: Array) -> Tensor:
    for axis, count in zip(range(len(value.shape)), repeats.tolist(), strict=True):
        if count != 1:
            before, after = value.shape[:axis], value.shape[axis:]
            spread = broadcast(value.reshape((*before, 1, *after)), (*before, count, *after))
            value = spread.reshape((*before, count * after[0], *after[1:]))
    return value


def _pad(node: Node, value: Tensor, pads: Array, fill: Array | None = None, axes: Array | None = None) -> Tensor:
    if node.attributes.get("mode", "constant") != "constant" or not all(map(never_negative, pads.tolist())):
        raise Declined("pads in a way that is not understood")
    rank = len(value.shape)
    padded = range(rank) if axes is None else [axis_index(axis, rank) for axis in axes.tolist()]
    filler = np.asarray(0 if fill is None else fill, value.dtype).reshape(())
    for axis, counts in zip(padded, pads.reshape(2, -1).T.tolist(), strict=True):
        before, after = ([_filled(value, filler, axis, count)] if count else [] for count in counts)
        value = concatenate([*before, value, *after], axis)
    return value


def _filled(like: Tensor, filler: Array, axis: int, count: Size) -> Tensor:
    shape = (*like.shape[:axis], count, *like.shape[axis + 1 :])
    return broadcast(filler, shape) if is_constant(like) else like.filled(filler, shape)


def _dropout(_: Node, value: Tensor, ratio: Array | None = None, training: Array | None = None) -> Tensor:
    if training is not None and training.any():
        raise Declined("drops elements at random")
    return value


def _transpose(node: Node, value: Tensor) -> Tensor:
    order = list(node.attributes.get("perm", range(len(value.shape))[::-1]))
    if sorted(order) != list(range(len(value.shape))):
        raise ValueError(f"{order} is no order of {len(value.shape)} axes")
    return value.transpose(order)


# These keep all the elements, in their order.
RESHAPES: dict[str, Callable[..., Tensor]] = {
    "Dropout": _dropout,
    "Flatten": _flatten,
    "Identity": lambda _, value: value,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda node, value, axes=None: unsqueeze(value, axes_of(node, axes)),
}

# The first input is the data. The others are arrays, whose elements may be sizes.
MOVES: dict[str, Callable[..., Tensor]] = RESHAPES | {
    "ConcatFromSequence": _concat_from_sequence,
    "Expand": lambda _, value, shape: broadcast(value, tuple(shape.tolist())),
    "Gather": _gather,
    "Pad": _pad,
    "SequenceAt": lambda _, values, position: list.__getitem__(values, position.item()),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Tile": _tile,
    "Transpose": _transpose,
}

# Every input is data.
JOINS: dict[str, Callable[..., Tensor]] = {
    "Concat": lambda node, *values: concatenate(values, node.attributes["axis"]),
    "SequenceConstruct": lambda _, *values: list(values),
}
