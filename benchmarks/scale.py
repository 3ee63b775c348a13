"""Measures the time and private memory of fusing large models. Linux only.

python -m benchmarks.scale export MODEL... | block | huge-tensor | beyond-ram | matching
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import typer

import moe_fuse
from benchmarks.scale_models import Sizes, expert_weights, export_loop_layer, write_gather_model, write_stacked_model
from moe_fuse.arrays import Array
from moe_fuse.files import open_model, tensors
from moe_fuse.operators.reference import sigmoid

QWEN3_30B = Sizes(experts=128, k=8, hidden=2048, width=768)
HUGE = Sizes(experts=128, k=2, hidden=4096, width=2112)  # 4.4 GB in each stack
TINY_EXPERTS = Sizes(experts=128, k=8, hidden=16, width=8)
_SAMPLE_SECONDS = 0.01
_OPEN = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"

app = typer.Typer(add_completion=False, help="Temporary models go to TMPDIR, which needs 20 GB for the largest.")


def measure(label: str, *arguments: str | Path) -> None:
    """Runs Python in a new process. Private memory is resident memory that no file backs, sampled while it runs."""
    start, peak, spent = time.perf_counter(), 0, _children_cpu_seconds()
    with psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(_SAMPLE_SECONDS)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{label} ended with status {process.returncode}")
    cpu_seconds = _children_cpu_seconds() - spent
    print(f"{label:<24}{seconds:8.1f} s{cpu_seconds:8.1f} s of CPU{peak / 1e9:8.2f} GB private", flush=True)


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def describe(label: str, path: Path) -> None:
    model = open_model(path)
    largest = max(map(tensors.byte_size, model.proto.graph.initializer))
    nodes = len(model.proto.graph.node)
    print(f"{label}: {nodes:,} nodes, {model.size / 1e9:.2f} GB, largest tensor {largest / 1e9:.2f} GB", flush=True)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def fuse(source: Path, folder: Path) -> Path:
    output = folder / "fused.onnx"
    describe("original", source)
    measure("moe-fuse --strict", "-m", "moe_fuse", source, "-o", output, "--strict")
    describe("fused", output)
    return output


def layer_output(sizes: Sizes, x: Array) -> Array:
    """One token through one generated block, in NumPy."""
    ids = np.argsort(-x[: sizes.experts])[: sizes.k]
    y = x.copy()
    for expert, mix in zip(ids, np.exp(x[ids]) / np.exp(x[ids]).sum(), strict=True):
        gate, up, down = expert_weights(sizes, int(expert))
        gates = gate @ x
        y += mix * (down @ (gates * sigmoid(gates) * (up @ x)))
    return y


def fuse_generated(sizes: Sizes, layers: int, filled: range) -> None:
    """Also checks a token that picks the last experts, whose weights lie at the far end of each tensor."""
    with scratch() as folder:
        write_gather_model(folder / "model.onnx", sizes, layers, filled)
        output = fuse(folder / "model.onnx", folder)
        x = np.random.default_rng(0).standard_normal(sizes.hidden, np.float32)
        x[sizes.experts - sizes.k : sizes.experts] += 20
        x /= layers  # nothing normalises between the blocks, and SwiGLU would square a large token until it overflowed
        expected = x.astype(np.float64)
        for _ in range(layers):
            expected = layer_output(sizes, expected)
        for kernels in (True, False):
            ((y,),) = moe_fuse.session(output, kernels=kernels).run(None, {"x": x[None]})
            error = np.linalg.norm(y - expected) / np.linalg.norm(expected - x)
            print(f"error against NumPy on the {'kernels' if kernels else 'function bodies'}: {error:.1e}")
            if not error < 1e-4:
                sys.exit("the fused model is wrong")


@app.command()
def export(models: list[Path]) -> None:
    """Fuses each exported model, and has a stock onnxruntime open the original."""
    for model in models:
        with scratch() as folder:
            fuse(model, folder)
        measure("onnxruntime, opening", "-c", _OPEN, model)


@app.command()
def block() -> None:
    """One block of Qwen3-30B-A3B's size."""
    fuse_generated(QWEN3_30B, 1, range(QWEN3_30B.experts))


@app.command()
def huge_tensor() -> None:
    """One block whose tensors are over 4 GiB, before and after."""
    fuse_generated(HUGE, 1, range(HUGE.experts - HUGE.k, HUGE.experts))


@app.command()
def beyond_ram() -> None:
    """Enough blocks of Qwen3-30B-A3B's size to exceed this machine's memory."""
    experts, k, hidden, width = QWEN3_30B
    memory = psutil.virtual_memory().total
    print(f"memory: {memory / 1e9:.1f} GB")
    fuse_generated(QWEN3_30B, math.ceil(1.1 * memory / (12 * experts * hidden * width)), range(experts - k, experts))


@app.command()
def matching() -> None:
    """Loop-form graphs of 5 and of 48 layers, each with 128 tiny experts. Needs torch."""
    with scratch() as folder:
        layer = export_loop_layer(folder / "layer.onnx", TINY_EXPERTS)
    for layers in (5, 48):
        with scratch() as folder:
            write_stacked_model(folder / "model.onnx", layer, layers)
            fuse(folder / "model.onnx", folder)


if __name__ == "__main__":
    app()
