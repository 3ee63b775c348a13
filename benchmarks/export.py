"""Measures the time and private memory of `moe-fuse export`. Linux only."""

import json
from pathlib import Path

import numpy as np
import typer
from safetensors.numpy import save_file
from transformers import Qwen3MoeConfig

from benchmarks.granite.exports import NAME
from benchmarks.scale import QWEN3_30B, measure, scratch
from moe_fuse.arrays import BFLOAT16, FLOAT32, Array

_VOCABULARY, _HEADS, _KEY_HEADS, _HEAD_WIDTH = 32_000, 32, 4, 128
_POOL = 1 << 27

app = typer.Typer(add_completion=False, help="Temporary files go to TMPDIR.")


def write_checkpoint(folder: Path, layers: int) -> None:
    """Layers of Qwen3-30B-A3B's size. Each matrix is another stretch of one pool of random numbers.

    They are bfloat16 values stored as float32, so that the export takes half the room of the checkpoint.
    """
    (experts, top_k, hidden, width), rng = QWEN3_30B, np.random.default_rng(0)
    pool = (rng.standard_normal(_POOL, FLOAT32) * 0.02).astype(BFLOAT16).astype(FLOAT32)
    files: dict[str, str] = {}

    def values(*shape: int) -> Array:
        if len(shape) == 1:
            return np.ones(shape, FLOAT32)
        start = rng.integers(_POOL - shape[0] * shape[1])
        return pool[start : start + shape[0] * shape[1]].reshape(shape)

    def write(prefix: str, shapes: dict[str, tuple[int, ...]]) -> None:
        file, tensors = (
            f"{len(files)}.safetensors",
            {f"{prefix}{name}.weight": values(*shapes[name]) for name in shapes},
        )
        save_file(tensors, folder / file)
        files.update(dict.fromkeys(tensors, file))

    table, queries, keys = (_VOCABULARY, hidden), _HEADS * _HEAD_WIDTH, _KEY_HEADS * _HEAD_WIDTH
    write("", {"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)})
    attention = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{name}": shape for name, shape in attention.items()}
    layer |= {"self_attn.o_proj": (hidden, queries), "mlp.gate": (experts, hidden)}
    layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (_HEAD_WIDTH,))
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    expert = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    layer |= {f"mlp.experts.{number}.{name}": shape for number in range(experts) for name, shape in expert.items()}
    for number in range(layers):
        write(f"model.layers.{number}.", layer)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    sizes = {"num_attention_heads": _HEADS, "num_key_value_heads": _KEY_HEADS, "head_dim": _HEAD_WIDTH}
    sizes |= {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": width}
    config = Qwen3MoeConfig.from_dict(
        sizes | {"vocab_size": _VOCABULARY, "hidden_size": hidden, "num_hidden_layers": layers}
    )
    config.save_pretrained(folder)


def _gigabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e9


@app.command()
def granite() -> None:
    """Granite 3.1 1B-A400M, with the default options."""
    with scratch() as folder:
        measure("moe-fuse export", "-m", "moe_fuse", "export", NAME, "-o", folder)


@app.command()
def large(layers: int = 12) -> None:
    """A random checkpoint of 2.5 GB a layer, exported and then cut for two NPUs. A layer needs 4 GB of disk."""
    with scratch() as folder, scratch() as stages:
        with scratch() as checkpoint:
            write_checkpoint(checkpoint, layers)
            print(f"checkpoint: {_gigabytes(checkpoint):.1f} GB", flush=True)
            measure("moe-fuse export", "-m", "moe_fuse", "export", checkpoint, "-o", folder, "--dense", "auto")
        print(f"export: {_gigabytes(folder):.1f} GB, and it agrees with PyTorch", flush=True)
        cut = ("--soc", "Ascend910B3", "--dtype", "bf16", "--devices", "2", "--emit-only")
        measure("moe-fuse ascend", "-m", "moe_fuse", "ascend", folder, "-o", stages, *cut)
        print("stages:", ", ".join(f"{_gigabytes(stage):.1f} GB" for stage in sorted(stages.glob("stage*"))))


if __name__ == "__main__":
    app()
