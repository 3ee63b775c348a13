"""Matrix products, all as MatMul on operands of two axes or more."""

import functools
import string
from typing import NamedTuple

from moe_fuse.ascend.lowering.site import CONTRIB, NoEquivalentError, Rule, Site


def _scaled(site: Site, value: str, attribute: str) -> str:
    factor = site.attributes.get(attribute, 1.0)
    return value if factor == 1 else site.op("Mul", value, site.number(factor))


def _product(site: Site, ranks: tuple[int, int]) -> str:
    operands = list(site.original.input[:2])
    for position, (flag, rank) in enumerate(zip(("transA", "transB"), ranks, strict=True)):
        if site.attributes.get(flag) and rank > 1:
            operands[position] = site.op("Transpose", operands[position], perm=[*range(rank - 2), rank - 1, rank - 2])
    return _scaled(site, site.op("MatMul", *operands), "alpha")


def _gemm(site: Site) -> list[str]:
    product = _product(site, (2, 2))
    if site.input(2) and site.attributes.get("beta", 1.0):
        return [site.op("Add", product, _scaled(site, site.input(2), "beta"))]
    return [product]


def _fused_matmul(site: Site) -> list[str]:
    if site.attributes.get("transBatchA") or site.attributes.get("transBatchB"):
        raise NoEquivalentError("it transposes its batch axes")
    return [_product(site, (site.rank(0), site.rank(1)))]


def _matmul(site: Site) -> list[str] | None:
    left, right = site.original.input
    added = [axis for position, axis in ((0, -2), (1, -1)) if len(site.known_shape(position) or ()) == 1]
    if not added:
        return None
    left = site.op("Unsqueeze", left, [0]) if -2 in added else left
    right = site.op("Unsqueeze", right, [1]) if -1 in added else right
    return [site.op("Squeeze", site.op("MatMul", left, right), added)]


class _Term(NamedTuple):
    value: str
    letters: list[str]  # one for each axis


def _einsum(site: Site) -> list[str]:
    """Multiplies the operands from left to right, and sums an axis as soon as nothing later has its letter."""
    terms, wanted = _read_equation(site)
    result, *rest = terms
    for position, term in enumerate(rest):
        needed = {*wanted, *(letter for later in rest[position + 1 :] for letter in later.letters)}
        result, term = (
            _summed(site, result, needed | set(term.letters)),
            _summed(site, term, needed | set(result.letters)),
        )
        result = _multiplied(site, result, term, needed)
    return [_ordered(site, _summed(site, result, set(wanted)), wanted)]


def _read_equation(site: Site) -> tuple[list[_Term], list[str]]:
    """The axes of an ellipsis get the letters -1, -2 and so on, from the last."""
    given, arrow, result = site.attributes["equation"].decode().replace(" ", "").replace("...", ".").partition("->")

    def spelled(word: str, hidden: int) -> list[str]:
        before, _, after = word.partition(".")
        return [*before, *map(str, range(-hidden, 0)), *after]

    words = given.split(",")
    hidden = [site.rank(position) - len(word) + 1 if "." in word else 0 for position, word in enumerate(words)]
    terms = list(map(_Term, site.original.input, map(spelled, words, hidden)))
    if any(len(set(term.letters)) < len(term.letters) for term in terms):
        raise NoEquivalentError("it takes a diagonal")
    if not arrow:
        result = "." + "".join(sorted(letter for letter in string.ascii_letters if given.count(letter) == 1))
    return terms, spelled(result, max(hidden) if "." in result else 0)


def _summed(site: Site, term: _Term, kept: set[str]) -> _Term:
    axes = [axis for axis, letter in enumerate(term.letters) if letter not in kept]
    value = site.op("ReduceSum", term.value, axes, keepdims=0) if axes else term.value
    return _Term(value, [letter for letter in term.letters if letter in kept])


def _ordered(site: Site, term: _Term, letters: list[str]) -> str:
    order = [term.letters.index(letter) for letter in letters]
    return term.value if letters == term.letters else site.op("Transpose", term.value, perm=order)


def _multiplied(site: Site, left: _Term, right: _Term, needed: set[str]) -> _Term:
    batch = [letter for letter in left.letters if letter in right.letters and letter in needed]
    inner = [letter for letter in left.letters if letter in right.letters and letter not in needed]
    rows = [letter for letter in left.letters if letter not in right.letters]
    columns = [letter for letter in right.letters if letter not in left.letters]

    def sizes(term: _Term, letters: list[str]) -> list[str]:
        return [site.size(term.value, [term.letters.index(letter)]) for letter in letters]

    def matrices(term: _Term, *sides: list[str]) -> str:
        value = _ordered(site, term, [*batch, *sides[0], *sides[1]])
        if all(len(side) == 1 for side in sides):
            return value
        flat = [
            functools.reduce(functools.partial(site.op, "Mul"), sizes(term, side), site.constant([1])) for side in sides
        ]
        return site.op("Reshape", value, site.op("Concat", *sizes(term, batch), *flat, axis=0), allowzero=1)

    product, letters = (
        site.op("MatMul", matrices(left, rows, inner), matrices(right, inner, columns)),
        batch + rows + columns,
    )
    if not letters:
        return _Term(site.op("Squeeze", product, [0, 1]), [])
    if len(rows) != 1 or len(columns) != 1:
        leading = [site.size(product, [axis]) for axis in range(len(batch))]
        shape = site.op("Concat", *leading, *sizes(left, rows), *sizes(right, columns), axis=0)
        product = site.op("Reshape", product, shape, allowzero=1)
    return _Term(product, letters)


RULES: dict[str, Rule] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul, f"{CONTRIB}::FusedMatMul": _fused_matmul}
