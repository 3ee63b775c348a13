"""Every bound on an error, as `measures.token_errors` defines it. docs/checking.md explains the table."""

import math
from collections.abc import Iterable

# For the worst token, by the coarsest type in which the original computes.
FLOAT32 = 1e-4
HALF = 1e-2
# For the median token of a whole model that computes in bfloat16, which has three bits fewer than float16.
BFLOAT16_ARITHMETIC = 8e-2

# The relative gap between two of a router's keys that rounding can bridge, given the same logits.
FLOAT32_KEYS = 1e-5
HALF_KEYS = 2e-3

# For the mean token of one block, by what its weights or activations were rounded to.
LOSSY = {"float16": 1e-2, "bfloat16": 3e-2, "int8": 6e-2, "fp8": 0.15, "int4": 0.5, "mxfp4": 0.5}
# A user's tokens outnumber the probes', so their worst is worse.
HEADROOM = 1.5
# A result of zeros has an error of 1, and must fail however lossy or deep the model.
LOOSEST = 0.75


def in_series(bounds: Iterable[float]) -> float:
    """The bound after several lossy blocks. Their errors are independent, so they add up in squares."""
    return min(math.hypot(*bounds), LOOSEST)
