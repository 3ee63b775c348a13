"""Array types shared by the whole package."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType
FLOAT_TYPES: tuple[DType, DType, DType]


def __getattr__(name: str) -> object:
    """Importing ml_dtypes can take two seconds, which `generate` would add to its first token."""
    if name not in ("BFLOAT16", "FLOAT_TYPES"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import ml_dtypes

    bfloat16 = np.dtype(ml_dtypes.bfloat16)
    return bfloat16 if name == "BFLOAT16" else (FLOAT32, FLOAT16, bfloat16)
