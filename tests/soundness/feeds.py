"""Hostile inputs: crowds of thousands on each axis, ties, saturation, negative keys and large values."""

import numpy as np

from tests.soundness.blocks import VOCABULARY

# Sizes by the number of token axes, with the kinds of token that fill them.
_FEEDS = [
    ({1: (37,), 2: (3, 11)}, ["plain"]),
    ({1: (1,), 2: (1, 1)}, ["plain"]),
    ({1: (150,), 2: (25, 6)}, ["plain", "tied", "saturated", "negative", "close", "large", "huge", "tiny"]),
    ({1: (2200,), 2: (2, 1100)}, ["crowd"]),
    ({1: (300,), 2: (600, 1)}, ["crowd", "crowd", "crowd", "plain"]),
    ({1: (9,), 2: (1, 8)}, ["tied"]),
]


def hostile_feeds(block, rng):
    """The first is a small and ordinary one."""
    for sizes, kinds in _FEEDS:
        axes = zip(block.axes, sizes[len(block.axes)], strict=True)
        shape = tuple(fixed if isinstance(fixed, int) else size for fixed, size in axes)
        # A static export with few tokens needs several turns to meet each kind.
        for _ in range(6 if np.prod(shape) < len(kinds) * 2 and len(set(kinds)) > 2 else 1):
            yield _feed(block, rng, shape, kinds)


def _feed(block, rng, shape, kinds):
    x = rng.standard_normal((*shape, block.width))
    drawn = rng.choice(kinds, shape)
    for kind in dict.fromkeys(kinds):
        rows = x[drawn == kind]
        _shape_rows(kind, rows, rows[:, : block.experts], rng, block.dtype)
        x[drawn == kind] = rows
    feed = {"x": x.astype(block.dtype)}
    if block.traits.get("router") == "table":
        feed["words"] = rng.integers(1 if "crowd" in kinds else VOCABULARY, size=shape)
    if block.traits.get("router") == "input":
        feed["ids"] = np.argsort(-x[..., : block.experts], kind="stable")[..., : block.k]
        if "tied" in kinds:  # a caller may name an expert twice, or count from the end
            feed["ids"] = rng.integers(-block.experts * (len(kinds) == 1), block.experts, feed["ids"].shape)
    return feed


def _shape_rows(kind, rows, logits, rng, dtype):
    match kind:
        case "crowd":
            logits[:] = rng.permutation(logits.shape[1]) * 0.7 - 2 + logits * 0.05
        case "tied":
            logits[:] = 2 * rng.integers(0, 2, logits.shape)
        case "saturated":
            logits[:] = np.where(rng.random(logits.shape) < 0.6, 30 + 3 * logits, logits)
        case "negative":
            logits[:] = logits * 0.5 - 4
        case "close":
            logits[:] = 4.8 + logits * 0.1
        case "large":
            rows *= 30
        case "huge":
            rows[:, logits.shape[1] :] *= 400 if dtype == np.float16 else 1e5
        case "tiny":
            rows *= 1e-2
