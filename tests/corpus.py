"""The corpus of real exports, as test parameters."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "models" / "corpus"


@dataclass(frozen=True)
class Export:
    name: str
    form: str
    expect: str
    dtype: str
    blocks: int
    experts: int
    top_k: int

    @property
    def path(self):
        return FOLDER / f"{self.name}.onnx"

    @property
    def inputs_path(self):
        return FOLDER / f"{self.name}.inputs.npz"

    def inputs(self):
        return dict(np.load(self.inputs_path))


EXPORTS = {
    row["name"]: Export(*(row[key] for key in ("name", "form", "expect", "dtype", "moe_blocks", "experts", "top_k")))
    for row in json.loads((FOLDER / "manifest.json").read_text())
}


def for_exports(wanted=lambda export: True):
    """Parametrises a test's `export` argument."""
    chosen = [export for export in EXPORTS.values() if wanted(export)]
    return pytest.mark.parametrize("export", chosen, ids=[export.name for export in chosen])
