"""What `diff` and `bench` return, which is also their `--json`. Every number is finite."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

from moe_fuse.report import BlockReport, Size

if TYPE_CHECKING:
    from moe_fuse.ascend.backends import KernelCounts


class OutputErrors(TypedDict):
    error: float  # the worst token's relative L2 error, and so the smallest tolerance that would pass
    max_abs_error: float
    max_rel_error: float  # `max_abs_error` over the original's largest magnitude
    cosine: float
    top1_agreement: float | None  # for logits only


class OutputDiff(OutputErrors):
    name: str
    passed: bool
    tolerance: float
    problem: NotRequired[str]  # a fault that no tolerance would excuse
    with_flips: NotRequired[OutputErrors]  # the model as it runs, if the figures above leave routing flips aside


class BlockErrors(TypedDict):
    passed: bool
    error: float  # the worst token, with the original's results in place of all earlier blocks'
    accumulated_error: float  # the worst token, with earlier blocks' errors carried along
    tolerance: float
    tokens: int
    routing_agreement: float | None  # None where the original does not show its choice of experts
    near_tie_flips: int
    misrouted: int  # tokens sent to other experts without a near-tie
    tokens_per_expert: list[int]
    suspect_expert: NotRequired[int]  # the only expert that got every failing token, and few others
    problem: NotRequired[str]


class BlockDiff(TypedDict):
    report: BlockReport  # as recorded when the model was fused
    measured: BlockErrors | None  # None if the block was declined or cannot be observed


class ModelSize(Size):
    path: str


class Diff(TypedDict):
    format: int
    passed: bool
    original: ModelSize
    fused: ModelSize
    reference: str  # what ran the original
    backend: str  # what ran the fused model
    inputs: str
    tokens: int
    outputs: list[OutputDiff]
    blocks: list[BlockDiff]
    first_departure: int | None  # a position in `blocks`
    notes: list[str]
    kernel_counts: NotRequired[list["KernelCounts"]]  # of the Ascend emulator's last run


class Timing(TypedDict):
    """Median seconds per run; None for a model that cannot run this many tokens."""

    tokens: int
    runs: int
    original: float | None
    kernels: float | None
    portable: float | None


class Bench(TypedDict):
    format: int
    backends: dict[str, str]  # what ran each column of `timings`
    threads: int  # 0 for onnxruntime's default
    error: float  # the worst output of the check that came first
    timings: list[Timing]
    notes: list[str]
