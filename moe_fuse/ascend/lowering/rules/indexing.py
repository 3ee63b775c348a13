"""Gathers and scatters.

ATC's scatters overwrite, whatever `reduction` says. Only its Gather is told to count a negative index from the end.
"""

from collections.abc import Callable

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.ascend.lowering.site import INT64, NoEquivalentError, Rule, Site

# For each reduction: the operator that joins two values, and the one that joins many.
_REDUCTIONS = {b"add": ("Add", "ReduceSum"), b"max": ("Max", "ReduceMax"), b"min": ("Min", "ReduceMin")}
_REDUCTIONS[b"mul"] = ("Mul", "ReduceProd")


def _from_the_start(site: Site, sizes: Callable[[], str]) -> str:
    """The indices, which are the second input, with none negative."""
    indices = site.input(1)
    if site.known.is_natural(indices):
        return indices
    shifted = site.op("Add", indices, site.converted(sizes(), INT64, site.dtype(1)))
    return site.known.declare_natural(site.op("Where", site.op("Less", indices, site.number(0, 1)), shifted, indices))


def _element_indices(site: Site) -> str:
    return _from_the_start(site, lambda: site.size(site.input(0), site.attributes.get("axis", 0)))


def _nd_indices(site: Site) -> str:
    return _from_the_start(
        site, lambda: site.op("Slice", site.op("Shape", site.input(0)), [0], site.size(site.input(1), [-1]))
    )


def _gather(site: Site) -> list[str] | None:
    if site.known.is_natural(site.input(1)) or site.attributes.get("batch_dims"):
        return None
    indices = _nd_indices(site) if site.kind == "GatherND" else _element_indices(site)
    return [site.op(site.kind, site.input(0), indices, **site.attributes)]


def _neutral(site: Site, reduction: bytes) -> Array:
    dtype = site.wide_dtype()
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return site.wide_number({b"add": 0, b"mul": 1, b"max": low, b"min": high}[reduction])


def _joined(site: Site, old: str, chosen: str, updates: str, axis: int) -> str:
    """`old`, joined with the updates that `chosen` picks along `axis`."""
    reduction = site.attributes["reduction"]
    pair, many = _REDUCTIONS[reduction]
    picked = site.op("Where", chosen, updates, _neutral(site, reduction))
    return site.op(pair, old, site.op(many, picked, axes=[axis], keepdims=0))


def _reduces(site: Site) -> bool:
    reduction = site.attributes.get("reduction", b"none")
    if reduction != b"none" and (reduction not in _REDUCTIONS or site.dtype() == np.bool_):
        raise NoEquivalentError(f"it has the reduction {reduction.decode(errors='replace')!r} on {site.dtype()}")
    return bool(reduction != b"none")


def _scatter_elements(site: Site) -> list[str] | None:
    """Every update gets the total of all that share its index, so it does not matter which is written last."""
    axis = site.attributes.get("axis", 0)
    if not _reduces(site):
        if site.known.is_natural(site.input(1)):
            return None
        return [site.op("ScatterElements", site.input(0), _element_indices(site), site.input(2), axis=axis)]
    indices = _element_indices(site)
    if len(site.known_shape() or ()) == 1:  # a histogram: far fewer places than updates
        rows = site.op("Unsqueeze", site.converted(indices, site.dtype(1), INT64), [1])
        return [site.op("ScatterND", site.input(0), rows, site.input(2), reduction=site.attributes["reduction"])]
    own, others = (axis, axis + 1) if axis >= 0 else (axis - 1, axis)
    same = site.op("Equal", site.op("Unsqueeze", indices, [others]), site.op("Unsqueeze", indices, [own]))
    old = site.op("GatherElements", site.wide(), indices, axis=axis)
    totals = _joined(site, old, same, site.op("Unsqueeze", site.wide(2), [own]), others)
    return [site.op("ScatterElements", site.input(0), indices, site.narrow(totals), axis=axis)]


def _scatter_nd(site: Site) -> list[str] | None:
    """Seen as rows, the data gets the updates that a matrix of zeros and ones picks for each."""
    if not _reduces(site):
        if site.known.is_natural(site.input(1)):
            return None
        return [site.op("ScatterND", site.input(0), _nd_indices(site), site.input(2))]
    data, depth = site.wide(), site.length(1, -1)
    indices = site.op("Reshape", _nd_indices(site), [-1, depth])
    targets = site.op("Gather", indices, 0, axis=1)
    for axis in range(1, depth):
        targets = site.op(
            "Add", site.op("Mul", targets, site.size(data, axis)), site.op("Gather", indices, axis, axis=1)
        )
    rows = site.op("Flatten", data, axis=depth)
    layout = site.op("Concat", site.op("Shape", targets), site.size(rows, [1]), axis=0)
    updates = site.op("Reshape", site.wide(2), layout, allowzero=1)
    chosen = site.op("Equal", site.op("Unsqueeze", site.op("Range", 0, site.size(rows, 0), 1), [1]), targets)
    if site.attributes["reduction"] == b"add" and site.wide_dtype().kind == "f":
        rows = site.op("Add", rows, site.op("MatMul", site.cast(chosen, site.wide_dtype()), updates))
    else:
        rows = _joined(site, rows, site.op("Unsqueeze", chosen, [2]), updates, 1)
    return [site.narrow(site.op("Reshape", rows, site.op("Shape", data), allowzero=1))]


def _one_hot(site: Site) -> list[str]:
    """ATC's own wraps an index that is out of range, which must give a row that is all off."""
    axis = site.attributes.get("axis", -1)
    indices, depth = (site.converted(site.input(position), site.dtype(position), INT64) for position in (0, 1))
    depth = site.op("Reshape", depth, np.zeros(0, INT64))
    if not site.known.is_natural(site.input(0)):
        indices = site.op("Where", site.op("Less", indices, 0), site.op("Add", indices, depth), indices)
    following = site.rank() - axis if axis >= 0 else -1 - axis
    classes = site.op("Reshape", site.op("Range", 0, depth, 1), [-1] + [1] * following)
    is_on = site.op("Equal", site.op("Unsqueeze", indices, [axis]), classes)
    return [site.op("Gather", site.input(2), site.cast(is_on, INT64))]


def _tensor_scatter(site: Site) -> list[str]:
    """Writes `update` into a cache along one axis, at a position of its own for each entry of the batch."""
    cache, update, starts = map(site.input, range(3))
    rank = site.rank()
    axis = site.attributes.get("axis", -2) % rank
    steps = site.op("Range", 0, site.size(update, axis), 1)
    positions = site.op("Reshape", steps, [-1 if other == axis else 1 for other in range(rank)])
    if starts:
        positions = site.op("Add", positions, site.op("Reshape", starts, [-1] + [1] * (rank - 1)))
    if site.attributes.get("mode") == b"circular":
        positions = site.op("Mod", positions, site.size(cache, axis))
    indices = site.known.declare_natural(site.op("Expand", positions, site.op("Shape", update)))
    return [site.op("ScatterElements", cache, indices, update, axis=axis)]


RULES: dict[str, Rule] = {
    "GatherElements": _gather,
    "GatherND": _gather,
    "OneHot": _one_hot,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
}
