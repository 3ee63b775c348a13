"""The corpus of real exports, as test parameters."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "models" / "corpus"
_FURTHER_FOLDER = Path(__file__).parent / "exports" / "files"


@dataclass(frozen=True)
class Export:
    folder: Path
    name: str
    form: str
    expect: str
    dtype: str
    blocks: int
    experts: int
    top_k: int

    @property
    def path(self):
        return self.folder / f"{self.name}.onnx"

    @property
    def inputs_path(self):
        return self.folder / f"{self.name}.inputs.npz"

    def inputs(self):
        return dict(np.load(self.inputs_path))


def _listed(folder):
    keys = ("name", "form", "expect", "dtype", "moe_blocks", "experts", "top_k")
    rows = json.loads((folder / "manifest.json").read_text())
    return {row["name"]: Export(folder, *(row[key] for key in keys)) for row in rows}


EXPORTS = _listed(FOLDER)
FURTHER_EXPORTS = _listed(_FURTHER_FOLDER)  # a selection of what tests/exports/generate.py writes


def for_exports(wanted=lambda export: True, among=EXPORTS):
    """Parametrises a test's `export` argument."""
    chosen = [export for export in among.values() if wanted(export)]
    return pytest.mark.parametrize("export", chosen, ids=[export.name for export in chosen])
