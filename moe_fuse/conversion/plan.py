"""Settles the storage options: `--for cpu` fills in those that the user left open."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from moe_fuse.calibration.samples import SELF
from moe_fuse.choices import Compute, DenseChoice, Machine, WeightChoice, require_choice
from moe_fuse.errors import MoeFuseError
from moe_fuse.operators.storage import check_choices
from moe_fuse.quantisation.formats import INTEGER_FORMATS

Data = str | PathLike[str]  # a file, "self" or "none"
_SHORT_BLOCK = 32


@dataclass(frozen=True)
class Plan:
    weights: WeightChoice
    compute: Compute
    dense: DenseChoice
    portable: bool
    calibrate: str | Path | None  # SELF, or a file
    for_cpu: bool

    @property
    def rounds(self) -> bool:
        return self.weights in INTEGER_FORMATS or self.dense in INTEGER_FORMATS or self.compute != "fp32"

    @property
    def dense_block_size(self) -> int | None:
        """Beside 8-bit experts the dense matrices make most of the error, though they are a tenth of the weights."""
        return _SHORT_BLOCK if self.for_cpu and self.weights == self.dense == "int8" else None

    def __str__(self) -> str:
        calibration = f" --calibrate {self.calibrate}" if self.calibrate else ""
        return f"--weights {self.weights} --compute {self.compute} --dense {self.dense}{calibration}"


def settle(
    weights: WeightChoice,
    compute: Compute | None,
    dense: DenseChoice | None,
    portable: bool = False,
    calibrate: Data | None = None,
    for_: Machine | None = None,
) -> Plan:
    """Refuses options that contradict each other."""
    require_choice("weights", weights, WeightChoice)
    if for_ is not None:
        require_choice("for_", for_, Machine)
        if portable:
            raise MoeFuseError("--portable is for running without the kernels, and --for cpu for running on them")
    # Every token meets every dense matrix, so four bits would cost far more accuracy there than in the experts.
    narrow = for_ is not None and weights in INTEGER_FORMATS
    if compute is None:
        compute = "int8" if narrow else "fp32"
    if dense is None:
        dense = "int8" if narrow else "auto" if for_ else "keep"
    if calibrate is None:
        calibrate = SELF if narrow and weights == "int4" else "none"
    check_choices(weights, compute, portable, dense)
    if calibrate != "none" and weights not in INTEGER_FORMATS:
        raise MoeFuseError("--calibrate guides the rounding of the experts; add --weights int4 or int8")
    data = None if calibrate == "none" else SELF if calibrate == SELF else Path(calibrate)
    return Plan(weights, compute, dense, portable, data, for_ is not None)
