"""Holds the rewritten graph against the one that it was made from."""

import copy
import dataclasses
import itertools

import numpy as np
from onnx import ModelProto

from moe_fuse.arrays import Array
from moe_fuse.checking.measures import token_errors
from moe_fuse.checking.sessions import OnnxRuntime
from moe_fuse.errors import CheckError
from moe_fuse.files import ModelFile
from moe_fuse.generating import interface
from moe_fuse.generating.caches import empty_cache
from moe_fuse.graph.edit import remove_where
from moe_fuse.operators.definitions import operator_of

TOLERANCE = 1e-4
_BATCH = 2
_CALLS = (24, 1, 3)  # tokens: enough for the kernel of prompts, then that of decoding, then a few after a past
_SPARE_ROOM = 5
_DRAWS = 2  # a near-tie in a router can spoil one draw, but a fault spoils both


def check_rewrite(source: ModelFile, rewritten: ModelProto) -> float:
    """Returns the worst token's error on a padded batch. The new cache has spare room, which holds NaN."""
    before, after = (_open(source, proto) for proto in (source.proto, rewritten))
    errors = []
    for seed in range(_DRAWS):
        expected = _logits(before, source.proto, seed, room=0)
        errors.append(token_errors(expected, _logits(after, rewritten, seed, sum(_CALLS) + _SPARE_ROOM)).max())
        if errors[-1] <= TOLERANCE:
            return float(errors[-1])
    raise CheckError(f"--for cpu changed the logits by {min(errors):.1e} (limit {TOLERANCE:g}); do without it")


def _open(source: ModelFile, proto: ModelProto) -> OnnxRuntime:
    """In float32 arithmetic, since rounding the activations would magnify the smallest difference."""
    proto = copy.deepcopy(proto)
    for node in filter(operator_of, proto.graph.node):
        remove_where(node.attribute, lambda attribute: attribute.name == "compute")
    return OnnxRuntime(dataclasses.replace(source, proto=proto), kernels=True)


def _logits(session: OnnxRuntime, model: ModelProto, seed: int, room: int) -> Array:
    shapes = {
        v.name: [a.dim_value for a in v.type.tensor_type.shape.dim] for v in (*model.graph.input, *model.graph.output)
    }
    empty = empty_cache(session.session, _BATCH)
    pasts = list(empty)
    cache = [
        np.full((_BATCH, shapes[name][1], room, shapes[name][3]), np.nan, np.float32)
        if interface.holds_positions(name)
        else empty[name]
        for name in pasts
    ]
    ids = np.random.default_rng(seed).integers(shapes[interface.LOGITS][2], size=(_BATCH, sum(_CALLS)))
    mask = (np.arange(sum(_CALLS)) >= np.arange(_BATCH)[:, None]).astype(np.int64)
    positions, parts = np.maximum(mask.cumsum(1) - 1, 0), []
    for start, end in itertools.pairwise(itertools.accumulate(_CALLS, initial=0)):
        feeds = {interface.IDS: ids[:, start:end], interface.POSITIONS: positions[:, start:end]}
        feeds |= {interface.MASK: mask[:, :end], **dict(zip(pasts, cache, strict=True))}
        feeds = {name: value for name, value in feeds.items() if name in shapes}
        logits, *cache = session.run(feeds, [interface.LOGITS, *map(interface.present_of, pasts)])
        parts.append(logits)
    return np.concatenate(parts, 1)
