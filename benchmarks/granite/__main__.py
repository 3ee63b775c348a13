"""One command for each table of docs/whole-model.md: `python -m benchmarks.granite COMMAND FOLDER`."""

import operator
import statistics
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import typer

from benchmarks.granite import forward
from benchmarks.granite.exports import EXPERTS, PRECISIONS, Exports, text_tokens
from benchmarks.granite.workers import Worker
from moe_fuse.arrays import Array
from moe_fuse.cli.terminal import say, say_table
from moe_fuse.models.export.options import MODEL
from moe_fuse.report import recorded_blocks

Folder = Annotated[Path, typer.Argument(help="Keeps the exports between runs: 50 GB for all the tables.")]
Threads = Annotated[int, typer.Option(min=1)]

_PASSAGE = 32  # tokens; the batched_mm export copies 50 MB of weights for each
_WINDOW = 512  # tokens of context for perplexity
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
def perplexity(folder: Folder, threads: Threads = 2) -> None:
    """What each lossy mode does to the predictions on a fixed text."""
    exports, tokens, rows = Exports(folder), text_tokens(), []
    windows = [tokens[:-1][start : start + _WINDOW] for start in range(0, len(tokens) - 1, _WINDOW)]
    for precision in PRECISIONS:
        fused = exports.fused(exports.cached("batched_mm"), precision)
        predicted = _log_softmax(_logits(fused, True, windows, threads))
        value = np.exp(-predicted[np.arange(len(predicted)), tokens[1:]].mean())
        if precision == "exact":
            exact, exact_value = predicted, value
        divergence = (np.exp(exact) * (exact - predicted)).sum(axis=-1).mean()
        same = (predicted.argmax(axis=-1) == exact.argmax(axis=-1)).mean()
        size = sum(path.stat().st_size for path in fused.glob(f"{MODEL}*")) / 1e9
        change = value / exact_value - 1
        rows.append([precision, f"{size:.2f}", f"{value:.3f}", f"{change:+.2%}", f"{divergence:.1e}", f"{same:.1%}"])
    say_table(["precision", "GB", "perplexity", "change", "KL from exact", "same top token"], rows)
    say(f"{len(tokens) - 1} predicted tokens")


@app.command()
def generation(folder: Folder, threads: Threads = 2) -> None:
    """Tokens per second with a KV cache. Each model takes turns with the exact fused one."""
    from benchmarks.granite import decoding

    exports, prompt = Exports(folder), decoding.prompt_tokens()
    models: dict[str, Path | None] = {"PyTorch": None}
    models |= {f"unfused {experts}": exports.cached(experts) for experts in EXPERTS}
    models |= {name: exports.fused(exports.cached("batched_mm"), name) for name in PRECISIONS}
    for name in ("exact", "int4-compute"):
        models[f"{name}, --ort-fusions"] = exports.fused(exports.with_ort_fusions(), name)
    results, exact_results = {}, []
    with Worker(decoding.open_model, models.pop("exact"), threads) as exact:
        exact.run(decoding.generate, prompt, 2)
        for name, path in models.items():
            with Worker(decoding.open_model, path, threads) as other:
                other.run(decoding.generate, prompt[:16], 2)
                results[name] = other.run(decoding.generate, prompt)
                exact_results.append(exact.run(decoding.generate, prompt))
    reference = results["PyTorch"].tokens
    rows = [
        [
            name,
            f"{result.first_token_seconds:.2f}",
            f"{result.tokens_per_second:.1f}",
            f"{turn.tokens_per_second:.1f}",
            f"{turn.tokens_per_second / result.tokens_per_second:.2f}x",
            [*map(operator.eq, result.tokens, reference), False].index(False),
        ]
        for (name, result), turn in zip(results.items(), exact_results, strict=True)
    ]
    say_table(["model", "first token, s", "tokens/s", "exact, next turn", "exact's lead", "tokens as PyTorch"], rows)
    if any(result.tokens != reference for result in exact_results):
        sys.exit("The exact model's tokens are not PyTorch's.")
    first = statistics.median(result.first_token_seconds for result in exact_results)
    say(f"exact: all {len(reference)} tokens are PyTorch's; the first takes {first:.2f} s, after {len(prompt)} tokens")


def _logits(folder: Path, fused: bool, pieces: list[list[int]], threads: int) -> Array:
    with Worker(forward.open_session, folder, fused, threads) as worker:
        return np.concatenate([worker.run(forward.logits, piece) for piece in pieces])


def _log_softmax(values: Array) -> Array:
    shifted = values.astype(np.float64) - values.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def _require_agreement(error: float) -> None:
    if not error <= forward.TOLERANCE:
        sys.exit(f"The logits differ by {error:.1e}. `moe-fuse diff` tells a near-tie in a router from a fault.")


def _ratio_row(name: str, theirs: float, ours: float) -> list[str]:
    return [name, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x"]


if __name__ == "__main__":
    app()
