"""The models that the tables compare. Each is made when first needed and then kept: remove one to make it again."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import moe_fuse
from benchmarks.granite.workers import in_process
from moe_fuse.choices import Compute, WeightChoice
from moe_fuse.models.export.options import MODEL

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).with_name("text.txt")

Experts = Literal["batched_mm", "grouped_mm"]
EXPERTS: tuple[Experts, ...] = ("batched_mm", "grouped_mm")
PRECISIONS: dict[str, tuple[WeightChoice, Compute]] = {
    "exact": ("auto", "fp32"),
    "bf16-compute": ("bf16", "bf16"),
    "int8": ("int8", "fp32"),
    "int8-compute": ("int8", "int8"),
    "int4": ("int4", "fp32"),
    "int4-compute": ("int4", "int8"),
}


@dataclass(frozen=True)
class Exports:
    folder: Path

    def plain(self, experts: Experts) -> Path:
        """As transformers exports the model by default, without a KV cache."""
        return self._made(experts, lambda draft: in_process(_export, draft, experts, False))

    def cached(self, experts: Experts) -> Path:
        """With a KV cache. With `batched_mm`, this is what `moe-fuse export` fuses."""
        return self._made(f"{experts}-cached", lambda draft: in_process(_export, draft, experts, True))

    def with_ort_fusions(self) -> Path:
        """What `moe-fuse export --ort-fusions` fuses."""
        return self._made("ort-fusions", lambda draft: in_process(_export, draft, "batched_mm", True, ort_fusions=True))

    def fused(self, export: Path, precision: str = "exact") -> Path:
        return self._made(
            f"{export.name}-{precision}", lambda draft: in_process(_fuse, export, draft, *PRECISIONS[precision])
        )

    def _made(self, name: str, make: Callable[[Path], None]) -> Path:
        target, draft = self.folder / name, self.folder / f"{name}.partial"
        if not target.exists():
            print(f"Making {target}", file=sys.stderr)
            shutil.rmtree(draft, ignore_errors=True)
            make(draft)
            draft.rename(target)
        return target


def text_tokens() -> list[int]:
    from transformers import AutoTokenizer

    return list(AutoTokenizer.from_pretrained(NAME)(TEXT.read_text(encoding="utf-8"))["input_ids"])


def _export(folder: Path, experts: Experts, cached: bool, ort_fusions: bool = False) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.exporters.configs import OnnxConfig
    from transformers.exporters.exporter_onnx import OnnxExporter

    from moe_fuse.models.export.recipe import trace

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, experts_implementation=experts)
    if cached:
        trace(model, ort_fusions=ort_fusions).save_pretrained(folder)
        return
    model.config.use_cache = False
    inputs = dict(AutoTokenizer.from_pretrained(NAME)(["The capital of France is"] * 2, return_tensors="pt"))
    OnnxExporter().export(model, inputs, OnnxConfig(dynamic=True)).save_pretrained(folder)  # type: ignore[no-untyped-call]


def _fuse(export: Path, folder: Path, weights: WeightChoice, compute: Compute) -> None:
    shutil.copytree(export, folder, ignore=shutil.ignore_patterns(f"{MODEL}*"))
    if not moe_fuse.fuse(export / MODEL, folder / MODEL, weights=weights, compute=compute, strict=True)["output"]:
        sys.exit(f"{export} did not fuse; run moe-fuse on it for the reason")
