"""Holds an export against PyTorch, layer by layer, on tokens and sizes that it was not traced on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers import PreTrainedModel

from moe_fuse import runtime
from moe_fuse.arrays import Array
from moe_fuse.files import open_model
from moe_fuse.files.compatibility import locate_data
from moe_fuse.generating import interface
from moe_fuse.generating.caches import empty_cache
from moe_fuse.generating.decoder import decoding_options
from moe_fuse.models.export.checkpoint import attention_window
from moe_fuse.models.export.layers import around_layers, hidden_of, output_name
from moe_fuse.models.export.options import MODEL, StaticShape
from moe_fuse.report import Progress, silent

# A near-tie in a router can send one token to another expert, and moves every later token with it. That does not
# recur on other tokens, but a fault in the graph does, so each probe counts with the better of two draws.
_DRAWS = 2
# A longer window would make the probe that crosses it take minutes.
_LONGEST_WINDOW = 256
_LONGEST_CALL = 16

Token = Literal["worst", "median"]


@dataclass(frozen=True)
class _Draw:
    input_ids: Array
    attention_mask: Array
    position_ids: Array
    expected: dict[str, Array]  # PyTorch's hidden states after each layer, then its logits, from a call without a cache


class Tapped:
    """An exported folder that also shows the layers' outputs."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        proto, options = open_model(folder / MODEL).proto, decoding_options()
        made = {name for node in proto.graph.node for name in node.output}
        self.names = [name for name in names if name in made]
        for name in self.names[:-1]:
            proto.graph.output.add(name=name)
        options.add_session_config_entry("session.disable_prepacking", "1")  # it would copy the dense weights
        locate_data(options, proto, folder)
        self._session = runtime.session(proto.SerializeToString(), options=options)

    def run(self, draw: _Draw, calls: list[int]) -> dict[str, Array]:
        shapes = {value.name: value.shape for value in self._session.get_inputs()}
        cache, pieces = empty_cache(self._session, len(draw.input_ids)), []
        for start, end in pairwise(accumulate(calls, initial=0)):
            mask, room = draw.attention_mask[:, :end], shapes[interface.MASK][1]
            feeds = {
                interface.IDS: draw.input_ids[:, start:end],
                interface.MASK: np.pad(mask, ((0, 0), (0, room - end))) if isinstance(room, int) else mask,
                interface.POSITIONS: draw.position_ids[:, start:end],
            }
            feeds = {name: feed for name, feed in feeds.items() if name in shapes} | cache
            results = self._session.run([*self.names, *map(interface.present_of, cache)], feeds)
            pieces.append(results[: len(self.names)])
            cache = dict(zip(cache, results[len(self.names) :], strict=True))
        return {name: np.concatenate(parts, 1) for name, *parts in zip(self.names, *pieces, strict=True)}


@dataclass(frozen=True)
class Probe:
    """Sequences that the export reads in pieces of `calls` tokens, through its cache."""

    description: str
    calls: list[int]
    draws: list[_Draw]

    def errors(self, model: Tapped, token: Token, enough: float) -> dict[str, float]:
        """The relative L2 error of that token, in each output of `model`. A draw within `enough` is the last."""
        summary, found = np.max if token == "worst" else np.median, []
        for draw in self.draws:
            actual, valid = model.run(draw, self.calls), draw.attention_mask.astype(bool)
            found.append({name: float(summary(_errors(draw.expected[name], actual[name], valid))) for name in actual})
            if max(found[-1].values()) <= enough:
                break
        return min(found, key=lambda errors: max(errors.values()))


def record_probes(
    model: PreTrainedModel, static: StaticShape | None, single: bool, progress: Progress = silent
) -> list[Probe]:
    """`single` means no batches."""
    # The plain loop over experts shares no code with what is traced, and reads one expert at a time.
    model.set_experts_implementation("eager")
    plans = list(_plans(attention_window(model.config), static, single))
    # Short probes share a call, since each call reads the whole checkpoint.
    groups = [[plan for plan in plans if (sum(plan[2]) > _LONGEST_CALL) == long] for long in (False, True)]
    return [probe for group in groups if group for probe in _record(model, group, progress)]


def _plans(window: int, static: StaticShape | None, single: bool) -> Iterator[tuple[str, int, list[int]]]:
    """Each probe's description, batch size and tokens per call."""
    window = window if window <= _LONGEST_WINDOW else 0
    if static is not None:
        calls = min((window + _LONGEST_CALL) // static.tokens + 2, static.context // static.tokens)
        yield f"{calls} calls of {static.batch} x {static.tokens} tokens", static.batch, [static.tokens] * calls
        return
    yield "one token", 1, [1]
    yield "a prompt, then decoding", 1, [9, 1, 1, 1]
    yield ("a prompt, continued", 1, [6, 1, 5]) if single else ("a padded batch, continued", 3, [6, 1, 5])
    if window:
        yield "past the sliding window", 1, [_LONGEST_CALL] * (window // _LONGEST_CALL + 1) + [1, 1]


@torch.no_grad()
def _record(model: PreTrainedModel, plans: list[tuple[str, int, list[int]]], progress: Progress) -> Iterator[Probe]:
    """All draws as one batch. A shorter one is the start of its rows, which later tokens do not change."""
    config, length = model.config.get_text_config(), max(sum(calls) for *_, calls in plans)
    padding = torch.cat([torch.arange(batch).clamp(max=sum(calls) - 1).repeat(_DRAWS) for _, batch, calls in plans])
    ids = torch.randint(config.vocab_size, (len(padding), length), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length) >= padding[:, None]).long()
    positions, expected = (mask.cumsum(dim=1) - 1).clamp(min=0), {}

    def watch(number: int, _: torch.nn.Module, forward: Callable[[torch.Tensor], Any], hidden: torch.Tensor) -> Any:
        progress("Running PyTorch", number, config.num_hidden_layers)
        result = forward(hidden)
        if hidden_of(result).shape[:2] == ids.shape:
            expected[output_name(number)] = hidden_of(result).clone()
        return result

    with around_layers(model, watch):
        output = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False)
    expected[interface.LOGITS], row = output.logits, 0
    for description, batch, calls in plans:
        parts = [np.s_[start : start + batch, : sum(calls)] for start in range(row, row + _DRAWS * batch, batch)]
        row += _DRAWS * batch
        draws = [
            _Draw(
                ids[part].numpy(),
                mask[part].numpy(),
                positions[part].numpy(),
                {name: values[part].float().numpy() for name, values in expected.items()},
            )
            for part in parts
        ]
        yield Probe(description, calls, draws)


def _errors(expected: Array, actual: Array, valid: Array) -> Array:
    expected, actual = (values[valid].reshape(valid.sum(), -1).astype(np.float64) for values in (expected, actual))
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return np.where((actual == expected).all(axis=1), 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
