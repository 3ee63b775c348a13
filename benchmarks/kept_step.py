"""Times a block with a row-wise step that stays in the graph, against one whose kernels do all the work."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import moe_fuse
from benchmarks.block_models import SHAPES, Block, swiglu, write_loop
from benchmarks.block_peers import on_onnxruntime
from moe_fuse.cli.terminal import say_table
from moe_fuse.operators.builder import Builder

_SHAPE = SHAPES["granite-1b"]
_ROUNDS = {1: 300, 16: 60, 128: 20, 512: 10}
_HIDDEN: dict[str, Callable[[Builder, str, str], str]] = {
    "built in": swiglu,
    "clamp": lambda b, gate, up: b.op("Clip", swiglu(b, gate, up), -3.0, 3.0),
    "soft cap": lambda b, gate, up: b.op("Mul", b.op("Tanh", b.op("Div", swiglu(b, gate, up), 5.0)), 5.0),
    "norm": lambda b, gate, up: b.op("LayerNormalization", swiglu(b, gate, up), np.ones(_SHAPE.width, np.float32)),
    "LeakyRelu": lambda b, gate, up: b.op("Mul", b.op("LeakyRelu", gate), up),
}


def main(threads: Annotated[int, typer.Option(min=1)] = 2) -> None:
    """Medians on Granite's shape in exact mode, in turns, on new tokens for each call."""
    block, rng, runs, rows = Block.draw(_SHAPE, bfloat16=True), np.random.default_rng(1), [], []
    with tempfile.TemporaryDirectory() as folder:
        for number, hidden in enumerate(_HIDDEN.values()):
            original, fused = Path(folder, "loop.onnx"), Path(folder, f"{number}.onnx")
            write_loop(block, original, hidden)
            moe_fuse.fuse(original, fused, strict=True)
            runs.append(on_onnxruntime(fused, threads))
            runs[-1](rng.standard_normal((128, _SHAPE.hidden), np.float32))
        for tokens, rounds in _ROUNDS.items():
            seconds = np.empty((rounds, len(runs)))
            for turn in np.ndindex(seconds.shape):
                x = rng.standard_normal((tokens, _SHAPE.hidden), np.float32)
                start = time.perf_counter()
                runs[turn[1]](x)
                seconds[turn] = time.perf_counter() - start
            costs = np.median(seconds[:, 1:] / seconds[:, :1], axis=0) - 1
            rows.append([tokens, f"{np.median(seconds[:, 0]) * 1e3:.2f} ms", *(f"{c:+.0%}" for c in costs)])
    say_table(["tokens", *_HIDDEN], rows)


if __name__ == "__main__":
    typer.run(main)
