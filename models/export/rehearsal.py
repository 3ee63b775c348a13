"""Runs a model on shapes alone, to learn what its trace needs: a sample call, its free axes, and what repeats."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from transformers import Cache, PreTrainedModel
from transformers.exporters.utils import get_leaf_tensors

from moe_fuse.generating import interface
from moe_fuse.models.export.layers import Repeat, find_repeats
from moe_fuse.models.export.options import StaticShape
from moe_fuse.models.export.state import Untraceable, dynamic_cache, static_cache

TOKEN_AXES = {
    interface.IDS: {0: "batch", 1: "tokens"},
    interface.MASK: {0: "batch", 1: "positions"},
    interface.POSITIONS: {0: "batch", 1: "tokens"},
}

Axes = dict[str, dict[int, str]]  # for each input, the names of the axes that vary


@dataclass(frozen=True)
class Rehearsal:
    inputs: dict[str, Any]  # of a call that continues a cache
    axes: Axes
    repeats: dict[int, Repeat]


def rehearse(model: PreTrainedModel, static: StaticShape | None, single: bool) -> Rehearsal:
    """`single` means no batches."""
    try:
        return _rehearse(model, static, single, group=1)
    except GuardOnDataDependentSymNode as error:
        raise Untraceable("its Python code branches on the values of tensors, which a trace would freeze") from error


def _rehearse(model: PreTrainedModel, static: StaticShape | None, single: bool, group: int) -> Rehearsal:
    """`group` is the number of positions that sparse attention pools into one."""
    # torch.export freezes an axis of size 0 or 1, and may tie axes of equal size together.
    batch, tokens, past = 1 if single else 2, 2 * group + 1, 3 * group + 1
    if static:
        batch, tokens, past = static.batch, static.tokens, 1

    def call(cache: Cache, start: int, end: int) -> dict[str, Any]:
        return {
            interface.IDS: torch.zeros(batch, end - start, dtype=torch.int64),
            interface.MASK: torch.ones(batch, static.context if static else end, dtype=torch.int64),
            interface.POSITIONS: torch.arange(start, end).repeat(batch, 1),
            "cache": cache,
            "use_cache": True,
        }

    with (shapes_only := FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)):
        cache = static_cache(model.config, static.context) if static else dynamic_cache(model.config)
        model(**call(cache, 0, past))
    before = get_leaf_tensors(cache)
    largest = max((before[name].shape[1] for name in before if ".compression_tails." in name), default=1)
    if not static and largest > group:
        return _rehearse(model, static, single, largest)
    if static and (batch, tokens) != (1, 1) and any(".conv_states." in n or ".recurrent_states." in n for n in before):
        raise Untraceable("padding would enter its running state, so --batch and --tokens must be 1")
    sample = copy.deepcopy(cache, {id(fake): torch.zeros(fake.shape, dtype=fake.dtype) for fake in before.values()})
    with shapes_only:
        repeats = find_repeats(model, call(cache, past, past + tokens))
    after = get_leaf_tensors(cache)
    axes = TOKEN_AXES | {interface.PAST + name: _axes(before[name].shape, after[name].shape, past) for name in before}
    free = {name: {at: size for at, size in axes[name].items() if not static and (at or not single)} for name in axes}
    return Rehearsal(call(sample, past, past + tokens), free, repeats)


def _axes(before: torch.Size, after: torch.Size, past: int) -> dict[int, str]:
    """Of a cached tensor, from its shapes around a call."""
    grown = (axis for axis, size in enumerate(before) if size != after[axis])
    axes = {axis: "past" if before[axis] == past else f"groups{before[axis]}" for axis in grown}
    return {0: "batch"} | axes if before else {}
