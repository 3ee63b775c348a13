"""The report of a run, as `--report` writes it and as a fused model records it."""

import json
from collections.abc import Callable
from typing import Literal, NotRequired, TypedDict

import onnx

from moe_fuse.errors import MoeFuseError

FORMAT = 1
_METADATA_KEY = "moe_fuse.report"

# Called with a stage's name, the steps done and the steps in all.
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The progress callback that shows nothing."""


class BlockTensors(TypedDict):
    """Where to observe a block of the main graph."""

    tokens: str  # in both models
    output: str  # in both models
    original_ids: str | None  # T*k expert ids in any slot order; None where the original has no such tensor
    router: str  # the name of the MoERouter or MoEDispatch node in the fused model


class BlockReport(TypedDict):
    status: Literal["fused", "experts-fused", "declined"]
    node: str  # the node at fault, or else the block's gate
    experts: int | None
    top_k: int | None
    reason: NotRequired[str]
    notes: NotRequired[list[str]]
    description: NotRequired[str]
    weights: NotRequired[str]  # how they are stored
    error: NotRequired[float]  # the worst token's relative L2 error on the probes
    tolerance: NotRequired[float]  # what `diff` holds the block to
    lossy: NotRequired[bool]
    tensors: NotRequired[BlockTensors]


class Size(TypedDict):
    nodes: int
    bytes: int


class Report(TypedDict):
    format: int
    blocks: list[BlockReport]
    already_fused: bool
    output: str | None  # None when no model was written
    before: Size
    after: NotRequired[Size]


def record(model: onnx.ModelProto, blocks: list[BlockReport]) -> None:
    """Stores the blocks' reports in the model, in place of any earlier ones."""
    for entry in list(model.metadata_props):
        if entry.key == _METADATA_KEY:
            model.metadata_props.remove(entry)
    model.metadata_props.add(key=_METADATA_KEY, value=json.dumps({"format": FORMAT, "blocks": blocks}))


def recorded_blocks(model: onnx.ModelProto) -> list[BlockReport]:
    """What `record` stored; empty for a model that was never fused."""
    try:
        entries = (json.loads(entry.value) for entry in model.metadata_props if entry.key == _METADATA_KEY)
        return [block for entry in entries for block in entry["blocks"] if block["status"]]
    except (KeyError, TypeError, ValueError) as error:
        raise MoeFuseError(f"the model's metadata {_METADATA_KEY!r} is damaged; fuse the original again") from error
