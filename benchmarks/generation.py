"""Times whole models against llama.cpp and against this machine's limits. See docs/performance.md."""

import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from onnx import helper

import moe_fuse
from benchmarks.block_limits import Limits
from benchmarks.granite.workers import Worker
from moe_fuse.cli.terminal import say, say_table
from moe_fuse.files import open_model, tensors
from moe_fuse.generating import interface
from moe_fuse.generating.model import LanguageModel
from moe_fuse.generating.settings import Settings
from moe_fuse.graph.facts import attributes_of
from moe_fuse.operators.definitions import DenseMatmul, GroupedMatmul, operator_of

PROMPT, DEPTH, NEW_TOKENS = 512, 2048, 32
LLAMA, IK = "llama.cpp", "ik_llama.cpp"


class Rates(NamedTuple):
    """Tokens a second."""

    prompt: float
    decoding: float
    at_depth: float


@dataclass(frozen=True)
class Work:
    """What one token cannot do without."""

    weight_bytes: float
    cache_bytes: int  # for each position
    operations: float  # in the layers' products; a prompt needs the head only once
    arithmetic: str

    def limits(self, best: dict[str, float]) -> Rates:
        reads = (self.weight_bytes + depth * self.cache_bytes for depth in (0, DEPTH))
        return Rates(best[self.arithmetic] / self.operations, *(best["read"] / size for size in reads))


def work_of(folder: Path) -> Work:
    graph, vocabulary = open_model(folder / interface.MODEL).proto.graph, Settings(folder).vocabulary
    stored = {tensor.name: tensor for tensor in graph.initializer}
    weight_bytes, operations, arithmetic, k = 0.0, 0.0, "fp32", 1
    for node in (node for node in graph.node if operator_of(node) in (GroupedMatmul, DenseMatmul)):
        options, share = attributes_of(node), 1.0
        products = options["in_features"] * options["out_features"] * (1 + options.get("gated", 0))
        if operator_of(node) is GroupedMatmul:
            k, arithmetic = options.get("k", k), GroupedMatmul.from_node(node).compute
            share, products = k / stored[node.input[1]].dims[0], k * products
        weight_bytes += share * sum(tensors.byte_size(stored[name]) for name in node.input if name in stored)
        operations += 0 if options["out_features"] == vocabulary else 2 * products
    caches = (value.type.tensor_type for value in graph.input if value.name.startswith(interface.PAST))
    cache_bytes = sum(
        math.prod(axis.dim_value or 1 for axis in cache.shape.dim)
        * helper.tensor_dtype_to_np_dtype(cache.elem_type).itemsize
        for cache in caches
    )
    return Work(weight_bytes, cache_bytes, operations, arithmetic)


def our_rates(model: LanguageModel, vocabulary: int, repeats: int) -> Rates:
    """By llama-bench's method: random tokens, no sampling, and the mean rate of the runs after a warm-up."""
    rng = np.random.default_rng(0)

    def rate(tokens: int, calls: int, fresh: bool) -> float:
        if fresh:
            model.reset()
        start = time.perf_counter()
        for ids in rng.integers(vocabulary, size=(calls, tokens)):
            model.feed(ids)
        return tokens * calls / (time.perf_counter() - start)

    rate(PROMPT, 1, fresh=True)
    prompt = statistics.mean(rate(PROMPT, 1, fresh=True) for _ in range(repeats))
    decoding = statistics.mean(rate(1, NEW_TOKENS, fresh=True) for _ in range(repeats))
    rate(DEPTH, 1, fresh=True)
    return Rates(prompt, decoding, statistics.mean(rate(1, NEW_TOKENS, fresh=False) for _ in range(repeats)))


def their_rates(engine: str, program: Path, gguf: Path, threads: int, repeats: int) -> Rates:
    def run(*options: object) -> list[float]:
        words = [program.resolve(), "-m", gguf, "-t", threads, "-r", repeats, "-n", NEW_TOKENS, "-o", "json", *options]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{program} failed on {gguf}:\n{done.stderr}")
        return [test["avg_ts"] for test in json.loads(done.stdout)]

    if engine == IK:  # with its weights repacked at load, which is its fastest way
        return Rates(*run("-p", PROMPT, "-gp", f"{DEPTH},{NEW_TOKENS}", "-rtr", 1))
    return Rates(*run("-p", PROMPT), *run("-p", 0, "-d", DEPTH))


def first_token_seconds(folder: Path, threads: int) -> float:
    """Of the whole command, from its start to its exit."""
    command = [sys.executable, "-m", "moe_fuse", "generate", str(folder), "Why is the sky blue?"]
    start = time.perf_counter()
    subprocess.run([*command, "--max-tokens=1", f"--threads={threads}"], check=True, capture_output=True)
    return time.perf_counter() - start


def main(
    models: Annotated[
        list[str], typer.Argument(metavar="FOLDER[=GGUF,...]", help="A --for cpu folder, and its peers' files.")
    ],
    llama_bench: Annotated[Path | None, typer.Option(help="Your own native build of llama-bench.")] = None,
    ik_llama_bench: Annotated[Path | None, typer.Option(help="The same of ik_llama.cpp.")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Each folder is timed, then its peers. A lead is over an engine's fastest file in that column."""
    engines = {name: program for name, program in ((LLAMA, llama_bench), (IK, ik_llama_bench)) if program}
    with tempfile.TemporaryDirectory() as scratch:
        limits = Limits(Path(scratch), threads, avx2=False)
    results = []
    for name, _, files in (model.partition("=") for model in models):
        folder, ggufs = Path(name), [Path(file) for file in files.split(",") if file]
        if ggufs and not engines:
            sys.exit("A GGUF file needs --llama-bench.")
        limits.measure()
        with Worker(moe_fuse.load, folder, threads) as worker:
            ours, peak = worker.run(our_rates, Settings(folder).vocabulary, repeats), worker.peak_bytes()
        limits.measure()
        first = first_token_seconds(folder, threads)
        peers = {
            engine: {gguf: their_rates(engine, program, gguf, threads, repeats) for gguf in ggufs}
            for engine, program in engines.items()
            if ggufs
        }
        print(folder, ours, *peers.values(), sep="\n    ", file=sys.stderr)
        results.append((folder, ours, peak, first, peers))

    rows: list[list[object]] = []
    for folder, ours, peak, first, peers in results:
        cells = []
        for column, (rate, limit) in enumerate(zip(ours, work_of(folder).limits(limits.best), strict=True)):
            leads = (f", {rate / max(peer[column] for peer in runs.values()):.2f}x" for runs in peers.values())
            cells.append(f"{rate:.1f} ({rate / limit:.0%}{''.join(leads)})")
        size = open_model(folder / interface.MODEL).size
        rows.append([folder.name, f"{size / 1e9:.2f}", *cells, f"{peak / 1e9:.2f}", f"{first:.1f}"])
        for engine, runs in peers.items():
            for gguf, rates in runs.items():
                figures = f"{gguf.stat().st_size / 1e9:.2f}", *(f"{rate:.1f}" for rate in rates)
                rows.append([f"{engine} {gguf.stem}", *figures, None, None])
    say_table(["model", "GB", f"prompt of {PROMPT}", "decoding", f"at {DEPTH}", "peak GB", "first token, s"], rows)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    say(f"Tokens a second (share of the limit, leads). {cpu[1] if cpu else 'This CPU'}, {threads} threads: {limits}")


if __name__ == "__main__":
    typer.run(main)
