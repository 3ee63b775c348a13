"""Convolutions and pools, by gathering their windows. No release before 9.2 publishes their plugins' sources."""

import math

import numpy as np

from moe_fuse.ascend.lowering.site import NoEquivalentError, Rule, Site


def _steps(site: Site, name: str, count: int) -> list[int]:
    return list(site.attributes.get(name, [1] * count))


def _pads(site: Site, spans: list[int]) -> list[int]:
    """Before each spatial axis, then after each."""
    mode = site.attributes.get("auto_pad", b"NOTSET")
    if not mode.startswith(b"SAME"):
        return list(site.attributes.get("pads", [0] * 2 * len(spans)))
    totals = []
    for axis, (span, stride) in enumerate(zip(spans, _steps(site, "strides", len(spans)), strict=True), 2):
        last = (site.length(0, axis) - 1) % stride if stride > 1 else 0
        totals.append(max(span - 1 - last, 0))
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == b"SAME_UPPER" else more + less


def _windows(site: Site, x: str, kernel: list[int], filling: float) -> str:
    """[N,C,*sizes] to [N,C,*kernel,*places]."""
    if site.attributes.get("ceil_mode"):
        raise NoEquivalentError("it has ceil_mode")
    count = len(kernel)
    strides, dilations = _steps(site, "strides", count), _steps(site, "dilations", count)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    if any(pads := _pads(site, spans)):
        x = site.op("Pad", x, [0, 0, *pads[:count], 0, 0, *pads[count:]], site.number(filling))
    for axis in reversed(range(count)):
        starts = site.op("Range", 0, site.op("Sub", site.size(x, axis + 2), spans[axis] - 1), strides[axis])
        taps = np.arange(0, spans[axis], dilations[axis], dtype=np.int64)[:, None]
        x = site.op("Gather", x, site.op("Add", taps, starts), axis=axis + 2)
    if count == 1:
        return x
    return site.op("Transpose", x, perm=[0, 1, *range(2, 2 * count + 2, 2), *range(3, 2 * count + 2, 2)])


def _conv(site: Site) -> list[str]:
    filters, channels, *kernel = (site.length(1, axis) for axis in range(site.rank(1)))
    groups, depth, count = site.attributes.get("group", 1), channels * math.prod(kernel), len(kernel)
    windows = _windows(site, site.input(0), kernel, 0)
    matrices = site.op("Reshape", site.input(1), [groups, filters // groups, depth])
    product = site.op("MatMul", matrices, site.op("Reshape", windows, [0, groups, depth, -1]))
    shape = site.op("Concat", [0, filters], site.size(windows, range(-count, 0)), axis=0)
    result = site.op("Reshape", product, shape)
    if site.input(2):
        result = site.op("Add", result, site.op("Reshape", site.input(2), [-1] + [1] * count))
    return [result]


def _pool(site: Site) -> list[str]:
    x, kernel = site.input(0), site.attributes["kernel_shape"]
    axes = list(range(2, len(kernel) + 2))
    if site.kind == "MaxPool":
        lowest = np.iinfo(site.dtype()).min if site.dtype().kind in "iu" else -np.inf
        return [site.op("ReduceMax", _windows(site, x, kernel, lowest), axes=axes, keepdims=0)]
    mean = site.op("ReduceMean", _windows(site, x, kernel, 0), axes=axes, keepdims=0)
    if site.attributes.get("count_include_pad"):
        return [mean]
    ones = site.op("Expand", site.number(1), site.op("Concat", [1, 1], site.size(x, axes), axis=0))
    return [site.op("Div", mean, site.op("ReduceMean", _windows(site, ones, kernel, 0), axes=axes, keepdims=0))]


RULES: dict[str, Rule] = {"AveragePool": _pool, "Conv": _conv, "MaxPool": _pool}
