"""The names in an exported folder, and those by which its graph is driven."""

MODEL = "model.onnx"
MANIFEST = "export.json"  # transformers' own; it makes a folder an export

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
# An input with a default of 0: the first token of a call that gets logits. -1 means the last.
FIRST_LOGIT = "first_logit"
# Metadata of a graph whose cache can be written in place: as JSON, each cache input's window, or 0.
IN_PLACE = "moe_fuse.cache_in_place"
PAST, PRESENT = "input.cache.", "output.cache."


def present_of(past: str) -> str:
    """The output that follows a cache input."""
    return PRESENT + past.removeprefix(PAST)
