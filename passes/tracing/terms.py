"""Terms: what a tensor holds for one token, as a number or as a row of numbers.

Equal terms are the same object. A term keeps every step of its computation, with its type; `algebra` has the only
rules that drop one. The lower-case operators are listed here, and all others are ONNX's.

    const    a number                          data: its value
    amount   a size, count or position         data: a polynomial
    rank     a row's place in a selection      data: (selection, lane)
    input    a value that is not looked into   data: (name, its axes, lane)
    id       one choice of a TopK or ArgMax    data: (choice, rank)
    given    an id that comes from elsewhere   args: (the integer,); data: how many values it has, or None
    unique   such an id, which differs from the token's others
    clipped  such an id, with one more value that stands for all others
    lookup   a constant that depends on an id  args: (id,); data: a `Table`
    case     one value if a slot holds a given id, another if none does
    weights  a constant row or matrix          args: () or (id,); data: a `Lazy` with one entry for each id
    product  a row times a matrix              args: (row, weights)
    part     some of a row's numbers           args: (row,); data: their positions
    pick     the number at an id               args: (row, id)
    row      numbers side by side
"""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from moe_fuse.arrays import Array, DType
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
ID_OPERATORS = frozenset({"id", "given", "unique", "clipped"})
COMMUTATIVE = frozenset({"Add", "And", "Equal", "Max", "Min", "Mul", "Or"})
_CONSTANT_FORM = ("const", "weights", "lookup")
_TALLEST = 150  # keeps every recursion over a term within Python's limit


@dataclass(eq=False)
class Choice:
    """The `count` best of a row of keys. Its ids differ from each other."""

    keys: Term
    count: int
    node: Node
    largest: bool = True
    ties_go_lower: bool = True
    is_sorted: bool = True
    avoids: frozenset[Term] = frozenset()  # earlier ids whose keys were set to minus infinity


@dataclass(frozen=True)
class Table:
    """One value for each id."""

    content: bytes
    dtype: DType
    values: Array = field(compare=False, repr=False)

    @classmethod
    def of(cls, values: Array) -> Table:
        return cls(values.tobytes(), values.dtype, values)


class Term:
    """Made by `term` alone."""

    def __init__(self, op: str, args: tuple[Term, ...], data: Any, dtype: DType, width: int) -> None:
        self.op, self.args, self.data, self.dtype, self.width = op, args, data, dtype, width
        # The ids that it depends on. A `Choice` stands for all of its own.
        self.choices: frozenset[Hashable] = _union(arg.choices for arg in args)
        self.indices: frozenset[Term] = _union(arg.indices for arg in args)  # the ids that choose its matrices
        self.layers: int = max((arg.layers for arg in args), default=0)  # products, one after another
        self.work: int = max((arg.work for arg in args), default=0)  # those of them that depend on an id
        self.has_case: bool = op == "case" or any(arg.has_case for arg in args)
        self.is_static: bool = op not in ("input", "rank", *ID_OPERATORS) and all(arg.is_static for arg in args)
        # For a sum of cases: a bit for each id that a slot is compared with; and whether it is zero at all others.
        self.covered: dict[Term, int] = {}
        self.is_sparse: bool = op == "const" and not data
        self.height: int = 1 + max((arg.height for arg in args), default=0)
        if op == "id":
            self.choices = frozenset({data[0]}) | data[0].keys.choices
        elif op in ID_OPERATORS:
            self.choices |= {args[0]}
        elif op in ("part", "pick") and width == 1 and not self.work:
            self.layers = 0  # one score of a gate is no expert's result
        elif op == "product":
            self.layers += 1
            self.indices |= frozenset(args[1].args)
            self.work += bool(args[1].args or args[0].has_case)
        elif op == "case":
            self.choices |= _union(slot.choices for slot in data[1])
            self.work = max(self.work, *(hit.layers for hit in args[1:]))
            self.is_static, self.is_sparse = False, args[0].is_zero
            if not args[0].indices:  # otherwise it is an exception to work that an id has already chosen
                self.covered = dict.fromkeys(data[1], 1 << data[0])
        elif op == "Add":
            self._add_coverage(*args)
        elif op == "Mul" and (sparse := next((arg for arg in args if arg.is_sparse), None)):
            self.covered, self.is_sparse = sparse.covered, True
        if self.height > _TALLEST:
            raise Declined(f"ends a chain of more than {_TALLEST} steps")
        # Equal for the terms of two experts that differ only in their constants.
        shape = "constant" if op in _CONSTANT_FORM else data[0] if op == "input" else op
        self.form: int = hash((zlib.crc32(shape.encode(errors="replace")), *(arg.form for arg in self._shaping())))

    @property
    def is_zero(self) -> bool:
        return self.op == "const" and self.is_sparse

    @property
    def domain(self) -> int | None:
        """How many values an id has."""
        count: int | None = self.data[0].keys.width if self.op == "id" else self.data
        return count

    def __repr__(self) -> str:
        data = [] if self.data in (None, ()) else [f"{self.data.shape}" if self.op == "weights" else str(self.data)]
        if self.op in ("id", "lookup", "rank"):
            data = [] if self.op == "lookup" else [str(self.data[1])]
        elif self.op == "input":
            data = [self.data[0]]
        return f"{self.op}({', '.join([*map(repr, self.args), *data])})"

    def _shaping(self) -> tuple[Term, ...]:
        return () if self.op in _CONSTANT_FORM else self.args

    def _add_coverage(self, a: Term, b: Term) -> None:
        if a.covered or b.covered:
            self.covered = {slot: a.covered.get(slot, 0) | b.covered.get(slot, 0) for slot in a.covered | b.covered}
            self.is_sparse = a.is_sparse and b.is_sparse
            # However many experts it has, such a sum is walked in one loop.
            self.height = max(arg.height + (arg.op != "Add" or not arg.covered) for arg in (a, b))


_made: WeakValueDictionary[Hashable, Term] = WeakValueDictionary()


def term(op: str, args: Iterable[Term], data: Hashable, dtype: DType, width: int = 1) -> Term:
    """The term as it is given: no rule is applied, but the operands of a commutative operator are put in order."""
    operands = tuple(sorted(args, key=lambda arg: arg.form) if op in COMMUTATIVE else args)
    key = op, operands, repr(data) if op == "const" else data, dtype, width
    found = _made.get(key)
    if found is None:
        found = _made[key] = Term(op, operands, data, dtype, width)
    return found


def const(value: Any, dtype: DType) -> Term:
    return term("const", (), np.asarray(value).astype(dtype).item(), dtype)


def chosen_id(choice: Choice, rank: int) -> Term:
    return const(0, INT64) if choice.keys.width == 1 else term("id", (), (choice, rank), INT64)


def differ(a: Term, b: Term) -> bool:
    """Whether two slots never hold the same id."""
    if a is b or a.op != b.op or a.op not in ("id", "unique"):
        return False
    if a.op == "unique":
        return True  # a trace has one tensor of them
    return a.data[0] is b.data[0] or a in b.data[0].avoids or b in a.data[0].avoids


def summands(total: Term) -> Iterator[Term]:
    """From left to right. A sum is opened only if the experts take part in it."""
    pending = [total]
    while pending:
        part = pending.pop()
        if part.op == "Add" and (part.covered or len(part.indices) > 1):
            pending += part.args[::-1]
        else:
            yield part


def subterms(*roots: Term) -> set[Term]:
    found, pending = set(), list(roots)
    while pending:
        if (part := pending.pop()) not in found:
            found.add(part)
            pending += part.args
    return found


def _union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    total: frozenset[Any] = frozenset()
    for members in sets:
        if not members <= total:
            total = total | members if total else members
    return total
