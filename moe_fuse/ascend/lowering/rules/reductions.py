"""Reductions, through the two whose axes every release reads: ReduceSum and ReduceMean.

8.5 and 9.0 drop the axes input of ReduceMax, Min, Prod, LogSum and LogSumExp, and 9.1 drops their attribute.
"""

import functools
from collections.abc import Callable

from moe_fuse.ascend.lowering.site import END, INT32, INT64, NoEquivalentError, Rule, Site

_MAX_FACTORS = 1024

# Given a wide value, its axes and `keepdims`.
_Reduce = Callable[[Site, str, list[int], int], str]


def _rule(reduce: _Reduce, *, widens: bool = True) -> Rule:
    def rule(site: Site) -> list[str]:
        axes, keep = site.integers("axes", 1), site.attributes.get("keepdims", 1)
        x = site.wide() if widens else site.input(0)
        if axes:
            result = reduce(site, x, axes, keep)
        elif site.attributes.get("noop_with_empty_axes"):
            result = reduce(site, site.op("Unsqueeze", x, [-1]), [-1], 0)
        elif shape := site.known_shape():
            result = reduce(site, x, list(range(len(shape))), keep)
        else:
            result = reduce(site, site.op("Reshape", x, [-1]), [0], 0)
            if keep:
                ones = site.op("Expand", [1], site.op("Shape", site.op("Shape", x)))
                result = site.op("Reshape", result, ones)
        return [site.narrow(result) if widens else result]

    return rule


def _sum(site: Site, x: str, axes: list[int], keep: int) -> str:
    return site.op("ReduceSum", x, axes, keepdims=keep)


def _mean(site: Site, x: str, axes: list[int], keep: int) -> str:
    return site.op("ReduceMean", x, axes=axes, keepdims=keep)


def _squares(site: Site, x: str, axes: list[int], keep: int) -> str:
    return _sum(site, site.op("Mul", x, x), axes, keep)


def _dropped(site: Site, x: str, axes: list[int], keep: int) -> str:
    return x if keep else site.op("Squeeze", x, axes)


def _extreme(site: Site, x: str, axes: list[int], keep: int) -> str:
    largest, dtype = site.kind != "ReduceMin", site.dtype()
    is_short = dtype.kind in "biu" and dtype.itemsize < INT32.itemsize
    x = site.cast(x, INT32) if is_short else x
    for axis in axes:
        if dtype.kind in "biu":
            x = site.op("GatherElements", x, site.op("ArgMax" if largest else "ArgMin", x, axis=axis), axis=axis)
        else:
            x, _ = site.several("TopK", 2, x, [1], axis=axis, largest=int(largest))
    x = _dropped(site, x, axes, keep)
    return site.cast(x, dtype) if is_short else x


def _log_sum_exp(site: Site, x: str, axes: list[int], keep: int) -> str:
    top = _extreme(site, x, axes, 1)
    top = site.op("Where", site.op("IsInf", top), site.wide_number(0), top)
    total = site.op("Log", _sum(site, site.op("Exp", site.op("Sub", x, top)), axes, 1))
    return _dropped(site, site.op("Add", total, top), axes, keep)


def _product(site: Site, x: str, axes: list[int], keep: int) -> str:
    for axis in axes:
        if not 0 < (length := site.length(0, axis)) <= _MAX_FACTORS:
            raise NoEquivalentError(f"it multiplies {length} values")
        factors = [site.op("Gather", x, [position], axis=axis) for position in range(length)]
        x = functools.reduce(functools.partial(site.op, "Mul"), factors)
    return _dropped(site, x, axes, keep)


def _reduce_prod(site: Site) -> list[str] | None:
    if site.attributes.get("noop_with_empty_axes") and not site.integers("axes", 1):
        return [site.input(0)]
    return [site.input(0)] if site.rank() == 0 else _rule(_product)(site)


def _global_pool(site: Site) -> list[str]:
    reduce = _mean if site.kind == "GlobalAveragePool" else _extreme
    return [reduce(site, site.input(0), list(range(2, site.rank())), 1)]


def _arg_extreme(site: Site) -> list[str] | None:
    x, axis, keep = site.input(0), site.attributes.get("axis", 0), site.attributes.get("keepdims", 1)
    is_last = site.attributes.get("select_last_index")
    if site.kind == "ArgMax" and not is_last:
        return None
    searched = site.op("Slice", x, [-1], [-END], [axis], [-1]) if is_last else x
    found = site.cast(site.op(site.kind, searched, axis=axis, keepdims=keep), INT64)  # ATC's ArgMin gives int32
    return [site.op("Sub", site.op("Sub", site.size(x, axis), 1), found) if is_last else found]


def _top_k(site: Site) -> list[str]:
    """The indices of ATC's TopK are int32, whatever reads them."""
    values, indices = site.several("TopK", 2, *site.original.input, **site.attributes)
    return [values, site.known.declare_natural(site.cast(indices, INT64))]


RULES: dict[str, Rule] = {
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "ReduceL1": _rule(lambda site, x, axes, keep: _sum(site, site.op("Abs", x), axes, keep)),
    "ReduceL2": _rule(lambda site, x, axes, keep: site.op("Sqrt", _squares(site, x, axes, keep))),
    "ReduceLogSum": _rule(lambda site, x, axes, keep: site.op("Log", _sum(site, x, axes, keep))),
    "ReduceLogSumExp": _rule(_log_sum_exp),
    "ReduceMax": _rule(_extreme, widens=False),
    "ReduceMean": _rule(_mean, widens=False),
    "ReduceMin": _rule(_extreme, widens=False),
    "ReduceProd": _reduce_prod,
    "ReduceSum": _rule(_sum, widens=False),
    "ReduceSumSquare": _rule(_squares),
    "TopK": _top_k,
}
