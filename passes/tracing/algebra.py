"""Formulas: what a router's number or a token's row is, as a polynomial over atoms.

The expanded form makes order, grouping and factoring vanish, so spellings of one function are one formula. Equal
formulas of an `Algebra` are the same object. No formula names a token: they all speak of "this token".

    Atom                      Stands for
    logit(e)                  the gate's output for expert e
    opaque(name, column)      a routing number from a node that is not understood
    pool(*members)            the denominator of a softmax; softmax(member, pool) is one of its results
    input(columns)            the token's row
    foreign(name)             its row in a tensor that is not understood
    vector(values)            a constant row
    linear(row, values)       the product with a constant [N,K] matrix; matrix(values) names the matrix alone
    concat(width, *rows)      rows side by side
    weight(number)            a routing number that multiplies a row
    sigmoid(f), clip(f, low, high)...  element-wise functions
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.operators import reference
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.weights import Lazy

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "clip": np.clip,
    "erf": reference.erf,
    "exp": np.exp,
    "log": np.log,
    "max": np.maximum,
    "min": np.minimum,
    "reciprocal": np.reciprocal,
    "sigmoid": reference.sigmoid,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
MASKED = -1e4  # exporters hide an expert behind -inf, the type's minimum or a round number such as -1e9
_ROW_KINDS = frozenset({"input", "foreign", "vector", "linear", "concat"})
_LARGEST_PRODUCT = 4096  # terms; no activation comes near it


@dataclass(eq=False, slots=True)
class Atom:
    id: int
    kind: str
    args: tuple[Any, ...]
    is_row: bool
    weights: frozenset[Atom]  # the weight atoms at any depth

    @property
    def operands(self) -> list[Formula]:
        return [arg for arg in self.args if isinstance(arg, Formula)]


Monomial = tuple[Atom, ...]


class Formula:
    __slots__ = ("algebra", "id", "is_row", "terms", "weights")

    def __init__(self, algebra: Algebra, terms: dict[Monomial, float]) -> None:
        self.algebra = algebra
        self.id = len(algebra.formulas)
        self.terms = terms
        atoms = [atom for monomial in terms for atom in monomial]
        self.is_row = any(atom.is_row for atom in atoms)
        self.weights: frozenset[Atom] = frozenset().union(*(atom.weights for atom in atoms))

    @property
    def number(self) -> float | None:
        return None if any(self.terms) else self.offset

    @property
    def offset(self) -> float:
        return self.terms.get((), 0.0)

    @property
    def atom(self) -> Atom | None:
        """The formula's atom, if it is nothing but one."""
        if len(self.terms) != 1:
            return None
        ((monomial, coefficient),) = self.terms.items()
        return monomial[0] if len(monomial) == 1 and coefficient == 1 else None

    def atoms(self, opaque: tuple[str, ...] = ()) -> Iterator[Atom]:
        """Every atom once, outermost first, without looking inside those of the kinds in `opaque`."""
        seen: set[Atom] = set()
        formulas = [self]
        for formula in formulas:
            for atom in (atom for monomial in formula.terms for atom in monomial):
                if atom not in seen:
                    seen.add(atom)
                    yield atom
                    formulas += [] if atom.kind in opaque else atom.operands

    def __add__(self, other: Formula | float) -> Formula:
        return self.algebra.sum([self, self.algebra.lift(other)])

    def __sub__(self, other: Formula | float) -> Formula:
        return self + other * -1.0

    def __mul__(self, other: Formula | float) -> Formula:
        return self.algebra.product(self, self.algebra.lift(other))

    def __truediv__(self, other: Formula | float) -> Formula:
        return self * self.algebra.lift(other).apply("reciprocal")

    def apply(self, function: str, *args: Any) -> Formula:
        algebra, atom = self.algebra, self.atom
        if self.number is not None and not any(isinstance(arg, Formula) for arg in args):
            return algebra.lift(float(FUNCTIONS[function](np.float64(self.number), *args)))
        if self.is_row and outer_weights(self):
            raise Declined("applies a function to rows that already carry their routing weight")
        if function == "exp" and atom and atom.kind == "log":
            return atom.operands[0]
        if function == "abs" and atom and atom.kind in ("softmax", "sigmoid"):
            return self
        if function == "reciprocal" and self.offset == 1 and (rest := (self - 1.0).atom) and rest.kind == "exp":
            return (rest.operands[0] * -1.0).apply("sigmoid")
        return algebra.make(function, self, *args)

    def clip(self, low: float = -math.inf, high: float = math.inf) -> Formula:
        if (atom := self.atom) and atom.kind == "clip":
            return atom.operands[0].apply("clip", *(min(max(bound, low), high) for bound in atom.args[1:]))
        return self if (low, high) == (-math.inf, math.inf) else self.apply("clip", low, high)


def outer_weights(formula: Formula) -> set[Atom | None]:
    """The weight that multiplies each term, None for a term without; empty if no term has one."""
    if not formula.weights:
        return set()
    found = {next((atom for atom in monomial if atom.kind == "weight"), None) for monomial in formula.terms}
    return set() if found == {None} else found


class Algebra:
    def __init__(self) -> None:
        self.formulas: list[Formula] = []
        self._by_terms: dict[Hashable, Formula] = {}
        self._by_atom: dict[Hashable, Formula] = {}
        self.product = cache(self._product)
        self.linear = cache(self._linear)
        self.columns = cache(self._columns)
        self.zero = self.lift(0.0)

    def polynomial(self, terms: Iterable[tuple[Monomial, float]]) -> Formula:
        merged: dict[Monomial, float] = defaultdict(float)
        for monomial, coefficient in terms:
            merged[monomial] += coefficient
        finite = math.isfinite(merged.get((), 0.0))
        kept = {monomial: c for monomial, c in merged.items() if c and (finite or not monomial)}
        key = frozenset(kept.items())
        if key not in self._by_terms:
            self._by_terms[key] = Formula(self, kept)
            self.formulas.append(self._by_terms[key])
        return self._by_terms[key]

    def lift(self, value: Formula | float) -> Formula:
        return value if isinstance(value, Formula) else self.polynomial([((), value)])

    def make(self, kind: str, *args: Any) -> Formula:
        key = (kind, args)
        if (formula := self._by_atom.get(key)) is None:
            operands = [arg for arg in args if isinstance(arg, Formula)]
            is_row = kind in _ROW_KINDS or any(operand.is_row for operand in operands)
            atom = Atom(len(self._by_atom), kind, args, is_row, frozenset().union(*(f.weights for f in operands)))
            if kind == "weight":
                atom.weights = frozenset([atom])
            formula = self._by_atom[key] = self.of(atom)
        return formula

    def of(self, *atoms: Atom) -> Formula:
        return self.polynomial([(_ordered(atoms), 1.0)])

    def sum(self, formulas: Iterable[Formula]) -> Formula:
        return self.polynomial(term for formula in formulas for term in formula.terms.items())

    def vector(self, values: Lazy) -> Formula:
        """Zeros and ones are accumulators and masks, not biases."""
        array = values.read()
        return self.lift(float(array[0])) if not array.any() or (array == 1).all() else self.make("vector", values)

    def softmax(self, member: Formula, pool: Formula) -> Formula:
        return self.zero if member.offset <= MASKED else self.make("softmax", member, pool)

    def pool(self, members: Iterable[Formula]) -> Formula:
        return self.make("pool", *sorted((f for f in members if f.offset > MASKED), key=lambda f: f.id))

    def unweighted(self, formula: Formula) -> Formula:
        terms = formula.terms.items()
        return self.polynomial((tuple(atom for atom in m if atom.kind != "weight"), c) for m, c in terms)

    def _product(self, a: Formula, b: Formula) -> Formula:
        if b.is_row and not a.is_row:
            a, b = b, a
        if a.is_row and not b.is_row and b.number is None and not b.weights:
            return self._weigh(a, b)
        if outer_weights(a) and outer_weights(b):
            raise Declined("multiplies two rows that both carry a routing weight")
        if len(a.terms) * len(b.terms) > _LARGEST_PRODUCT:
            raise Declined("computes a formula too large to be an expert or a router")
        return self.polynomial((_ordered(m + n), c * d) for m, c in a.terms.items() for n, d in b.terms.items())

    def _weigh(self, row: Formula, number: Formula) -> Formula:
        """Keeps one weight atom to a term, however many routing numbers multiply it."""
        terms = []
        for monomial, coefficient in row.terms.items():
            earlier = [atom.operands[0] for atom in monomial if atom.kind == "weight"]
            weight = self.make("weight", reduce(self.product, earlier, number)).atoms()
            terms.append((_ordered([*(a for a in monomial if a.kind != "weight"), next(weight)]), coefficient))
        return self.polynomial(terms)

    def _linear(self, row: Formula, matrix: Lazy) -> Formula:
        if row is self.zero:
            return row
        if joined := next((atom for atom in row.atoms(("linear", "weight")) if atom.kind == "concat"), None):
            spans = [range(start, start + joined.args[0]) for start in range(0, matrix.shape[1], joined.args[0])]
            return self.sum(self.linear(self.columns(row, span), matrix.narrow(1, span)) for span in spans)
        weights = outer_weights(row)
        if len(weights) > 1:
            raise Declined("multiplies the sum of several experts by a matrix")
        if weights and (weight := weights.pop()):
            bare = self.unweighted(row)
            # A weight on the expert's input goes through the activation, so it has to stay inside.
            if not (bare.atom and bare.atom.kind == "input"):
                return self.linear(bare, matrix) * self.of(weight)
        return self.make("linear", row, matrix)

    def _columns(self, row: Formula, kept: range) -> Formula:
        """Pushes a slice down to the matrices, so that packed and separate projections come out alike."""
        return self.sum(
            reduce(self.product, (self._atom_columns(atom, kept) for atom in monomial), self.lift(coefficient))
            for monomial, coefficient in row.terms.items()
        )

    def _atom_columns(self, atom: Atom, kept: range) -> Formula:
        if not atom.is_row:
            return self.of(atom)
        match atom.kind:
            case "linear":
                return self.make("linear", atom.args[0], atom.args[1].narrow(0, kept))
            case "vector":
                return self.vector(atom.args[0].narrow(0, kept))
            case "input":
                return self.make("input", atom.args[0][kept.start : kept.stop : kept.step])
            case "concat" if kept[0] // atom.args[0] == kept[-1] // atom.args[0]:
                piece, start = divmod(kept.start, atom.args[0])
                return self.columns(atom.operands[piece], range(start, start + len(kept) * kept.step, kept.step))
            case "concat" | "foreign":
                raise Declined("cuts across rows that were joined")
        first, *rest = (self.columns(arg, kept) if isinstance(arg, Formula) else arg for arg in atom.args)
        return self.lift(first).apply(atom.kind, *rest)


def _ordered(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.id))


def close(a: Any, b: Any, tolerance: float) -> bool:
    """Whether two formulas are the same but for the rounding of their numbers."""
    if a is b:
        return True
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance)
    if isinstance(a, Atom) and isinstance(b, Atom):
        comparable = a.kind == b.kind and a.kind not in ("linear", "pool") and len(a.args) == len(b.args)
        return comparable and all(close(x, y, tolerance) for x, y in zip(a.args, b.args, strict=True))
    if isinstance(a, Formula) and isinstance(b, Formula):

        def same_term(x: tuple[Monomial, float], y: tuple[Monomial, float]) -> bool:
            return close(x[1], y[1], tolerance) and _pair_off(x[0], y[0], lambda p, q: close(p, q, tolerance))

        return _pair_off(a.terms.items(), b.terms.items(), same_term)
    return bool(a == b)


def _pair_off(left: Iterable[Any], right: Iterable[Any], same: Callable[[Any, Any], bool]) -> bool:
    unmatched = list(right)
    for item in left:
        partner = next((other for other in unmatched if same(item, other)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return not unmatched
