"""The models that the tables compare. Each is made when first needed and then kept: remove one to make it again."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import moe_fuse
from benchmarks.granite.workers import in_process
from moe_fuse.models.export.options import MODEL

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).with_name("text.txt")

Experts = Literal["batched_mm", "grouped_mm"]
EXPERTS: tuple[Experts, ...] = ("batched_mm", "grouped_mm")


@dataclass(frozen=True)
class Exports:
    folder: Path

    def plain(self, experts: Experts) -> Path:
        """As transformers exports the model by default, without a KV cache."""
        return self._made(experts, lambda draft: in_process(_export, draft, experts))

    def fused(self, export: Path) -> Path:
        return self._made(f"{export.name}-exact", lambda draft: in_process(_fuse, export, draft))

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


def _export(folder: Path, experts: Experts) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.exporters.configs import OnnxConfig
    from transformers.exporters.exporter_onnx import OnnxExporter

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, experts_implementation=experts)
    model.config.use_cache = False
    inputs = dict(AutoTokenizer.from_pretrained(NAME)(["The capital of France is"] * 2, return_tensors="pt"))
    OnnxExporter().export(model, inputs, OnnxConfig(dynamic=True)).save_pretrained(folder)  # type: ignore[no-untyped-call]


def _fuse(export: Path, folder: Path) -> None:
    shutil.copytree(export, folder, ignore=shutil.ignore_patterns(f"{MODEL}*"))
    if not moe_fuse.fuse(export / MODEL, folder / MODEL, strict=True)["output"]:
        sys.exit(f"{export} did not fuse; run moe-fuse on it for the reason")
