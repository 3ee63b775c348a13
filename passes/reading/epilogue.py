"""Matches the steps after a product against what GroupedMatmul does itself. Anything else stays ordinary nodes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from moe_fuse.arrays import FLOAT_TYPES
from moe_fuse.operators.definitions import GroupedMatmul
from moe_fuse.passes.reading.router import unwidened
from moe_fuse.passes.tracing.folding import limits_of
from moe_fuse.passes.tracing.rows import REDUCTIONS, SOFTMAXES
from moe_fuse.passes.tracing.terms import Term, subterms

Attributes = dict[str, Any]
_DIRECT = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_EXACT = ("none", "relu", "relu2")
# Through these, a change in an operand that is as small as rounding stays small.
_CONTINUOUS = {
    *("Abs", "Add", "Celu", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Max"),
    *("Min", "Mish", "Mul", "Neg", "Pow", "PRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Sqrt", "Sub"),
    *("Tanh", "Cast", "Where", "case", "part", "pick", "product", "row", *REDUCTIONS, *SOFTMAXES),
}


@dataclass(frozen=True)
class Linear:
    product: Term
    bias: Term | None


@dataclass(frozen=True)
class Layer:
    op: GroupedMatmul
    halves: tuple[Linear, ...]  # the gate, and the up half if there is one

    @property
    def row(self) -> Term:
        return self.halves[0].product.args[0]

    @property
    def approximates(self) -> bool:
        """Each runtime has its own Sigmoid, and onnxruntime's reaches exactly 0 where the kernels' does not."""
        return self.op.activation not in _EXACT


def read_layer(value: Term) -> Layer | None:
    """The one GroupedMatmul whose output is this term, if there is one."""
    result = value
    if value.op == "Cast" and value.args[0].dtype in FLOAT_TYPES:  # such as the rounding that ends its float32 work
        value = value.args[0]
    factors = _factors(value)
    splits = [(factors, None), *((factors[:n] + factors[n + 1 :], up) for n, up in enumerate(factors) if factors[1:])]
    for gate_factors, up in splits:
        for gate, attributes in _activations(gate_factors):
            gate, ceiling = _bound(gate, "Min")
            attributes |= {} if ceiling is None else {"gate_max": ceiling}
            unbounded, floor = _bound(gate, "Max")
            if floor is not None and _has_died_out(attributes, floor):
                gate = unbounded
            halves = [_linear(gate)]
            if up:
                half, limits = _up_half(up)
                halves, attributes = [*halves, half], attributes | limits | {"gated": 1}
            if layer := _layer(halves, attributes, result):
                return layer
    return None


def before_jumps(result: Term, is_handed_on: bool = False) -> set[Term]:
    """What is compared, rounded to an integer or the like, before another product has mixed it.

    A result that `is_handed_on` for each choice goes to nodes that were not read, and they may do so too.
    """
    steps = subterms(result)
    pending = [arg for t in steps if t.op not in _CONTINUOUS or t.dtype.kind in "biu" for arg in t.args if arg.indices]
    pending += [result] * is_handed_on
    found: set[Term] = set()
    while pending:
        if (value := pending.pop()) not in found and value.op != "product":
            found.add(value)
            pending += value.args
    return found


def _has_died_out(attributes: Attributes, floor: float) -> bool:
    """Whether the activation is zero from there down, so that a lower bound on its argument changes nothing."""
    return attributes.get("activation") == "silu" and attributes["alpha"] > 0 and attributes["alpha"] * floor < -200


def _layer(halves: Sequence[Linear | None], attributes: Attributes, result: Term) -> Layer | None:
    found = tuple(half for half in halves if half)
    products = [half.product for half in found]
    if len(found) < len(halves) or len(set(products)) < len(products):
        return None
    first = products[0]
    alike = all((p.args[0], p.indices, p.width) == (first.args[0], first.indices, result.width) for p in products)
    # Its output has the type of its input, which must be neither narrower nor wider than the original's.
    if not alike or result.dtype != first.dtype or first.dtype not in FLOAT_TYPES:
        return None
    return Layer(GroupedMatmul(first.args[0].width, first.width, **attributes), found)


def _linear(value: Term) -> Linear | None:
    value = _plain(value)
    if value.op == "product":
        return Linear(value, None) if value.args[1].args else None
    for product, bias in _either_way(value, "Add"):
        is_bias = bias.op in ("const", "weights", "lookup") and bias.args in (
            (),
            product.args[1].args if product.op == "product" else (),
        )
        if is_bias and product.op == "product" and product.args[1].args and bias.width in (1, product.width):
            return Linear(product, bias)
    return None


def _up_half(value: Term) -> tuple[Linear | None, Attributes]:
    if plain := _linear(value):
        return plain, {}
    value, offset = _bound(value, "Add")
    value, high = _bound(value, "Min")
    value, low = _bound(value, "Max")
    if high is None:
        value, high = _bound(value, "Min")
    if low is not None and high is not None and low > high:
        return None, {}
    limits = {"up_offset": offset, "up_max": high, "up_min": low}
    return _linear(value), {name: limit for name, limit in limits.items() if limit is not None}


def _activations(factors: list[Term]) -> Iterator[tuple[Term, Attributes]]:
    """The argument and the attributes of an activation that is the product of these factors."""
    if len(factors) == 1:
        yield from _single(factors[0])
    for x, other in itertools.permutations(factors) if len(factors) == 2 else ():
        if x is other and (inner := _rectified(x)):
            yield inner, {"activation": "relu2"}
        if other.op == "Sigmoid":
            argument, alpha = _bound(other.args[0], "Mul")
            if argument is x:
                yield x, {"activation": "silu", "alpha": 1.0 if alpha is None else alpha}
    for x, half, step in itertools.permutations(factors) if len(factors) == 3 else ():
        curve, one = _bound(step, "Add")
        if half.op == "const" and half.data == 0.5 and one == 1:
            if curve.op == "Erf" and _is_scaled(curve.args[0], math.sqrt(0.5)) is x:
                yield x, {"activation": "gelu"}
            if curve.op == "Tanh" and _is_gelu_cubic(curve.args[0], x):
                yield x, {"activation": "gelu_tanh"}


def _single(value: Term) -> Iterator[tuple[Term, Attributes]]:
    yield value, {}
    if value.op in _DIRECT:
        yield _plain(value.args[0]), {"activation": _DIRECT[value.op]}
    base, power = _bound(value, "Pow")
    capped, ceiling = _bound(value, "Min")
    if inner := _rectified(value):
        yield inner, {"activation": "relu"}
    elif power == 2 and (inner := _rectified(base)):
        yield inner, {"activation": "relu2"}
    elif ceiling is not None and ceiling >= 0 and (inner := _rectified(capped)) and _linear(inner):
        yield inner, {"activation": "relu", "gate_max": ceiling}
    elif value.op == "Div":
        decay, one = _bound(value.args[1], "Add")
        x = _plain(value.args[0])
        if one == 1 and decay.op == "Exp" and decay.args[0].op == "Neg" and _plain(decay.args[0].args[0]) is x:
            yield x, {"activation": "silu", "alpha": 1.0}


def _rectified(value: Term) -> Term | None:
    inner, floor = _bound(value, "Max")
    return _plain(value.args[0]) if value.op == "Relu" else inner if floor == 0 else None


def _is_gelu_cubic(value: Term, x: Term) -> bool:
    """sqrt(2 / pi) * (x + 0.044715 x^3), however its products are grouped."""
    coefficients = _powers(value, x)
    wanted = {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}
    return coefficients.keys() == wanted.keys() and all(_is_near(coefficients[n], wanted[n], value) for n in wanted)


def _powers(value: Term, x: Term) -> dict[int, float]:
    """As a polynomial in x. Only positive, moderate constants count, so that nothing cancels; otherwise empty."""
    value = _plain(value)
    base, power = _bound(value, "Pow")
    if value is x or (base is x and power in (2, 3)):
        return {int(power or 1) if value is not x else 1: 1.0}
    if value.op == "const":
        return {0: value.data} if 0.01 < value.data <= 1 else {}
    a, b = (_powers(arg, x) for arg in value.args) if value.op in ("Add", "Mul") else ({}, {})
    total: dict[int, float] = {}
    pairs = [*a.items(), *b.items()] if value.op == "Add" else [(m + n, a[m] * b[n]) for m in a for n in b]
    for exponent, coefficient in pairs if a and b else ():
        total[exponent] = total.get(exponent, 0) + coefficient
    return total


def _is_scaled(value: Term, factor: float) -> Term | None:
    for op, wanted in (("Mul", factor), ("Div", 1 / factor)):
        inner, number = _bound(value, op)
        if number is not None and _is_near(number, wanted, value):
            return inner
    return None


def _is_near(number: float, wanted: float, like: Term) -> bool:
    """Equal but for the rounding of a constant to the term's type."""
    return math.isclose(number, wanted, rel_tol=max(2 * float(limits_of(like.dtype).eps), 1e-6))


def _plain(value: Term) -> Term:
    """Past a widening to float32, in which the kernel works anyway."""
    return unwidened(value) if value.dtype in FLOAT_TYPES else value


def _factors(value: Term) -> list[Term]:
    value = _plain(value)
    return [factor for arg in value.args for factor in _factors(arg)] if value.op == "Mul" else [value]


def _either_way(value: Term, op: str) -> tuple[tuple[Term, ...], ...]:
    if value.op != op:
        return ()
    return (value.args,) if op in ("Div", "Pow") else (value.args, value.args[::-1])


def _bound(value: Term, op: str) -> tuple[Term, float | None]:
    """The other operand and the number, where the term is `op` with a constant; otherwise the term and None."""
    value = _plain(value)
    for other, number in _either_way(value, op):
        if number.op == "const" and math.isfinite(number.data):
            return _plain(other), float(number.data)
    return value, None
