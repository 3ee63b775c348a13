"""`moe_fuse.load`: an exported folder as a language model."""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.generating.caches import Cache
from moe_fuse.generating.decoder import ContextFull, Decoder, open_graph
from moe_fuse.generating.interface import MODEL
from moe_fuse.generating.sampling import Sampling
from moe_fuse.generating.settings import Settings
from moe_fuse.generating.text import Message, Text

DEFAULT_MAX_TOKENS = 1024


@dataclass
class Answer:
    """What one `generate` has produced so far. The times leave out whatever the caller does between two pieces."""

    prompt_tokens: int
    cached_tokens: int  # of the prompt, which were not read again
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # without the stop token
    finish: Literal["stop", "length", "context"] | None = None
    prompt_seconds: float = 0.0
    decoding_steps: int = 0
    decoding_seconds: float = 0.0

    @property
    def prompt_tokens_per_second(self) -> float | None:
        return (self.prompt_tokens - self.cached_tokens) / self.prompt_seconds if self.prompt_seconds else None

    @property
    def tokens_per_second(self) -> float | None:
        return self.decoding_steps / self.decoding_seconds if self.decoding_steps else None


def load(folder: str | PathLike[str], threads: int = 0, *, kernels: bool = True) -> "LanguageModel":
    """Opens a folder that `moe-fuse export` wrote, on the CPU. Zero threads means onnxruntime's default."""
    settings = Settings(Path(folder))
    return LanguageModel(Path(folder), settings, open_graph(Path(folder, MODEL), threads, kernels))


class LanguageModel:
    """One sequence and its cache. It serves one caller at a time."""

    def __init__(self, folder: Path, settings: Settings, cache: Cache) -> None:
        self.messages: list[Message] = []  # the chat so far
        self.answer: Answer | None = None  # the latest
        self._folder, self._settings = folder, settings
        self._decoder = Decoder(cache, settings.vocabulary, settings.context)

    @functools.cached_property
    def text(self) -> Text:
        """Read on first use, so that `feed` works in a folder without a tokenizer."""
        return Text(self._folder)

    def reset(self) -> None:
        """Empties the cache, and starts a new chat."""
        self._decoder.tokens.clear()
        self.messages = []

    def feed(self, ids: Sequence[int] | Array, all_logits: bool = False) -> Array:
        """Extends the cache. Returns float32 logits `[1, vocabulary]`, or a row for every id."""
        return self._decoder.feed(ids, all_logits)

    def generate(
        self,
        prompt: str | Sequence[Message],
        max_tokens: int = DEFAULT_MAX_TOKENS,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        raw: bool = False,
    ) -> Iterator[str]:
        """Yields the answer as it is written. Sampling follows the checkpoint's settings, unless it is given.

        A string is the user's next turn in the chat, and a list of messages is a whole chat. With `raw`, or if there is
        no chat template, a string is a text to continue. Only what the cache does not yet hold is read.
        """
        if max_tokens < 1 or (seed or 0) < 0:
            raise MoeFuseError("max_tokens must be 1 or more, and seed 0 or more")
        sampling, stops, chat = self._settings.sampling(temperature, top_p), set(self._settings.stop_tokens), None
        if isinstance(prompt, str) and (raw or not self.text.has_template):
            ids = self.text.encode(prompt)
        else:
            chat = [*self.messages, {"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            ids = self.text.encode_chat(chat)
            stops |= set() if self.text.end_token is None else {self.text.end_token}
        if not ids:
            raise MoeFuseError("the prompt is empty; give some text")
        self._decoder.require_room(len(ids))
        return self._write(ids, chat, max_tokens, stops, sampling, np.random.default_rng(seed))

    def _write(
        self,
        ids: list[int],
        chat: list[Message] | None,
        max_tokens: int,
        stops: set[int],
        sampling: Sampling,
        rng: np.random.Generator,
    ) -> Iterator[str]:
        decoder, spell, reply = self._decoder, self.text.stream(ids if chat is None else []), {"role": "assistant"}

        def step(new: list[int]) -> tuple[int, float]:
            start = time.perf_counter()
            token = sampling.pick(decoder.feed(new)[0], decoder.tokens, rng)
            return token, time.perf_counter() - start

        answer = self.answer = Answer(len(ids), decoder.rewind(ids))
        token, answer.prompt_seconds = step(ids[answer.cached_tokens :])
        if chat is not None:
            self.messages = [*chat, reply]
        reply["content"] = ""
        while token not in stops:
            answer.tokens.append(token)
            if piece := spell(token):
                reply["content"] = answer.text = answer.text + piece
                yield piece
            if len(answer.tokens) == max_tokens:
                answer.finish = "length"
                return
            if decoder.tokens != ids + answer.tokens[:-1]:
                raise MoeFuseError("the model was given other tokens in the middle of this answer; load it twice")
            try:
                token, seconds = step([token])
            except ContextFull:
                answer.finish = "context"
                raise
            answer.decoding_steps += 1
            answer.decoding_seconds += seconds
        answer.finish = "stop"
