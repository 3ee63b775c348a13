"""Arithmetic and activations."""

import functools

import numpy as np

from moe_fuse.arrays import FLOAT32
from moe_fuse.ascend.lowering.site import CONTRIB, INT32, NoEquivalentError, Rule, Site
from moe_fuse.operators.bodies.experts import epilogue
from moe_fuse.operators.definitions import ActivationKind, GroupedMatmul


def _activate(site: Site, x: str, kind: ActivationKind, alpha: float = 1.0) -> list[str]:
    x = site.converted(x, site.wide_dtype(), FLOAT32)
    result = epilogue(site, GroupedMatmul(0, 0, activation=kind, alpha=alpha), x)
    return [site.converted(result, FLOAT32, site.dtype())]


def _gelu(site: Site) -> list[str]:
    approximate = site.kind == "FastGelu" or site.attributes.get("approximate") == b"tanh"
    return _activate(site, site.plus(site.wide(), 1), "gelu_tanh" if approximate else "gelu")


def _swish(site: Site) -> list[str]:
    alpha = site.attributes.get("alpha", 1.702 if site.kind == "QuickGelu" else 1.0)
    return _activate(site, site.wide(), "silu", alpha)


def _clip(site: Site) -> list[str] | None:
    x, low, high = map(site.input, range(3))
    if low and high:
        return None
    return [site.op("Max", x, low) if low else site.op("Min", x, high) if high else x]


def _in_pairs(site: Site) -> list[str] | None:
    operands = site.original.input
    if site.kind in ("Max", "Min") and len(operands) == 2:
        return None
    kind = site.kind if site.kind in ("Max", "Min") else "Add"
    result = functools.reduce(functools.partial(site.op, kind), operands)
    return [site.op("Div", result, site.number(len(operands))) if site.kind == "Mean" else result]


def _mod(site: Site) -> list[str] | None:
    """ATC's remainder always has the dividend's sign."""
    if site.attributes.get("fmod"):
        return None
    dividend, divisor = site.original.input
    remainder = site.op("Mod", dividend, divisor, fmod=1)
    if site.dtype().kind != "u" and not (site.known.is_natural(dividend) and site.known.is_natural(divisor)):
        remainder = site.op("Mod", site.op("Add", remainder, divisor), divisor, fmod=1)
    return [site.known.declare_natural(remainder) if site.known.is_natural(divisor) else remainder]


def _div(site: Site) -> list[str] | None:
    """CANN's kernel rounds an int32 quotient down, and ONNX towards zero. Without a remainder they agree."""
    dividend, divisor = site.original.input
    if not site.has_dtype(INT32) or (site.known.is_natural(dividend) and site.known.is_natural(divisor)):
        return None
    return [site.op("Div", site.op("Sub", dividend, site.op("Mod", dividend, divisor, fmod=1)), divisor)]


def _pow(site: Site) -> list[str] | None:
    """ATC's Pow has one type for both inputs."""
    if not site.has_dtype() or site.has_dtype(site.dtype(), 1):
        return None
    common = site.wide_dtype() if site.dtype().kind not in "iu" or site.dtype(1).kind in "iu" else np.dtype(np.float64)
    operands = (site.converted(site.input(position), site.dtype(position), common) for position in (0, 1))
    return [site.converted(site.op("Pow", *operands), common, site.dtype())]


def _is_inf(site: Site) -> list[str]:
    signs = [sign for sign, side in ((1, "positive"), (-1, "negative")) if site.attributes.get(f"detect_{side}", 1)]
    x = site.wide()
    tests = [site.op("Equal", x, site.wide_number(sign * np.inf)) for sign in signs] or [site.op("Less", x, x)]
    return [functools.reduce(functools.partial(site.op, "Or"), tests)]


def _bitwise(site: Site) -> list[str]:
    if site.dtype() != np.bool_:
        raise NoEquivalentError("its inputs are not booleans")
    return [site.op(site.kind.removeprefix("Bitwise"), *site.original.input)]


def _dropout(site: Site) -> list[str]:
    if site.input(2) and site.value(2):
        raise NoEquivalentError("it is in training mode")
    return [site.input(0)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), _bitwise),
    **dict.fromkeys(("Gelu", f"{CONTRIB}::BiasGelu", f"{CONTRIB}::FastGelu", f"{CONTRIB}::Gelu"), _gelu),
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), _in_pairs),
    **dict.fromkeys(("Swish", f"{CONTRIB}::QuickGelu"), _swish),
    "CastLike": lambda site: [site.cast(site.input(0), site.dtype(1))],
    "Clip": _clip,
    "Div": _div,
    "Dropout": _dropout,
    "IsInf": _is_inf,
    "Mod": _mod,
    "Pow": _pow,
    "Xor": lambda site: [site.op("Not", site.op("Equal", *site.original.input))],
}
