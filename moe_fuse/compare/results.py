"""What `diff` and `bench` return, which is also their `--json`. Every number is finite."""

from typing import TYPE_CHECKING

from typing_extensions import NotRequired, TypedDict

from moe_fuse.report import BlockReport, Size

if TYPE_CHECKING:
    from moe_fuse.ascend.backends import KernelCounts


class OutputErrors(TypedDict):
    error: float  # relative L2, of the worst token or in a lossy model the mean: the smallest tolerance that would pass
    worst_token_error: NotRequired[float]  # of a lossy model
    max_abs_error: float
    max_rel_error: float  # `max_abs_error` over the original's largest magnitude
    cosine: float
    top1_agreement: float | None  # for logits only


class OutputDiff(OutputErrors):
    name: str
    passed: bool
    tolerance: float
    problem: NotRequired[str]  # a fault that no tolerance would excuse
    trial: NotRequired[str]  # the hostile inputs that show the fault, if ordinary ones do not
    with_flips: NotRequired[OutputErrors]  # the model as it runs, if the figures above leave routing flips aside


class BlockErrors(TypedDict):
    passed: bool
    error: float  # on the original's input: of the worst token, or in a lossy block of the worst expert
    worst_token_error: NotRequired[float]  # of a lossy block
    accumulated_error: float  # the worst token, with earlier blocks' errors carried along
    tolerance: float
    tokens: int
    routing_agreement: float | None  # None where the original does not show its choice of experts
    near_tie_flips: int
    misrouted: int  # tokens sent to other experts without a near-tie
    tokens_per_expert: list[int]
    suspect_expert: NotRequired[int]  # the only one that got every failing token, or a lossy block's worst
    trial: NotRequired[str]
    problem: NotRequired[str]


class BlockDiff(TypedDict):
    report: BlockReport  # as recorded when the model was fused
    measured: BlockErrors | None  # None if the block was declined or cannot be observed


class TrialRun(TypedDict):
    name: str
    tokens: int
    refused: NotRequired[str]  # why the original could not run it


class TextFigures(TypedDict):
    """Of the fused model as it runs, routing flips included."""

    tokens: int  # those that were scored
    original_perplexity: float
    fused_perplexity: float
    kl_mean: float  # the fused model's divergence from the original, in nats
    kl_99: float  # its 99th percentile
    top1_agreement: float
    changed_routing: list[float | None]  # for each block, the share of its choices that the original did not make


class ModelSize(Size):
    path: str


class Diff(TypedDict):
    format: int
    passed: bool
    original: ModelSize
    fused: ModelSize
    reference: str  # what ran the original
    backend: str  # what ran the fused model
    inputs: str  # "made-up", "given" or "text"
    tokens: int  # of the ordinary batches
    trials: list[TrialRun]
    outputs: list[OutputDiff]
    blocks: list[BlockDiff]
    first_departure: int | None  # a position in `blocks`
    notes: list[str]
    text: NotRequired[TextFigures]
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
