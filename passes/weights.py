"""Constant tensors as lazy expressions, so that one expert's matrix can be named, compared and read alone.

Expressions compare by structure. `crop` pushes a selection down to the stored tensors, which makes the same expert
the same expression however it was reached.
"""

from __future__ import annotations

import bisect
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from moe_fuse.arrays import Array, DType, Shape

Box = tuple[range, ...]  # rising indices along each axis


@dataclass(frozen=True)
class Lazy:
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Array:
        """The values: a view of the stored tensor where that is possible."""
        raise NotImplementedError

    def _crop(self, box: Box, shape: Shape) -> Lazy:
        raise NotImplementedError

    def crop(self, box: Box) -> Lazy:
        shape = tuple(map(len, box))
        return self if shape == self.shape else self._crop(box, shape)

    def narrow(self, axis: int, kept: range) -> Lazy:
        return self.crop(_with(_whole(self.shape), axis, kept))

    def reshape(self, shape: Shape) -> Lazy:
        base = self.base if isinstance(self, Reshaped) else self
        return base if shape == base.shape else Reshaped(shape, self.dtype, base)

    def transpose(self, axes: Sequence[int]) -> Lazy:
        shape = tuple(self.shape[axis] for axis in axes)
        moved = [axis for axis in axes if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(shape)
        if isinstance(self, Transposed):
            return self.base.transpose([self.axes[axis] for axis in axes])
        return Transposed(shape, self.dtype, self, tuple(axes))

    def take(self, indices: Array, axis: int) -> Lazy:
        flat = tuple(np.arange(self.shape[axis])[indices].ravel().tolist())
        return _taken(self, axis, flat).reshape(self.shape[:axis] + indices.shape + self.shape[axis + 1 :])

    def broadcast(self, shape: Shape) -> Lazy:
        result = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        for axis, size in enumerate(shape):
            if result.shape[axis] != size:
                result = _taken(result, axis, (0,) * size)
        return result


@dataclass(frozen=True)
class Stored(Lazy):
    key: Hashable
    box: Box
    whole: Array = field(compare=False, repr=False)

    def read(self) -> Array:
        return np.asarray(self.whole[_slices(self.box)])

    def _crop(self, box: Box, shape: Shape) -> Lazy:
        return replace(self, shape=shape, box=tuple(a[b] for a, b in zip(self.box, _slices(box), strict=True)))


@dataclass(frozen=True)
class View(Lazy):
    base: Lazy


@dataclass(frozen=True)
class Transposed(View):
    axes: tuple[int, ...]

    def read(self) -> Array:
        return self.base.read().transpose(self.axes)

    def _crop(self, box: Box, shape: Shape) -> Lazy:
        return self.base.crop(tuple(box[self.axes.index(axis)] for axis in range(self.ndim))).transpose(self.axes)


@dataclass(frozen=True)
class Reshaped(View):
    def read(self) -> Array:
        return self.base.read().reshape(self.shape)

    def _crop(self, box: Box, shape: Shape) -> Lazy:
        if 0 in shape:
            return lazy(np.empty(shape, self.dtype))
        inner = list(_whole(self.base.shape))
        for ours, theirs in _matching_axes(self.shape, self.base.shape):
            mapped = _regroup([box[a] for a in ours], [self.shape[a] for a in ours], [len(inner[a]) for a in theirs])
            if mapped is None:
                return Cropped(shape, self.dtype, self, box)
            for axis, kept in zip(theirs, mapped, strict=True):
                inner[axis] = kept
        return self.base.crop(tuple(inner)).reshape(shape)


@dataclass(frozen=True)
class Cropped(View):
    """A selection that cannot be pushed through a reshape."""

    box: Box

    def read(self) -> Array:
        return self.base.read()[_slices(self.box)]

    def _crop(self, box: Box, shape: Shape) -> Lazy:
        return self.base.crop(tuple(a[b] for a, b in zip(self.box, _slices(box), strict=True)))


@dataclass(frozen=True)
class Taken(View):
    axis: int
    indices: tuple[int, ...]

    def read(self) -> Array:
        base = self.base.read()
        return np.broadcast_to(base, self.shape) if base.shape[self.axis] == 1 else base.take(self.indices, self.axis)

    def _crop(self, box: Box, shape: Shape) -> Lazy:
        base = self.base.crop(_with(box, self.axis, range(self.base.shape[self.axis])))
        return _taken(base, self.axis, self.indices[_slices(box)[self.axis]])


@dataclass(frozen=True)
class Joined(Lazy):
    axis: int
    pieces: tuple[Lazy, ...]

    def read(self) -> Array:
        arrays = [piece.read() for piece in self.pieces]
        # Gate and up are often the two halves of one stored tensor.
        if all(_continues(a, b, self.axis) for a, b in itertools.pairwise(arrays)):
            return np.lib.stride_tricks.as_strided(arrays[0], self.shape, arrays[0].strides, writeable=False)
        return np.concatenate(arrays, self.axis)

    @cached_property
    def _bounds(self) -> list[int]:
        return [0, *itertools.accumulate(piece.shape[self.axis] for piece in self.pieces)]

    def _crop(self, box: Box, shape: Shape) -> Lazy:
        wanted, bounds, pieces = box[self.axis], self._bounds, []
        first, last = (bisect.bisect(bounds, wanted[end]) - 1 for end in (0, -1)) if wanted else (0, -1)
        for piece, start, stop in zip(self.pieces[first : last + 1], bounds[first:], bounds[first + 1 :], strict=False):
            own = wanted[len(range(wanted.start, start, wanted.step)) : len(range(wanted.start, stop, wanted.step))]
            if own:
                pieces.append(piece.crop(_with(box, self.axis, range(own.start - start, own.stop - start, own.step))))
        return join(pieces, self.axis) if pieces else lazy(np.empty(shape, self.dtype))


@dataclass(frozen=True)
class Mapped(Lazy):
    """An element-wise function of tensors of this shape."""

    function: Callable[..., Array]
    operands: tuple[Lazy, ...]

    def read(self) -> Array:
        with np.errstate(all="ignore"):  # an infinite weight is the model's own affair
            return np.asarray(self.function(*(operand.read() for operand in self.operands)), self.dtype)

    def _crop(self, box: Box, shape: Shape) -> Lazy:
        return replace(self, shape=shape, operands=tuple(operand.crop(box) for operand in self.operands))


def widen(values: Array) -> Array:
    """A cast that changes no value, and so leaves quantised weights what they are."""
    return values


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return np.asarray(a / b)
    if not np.all(b):
        raise ZeroDivisionError("an integer is divided by zero")
    return np.asarray((a - np.fmod(a, b)) // b)


def stored(key: Hashable, array: Array) -> Lazy:
    return Stored(array.shape, array.dtype, key, _whole(array.shape), array)


def lazy(value: Lazy | Array) -> Lazy:
    """A computed array has no name, so its contents identify it."""
    if isinstance(value, Lazy):
        return value
    return stored((value.shape, hashlib.blake2b(value.tobytes()).digest()), value)


def join(pieces: Sequence[Lazy], axis: int) -> Lazy:
    if len(pieces) == 1:
        return pieces[0]
    if len({piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces}) > 1:
        raise ValueError("the joined tensors differ in shape")
    if len({piece.dtype for piece in pieces}) > 1:
        raise ValueError("the joined tensors differ in type")
    shape = (*pieces[0].shape[:axis], sum(piece.shape[axis] for piece in pieces), *pieces[0].shape[axis + 1 :])
    return Joined(shape, pieces[0].dtype, axis, tuple(pieces))


def mapped(function: Callable[..., Array], dtype: DType, *operands: Lazy | Array) -> Lazy:
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    return Mapped(shape, dtype, function, tuple(lazy(operand).broadcast(shape) for operand in operands))


def _taken(base: Lazy, axis: int, indices: tuple[int, ...]) -> Lazy:
    first, last = (min(indices), max(indices)) if indices else (0, -1)
    step = max(indices[1] - indices[0], 1) if len(indices) > 1 else 1
    if indices == tuple(range(first, last + 1, step)):
        return base.narrow(axis, range(first, last + 1, step))
    shape = (*base.shape[:axis], len(indices), *base.shape[axis + 1 :])
    return Taken(shape, base.dtype, base.narrow(axis, range(first, last + 1)), axis, tuple(i - first for i in indices))


def _continues(a: Array, b: Array, axis: int) -> bool:
    """Whether `b` is the view that follows `a` along `axis`, in the same buffer."""
    alike = a.base is not None and a.base is b.base and (a.dtype, a.strides) == (b.dtype, b.strides)
    return alike and b.ctypes.data == a.ctypes.data + a.shape[axis] * a.strides[axis]


def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _with(box: Box, axis: int, kept: range) -> Box:
    return (*box[:axis], kept, *box[axis + 1 :])


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(kept.start, kept.stop, kept.step) for kept in box)


def _matching_axes(ours: Shape, theirs: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements on both sides of a reshape."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (ours, theirs))
    while left:
        a, b = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(ours[axis] for axis in a) - math.prod(theirs[axis] for axis in b):
            if excess < 0:
                a.append(left.pop(0))
            else:
                b.append(right.pop(0))
        yield a, b


def _regroup(box: list[range], ours: list[int], theirs: list[int]) -> list[range] | None:
    """The same elements as a box of shape `theirs`, where they form one."""
    if ours == theirs:
        return box
    count = math.prod(map(len, box))
    first, last = (int(np.ravel_multi_index([kept[end] for kept in box], ours)) for end in (0, -1))
    varying = [axis for axis, kept in enumerate(box) if len(kept) > 1]
    if len(theirs) == 1 and len(varying) == 1:
        return [range(first, last + 1, (last - first) // (count - 1))]
    corners = zip(np.unravel_index(first, theirs), np.unravel_index(last, theirs), strict=True)
    result = [range(low, high + 1) for low, high in corners]
    return result if last - first + 1 == count == math.prod(map(len, result)) else None
