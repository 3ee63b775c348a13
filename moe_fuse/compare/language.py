"""What a language model loses on real text: perplexity, KL divergence, top tokens and routing."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.checking.inputs import InputMaker
from moe_fuse.compare.results import TextFigures
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.generating.interface import IDS, LOGITS

_WINDOW = 512
_DEFAULT_TOKENS = 8 * _WINDOW
_FEWEST_TOKENS = 4
_LETTERS_PER_TOKEN = 64  # more than any tokenizer's mean, so that a huge file need not be read whole


def windows(path: Path, tokens: int | None, original: ModelFile, fused: ModelFile) -> list[dict[str, Array]]:
    """Feeds that hold the start of the text. Each is read with an empty cache."""
    from moe_fuse.generating.text import Text

    graph, tokens = original.proto.graph, tokens or _DEFAULT_TOKENS
    if IDS not in {value.name for value in graph.input} or LOGITS not in {value.name for value in graph.output}:
        raise MoeFuseError(f"{original.path} has no {IDS!r} or no {LOGITS!r}, so it reads no text; leave out --text")
    folders = (model.path.parent for model in (original, fused))
    text = Text(next((folder for folder in folders if (folder / "tokenizer.json").is_file()), original.path.parent))
    try:
        with path.open(encoding="utf-8-sig") as file:
            ids = text.encode(file.read(tokens * _LETTERS_PER_TOKEN))[:tokens]
    except OSError as error:
        raise MoeFuseError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error
    except UnicodeDecodeError as error:
        raise MoeFuseError(f"{path} is not UTF-8 text; save it as such") from error
    feed = InputMaker(original.proto).make(min(max(len(ids), _FEWEST_TOKENS), _WINDOW), seed=0)
    blank = feed[IDS]
    if len(ids) < blank.size:
        raise MoeFuseError(f"{path} gives {len(ids)} tokens, and {blank.size} are needed; give more text or --tokens")
    if blank.shape[-1] < _FEWEST_TOKENS:
        raise MoeFuseError(f"{original.path} takes {blank.shape[-1]} tokens at a time; compare a dynamic export")
    whole = np.array(ids[: len(ids) // blank.size * blank.size], blank.dtype)
    return [feed | {IDS: window} for window in whole.reshape(-1, *blank.shape)]


def scored(logits: Array) -> Array:
    """Those of the second half of a window, which has context enough, as llama.cpp scores it."""
    return logits[..., logits.shape[-2] // 2 : -1, :].reshape(-1, logits.shape[-1])


def _log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(FLOAT32) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)))


class TextTally:
    def __init__(self, blocks: int) -> None:
        self._losses: list[Array] = []
        self._divergences: list[Array] = []
        self._same_top = 0
        self._changed, self._decisions = np.zeros(blocks), np.zeros(blocks)

    def add(self, ids: Array, expected: Array, actual: Array, choices: Mapping[int, tuple[Array, Array]]) -> None:
        """The logits are `scored`. `choices` has each block's expert ids in both models."""
        following = ids[..., ids.shape[-1] // 2 + 1 :].ravel()
        with np.errstate(all="ignore"):  # a NaN fails the output, and here counts as the largest loss
            theirs, ours = _log_probabilities(expected), _log_probabilities(actual)
            self._losses.append(-np.stack([rows[np.arange(len(rows)), following] for rows in (theirs, ours)], 1))
            self._divergences.append((np.exp(theirs) * (theirs - ours)).sum(-1, where=np.isfinite(theirs)))
        self._same_top += int((expected.argmax(-1) == actual.argmax(-1)).sum())
        for position, (their_ids, our_ids) in choices.items():
            kept = (our_ids[:, :, None] == their_ids.reshape(len(our_ids), 1, -1)).any(-1)
            self._changed[position] += (~kept).sum()
            self._decisions[position] += kept.size

    def figures(self) -> TextFigures:
        largest = math.log(np.finfo(FLOAT32).max)
        losses, divergences = (np.fmin(np.concatenate(parts), largest) for parts in (self._losses, self._divergences))
        original, fused = np.exp(losses.mean(0)).tolist()
        shares = zip(self._changed.tolist(), self._decisions.tolist(), strict=True)
        return TextFigures(
            tokens=len(losses),
            original_perplexity=original,
            fused_perplexity=fused,
            kl_mean=max(float(divergences.mean()), 0.0),
            kl_99=max(float(np.quantile(divergences, 0.99)), 0.0),
            top1_agreement=self._same_top / len(losses),
            changed_routing=[changed / decisions if decisions else None for changed, decisions in shares],
        )
