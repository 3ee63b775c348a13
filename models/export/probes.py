"""Holds an export against PyTorch, on tokens and sizes that it was not traced on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

import torch
from transformers import PreTrainedModel

from moe_fuse.models.export.checkpoint import attention_window
from moe_fuse.models.export.options import StaticShape
from moe_fuse.models.generation import ExportedLanguageModel

# A near-tie in a router can send one token to another expert, and moves every later token with it. That does not
# recur on other tokens, but a fault in the graph does, so each probe counts with the better of two draws.
_DRAWS = 2
# A longer window would make the probe that crosses it take minutes.
_LONGEST_WINDOW = 256
# An unfused export copies an expert's weights for every token of a call.
_LONGEST_CALL = 16

Token = Literal["worst", "median"]


@dataclass(frozen=True)
class _Draw:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    position_ids: torch.Tensor
    logits: torch.Tensor  # PyTorch's, from one call without a cache


@dataclass(frozen=True)
class Probe:
    """Sequences that the export reads in pieces of `calls` tokens, through its KV cache."""

    description: str
    calls: list[int]
    draws: list[_Draw]

    def error(self, model: ExportedLanguageModel, token: Token) -> float:
        """The relative L2 error of that token's logits."""
        summary = torch.max if token == "worst" else torch.median
        return min(float(summary(self._token_errors(model, draw))) for draw in self.draws)

    def _token_errors(self, model: ExportedLanguageModel, draw: _Draw) -> torch.Tensor:
        cache, pieces = None, []
        for start, end in pairwise(accumulate(self.calls, initial=0)):
            output = model(
                draw.input_ids[:, start:end], draw.attention_mask[:, :end], draw.position_ids[:, start:end], cache
            )
            cache = output.cache
            pieces.append(output.logits.float())
        errors: torch.Tensor = (torch.cat(pieces, dim=1) - draw.logits).norm(dim=-1) / draw.logits.norm(dim=-1)
        return errors[draw.attention_mask.bool()].nan_to_num(nan=torch.inf, posinf=torch.inf)


def record_probes(model: PreTrainedModel, static: StaticShape | None, single: bool) -> list[Probe]:
    """Runs PyTorch now, so that its weights can be freed before the export is opened. `single` means no batches."""
    generator = torch.Generator().manual_seed(0)
    return [
        Probe(description, calls, [_draw(model, batch, sum(calls), generator) for _ in range(_DRAWS)])
        for description, batch, calls in _plans(attention_window(model.config), static, single)
    ]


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
def _draw(model: PreTrainedModel, batch: int, length: int, generator: torch.Generator) -> _Draw:
    input_ids = torch.randint(model.config.get_text_config().vocab_size, (batch, length), generator=generator)
    padding = torch.arange(batch).clamp(max=length - 1)
    attention_mask = (torch.arange(length) >= padding[:, None]).long()
    position_ids = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
    output = model(input_ids, attention_mask=attention_mask, position_ids=position_ids, use_cache=False)
    return _Draw(input_ids, attention_mask, position_ids, output.logits.float())
