"""The options' values, where the command line can read them without importing onnx."""

from typing import Literal

WeightChoice = Literal["auto", "fp32", "fp16", "bf16", "int8", "int4"]
Compute = Literal["fp32", "bf16", "int8"]
Backend = Literal["cpu", "portable", "ascend-sim", "om"]
ChipType = Literal["fp16", "bf16"]

DEFAULT_SOC = "Ascend910B3"
DEFAULT_TOKEN_COUNTS = (1, 16, 128, 512)
