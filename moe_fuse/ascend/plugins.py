"""Forms of standard operators that ATC's own plugins refuse or misread, and forms that say the same and are safe.

The facts are from the plugins' sources in CANN's ops-math and ops-nn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, numpy_helper

from moe_fuse.ascend import graphs
from moe_fuse.ascend.equivalents import Equivalent, Site

_TO_THE_END = np.iinfo(np.int64).max


class Trap(NamedTuple):
    applies: Callable[[NodeProto, dict[str, Any]], object]  # given a node and its attributes
    reason: str
    way_out: Equivalent | str  # what the lowering does about it, or what the user can do


def trap_for(node: NodeProto) -> Trap | None:
    """`node` is in the standard domain."""
    trap = _TRAPS.get(node.op_type)
    return trap if trap and trap.applies(node, graphs.attributes_of(node)) else None


def _slice_of_shape(site: Site) -> list[str]:
    start, end = site.attributes.get("start", 0), site.attributes.get("end", _TO_THE_END)
    return [site.op("Slice", site.op("Shape", site.input(0)), [start], [end], [0], [1])]


def _split_by_sizes(site: Site) -> list[str]:
    axis, parts = site.attributes.get("axis", 0), len(site.node.output)
    shape = graphs.shape_of(site.types, site.input(0))
    sizes: list[int] | str
    if shape and (length := shape[axis]):
        part = -(-length // parts)
        sizes = [part] * (parts - 1) + [length - part * (parts - 1)]
    else:
        whole = site.op("Gather", site.op("Shape", site.input(0)), [axis])
        each = site.op("Div", site.op("Add", whole, parts - 1), parts)
        sizes = site.op("Concat", *[each] * (parts - 1), site.op("Sub", whole, site.op("Mul", each, parts - 1)), axis=0)
    return site.builder.node(
        "Split", [site.input(0), sizes], [site.builder.name("part") for _ in range(parts)], axis=axis
    )


def _reverse_axes(site: Site) -> list[str]:
    order = list(reversed(range(site.rank(0))))
    return [site.op("Transpose", site.input(0), perm=order) if order else site.input(0)]


def _scale_after_product(site: Site) -> list[str]:
    product = site.op("Gemm", *site.node.input, **site.attributes | {"alpha": 1.0})
    return [site.op("Mul", product, np.array(site.attributes["alpha"], site.dtype))]


def _fill_with_raw_value(site: Site) -> list[str]:
    value = numpy_helper.from_array(numpy_helper.to_array(site.attributes["value"]))
    return [site.op("ConstantOfShape", site.input(0), value=value)]


def _remainder_with_divisors_sign(site: Site) -> list[str]:
    dividend, divisor = site.node.input
    return [site.op("Mod", site.op("Add", site.op("Mod", dividend, divisor, fmod=1), divisor), divisor, fmod=1)]


_TRAPS = {
    "ArgMax": Trap(
        lambda _, given: given.get("select_last_index"), "ATC has no select_last_index", "reverse the axis instead"
    ),
    "Clip": Trap(lambda node, _: not any(node.input[1:]), "ATC needs a bound", lambda site: [site.input(0)]),
    "Constant": Trap(
        lambda _, given: "value" not in given, "ATC reads only a Constant's attribute `value`", "store a dense tensor"
    ),
    "ConstantOfShape": Trap(
        lambda _, given: "value" in given and not given["value"].raw_data,
        "ATC needs the value as raw data",
        _fill_with_raw_value,
    ),
    "GatherND": Trap(
        lambda _, given: given.get("batch_dims"), "ATC needs batch_dims to be 0", "index the batch axes explicitly"
    ),
    "Gemm": Trap(
        lambda node, given: len(node.input) == 2 and given.get("alpha", 1) != 1,
        "ATC ignores alpha without a bias",
        _scale_after_product,
    ),
    "Mod": Trap(lambda _, given: not given.get("fmod"), "ATC computes only fmod=1", _remainder_with_divisors_sign),
    "ScatterND": Trap(
        lambda _, given: given.get("reduction") == b"mul",
        "ATC has no reduction `mul`",
        "gather, multiply and scatter instead",
    ),
    "Shape": Trap(lambda _, given: given.get("start") or "end" in given, "ATC ignores start and end", _slice_of_shape),
    "Split": Trap(
        lambda _, given: "num_outputs" in given, "ATC takes num_outputs only for a fixed, even split", _split_by_sizes
    ),
    "Transpose": Trap(lambda _, given: "perm" not in given, "ATC needs perm", _reverse_axes),
    "Unique": Trap(lambda _, given: "axis" in given, "ATC ignores axis", "export without it"),
}
