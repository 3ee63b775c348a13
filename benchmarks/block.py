"""Checks and times one MoE block: each mode of moe-fuse beside its peers, in turns, against the machine's limits."""

import importlib.util
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

import moe_fuse
from benchmarks.block_limits import Limits
from benchmarks.block_models import SHAPES, Block, Shape, write_contrib, write_loop
from benchmarks.block_peers import Ggml, Run, on_onnxruntime, on_pytorch
from benchmarks.block_results import MODES, Cell, Mode, Timing, draw, print_table
from moe_fuse import runtime
from moe_fuse.arrays import Array
from moe_fuse.quantisation.formats import FORMATS

_CHECKED_TOKENS = _WARMING_TOKENS = 128
_TURN_SECONDS, _PAUSE_SECONDS = 0.04, 0.025  # the pause lets the last contender's threads go to sleep
# onnxruntime has no such switch, so it keeps AVX-512. ggml's instructions are chosen when it is built.
_AVX2_SWITCHES = {
    "MOE_FUSE_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


class Race:
    """One block, and the tokens that are sent through it."""

    def __init__(self, block: Block, folder: Path, threads: int, skew: float, ggml: Path | None, torch: bool) -> None:
        self._block, self._folder, self._threads, self._ggml, self._torch = block, folder, threads, ggml, torch
        self._rng = np.random.default_rng(1)
        # What all tokens have in common makes some experts popular.
        self._tokens = self._rng.standard_normal((8192, block.shape.hidden), np.float32)
        self._tokens += skew * self._rng.standard_normal(block.shape.hidden, np.float32)
        self._ids, _ = block.choose(self._tokens)
        self._truth = block.answer(self._tokens[:_CHECKED_TOKENS])
        self._loop = folder / "loop.onnx"
        write_loop(block, self._loop)

    def busiest_expert(self) -> float:
        """Its rows, as a multiple of the mean."""
        return float(np.bincount(self._ids.ravel()).max() / self._ids.size * self._block.shape.experts)

    def run(self, mode: Mode, counts: list[int], rounds: int, limits: Limits) -> Iterator[Cell]:
        fused = self._folder / "fused.onnx"
        report = moe_fuse.fuse(self._loop, fused, weights=mode.weights, compute=mode.compute, strict=True)
        runs = {"moe-fuse": on_onnxruntime(fused, self._threads), **dict(self._peers(mode))}
        shape = self._block.shape
        for run in runs.values():
            run(self._batch(_WARMING_TOKENS))  # reaches every expert, so that no weight is still on disk
        for count in counts:
            errors = {name: self._error(run, count) for name, run in runs.items()}
            mode.check(errors)
            seconds = self._time(runs, count, rounds)
            time.sleep(_PAUSE_SECONDS)
            limits.measure()
            reached = statistics.mean(len(np.unique(self._rng.choice(self._ids, count))) for _ in range(32))
            read = report["after"]["bytes"] * reached / shape.experts
            operations = 2 * count * shape.k * shape.expert_weights
            timings = {name: Timing(seconds[name], errors[name]) for name in runs}
            yield Cell(mode, count, timings.pop("moe-fuse"), timings, read, operations)

    def _peers(self, mode: Mode) -> Iterator[tuple[str, Run]]:
        if not mode.bits:
            yield "loop", on_onnxruntime(self._loop, self._threads)
        contrib = self._folder / f"contrib{mode.bits}.onnx"
        if not contrib.exists():
            write_contrib(self._block, contrib, mode.bits)
        yield "QMoE" if mode.bits else "MoE", on_onnxruntime(contrib, self._threads)
        if mode.torch_type and self._torch:
            yield "PyTorch", on_pytorch(self._block, mode.torch_type, self._threads)
        if self._ggml:
            yield "ggml", Ggml(self._ggml, self._block, mode.ggml_type, self._threads)

    def _batch(self, count: int) -> Array:
        """New tokens for each call, so that the same few experts do not stay in cache."""
        return self._tokens[self._rng.integers(len(self._tokens), size=count)]

    def _error(self, run: Run, count: int) -> float:
        """Relative L2 against float64, in batches of the size that is timed."""
        starts = range(0, min(_CHECKED_TOKENS, 16 * count), count)
        batches = (self._tokens.take(range(start, start + count), 0, mode="wrap") for start in starts)
        answer = np.concatenate([run(batch) for batch in batches])[:_CHECKED_TOKENS]
        truth = self._truth[: len(answer)]
        return float(np.linalg.norm(answer - truth) / np.linalg.norm(truth))

    def _time(self, runs: dict[str, Run], count: int, rounds: int) -> dict[str, float]:
        samples = defaultdict(list)
        for _ in range(rounds):
            for name, run in runs.items():
                time.sleep(_PAUSE_SECONDS)
                deadline, end = time.perf_counter() + _TURN_SECONDS, 0.0
                while end < deadline:
                    x = self._batch(count)
                    start = time.perf_counter()
                    run(x)
                    end = time.perf_counter()
                    samples[name].append(end - start)
        return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _shape(text: str) -> Shape:
    try:
        return SHAPES.get(text) or Shape(*map(int, text.split(",")))
    except (TypeError, ValueError):
        raise typer.BadParameter(f"{text!r} is neither EXPERTS,K,HIDDEN,WIDTH nor one of {', '.join(SHAPES)}") from None


def main(
    shapes: Annotated[list[str], typer.Argument(help=f"{', '.join(SHAPES)}, or EXPERTS,K,HIDDEN,WIDTH.")],
    modes: Annotated[str, typer.Option(help="The precisions to time.")] = ",".join(MODES),
    tokens: Annotated[str, typer.Option(help="The token counts.")] = "1,16,128,512",
    threads: Annotated[int, typer.Option(min=1, help="For every contender.")] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="The turns that each contender gets in each cell.")] = 11,
    skew: Annotated[float, typer.Option(help="How much the tokens share; 1 makes routing very uneven.")] = 0,
    float32: Annotated[bool, typer.Option("--float32", help="Weights that are not exactly bfloat16.")] = False,
    shipped: Annotated[Literal["fp8", "mxfp4"] | None, typer.Option(help="Weights that came so, and stay so.")] = None,
    avx2: Annotated[bool, typer.Option("--avx2", help="Forces AVX2 wherever a contender allows it.")] = False,
    torch: Annotated[bool, typer.Option(help="Times PyTorch, if it is installed.")] = True,
    ggml: Annotated[Path | None, typer.Option(exists=True, help="A folder that holds libggml-cpu.so.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draws the last shape's times into this image.")] = None,
) -> None:
    """Example: python -m benchmarks.block granite-1b --plot block.png"""
    if not set(modes.split(",")) <= set(MODES):
        raise typer.BadParameter(f"--modes takes some of {','.join(MODES)}")
    if not all(count.isdecimal() and int(count) for count in tokens.split(",")):
        raise typer.BadParameter("--tokens takes counts of 1 or more, such as 1,16,128")
    counts = list(map(int, tokens.split(",")))
    chosen = [MODES[mode] for mode in modes.split(",")]
    if shipped:
        chosen = [m._replace(weights=shipped) for m in chosen if m.compute in ("fp32", FORMATS[shipped].compute)]
    if avx2:
        os.environ.update(_AVX2_SWITCHES)
    torch = torch and importlib.util.find_spec("torch") is not None
    for name, shape in [(name, _shape(name)) for name in shapes]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            limits = Limits(folder, threads, avx2)
            race = Race(
                Block.draw(shape, not float32, FORMATS[shipped] if shipped else None),
                folder,
                threads,
                skew,
                ggml,
                torch,
            )
            title = f"{name}: {shape}; {runtime.cpu_level()}, threads: {threads}"
            print(f"{title}\nThe busiest expert has {race.busiest_expert():.1f} times the mean's rows.", flush=True)
            cells = [cell for mode in chosen for cell in race.run(mode, counts, rounds, limits)]
            print(f"Best rates seen: {limits}\n")
            print_table(cells, limits.best)
        if plot:
            draw(cells, limits.best, title, plot)


if __name__ == "__main__":
    typer.run(main)
