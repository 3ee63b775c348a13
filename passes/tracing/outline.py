"""A tensor of which only the shape and the type are known."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from moe_fuse.arrays import Array, DType
from moe_fuse.passes.tracing.sizes import Polynomial, Size, Sizes, never_negative, symbols_of, unknown


@dataclass(frozen=True)
class Outline:
    """A size that no rule gives is a new symbol, so nothing is ever taken for equal that may differ."""

    shape: Sizes
    dtype: DType

    def reshape(self, shape: Sizes) -> Outline:
        return Outline(shape, self.dtype)

    def transpose(self, axes: Sequence[int]) -> Outline:
        return self.reshape(tuple(self.shape[axis] for axis in axes))

    def take(self, indices: Any, axis: int) -> Outline:
        return self._with(axis, *indices.shape)

    def narrow(self, axis: int, kept: range) -> Outline:
        return self._with(axis, len(kept))

    def cut(self, axis: int, start: Size, stop: Size, step: int) -> Outline:
        if (start, stop, step) == (0, 1, 1):
            return self._with(axis, at_most_one(self.shape[axis]))
        inside = all(map(never_negative, (start, stop - start, self.shape[axis] - stop)))
        return self._with(axis, stop - start if inside and step == 1 else unknown())

    def split(self, axis: int, sizes: Sequence[Size]) -> list[Outline]:
        return [self._with(axis, size if never_negative(size) else unknown()) for size in sizes]

    def broadcast(self, shape: Sizes) -> Outline:
        return self.reshape(broadcast_shapes(self.shape, tuple(s if never_negative(s) else unknown() for s in shape)))

    def filled(self, filler: Array, shape: Sizes) -> Outline:
        return self.reshape(shape)

    def concatenate(self, values: Sequence[Any], axis: int) -> Outline:
        return self._with(axis, sum(value.shape[axis] for value in values))

    def _with(self, axis: int, *sizes: Size) -> Outline:
        return self.reshape((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))


@lru_cache(maxsize=4096)  # the same size must give the same symbol
def at_most_one(size: Size) -> Size:
    return min(size, 1) if isinstance(size, int) else unknown(recipe=(min, (size, 1)))


def broadcast_shapes(*shapes: Sizes) -> Sizes:
    by_axis = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(_broadcast_size(frozenset(sizes) - {1}) for sizes in by_axis)[::-1]


@lru_cache(maxsize=4096)  # the same sizes must give the same symbol
def _broadcast_size(sizes: frozenset[Size]) -> Size:
    """Of two symbols either may be 1, so the result is neither."""
    if len(sizes) <= 1:
        return next(iter(sizes), 1)
    if numbers := [size for size in sizes if isinstance(size, int)]:
        return numbers[0]
    parts = frozenset(part for size in sizes for part in _broadcast_parts(size))
    return unknown(recipe=(_largest, tuple(sizes))) if parts == sizes else _broadcast_size(parts)


def _largest(*sizes: int) -> int:
    return max(sizes)


def _broadcast_parts(size: Size) -> Sizes:
    for symbol in symbols_of(size):
        if symbol.recipe and symbol.recipe[0] is _largest and size == Polynomial({(symbol,): 1}):
            return symbol.recipe[1]
    return (size,)
