"""The names in an exported folder, and those by which its graph is driven."""

import hashlib
from pathlib import Path

MODEL = "model.onnx"
MANIFEST = "export.json"  # transformers' own; it makes a folder an export

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
# An input with a default of 0: the first token of a call that gets logits. -1 means the last.
FIRST_LOGIT = "first_logit"
# Metadata of a graph whose cache can be written in place: as JSON, each cache input's window, or 0.
IN_PLACE = "moe_fuse.cache_in_place"
PAST, PRESENT = "input.cache.", "output.cache."
CHAINED = ".chain"


def chained_path(model: Path) -> Path:
    """The faster graph that `--for cpu` writes. It is named after the model's content, so an edit disowns it."""
    return model.with_suffix(f".{hashlib.sha256(model.read_bytes()).hexdigest()[:16]}{CHAINED}")


def present_of(past: str) -> str:
    """The output that follows a cache input."""
    return PRESENT + past.removeprefix(PAST)


def holds_positions(name: str) -> bool:
    """Keys and values have a row for each position. The rest of a cache is state, which cannot be cut back."""
    return name.startswith((PAST, PRESENT)) and name.endswith((".keys", ".values"))
