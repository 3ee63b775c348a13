"""Activations and norms that are one operator in some opsets, spelled in the steps that all opsets have."""

import math

from moe_fuse.arrays import DType
from moe_fuse.passes.tracing import rows
from moe_fuse.passes.tracing.algebra import apply, cast
from moe_fuse.passes.tracing.terms import Term, const


def with_number(op: str, x: Term, number: float) -> Term:
    return apply(op, x, const(number, x.dtype))


def silu(x: Term, alpha: float = 1.0) -> Term:
    return apply("Mul", x, apply("Sigmoid", with_number("Mul", x, alpha)))


def gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        cubic = apply("Add", x, with_number("Mul", with_number("Pow", x, 3), 0.044715))
        step = apply("Tanh", with_number("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = apply("Erf", with_number("Mul", x, math.sqrt(0.5)))
    return apply("Mul", with_number("Mul", x, 0.5), with_number("Add", step, 1))


def normalised(x: Term, width: int, epsilon: float, stash: DType, centred: bool) -> Term:
    """A layer norm or an RMS norm, before its scale."""
    wide = cast(x, stash if stash.itemsize > x.dtype.itemsize else x.dtype)
    if centred:
        wide = apply("Sub", wide, rows.along("ReduceMean", wide, width))
    variance = rows.along("ReduceMean", apply("Mul", wide, wide), width)
    return cast(apply("Div", wide, apply("Sqrt", with_number("Add", variance, epsilon))), x.dtype)
