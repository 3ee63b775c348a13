"""Attention, read backwards from the product of a softmax and the values."""

import math
from typing import NamedTuple

import numpy as np

from moe_fuse.arrays import FLOAT16, FLOAT32, FLOAT_TYPES, DType
from moe_fuse.ascend.lowering.fused_layers.reader import Reader
from moe_fuse.ascend.lowering.fused_layers.writer import Writer
from moe_fuse.ascend.lowering.site import NoEquivalentError, Site
from moe_fuse.ascend.vendor_layers import MoeFuseCannAttention
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing.sizes import Size, Sizes

_BOOL = np.dtype(np.bool_)
_SWALLOWS_SCORES, _LOWEST_HALF = -1e9, -65504
_LAST_TWO_SWAPPED = [0, 1, 3, 2]


class _Mask(NamedTuple):
    name: str
    hides_where: bool | None  # for booleans. None: it is added, and hides where it is not 0
    is_infinite: bool


class _Weights(NamedTuple):
    softmax: Node
    clears_nan: bool
    cleared_rows: list[str]  # conditions, each with one element for a row


class _Operands(NamedTuple):
    query: str
    keys: str
    values: str
    is_turned: bool  # the keys have their positions last
    scale: float
    repeated: Size  # the number of heads that the keys have in their product


def replace(node: Node, reader: Reader, writer: Writer) -> None:
    if not (weights := _softmax_before(reader, node.inputs[0])):
        return
    scores, mask = _unmasked(reader, reader.uncast(weights.softmax.inputs[0]))
    found, dtype = _operands(reader, scores, node.inputs[1]), reader.dtype(node.outputs[0])
    given = shape = reader.shape(found.query)
    if not isinstance(shape[1], int) and found.repeated != 1:  # then the product broadcasts the queries, if anything
        shape = (shape[0], found.repeated, *shape[2:])
    key_shape = reader.outline(found.keys).transpose(_LAST_TWO_SWAPPED if found.is_turned else range(4)).shape
    heads, key_heads = _heads(found.repeated, shape, key_shape, reader.shape(found.values))
    op = MoeFuseCannAttention(heads, key_heads, float(np.float32(found.scale)), int(bool(mask)))
    if dtype != FLOAT32 and {reader.dtype(found.query), reader.dtype(found.keys)} != {dtype}:
        raise NoEquivalentError("its queries and keys are not of its values' type")
    if not 0 < op.scale < math.inf:
        raise NoEquivalentError("its scale is not a positive number")
    writer.require_fit(op, (writer.narrowed_to(node.proto.name) or dtype) if dtype == FLOAT32 else dtype, shape[-1])

    site = writer.site_for(node.proto)
    query, keys, values = (writer.converted(site, name, dtype) for name in found[:3])
    if shape != given:
        query = writer.declare(site.op("Expand", query, [1, heads, 1, 1]), dtype, shape)
    if found.is_turned:
        keys = writer.declare(site.op("Transpose", keys, perm=_LAST_TWO_SWAPPED), dtype, key_shape)
    operands, cleared, zero = [query, keys, values], [*weights.cleared_rows], np.zeros((), dtype)
    if mask:
        # A token that sees nothing has equal scores in the graph, and undefined ones in CANN. With a query of 0 and
        # no mask it has equal scores there too.
        sizes = (shape[0], 1, shape[2], key_shape[2])
        hidden, blind = writer.shared((mask, sizes), lambda: _spell_out(site, writer, mask, query, keys, sizes))
        operands = [writer.declare(site.op("Where", blind, zero, query), dtype, shape), keys, values, hidden]
        cleared += [blind] * (weights.clears_nan and mask.is_infinite)
    result = writer.add(site, op, operands)
    for rows in cleared:
        result = site.op("Where", rows, zero, result)
    writer.finish(site)


def _operands(reader: Reader, scores: str, values: str) -> _Operands:
    scores, scale = _unscaled(reader, scores)
    if not (product := reader.made_by(scores, "MatMul")):
        raise NoEquivalentError("more than a scale and one mask lies between its product and its softmax")
    (query, query_scale), (turned, outer_scale) = (_unscaled(reader, name) for name in product.inputs)
    if {len(reader.shape(name)) for name in (query, turned, values)} != {4}:
        raise NoEquivalentError("its queries, keys and values do not all have four axes")
    swapped = _unturned(reader, turned)
    keys, key_scale = _unscaled(reader, swapped or turned)
    cached = [_unrepeated(reader, name) for name in (keys, values)]
    if swapped and reader.shape(cached[0])[1] == reader.shape(cached[1])[1]:
        keys, values = cached
    scale *= query_scale * outer_scale * key_scale
    return _Operands(query, keys, values, not swapped, scale, reader.shape(turned)[1])


def _spell_out(site: Site, writer: Writer, mask: _Mask, query: str, keys: str, sizes: Sizes) -> list[str]:
    """What is hidden, [batch, 1, tokens, positions], and the tokens that see nothing, for which nothing is hidden."""
    if mask.hides_where is None:
        visible = site.op("Greater", writer.converted(site, mask.name, FLOAT32), -1.0)
    else:
        visible = site.op("Not", mask.name) if mask.hides_where else mask.name
    target = site.op("Concat", site.size(query, [0]), [1], site.size(query, [2]), site.size(keys, [2]), axis=0)
    visible = writer.declare(site.op("Expand", visible, target), _BOOL, sizes)
    blind = site.op("Less", site.op("ReduceSum", site.cast(visible, FLOAT32), [3]), 1.0)
    return [site.op("Not", site.op("Or", visible, blind)), blind]


def _heads(repeated: Size, query: Sizes, keys: Sizes, values: Sizes) -> tuple[int, int]:
    """`repeated` is the number of heads that the keys have in their product."""
    heads, key_heads = query[1], keys[1]
    if not (isinstance(heads, int) and isinstance(key_heads, int) and repeated in (1, heads)):
        raise NoEquivalentError("its number of heads is not fixed, or its queries are broadcast")
    if values[3] != query[3] or values[1] != key_heads:
        raise NoEquivalentError("its keys and values differ in width or in heads")
    if len({batch if isinstance(batch, int) else None for batch, *_ in (query, keys, values)}) > 1:
        raise NoEquivalentError("it broadcasts over the batch")
    return heads, key_heads


def _softmax_before(reader: Reader, name: str) -> _Weights | None:
    """None if the product that reads these weights is no attention."""
    steps = []
    while node := reader.made_by(name, "Cast", "Identity", "Slice", "Where"):
        steps.append(node)
        name = node.inputs[2 if node.op == "Where" else 0]
    softmax = reader.made_by(name, "Softmax")
    if not (softmax and len(reader.shape(name)) == 4):
        return None
    if any(step.op == "Slice" for step in steps) or not reader.is_last_axis([softmax.attributes.get("axis", -1)], name):
        raise NoEquivalentError("its softmax is not over the positions alone, as with sinks")
    clears_nan, cleared_rows = False, []
    for step in steps:
        is_known = reader.dtype(step.outputs[0]) in FLOAT_TYPES and len(reader.shape(step.outputs[0])) == 4
        if step.op == "Where":
            condition, filler, weights = step.inputs
            test = reader.made_by(condition, "IsNaN")
            is_nan = bool(test and reader.uncast(test.inputs[0]) == reader.uncast(weights))
            clears_nan |= is_nan
            cleared_rows += [condition] * (not is_nan)
            is_known &= reader.scalar(filler) == 0 and (is_nan or reader.shape(condition)[-1:] == (1,))
        if not is_known:
            raise NoEquivalentError("its weights are changed after its softmax")
    return _Weights(softmax, clears_nan, cleared_rows)


def _unmasked(reader: Reader, name: str) -> tuple[str, _Mask | None]:
    options: list[tuple[str, str, bool | None, str]]  # the scores, the mask, its sense, and what a hidden score gets
    if choice := reader.made_by(name, "Where"):
        condition, first, second = choice.inputs
        options = [(scores, condition, scores == second, low) for scores, low in ((first, second), (second, first))]
    elif total := reader.made_by(name, "Add"):
        first, second = total.inputs
        options = [(first, second, None, second), (second, first, None, first)]
    else:
        return name, None
    for scores, mask, hides_where, low in options:
        values = reader.possible(low)
        lows = [] if values is None else [float(value) for value in values if choice or value]
        if values is None or len(lows) > 1 or not all(_hides(value, reader.dtype(name)) for value in lows):
            continue
        if any(len(shape) > 4 or shape[-3:-2] not in ((), (1,)) for shape in map(reader.shape, (mask, low))):
            raise NoEquivalentError("its mask may differ from head to head")
        changes_nothing = not lows and reader.shape(scores) == reader.shape(name)
        return scores, None if changes_nothing else _Mask(mask, hides_where, lows == [-math.inf])
    raise NoEquivalentError("its mask is not proven to hold only 0 and the lowest number")


def _hides(score: float, dtype: DType) -> bool:
    return score <= (_LOWEST_HALF if dtype == FLOAT16 else _SWALLOWS_SCORES)


def _unscaled(reader: Reader, name: str) -> tuple[str, float]:
    division = reader.made_by(name := reader.uncast(name), "Div")
    for x, other in [division.inputs] if division else reader.operands(name, "Mul"):
        if (factor := reader.scalar(other)) and reader.shape(x) == reader.shape(name):
            x, inner = _unscaled(reader, x)
            return x, inner / factor if division else inner * factor
    return name, 1.0


def _unturned(reader: Reader, name: str) -> str | None:
    """The value of which this swaps the last two axes. PyTorch's exporter merges the first two while it does."""
    if (swap := reader.made_by(name, "Transpose")) and swap.attributes["perm"] == _LAST_TWO_SWAPPED:
        return swap.inputs[0]
    parted = reader.made_by(name, "Reshape")
    swap = parted and reader.made_by(parted.inputs[0], "Transpose")
    merged = swap and swap.attributes["perm"] == [0, 2, 1] and reader.made_by(swap.inputs[0], "Reshape")
    if not merged or len(shape := reader.shape(merged.inputs[0])) != 4:
        return None
    is_swap = reader.shape(merged.outputs[0])[1:] == shape[2:] and reader.shape(name) == (*shape[:2], *shape[:1:-1])
    return merged.inputs[0] if is_swap else None


def _unrepeated(reader: Reader, name: str) -> str:
    """The value whose heads this repeats, each for neighbouring heads of the query; otherwise itself."""
    merged = reader.made_by(name, "Reshape")
    spread = merged and reader.made_by(merged.inputs[0], "Expand")
    opened = spread and reader.made_by(spread.inputs[0], "Unsqueeze", "Reshape")
    if not (spread and opened and len(reader.shape(spread.outputs[0])) == 5):
        return name
    batch, heads, copies, *matrix = reader.shape(spread.outputs[0])
    found = [reader.shape(value) for value in (opened.inputs[0], opened.outputs[0], name)]
    wanted = [(batch, heads, *matrix), (batch, heads, 1, *matrix), (batch, heads * copies, *matrix)]
    return opened.inputs[0] if found == wanted else name
