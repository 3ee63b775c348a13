"""Normalisations. ONNX's own functions for them compute their axes at run time, and ATC needs those constant."""

from moe_fuse.ascend.lowering.site import CONTRIB, NoEquivalentError, Rule, Site

_SOFTMAX_BY_AXIS = 13  # before this opset, it spans all axes from `axis` on


def _normalise(site: Site, x: str, axes: list[int], epsilon: float, *, centre: bool) -> list[str]:
    """The normalised value, its mean if it is centred, and its deviation."""
    mean = site.op("ReduceMean", x, axes=axes) if centre else ""
    x = site.op("Sub", x, mean) if centre else x
    variance = site.op("ReduceMean", site.op("Mul", x, x), axes=axes)
    deviation = site.op("Sqrt", site.op("Add", variance, site.wide_number(site.attributes.get("epsilon", epsilon))))
    return [site.op("Div", x, deviation), mean, deviation]


def _last_axes(site: Site) -> list[int]:
    axis = site.attributes.get("axis", -1)
    return list(range(axis if axis < 0 else axis - site.rank(), 0))


def _rms_norm(site: Site) -> list[str]:
    normal, _, _ = _normalise(site, site.wide(), _last_axes(site), 1e-5, centre=False)
    normal = site.converted(normal, site.wide_dtype(), site.wide_dtype(1))
    return [site.converted(site.op("Mul", normal, site.wide(1)), site.wide_dtype(1), site.dtype(1))]


def _layer_norm(site: Site) -> list[str]:
    normal, mean, deviation = _normalise(site, site.wide(), _last_axes(site), 1e-5, centre=True)
    return [site.narrow(site.plus(site.op("Mul", normal, site.wide(1)), 2)), mean, site.op("Reciprocal", deviation)]


def _skip_layer_norm(site: Site) -> list[str]:
    """The inputs are x, skip, gamma, beta (unless simplified) and a bias. The fourth output is the sum."""
    centre = site.kind == "SkipLayerNormalization"
    total = site.plus(site.plus(site.wide(), 1), 4 if centre else 3)
    result = site.op("Mul", _normalise(site, total, [-1], 1e-12, centre=centre)[0], site.wide(2))
    return [site.narrow(site.plus(result, 3) if centre else result), "", "", site.narrow(total)]


def _by_channel(site: Site, position: int) -> str:
    vector = site.converted(site.input(position), site.dtype(position), site.wide_dtype())
    return site.op("Reshape", vector, [-1] + [1] * (site.rank() - 2))


def _batch_norm(site: Site) -> list[str]:
    if site.attributes.get("training_mode"):
        raise NoEquivalentError("it is in training mode")
    scale, bias, mean, variance = (_by_channel(site, position) for position in range(1, 5))
    deviation = site.op("Sqrt", site.op("Add", variance, site.wide_number(site.attributes.get("epsilon", 1e-5))))
    scaled = site.op("Mul", site.op("Sub", site.wide(), mean), site.op("Div", scale, deviation))
    return [site.narrow(site.op("Add", scaled, bias))]


def _instance_norm(site: Site) -> list[str]:
    normal, _, _ = _normalise(site, site.wide(), list(range(2, site.rank())), 1e-5, centre=True)
    return [site.narrow(site.op("Add", site.op("Mul", normal, _by_channel(site, 1)), _by_channel(site, 2)))]


def _lp_norm(site: Site) -> list[str]:
    x, zero, one = site.wide(), site.wide_number(0), site.wide_number(1)
    norm = site.op(f"ReduceL{site.attributes.get('p', 2)}", x, axes=[site.attributes.get("axis", -1)])
    return [site.narrow(site.op("Div", x, site.op("Where", site.op("Equal", norm, zero), one, norm)))]


def _softmax(site: Site) -> list[str] | None:
    if site.original_opset >= _SOFTMAX_BY_AXIS:
        return None
    x, axis, shape = site.input(0), site.attributes.get("axis", 1), site.known_shape()
    if axis == -1 or (shape and axis == len(shape) - 1):
        return [site.op(site.kind, x, axis=-1)]
    rows = site.op(site.kind, site.op("Flatten", x, axis=axis), axis=-1)
    return [site.op("Reshape", rows, site.op("Shape", x), allowzero=1)]


RULES: dict[str, Rule] = {
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "LpNormalization": _lp_norm,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,
    "Softmax": _softmax,
    f"{CONTRIB}::SkipLayerNormalization": _skip_layer_norm,
    f"{CONTRIB}::SkipSimplifiedLayerNormalization": _skip_layer_norm,
}
