"""Sizes and positions as polynomials in symbols. What holds between two of them holds at every size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Symbol:
    """An unknown integer."""

    number: int = field(default_factory=lambda: next(_numbers))
    signed: bool = False  # otherwise it is never negative
    # A function and its operands, where the value follows from other sizes in a way that no polynomial can say.
    recipe: tuple[Callable[..., int], tuple[Size, ...]] | None = field(default=None, repr=False)

    def __lt__(self, other: Symbol) -> bool:
        return self.number < other.number


Monomial = tuple[Symbol, ...]  # sorted


class Polynomial:
    """Has at least one symbol: arithmetic gives a plain int wherever it can."""

    __slots__ = ("_hash", "coefficients")

    def __init__(self, coefficients: dict[Monomial, int]) -> None:
        self.coefficients = coefficients
        self._hash: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.coefficients == other.coefficients

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.coefficients.items()))
        return self._hash

    def __repr__(self) -> str:
        terms = self.coefficients.items()
        return "+".join("*".join([str(c)] * (c != 1 or not m) + [f"n{s.number}" for s in m]) for m, c in terms)

    def __add__(self, other: Size) -> Size:
        total = dict(self.coefficients)
        for monomial, coefficient in coefficients_of(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return _simplest(total)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int) and other == 1:
            return self
        total: dict[Monomial, int] = {}
        for (a, x), (b, y) in itertools.product(self.coefficients.items(), coefficients_of(other).items()):
            monomial = tuple(sorted(a + b))
            total[monomial] = total.get(monomial, 0) + x * y
        return _simplest(total)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Polynomial
Sizes: TypeAlias = tuple[Size, ...]


def unknown(signed: bool = False, recipe: tuple[Callable[..., int], Sizes] | None = None) -> Polynomial:
    """A new symbol."""
    return Polynomial({(Symbol(signed=signed, recipe=recipe),): 1})


def coefficients_of(size: Size) -> dict[Monomial, int]:
    return size.coefficients if isinstance(size, Polynomial) else {(): int(size)}


def symbols_of(size: Size) -> set[Symbol]:
    return {symbol for monomial in coefficients_of(size) for symbol in monomial}


def product_of(sizes: Iterable[Size]) -> Size:
    factors: Iterable[Any] = sizes
    total: Size = math.prod(factors)
    return total


def least(size: Size) -> int | None:
    """A lower bound, where there is one."""
    terms = coefficients_of(size)
    rising = all(c > 0 and not any(symbol.signed for symbol in m) for m, c in terms.items() if m)
    return terms.get((), 0) if rising else None


def never_negative(size: Size) -> bool:
    bound = least(size)
    return bound is not None and bound >= 0


def divide(size: Size, divisor: Size) -> Size | None:
    """The quotient, if nothing remains."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    if size == divisor:
        return 1
    quotient: Size = 0
    by, by_coefficient = _leading(divisor)
    while size != 0:
        monomial, coefficient = _leading(size)
        rest = list(monomial)
        if not by_coefficient or coefficient % by_coefficient or any(by.count(s) > rest.count(s) for s in by):
            return None
        for symbol in by:
            rest.remove(symbol)
        step = _simplest({tuple(rest): coefficient // by_coefficient})
        quotient, size = quotient + step, size - step * divisor
    return quotient


def floor_divide(size: Size, divisor: Size) -> tuple[Size, int] | None:
    """The quotient and the remainder of a size that is never negative, where the remainder is a constant."""
    if not never_negative(size) or not never_negative(divisor) or divisor == 0:
        return None
    remainder = coefficients_of(size).get((), 0) % divisor if isinstance(divisor, int) else 0
    quotient = divide(size - remainder, divisor)
    return None if quotient is None else (quotient, remainder)


def compare(op: str, a: Size, b: Size) -> bool | None:
    """The result of an ONNX comparison, where it is the same at every size."""
    above, below = least(a - b), least(b - a)
    signs = {
        sign
        for sign in (-1, 0, 1)
        if (above is None or sign >= min(above, 1)) and (below is None or -sign >= min(below, 1))
    }
    results = {bool(COMPARISONS[op](sign, 0)) for sign in signs}
    return results.pop() if len(results) == 1 else None


def substitute(size: Size, value_of: Callable[[Symbol], Size]) -> Size:
    return sum(c * product_of(map(value_of, monomial)) for monomial, c in coefficients_of(size).items())


COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}


def _leading(size: Size) -> tuple[Monomial, int]:
    return max(coefficients_of(size).items(), key=lambda term: (len(term[0]), term[0][::-1]))


def _simplest(coefficients: dict[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in coefficients.items() if coefficient}
    return Polynomial(kept) if any(kept) else kept.get((), 0)
