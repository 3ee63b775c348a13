"""Operators that measure, cut and join tensors."""

import numpy as np
from onnx import numpy_helper

from moe_fuse.ascend.lowering.site import END, INT64, NoEquivalentError, Rule, Site
from moe_fuse.graph.facts import attributes_of, shape_of


def _shape(site: Site) -> list[str] | None:
    """ATC ignores `start` and `end`."""
    if not site.attributes:
        return None
    start, end = site.attributes.get("start", 0), site.attributes.get("end", END)
    whole = site.op("Shape", site.input(0))
    return [whole if (start, end) == (0, END) else site.op("Slice", whole, [start], [end], [0], [1])]


def _axes_as_input(site: Site) -> list[str] | None:
    if "axes" not in site.attributes:
        return None
    axes = site.attributes["axes"]
    return [site.op(site.kind, site.input(0), *([axes] if axes else []))]


def _split(site: Site) -> list[str] | None:
    """ATC takes `num_outputs` only for a fixed, even split."""
    if site.input(1):
        return None
    x, axis, parts = site.input(0), site.attributes.get("axis", 0), len(site.original.output)
    shape, sizes = site.known_shape(), site.attributes.get("split")
    if not sizes and shape and (length := shape[axis]):
        part = -(-length // parts)
        sizes = [part] * (parts - 1) + [length - part * (parts - 1)]
    elif not sizes:
        whole = site.size(x, [axis])
        each = site.op("Div", site.op("Add", whole, parts - 1), parts)
        sizes = site.op("Concat", *[each] * (parts - 1), site.op("Sub", whole, site.op("Mul", each, parts - 1)), axis=0)
    return site.several("Split", parts, x, sizes, axis=axis)


def _slice(site: Site) -> list[str] | None:
    if all(site.original.input):
        return None
    axes = np.arange(site.length(1, 0), dtype=site.dtype(1))
    return [site.op("Slice", *site.original.input[:3], axes, site.input(4))]


def _transpose(site: Site) -> list[str] | None:
    if site.attributes.get("perm"):
        return None
    order = list(reversed(range(site.rank())))
    return [site.op("Transpose", site.input(0), perm=order) if order else site.input(0)]


def _constant_of_shape(site: Site) -> list[str] | None:
    """ATC finds a 16-bit, 8-bit or boolean value only in raw data."""
    if "value" not in site.attributes or site.attributes["value"].raw_data:
        return None
    value = numpy_helper.from_array(numpy_helper.to_array(site.attributes["value"]))
    return [site.op("ConstantOfShape", site.input(0), value=value)]


def _pad(site: Site) -> list[str] | None:
    if not site.input(3):
        return None
    rank, axes = site.rank(), site.value(3)
    places = np.concatenate([axes % rank, axes % rank + rank]).astype(INT64)
    pads = site.op("ScatterElements", np.zeros(2 * rank, INT64), places, site.input(1))
    return [site.op("Pad", site.input(0), pads, *filter(None, [site.input(2)]), **site.attributes)]


def _sequence_at(site: Site) -> list[str]:
    """Exporters spell `chunk`, `split` and `unbind` as a sequence that is only ever indexed."""
    source = site.known.producers.get(site.input(0))
    if source and source.op_type == "SequenceConstruct":
        return [source.input[int(site.value(1))]]
    if not source or source.op_type != "SplitToSequence":
        raise NoEquivalentError("its sequence does not come straight from SplitToSequence or SequenceConstruct")
    (x, *split), given, position = source.input, attributes_of(source), int(site.value(1))
    axis = given.get("axis", 0)
    if not split:
        return [site.op("Gather", x, [position] if given.get("keepdims", 1) else position, axis=axis)]
    sizes = site.cast(split[0], INT64)
    if (shape := shape_of(site.draft.types, split[0])) is None:
        raise NoEquivalentError(f"the rank of {split[0]!r} is unknown")
    if shape:
        end = site.op("Gather", site.op("CumSum", sizes, 0), [position])
        start = site.op("Sub", end, site.op("Gather", sizes, [position]))
    else:
        start = site.op("Gather", site.op("Range", 0, site.size(x, axis), sizes), [position])
        end = site.op("Add", start, sizes)
    return [site.op("Slice", x, start, end, [axis])]


def _concat_from_sequence(site: Site) -> list[str]:
    source, axis = site.known.producers.get(site.input(0)), site.attributes["axis"]
    if not source or source.op_type != "SequenceConstruct":
        raise NoEquivalentError("its sequence does not come straight from SequenceConstruct")
    parts = [site.op("Unsqueeze", part, [axis]) if site.attributes.get("new_axis") else part for part in source.input]
    return [site.op("Concat", *parts, axis=axis)]


RULES: dict[str, Rule] = {
    "ConcatFromSequence": _concat_from_sequence,
    "ConstantOfShape": _constant_of_shape,
    "Pad": _pad,
    "SequenceAt": _sequence_at,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _axes_as_input,
    "Transpose": _transpose,
    "Unsqueeze": _axes_as_input,
}
