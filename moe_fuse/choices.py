"""The options' values, where the command line can read them without importing onnx."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from moe_fuse.errors import MoeFuseError

WeightChoice = Literal["auto", "fp32", "fp16", "bf16", "int8", "int4", "fp8", "mxfp4"]
DenseChoice = Literal["keep", "auto", "bf16", "int8", "int4"]
Machine = Literal["cpu"]
Compute = Literal["fp32", "bf16", "int8"]
Backend = Literal["cpu", "portable", "ascend-sim", "om"]
ChipType = Literal["fp16", "bf16"]
Ties = Literal["keep", "lower"]
Target = Literal["fused", "contrib", "plain"]

FIRST_OPSET_WITH_BFLOAT16 = 13
DEFAULT_SOC = "Ascend910B3"
DEFAULT_TOKEN_COUNTS = (1, 16, 128, 512)


@dataclass(frozen=True)
class Consent:
    """The changes of meaning that the user has allowed."""

    lower_ties: bool = False  # an exact tie between experts may go to the lower id
    freeze_inputs: bool = False  # initializers that are also inputs become constants


def require_choice(option: str, value: object, choices: Any) -> None:
    """`choices` is one of the types above. The command line checks its own values; Python callers need this."""
    if not isinstance(value, str) or value not in get_args(choices):
        raise MoeFuseError(f"{option} cannot be {value!r}; choose from {', '.join(get_args(choices))}")


def require_bfloat16_support(opset: int, *values: str) -> None:
    if opset < FIRST_OPSET_WITH_BFLOAT16 and "bf16" in values:
        raise MoeFuseError(f"opset {opset} has no bfloat16; choose another precision, or export for opset 13 or later")
