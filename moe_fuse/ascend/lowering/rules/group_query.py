"""onnxruntime's GroupQueryAttention, whose cache is a buffer that each sequence fills to a length of its own."""

import numpy as np

from moe_fuse.ascend.lowering.site import CONTRIB, END, INT64, NoEquivalentError, Rule, Site

_PAST_KEYS, _PAST_VALUES, _LAST_POSITION, _TOTAL, _COS, _SIN, _SINKS = 3, 4, 5, 6, 7, 8, 11
_READ = {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "sliding_window_cache"}
_READ |= {"do_rotary", "rotary_interleaved"}
_NEUTRAL = {"causal": (1,), "smooth_softmax": (-1, 0), "qk_output": (0,)}
_HEADS_FIRST = [0, 2, 1, 3]


class _Buffer:
    """Lengths and positions are [batch, 1, 1], or have a position for each row on their last axis."""

    def __init__(self, site: Site, tokens: str) -> None:
        self._site, self._tokens, self.room = site, tokens, site.size(site.input(_PAST_KEYS), 2)
        self.total = site.op("Add", site.op("Reshape", site.cast(site.input(_LAST_POSITION), INT64), [-1, 1, 1]), 1)
        # Only a first prompt is padded on the right.
        self.past = site.op("Max", site.op("Sub", self.total, tokens), 0)
        self.is_windowed = bool(site.attributes.get("sliding_window_cache"))

    def oldest(self, length: str) -> str:
        """The position in row 0. A windowed buffer that is full drops all but the last window at once."""
        site = self._site
        if not self.is_windowed:
            return site.op("Mul", length, 0)
        step = site.op("Sub", self.room, site.attributes["local_window_size"] - 1)
        excess = site.op("Max", site.op("Sub", length, self.room), 0)
        return site.op("Mul", site.op("Div", site.op("Add", excess, site.op("Sub", step, 1)), step), step)

    def positions(self, first: str, count: str) -> str:
        return self._site.op("Add", first, self._site.op("Range", 0, count, 1))

    def rows(self, past: str, new: str, positions: str, heads: int, width: int) -> str:
        """[batch, heads, positions, width], with zeros for what is not written yet, since it may hold anything."""
        site = self._site
        held = site.op("Add", self.room, self._tokens)
        in_past = site.op("Sub", positions, self.oldest(self.past))
        in_new = site.op("Add", site.op("Sub", positions, self.past), self.room)
        place = site.op("Where", site.op("Less", positions, self.past), in_past, in_new)
        starts = site.op("Range", 0, site.op("Mul", site.size(new, 0), heads), 1)
        starts = site.op("Reshape", site.op("Mul", starts, held), [-1, heads, 1])
        table = site.op("Reshape", site.op("Concat", past, new, axis=2), [-1, width])
        rows = site.op("Gather", table, site.op("Add", starts, site.op("Min", place, site.op("Sub", held, 1))))
        return site.op("Where", site.op("Unsqueeze", site.op("Less", positions, self.total), [3]), rows, site.number(0))


def _require_known_form(site: Site) -> None:
    for name, value in site.attributes.items():
        if name not in _READ and value not in _NEUTRAL.get(name, ()):
            raise NoEquivalentError(f"it has the attribute {name}")
    for position, name in enumerate(site.original.input):
        if name and position > _SIN and position != _SINKS:
            raise NoEquivalentError(f"it reads {name!r}")
    if not (site.has_dtype(site.dtype(), _PAST_KEYS) and site.has_dtype(site.dtype(), _PAST_VALUES)):
        raise NoEquivalentError("it has no cache of its own type")


def _by_heads(site: Site, heads: int, key_heads: int) -> tuple[list[str], int]:
    """The query, the key and the value as [batch, heads, tokens, width], and that width."""
    counts = (heads, key_heads, key_heads)
    width = site.length(0, -1) // (heads if site.input(1) else sum(counts))
    flat = site.original.input[:3]
    if not site.input(1):
        flat = site.several("Split", 3, site.input(0), [count * width for count in counts], axis=2)
    parted = (site.op("Reshape", part, [0, 0, count, width]) for part, count in zip(flat, counts, strict=True))
    return [site.op("Transpose", part, perm=_HEADS_FIRST) for part in parted], width


def _rotated(site: Site, x: str, angles: list[str], width: int) -> str:
    half, interleaved = site.length(_COS, 1), site.attributes.get("rotary_interleaved")
    cuts = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half, 1), (half, 2 * half, 1)]
    (cos, sin), (low, high) = angles, (site.op("Slice", x, [start], [end], [3], [step]) for start, end, step in cuts)
    first = site.op("Sub", site.op("Mul", low, cos), site.op("Mul", high, sin))
    second = site.op("Add", site.op("Mul", high, cos), site.op("Mul", low, sin))
    turned = site.op("Concat", first, second, axis=3)
    if interleaved:
        turned = site.op("Gather", turned, np.arange(2 * half).reshape(2, half).T.ravel(), axis=3)
    if 2 * half == width:
        return turned
    return site.op("Concat", turned, site.op("Slice", x, [2 * half], [END], [3]), axis=3)


def _weights(site: Site, scores: str, visible: str, width: int) -> str:
    scores = site.converted(scores, site.dtype(), site.wide_dtype())
    scores = site.op("Mul", scores, site.wide_number(site.attributes.get("scale") or width**-0.5))
    if cap := site.attributes.get("softcap"):
        scores = site.op("Mul", site.op("Tanh", site.op("Div", scores, site.wide_number(cap))), site.wide_number(cap))
    scores = site.op("Where", visible, scores, site.wide_number(np.finfo(np.float32).min))
    if not site.input(_SINKS):
        return site.narrow(site.op("Softmax", scores, axis=3))
    column = site.op("Concat", site.size(scores, [0, 1, 2]), [1], axis=0)
    sinks = site.op("Expand", site.op("Reshape", site.wide(_SINKS), [-1, 1, 1]), column)
    weights = site.op("Softmax", site.op("Concat", scores, sinks, axis=3), axis=3)
    return site.narrow(site.op("Slice", weights, [0], [-1], [3]))


def _attention(site: Site) -> list[str]:
    _require_known_form(site)
    heads, key_heads = site.attributes["num_heads"], site.attributes["kv_num_heads"]
    (query, key, value), width = _by_heads(site, heads, key_heads)
    buffer = _Buffer(site, tokens := site.size(site.input(0), 1))
    own = buffer.positions(buffer.past, tokens)
    if site.attributes.get("do_rotary"):
        angles = [site.op("Gather", site.input(table), own) for table in (_COS, _SIN)]
        query, key = (_rotated(site, x, angles, width) for x in (query, key))

    def cached(positions: str) -> list[str]:
        pairs = ((_PAST_KEYS, key), (_PAST_VALUES, value))
        return [buffer.rows(site.input(past), new, positions, key_heads, width) for past, new in pairs]

    if buffer.is_windowed:  # a call may drop what its first tokens still see
        seen = buffer.positions(buffer.oldest(buffer.past), site.op("Add", buffer.room, tokens))
        attended, present = cached(seen), cached(buffer.positions(buffer.oldest(buffer.total), buffer.room))
    else:
        longest = site.op("Reshape", site.cast(site.input(_TOTAL), INT64), np.zeros(0, INT64))
        seen = buffer.positions(buffer.oldest(buffer.past), site.op("Max", buffer.room, longest))
        attended = present = cached(seen)

    own, seen = site.op("Unsqueeze", own, [3]), site.op("Unsqueeze", seen, [2])
    visible = site.op("LessOrEqual", seen, own)
    if (window := site.attributes.get("local_window_size", -1)) > 0:
        visible = site.op("And", visible, site.op("Greater", seen, site.op("Sub", own, window)))
    copies = [1, 1, heads // key_heads, 1, 1]
    merged = site.op("Concat", site.size(attended[0], [0]), [heads], site.size(attended[0], [2]), [width], axis=0)
    keys, values = (
        site.op("Reshape", site.op("Expand", site.op("Unsqueeze", rows, [2]), copies), merged) for rows in attended
    )
    scores = site.op("MatMul", query, site.op("Transpose", keys, perm=[0, 1, 3, 2]))
    y = site.op("Transpose", site.op("MatMul", _weights(site, scores, visible, width), values), perm=_HEADS_FIRST)
    return [site.op("Reshape", y, [0, 0, heads * width]), *present]


RULES: dict[str, Rule] = {f"{CONTRIB}::GroupQueryAttention": _attention}
