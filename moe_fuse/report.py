"""The report of a run, as `--report` writes it and as a fused model records it."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, Literal

import onnx
from typing_extensions import NotRequired, TypedDict

from moe_fuse.choices import Consent
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.graph import walk
from moe_fuse.graph.edit import remove_where
from moe_fuse.operators.definitions import DOMAIN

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
    calibration_tokens: NotRequired[list[int]]  # how many each expert saw
    tensors: NotRequired[BlockTensors]


class DenseReport(TypedDict):
    matrices: int
    weights: str  # how they are stored
    lossy: bool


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
    for_cpu: NotRequired[list[str]]  # what `--for cpu` chose and did
    dense: NotRequired[DenseReport]  # what `--dense` stored
    notes: NotRequired[list[str]]  # about the model as a whole
    ties: NotRequired[Literal["lower"]]  # this and the next are present if the user gave that consent
    freeze_inputs: NotRequired[Literal[True]]


def new_report(source: ModelFile) -> Report:
    fused = any(node.domain == DOMAIN for node in walk.nodes(source.proto))
    before = Size(nodes=count_nodes(source.proto), bytes=source.size)
    return Report(format=FORMAT, blocks=[], already_fused=fused, output=None, before=before)


def count_nodes(model: onnx.ModelProto) -> int:
    return sum(1 for _ in walk.nodes(model.graph))


def record(model: onnx.ModelProto, blocks: list[BlockReport], run: Report | None = None) -> None:
    """Stores the blocks' reports in the model, in place of any earlier ones, and adds the consents of `run`."""
    consents = {key: value for key, value in (run or {}).items() if key in ("ties", "freeze_inputs")}
    content = _recorded(model) | consents | {"format": FORMAT, "blocks": blocks}
    remove_where(model.metadata_props, lambda entry: entry.key == _METADATA_KEY)
    model.metadata_props.add(key=_METADATA_KEY, value=json.dumps(content))


def recorded_blocks(model: onnx.ModelProto) -> list[BlockReport]:
    """What `record` stored; empty for a model that was never fused, or whose metadata a tool has dropped."""
    return list(_recorded(model)["blocks"])


def recorded_consent(model: onnx.ModelProto) -> Consent:
    content = _recorded(model)
    return Consent(lower_ties=content.get("ties") == "lower", freeze_inputs=bool(content.get("freeze_inputs")))


def _recorded(model: onnx.ModelProto) -> dict[str, Any]:
    text = next((entry.value for entry in model.metadata_props if entry.key == _METADATA_KEY), '{"blocks": []}')
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        content = dict(json.loads(text))
        if all(block.keys() >= BlockReport.__required_keys__ for block in content["blocks"]):
            return content
    raise MoeFuseError(f"the model's metadata {_METADATA_KEY!r} is damaged; fuse the original again")
