"""Greedy generation with transformers' `generate`, timed token by token."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

from benchmarks.granite.exports import NAME
from moe_fuse.models import generation

NEW_TOKENS = 64
_QUESTION = "Explain why the sky is blue, and why sunsets are red."


class Generation(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    tokens_per_second: float  # after the first token


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def open_model(folder: Path | None, threads: int) -> Any:
    """Without a folder, the checkpoint in PyTorch, with transformers' defaults."""
    if folder is not None:
        return generation.load(folder, threads=threads)
    torch.set_num_threads(threads)
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def prompt_tokens() -> list[int]:
    chat = [{"role": "user", "content": _QUESTION}]
    prompt: Any = AutoTokenizer.from_pretrained(NAME).apply_chat_template(chat, add_generation_prompt=True)
    return list(prompt["input_ids"])


def generate(model: Any, prompt: list[int], count: int = NEW_TOKENS) -> Generation:
    clock, ids = _Clock(), torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, streamer=clock
    )
    first, *rest = np.diff(clock.times)
    return Generation(output[0, len(prompt) :].tolist(), first, len(rest) / sum(rest))
