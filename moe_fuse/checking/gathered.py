"""A tensor of matrices that were gathered for each token, held as the distinct matrices and the tokens' choices."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from moe_fuse.arrays import FLOAT32, Array, Shape

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Gathered:
    """Element i is `table[ids[i]][i]`, times element i of each factor.

    All arrays have the tensor's rank and broadcast to its shape. No axis is longer than 1 in both `ids` and `table`.
    """

    table: Sequence[Array]
    ids: Array
    factors: tuple[Array, ...] = ()

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(self.table[0].shape, self.ids.shape, *(factor.shape for factor in self.factors))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.table[0].itemsize

    def whole(self) -> Array:
        places = np.indices(self.table[0].shape, sparse=True)
        return np.asarray(math.prod(self.factors, start=np.stack(self.table)[(self.ids, *places)]))

    def moved(self, move: Callable[[Array], Array]) -> "Gathered":
        """`move` rearranges elements in a way that commutes with broadcasting."""
        return Gathered([*map(move, self.table)], move(self.ids), tuple(map(move, self.factors)))

    def with_rank(self, rank: int) -> "Gathered":
        return self.moved(lambda array: with_rank(array, rank))

    def taken(self, axis: int, index: slice | Array) -> "Gathered":
        """`index` is a slice or has one axis."""
        length, everything = self.shape[axis], (slice(None),) * (axis % self.ids.ndim)
        if length == 1:
            return Gathered(self.table, self.ids[(*everything, index)], self.factors)
        return self.moved(lambda array: array[(*everything, index)] if array.shape[axis] == length else array)

    def reshaped(self, shape: Shape) -> "Gathered | None":
        """None unless the choices' axes come first and stay apart from the matrices'."""
        if [size for size in shape if size != 1] == [size for size in self.shape if size != 1]:
            old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (self.shape, shape))
            source = dict(zip(new, old, strict=True))
            return self.moved(
                lambda a: a.reshape([a.shape[source[n]] if n in source else 1 for n in range(len(shape))])
            )
        choices = max((axis + 1 for axis, size in enumerate(self.ids.shape) if size > 1), default=0)
        split = next((n for n in range(len(shape) + 1) if math.prod(shape[:n]) == self.ids.size), None)
        if self.factors or split is None or self.shape[:choices] != self.ids.shape[:choices]:
            return None
        table = [matrix.reshape((1,) * split + shape[split:]) for matrix in self.table]
        return Gathered(table, self.ids.reshape(shape[:split] + (1,) * (len(shape) - split)))

    def contracted(self, labels: Labels, others: Sequence[tuple[Array, Labels]], result: Labels) -> Array:
        """An Einsum with the other operands, as one product for each distinct matrix."""
        operands = [*((factor, labels) for factor in self.factors), *others]
        sizes = dict(zip(labels, self.shape, strict=True))
        for array, names in others:
            sizes |= {name: max(size, sizes.get(name, 1)) for name, size in zip(names, array.shape, strict=True)}
        ids, by_choice = _long_axes(self.ids, labels)
        if not by_choice:
            ids, by_choice = ids.reshape(1), [None]
        numbers = {name: number for number, name in enumerate(sizes, 1)}  # 0 is the axis of a matrix's own choices
        outer = [name for name in by_choice if name in result]
        inner = [name for name in result if name not in outer and sizes[name] > 1]
        dtype = np.promote_types(self.table[0].dtype, FLOAT32)
        total = np.zeros([1, *(sizes[name] for name in (*outer, *inner))], dtype)
        for number, matrix in enumerate(self.table):
            places = dict(zip(by_choice, np.nonzero(ids == number), strict=True))
            count = len(places[by_choice[0]])
            terms: list[object] = [np.ones(count, dtype), [0]]
            for operand in (*operands, (matrix, labels)):
                array, names = _long_axes(*operand)
                picked = [name for name in names if name in places]
                array = np.moveaxis(array, [names.index(name) for name in picked], range(len(picked)))
                rest = [numbers[name] for name in names if name not in places]
                terms += [array[tuple(places[name] for name in picked)].astype(dtype), [0] * bool(picked) + rest]
            part = np.einsum(*terms, [0, *(numbers[name] for name in inner)], optimize=True)  # type: ignore[call-overload]
            np.add.at(total, (np.zeros(count, int), *(places[name] for name in outer)), part)
        order = [[*outer, *inner].index(name) for name in result if sizes[name] > 1]
        return np.asarray(total[0].transpose(order).reshape([sizes[name] for name in result]), self.table[0].dtype)


def with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _long_axes(array: Array, labels: Labels) -> tuple[Array, list[Hashable]]:
    return array.squeeze(), [name for name, size in zip(labels, array.shape, strict=True) if size != 1]
