"""Gives a value that is not looked into its factors. Any reading of its axes is sound; a poor one only fails later."""

import math
from collections.abc import Iterator

from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.folding import is_float
from moe_fuse.passes.tracing.outline import Outline
from moe_fuse.passes.tracing.sizes import Size, Sizes, divide, product_of
from moe_fuse.passes.tracing.terms import term
from moe_fuse.passes.tracing.traced import Axis, Factor, Kind, Traced, cell_array, factor_of

_MOST_LANES = 4096


def leaf(context: Context, name: str, outline: Outline, feature_axis: int | None = None) -> Traced:
    """`feature_axis` is a hint, for tensors whose channels come first."""
    shape = outline.shape
    if not is_float(outline.dtype) and outline.dtype.kind not in "iub":
        raise Declined(f"reads {name!r}, which is of type {outline.dtype}")
    fixed = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size > 1]
    options = [*([] if feature_axis is None else [feature_axis]), len(shape) - 1, None, *fixed[::-1]]
    readings = (
        axes for option in options if option is None or option in fixed for axes in _readings(context, shape, option)
    )
    axes = next(readings, None)
    if axes is None and len(fixed) == sum(size != 1 for size in shape):
        axes = tuple(
            factor_of(Kind.FEATURES if axis in fixed[-1:] else Kind.LANES, size) for axis, size in enumerate(shape)
        )
    if axes is None or 0 in shape:
        raise Declined(f"reads {name!r}, whose shape does not follow from the number of tokens")
    factors = [factor for axis in axes for factor in axis]
    lengths = [factor.count if factor.kind is Kind.LANES else 1 for factor in factors]
    if math.prod(lengths) > _MOST_LANES:
        raise Declined(f"reads {name!r}, which is neither a constant nor one row for each token")
    width = next((factor.count for factor in factors if factor.kind is Kind.FEATURES), 1)
    cells = [term("input", (), (name, axes, lane), outline.dtype, width) for lane in range(math.prod(lengths))]
    return Traced(axes, cell_array(cells, lengths), outline.dtype)


def _readings(context: Context, shape: Sizes, feature_axis: int | None) -> Iterator[tuple[Axis, ...]]:
    """A run of axes holds the tokens. Before it come lanes; after it, slots or the rows that share a token."""
    others = [axis for axis, size in enumerate(shape) if axis != feature_axis and size != 1]
    runs = [others[start:stop] for start in range(len(others) + 1) for stop in range(start, len(others) + 1)]
    by_lanes = {tuple(run): divide(product_of(shape[axis] for axis in run), context.tokens) for run in runs}
    for run, lanes in sorted(by_lanes.items(), key=lambda item: item[1] != 1):
        if not isinstance(lanes, int) or lanes > _MOST_LANES or (run and divide(shape[run[-1]], lanes) is None):
            continue
        before = [axis for axis in others if run and axis < run[0]]
        after = [axis for axis in others if axis not in run and axis not in before]
        slots = [axis for axis in after[-1:] if shape[axis] == context.slots]
        if not all(isinstance(shape[axis], int) for axis in before):
            continue
        axes = {axis: factor_of(Kind.LANES, shape[axis]) for axis in before + slots}
        axes |= _digits(Kind.MEMBERS, {axis: shape[axis] for axis in after if axis not in slots})
        sizes = {axis: divide(shape[axis], lanes if axis == run[-1] else 1) or 1 for axis in run}
        axes |= _digits(Kind.TOKENS, sizes)
        for axis in run[-1:]:
            axes[axis] += factor_of(Kind.LANES, lanes)
        if feature_axis is not None:
            axes[feature_axis] = (Factor(Kind.FEATURES, shape[feature_axis]),)
        yield tuple(axes.get(axis, ()) for axis in range(len(shape)))


def _digits(kind: Kind, sizes: dict[int, Size]) -> dict[int, Axis]:
    strides = (product_of(list(sizes.values())[number + 1 :]) for number in range(len(sizes)))
    return {axis: factor_of(kind, size, stride) for (axis, size), stride in zip(sizes.items(), strides, strict=True)}
