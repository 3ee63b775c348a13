"""Rotary embeddings. They pair the two halves of a head, or its even and odd elements."""

from typing import NamedTuple

from moe_fuse.ascend.lowering.fused_layers.reader import Reader
from moe_fuse.ascend.lowering.fused_layers.writer import Writer
from moe_fuse.ascend.lowering.site import NoEquivalentError, Site
from moe_fuse.ascend.vendor_layers import MoeFuseCannRotary
from moe_fuse.passes.graph import Node


class _Rotation(NamedTuple):
    parts: list[str]  # what is turned: one value, or its two halves
    cos: str
    sin: str
    copies: int = 1  # of the angles, that make a head's width
    interleaved: bool = False


def replace(node: Node, reader: Reader, writer: Writer) -> None:
    result = node.outputs[0]
    if not (found := _whole(reader, result) or _by_halves(reader, result)):
        return
    dtype, whole, given = reader.dtype(result), reader.shape(result), reader.shape(found.parts[0])
    shape = (*given[:-1], given[-1] * len(found.parts))
    op, site = MoeFuseCannRotary(int(found.interleaved)), writer.site_for(node.proto)
    writer.require_fit(op, dtype, shape[-1])
    angles = (1,) * (len(shape) - len(reader.shape(found.cos))) + reader.shape(found.cos)
    heads = next((axis for axis in (1, 2) if angles[axis : axis + 1] == (1,)), 0)
    if not (len(shape) == len(angles) == 4 and heads and angles[-1] * found.copies == shape[-1]):
        raise NoEquivalentError("it does not turn four axes, with the same angles for every head")
    if reader.shape(found.cos) != reader.shape(found.sin):
        raise NoEquivalentError("its sines and cosines may differ in shape")
    if found.interleaved and whole[0] != 1:
        raise NoEquivalentError(f"{op.becomes} interleaves only with one set of angles, and the batch is not 1")

    x, *high = (writer.converted(site, part, dtype) for part in found.parts)
    x = writer.declare(site.op("Concat", x, *high, axis=-1), dtype, shape) if high else x
    # CANN refuses some sizes unless the angles are spelled out for the batch, and it never broadcasts x.
    spelled = (*whole[:heads], 1, *whole[heads + 1 :])

    def spell_out(name: str) -> str:
        full = site.op("Concat", name, name, axis=-1) if found.copies > 1 else name
        if reader.shape(name)[:-1] != spelled[:-1]:
            full = site.op("Expand", full, _without_heads(site, x, heads))
        return writer.declare(full, dtype, spelled)

    cos, sin = writer.shared((*found[1:], spelled), lambda: [spell_out(found.cos), spell_out(found.sin)])
    if whole != shape:
        x = writer.declare(site.op("Expand", x, site.op("Shape", cos)), dtype, whole)
    writer.add(site, op, [x, cos, sin])
    writer.finish(site)


def _without_heads(site: Site, x: str, heads: int) -> str:
    others = [int(axis != heads) for axis in range(4)]
    return site.op("Add", site.op("Mul", site.op("Shape", x), others), [1 - other for other in others])


def _whole(reader: Reader, name: str) -> _Rotation | None:
    """`x cos + (-second, first) sin`, over the pairs of `x`."""
    for straight, crossed in reader.operands(name, "Add"):
        for turned, sin in reader.operands(crossed, "Mul"):
            stacked = _stacked(reader, reader.uncast(turned))
            negated, first = stacked or _joined(reader, reader.uncast(turned))
            negation = reader.made_by(negated, "Neg")
            x = negation and _paired(reader, first, negation.inputs[0], interleaved=bool(stacked))
            for same, cos in reader.operands(straight, "Mul"):
                if x and reader.uncast(same) == x:
                    return _Rotation([x], cos, sin, interleaved=bool(stacked))
    return None


def _by_halves(reader: Reader, name: str) -> _Rotation | None:
    """`(low cos - high sin, high cos + low sin)`"""
    first, second = _joined(reader, name)
    difference, total = reader.made_by(first, "Sub"), reader.made_by(second, "Add")
    if not (difference and total):
        return None
    terms = {frozenset(reader.operands(term, "Mul")) for term in total.inputs}
    for low, cos in reader.operands(difference.inputs[0], "Mul"):
        for high, sin in reader.operands(difference.inputs[1], "Mul"):
            wanted = {frozenset({pair, pair[::-1]}) for pair in ((high, cos), (low, sin))}
            if terms == wanted and reader.made_by(low, "Slice", "Split") and reader.shape(low) == reader.shape(high):
                x = _paired(reader, low, high, interleaved=False)
                return _Rotation([x] if x else [low, high], cos, sin, copies=2)
    return None


def _joined(reader: Reader, name: str) -> tuple[str, ...]:
    """The two parts of a Concat along the last axis, or empty names."""
    node = reader.made_by(name, "Concat")
    is_pair = node and len(node.inputs) == 2 and reader.is_last_axis([node.attributes["axis"]], name)
    return node.inputs if node and is_pair else ("", "")


def _stacked(reader: Reader, name: str) -> tuple[str, ...] | None:
    """The two values whose elements take turns along the last axis."""
    merged = reader.made_by(name, "Reshape")
    parts = [reader.made_by(part, "Unsqueeze") for part in _joined(reader, merged.inputs[0])] if merged else []
    sources = tuple(part.inputs[0] for part in parts if part)
    if not merged or len(sources) != 2 or not (shape := reader.shape(sources[0])):
        return None
    found = [reader.shape(value) for value in (sources[1], merged.inputs[0], name)]
    are_columns = all(part and reader.shape(part.outputs[0]) == (*shape, 1) for part in parts)
    return sources if are_columns and found == [shape, (*shape, 2), (*shape[:-1], 2 * shape[-1])] else None


def _paired(reader: Reader, first: str, second: str, *, interleaved: bool) -> str | None:
    """The value whose halves these are, or whose even and odd elements."""
    one, other = _part(reader, first), _part(reader, second)
    if not (one and other and one[0] == other[0]):
        return None
    half = len(one[1])
    whole = range(2 * half)
    wanted = (whole[::2], whole[1::2]) if interleaved else (whole[:half], whole[half:])
    return one[0] if (one[1], other[1]) == wanted and reader.shape(one[0])[-1] == 2 * half else None


def _part(reader: Reader, name: str) -> tuple[str, range] | None:
    """The value that this is a part of, and its positions along the last axis."""
    if not (node := reader.made_by(name, "Slice", "Split")):
        return None
    x, operands = node.inputs[0], [reader.integers(operand) or [] for operand in node.inputs[1:]]
    width = reader.shape(x)[-1]
    if not (all(operands) and isinstance(width, int)):
        return None
    if node.op == "Split":
        position, axes = node.outputs.index(name), [node.attributes.get("axis", 0)]
        start, end, step = sum(operands[0][:position]), sum(operands[0][: position + 1]), 1
    else:
        starts, ends, axes, steps = *operands, *(list(range(len(operands[0]))), [1])[len(operands) - 2 :]
        start, end, step = starts[0], ends[0], steps[0]
    return (reader.uncast(x), range(width)[start:end:step]) if step > 0 and reader.is_last_axis(axes, x) else None
