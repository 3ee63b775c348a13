"""Terms for what is done to a whole row: products, slices, joins and reductions."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache

import numpy as np

from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing import algebra
from moe_fuse.passes.tracing.terms import Term, const, term
from moe_fuse.passes.weights import Lazy, lazy

REDUCTIONS = frozenset({"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"})
SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
# Rearranges or selects along axis 1 of a tensor with three axes.
Rearrangement = Callable[[Lazy], Lazy]


def product(row: Term, matrix: Term) -> Term:
    """`matrix` is weights of shape [ids, outputs, inputs]."""
    if (result := algebra.casewise(lambda each: product(each, matrix), row)) is not None:
        return result
    _, outputs, inputs = matrix.data.shape
    if row.is_zero:
        return row
    if row.width != inputs:
        raise Declined("multiplies a row whose numbers are all the same")
    if row.dtype != matrix.dtype:
        raise ValueError("the operands differ in type")
    return term("product", (row, matrix), None, row.dtype, outputs)


def rearranged(row: Term, width: int, change: Rearrangement) -> Term:
    """Goes down to the weights where it can, so that half of a product is the product with half the matrix."""
    done: dict[Term, Term] = {}
    positions = cache(lambda: change(_columns(width)).read().ravel().tolist())
    is_one_number = row.layers and row.width > 1 and change(_columns(width)).size == 1

    def inner(part: Term) -> Term:
        if part.width == 1:
            return part
        if part not in done:
            done[part] = rebuilt(part)
        return done[part]

    def rebuilt(part: Term) -> Term:
        if part.op == "weights":
            bank = change(part.data.reshape((part.data.shape[0], width, 1)))
            return algebra.weights(bank.reshape(bank.shape[:2]), *part.args)
        if part.op == "product" and not is_one_number:
            return product(part.args[0], algebra.weights(change(part.args[1].data), *part.args[1].args))
        if part.op == "case":
            hits = {slot: inner(hit) for slot, hit in algebra.hits_of(part).items()}
            return algebra.case(part.data[0], hits, inner(part.args[0]))
        if part.layers and is_elementwise(part) and not is_one_number:
            return algebra.apply(part.op, *map(inner, part.args), dtype=part.dtype, attributes=part.data)
        return part_of(part, positions())

    return inner(row)


@lru_cache(maxsize=64)
def _columns(width: int) -> Lazy:
    return lazy(np.arange(width).reshape(1, width, 1))


def is_elementwise(value: Term) -> bool:
    return value.op[0].isupper() and value.op not in REDUCTIONS | SOFTMAXES


def part_of(row: Term, positions: Sequence[int]) -> Term:
    if row.width == 1 or list(positions) == list(range(row.width)):
        return row
    if row.op == "part":
        return part_of(row.args[0], [row.data[position] for position in positions])
    if row.op == "row" and len(row.args) == row.width:
        return joined([row.args[position] for position in positions])
    return term("part", (row,), tuple(positions), row.dtype, len(positions))


def joined(parts: Sequence[Term]) -> Term:
    """Side by side."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(part.op == "part" and part.args == first.args for part in parts):
        return part_of(first.args[0], [position for part in parts for position in part.data])
    if all(part.op == "const" for part in parts):
        return algebra.weights(lazy(np.array([[part.data for part in parts]], first.dtype)))
    if any(part.layers for part in parts) and (result := algebra.casewise(lambda *each: _whole(parts, each), *parts)):
        return result
    return term("row", parts, None, first.dtype, sum(part.width for part in parts))


def _whole(parts: Sequence[Term], values: Sequence[Term]) -> Term:
    if all(value.is_zero for value in values):
        return values[0]
    if any(value.width != part.width for part, value in zip(parts, values, strict=True)):
        raise Declined("joins a row whose numbers are all the same")
    return joined(values)


def pick(row: Term, index: Term) -> Term:
    if row.width == 1 or index.op == "const":
        return part_of(row, [index.data]) if row.width > 1 else row
    return term("pick", (row, index), None, row.dtype)


def along(op: str, row: Term, width: int) -> Term:
    """A reduction or a softmax over a row's `width` numbers."""
    if (result := algebra.casewise(lambda each: along(op, each, width), row)) is not None:
        return result
    if op in REDUCTIONS and (width == 1 or row.is_zero):
        return row
    if row.width != width and op == "Softmax":
        return const(1 / width, row.dtype)
    if row.width != width:
        raise Declined("reduces a row whose numbers are all the same")
    return term(op, (row,), None, row.dtype, 1 if op in REDUCTIONS else width)


def remake(like: Term, args: Sequence[Term]) -> Term:
    """The same step on other operands."""
    op = like.op
    if op == "product":
        return product(*args)
    if op == "part":
        return part_of(args[0], like.data)
    if op == "pick":
        return pick(*args)
    if op == "row":
        return _whole(like.args, args)
    if op == "case":
        return algebra.case(like.data[0], dict(zip(like.data[1], args[1:], strict=True)), args[0])
    if op in REDUCTIONS | SOFTMAXES:
        return along(op, args[0], like.args[0].width)
    attributes: Hashable = like.data
    if is_elementwise(like):
        return algebra.apply(op, *args, dtype=like.dtype, attributes=attributes)
    return term(op, args, attributes, like.dtype, like.width)


def digit_change(sizes: Sequence[int], order: Sequence[int], kept: dict[int, Sequence[int]]) -> Rearrangement:
    """Splits a row into axes of `sizes`, keeps some positions of some of them, and puts the axes in `order`."""

    def change(bank: Lazy) -> Lazy:
        count, _, depth = bank.shape
        bank = bank.reshape((count, *sizes, depth))
        for axis, positions in kept.items():
            is_rising = isinstance(positions, range) and positions.step > 0
            bank = bank.narrow(axis + 1, positions) if is_rising else bank.take(np.array(positions), axis + 1)  # type: ignore[arg-type]
        bank = bank.transpose([0, *(axis + 1 for axis in order), len(sizes) + 1])
        return bank.reshape((count, math.prod(bank.shape[1:-1]), depth))

    return change
