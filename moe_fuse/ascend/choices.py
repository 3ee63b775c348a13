"""The values of the options that only Ascend has, where the command line can read them without importing onnx."""

from typing import Literal

ChipWeights = Literal["int8", "int4"]
ChipBackend = Literal["ascend-sim", "om"]
Kernels = Literal["own", "cann"]
