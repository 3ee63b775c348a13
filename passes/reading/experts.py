"""Reads an expert's layers from its formula.

Parameters are picked out loosely; then the formula that they would give is built, and it must be the one at hand.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from moe_fuse.operators.definitions import ActivationKind, GroupedMatmul
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Expert, Projection
from moe_fuse.passes.tracing import arithmetic
from moe_fuse.passes.tracing.algebra import Atom, Formula, close
from moe_fuse.passes.weights import Lazy, join, lazy

# The function that gives each activation away, and its formula in terms of the product and `alpha`.
_ACTIVATIONS: dict[ActivationKind, tuple[str, Callable[[Formula, float], Formula]]] = {
    "silu": ("sigmoid", arithmetic.silu),
    "gelu": ("erf", lambda x, _: arithmetic.gelu(x)),
    "gelu_tanh": ("tanh", lambda x, _: arithmetic.gelu_tanh(x)),
    "relu": ("clip", lambda x, _: x.clip(low=0.0)),
    "relu2": ("clip", lambda x, _: x.clip(low=0.0) * x.clip(low=0.0)),
    "sigmoid": ("sigmoid", lambda x, _: x.apply("sigmoid")),
    "tanh": ("tanh", lambda x, _: x.apply("tanh")),
    "none": ("linear", lambda x, _: x),
}
# How far a constant such as 1/sqrt(2) may be from its true value: a few roundings, or five written digits.
_ROUNDING = {"float16": 2e-3, "bfloat16": 1.2e-2}
_DIGITS = 3e-5


@dataclass(frozen=True)
class Reading:
    layers: Expert
    gain: float  # a constant factor on the result
    weighs_input: bool


@dataclass(frozen=True)
class _Product:
    linear: Atom
    bias: Atom | None

    @property
    def matrix(self) -> Lazy:
        matrix: Lazy = self.linear.args[1]
        return matrix

    def formula(self) -> Formula:
        algebra = self.linear.operands[0].algebra
        return algebra.sum(algebra.of(atom) for atom in (self.linear, self.bias) if atom)

    def bounds(self, atoms: list[Atom]) -> tuple[float, float]:
        clips = (atom for atom in atoms if atom.kind == "clip" and atom.args[0] is self.formula())
        return next(((atom.args[1], atom.args[2]) for atom in clips), (-math.inf, math.inf))

    def bias_values(self) -> Lazy:
        return self.bias.args[0] if self.bias else lazy(np.zeros(self.matrix.shape[0], self.matrix.dtype))


def read_expert(formula: Formula, width: int) -> Reading:
    """`width` is that of the block's input."""
    tokens = formula.algebra.make("input", range(width))
    inputs = [tokens, *(tokens * formula.algebra.of(weight) for weight in formula.weights)]
    layers: list[Projection] = []
    gain = 1.0
    while formula not in inputs:
        layer, factor, formula = _read_layer(formula)
        if factor != 1 and any(later.bias or later.op.activation != "none" or later.op.gated for later in layers):
            raise Declined(f"scales its hidden values by {factor:g}")
        layers.insert(0, layer)
        gain *= factor
    if not layers:
        raise Declined("passes its input on without a matrix product")
    return Reading(tuple(layers), gain, formula is not tokens)


def _read_layer(formula: Formula) -> tuple[Projection, float, Formula]:
    """The last layer, the constant factor on its result, and its input."""
    atoms = list(formula.atoms(("linear", "weight")))
    linears, vectors = ([atom for atom in atoms if atom.kind == kind] for kind in ("linear", "vector"))
    if not linears:
        raise Declined("changes its input before the first matrix product")
    if len(linears) <= 2 and len({atom.args[0] for atom in linears}) == 1 and len(vectors) <= len(linears):
        tolerance = _ROUNDING.get(linears[0].args[1].dtype.name, _DIGITS)
        for products in _pairings(linears, vectors):
            for op in _activations(atoms, *products):
                if fitted := _fit(formula, op, products, tolerance):
                    return _projection(fitted[0], products), fitted[1], linears[0].args[0]
    functions = sorted({atom.kind for atom in atoms} - {"linear", "vector", "weight", "input"})
    raise Declined(
        "computes something other than a product, a bias and a known activation"
        + (f" (it uses {', '.join(functions)})" if functions else "")
    )


def _pairings(linears: list[Atom], vectors: list[Atom]) -> Iterator[list[_Product]]:
    """Every way to tell gate from up and to give each its bias."""
    biases = [*vectors, *[None] * (len(linears) - len(vectors))]
    for ordered, given in itertools.product(
        itertools.permutations(linears), dict.fromkeys(itertools.permutations(biases))
    ):
        yield [_Product(linear, bias) for linear, bias in zip(ordered, given, strict=True)]


def _activations(atoms: list[Atom], gate: _Product, up: _Product | None = None) -> Iterator[GroupedMatmul]:
    width, depth = gate.matrix.shape
    op = GroupedMatmul(depth, width, gated=int(up is not None), gate_max=gate.bounds(atoms)[1])
    if up:
        op = replace(op, up_min=up.bounds(atoms)[0], up_max=up.bounds(atoms)[1])
    kinds = {atom.kind: atom for atom in atoms}
    for name, (sign, _) in _ACTIVATIONS.items():
        if sign in kinds:
            alpha = next(iter(kinds[sign].operands[0].terms.values())) if name == "silu" else 1.0
            yield replace(op, activation=name, alpha=alpha)


def _fit(
    formula: Formula, op: GroupedMatmul, products: list[_Product], tolerance: float
) -> tuple[GroupedMatmul, float] | None:
    """Completes `op` with the offset, and finds the gain, under which it gives `formula`."""
    expected = _ACTIVATIONS[op.activation][1](products[0].formula().clip(high=op.gate_max), op.alpha)
    if not op.gated:
        gain = _ratio(formula, expected)
        return (op, gain) if close(formula, expected * gain, tolerance) else None
    up = products[1].formula().clip(op.up_min, op.up_max)
    own = {atom for monomial in up.terms for atom in monomial}
    without_up = formula.algebra.polynomial(term for term in formula.terms.items() if own.isdisjoint(term[0]))
    gain = _ratio(formula - without_up, expected * up)
    op = replace(op, up_offset=_ratio(without_up, expected * gain))
    return (op, gain) if close(formula, expected * (up + op.up_offset) * gain, tolerance) else None


def _ratio(formula: Formula, base: Formula) -> float:
    """The factor between them, if one is a multiple of the other."""
    return round(sum(formula.terms.values()) / (sum(base.terms.values()) or math.nan), 12)


def _projection(op: GroupedMatmul, products: list[_Product]) -> Projection:
    biased = any(product.bias for product in products)
    bias = join([product.bias_values() for product in products], 0) if biased else None
    return Projection(op, join([product.matrix for product in products], 0), bias)
