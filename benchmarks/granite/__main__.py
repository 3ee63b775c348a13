"""The pretrained Granite against its exports and PyTorch: `python -m benchmarks.granite COMMAND FOLDER`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import typer

import moe_fuse
from benchmarks.granite import forward
from benchmarks.granite.exports import EXPERTS, NAME, Exports, text_tokens
from benchmarks.granite.workers import Worker
from moe_fuse.arrays import Array
from moe_fuse.cli.terminal import say, say_table
from moe_fuse.models.export.options import MODEL
from moe_fuse.report import recorded_blocks

Folder = Annotated[Path, typer.Argument(help="Keeps the exports between runs: 17 GB.")]
Threads = Annotated[int, typer.Option(min=1)]

_PASSAGE = 32  # tokens; the batched_mm export copies 50 MB of weights for each
_NEW_TOKENS = 64
_ROUNDS = {1: 30, 16: 12, 128: 5, 512: 3}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command()
def logits(folder: Folder, passages: int = 8, threads: Threads = 2) -> None:
    """Both of transformers' exports against their fused forms, on real text."""
    exports, tokens, rows, worst = Exports(folder), text_tokens(), [], 0.0
    pieces = [tokens[start : start + _PASSAGE] for start in range(0, len(tokens), len(tokens) // passages)][:passages]
    for experts in EXPERTS:
        original = exports.plain(experts)
        fused = exports.fused(original)
        expected, actual = _logits(original, False, pieces, threads), _logits(fused, True, pieces, threads)
        errors = forward.token_errors(actual, expected)
        blocks = recorded_blocks(onnx.load(fused / MODEL, load_external_data=False))
        count = f"{sum(block['status'] == 'fused' for block in blocks)} of {len(blocks)}"
        same = (actual.argmax(axis=-1) == expected.argmax(axis=-1)).sum()
        rows.append([experts, count, len(errors), f"{errors.max():.1e}", same])
        worst = np.maximum(worst, errors.max())
    say_table(["export", "blocks fused", "tokens", "largest difference / largest logit", "same top token"], rows)
    _require_agreement(worst)


@app.command()
def speed(folder: Folder, threads: Threads = 2) -> None:
    """The exact fused model against the grouped_mm export: forward passes in turns, opening time, peak memory."""
    exports, tokens = Exports(folder), text_tokens()
    original = exports.plain("grouped_mm")
    fused = exports.fused(original)
    forward.read_through(original)
    with Worker(forward.open_session, original, False, threads) as theirs:
        forward.read_through(fused)
        with Worker(forward.open_session, fused, True, threads) as ours:
            pair, rows = (theirs, ours), []
            for count, rounds in _ROUNDS.items():
                expected, actual = (worker.run(forward.logits, tokens[:count]) for worker in pair)
                _require_agreement(forward.token_errors(actual, expected).max())
                times = [[worker.run(forward.seconds, tokens[:count]) for worker in pair] for _ in range(rounds)]
                rows.append(_ratio_row(f"{count} tokens, ms", *np.median(times, axis=0) * 1e3))
            rows.append(_ratio_row("opening, s", theirs.opening_seconds, ours.opening_seconds))
            rows.append(_ratio_row("peak memory, GB", theirs.peak_bytes() / 1e9, ours.peak_bytes() / 1e9))
    say_table(["", "grouped_mm export", "fused", "ratio"], rows)


@app.command()
def tokens(export: Annotated[Path, typer.Argument(help="An exact export.")], threads: Threads = 2) -> None:
    """Greedy generation against PyTorch's in float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    chat = [{"role": "user", "content": "Explain why the sky is blue, and why sunsets are red."}]
    ours = moe_fuse.load(export, threads)
    say("".join(ours.generate(chat, _NEW_TOKENS, temperature=0)))
    torch.set_num_threads(threads)
    prompt: Any = AutoTokenizer.from_pretrained(NAME).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    theirs: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    expected = theirs.generate(**prompt, max_new_tokens=_NEW_TOKENS, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    if not ours.answer or ours.answer.tokens != expected.tolist():
        sys.exit("These tokens are not PyTorch's.")
    say(f"All {len(expected)} tokens are PyTorch's.")


def _logits(folder: Path, fused: bool, pieces: list[list[int]], threads: int) -> Array:
    with Worker(forward.open_session, folder, fused, threads) as worker:
        return np.concatenate([worker.run(forward.logits, piece) for piece in pieces])


def _require_agreement(error: float) -> None:
    if not error <= forward.TOLERANCE:
        sys.exit(f"The logits differ by {error:.1e}. `moe-fuse diff` tells a near-tie in a router from a fault.")


def _ratio_row(name: str, theirs: float, ours: float) -> list[str]:
    return [name, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x"]


if __name__ == "__main__":
    app()
