"""Makes transformers load safetensors files as `Deferred` tensors, quantised ones with their codes and scales."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from transformers import modeling_utils
from transformers.integrations import finegrained_fp8, mxfp4

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.models.export.deferred import Deferred, as_lazy, as_tensor, cast, numpy_dtype
from moe_fuse.passes.quantised import four_bit_floats, scaled_floats
from moe_fuse.passes.weights import Lazy, mapped, stored

_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_MXFP4_BLOCK = 32


@contextmanager
def deferred_loading() -> Iterator[None]:
    with (
        mock.patch.object(modeling_utils, "safe_open", _Shard),
        mock.patch.object(finegrained_fp8.Fp8Dequantize, "_dequantize_one", _from_fp8),
        mock.patch.object(mxfp4, "dequantize_convertops", _from_mxfp4),
    ):
        yield


class _Shard:
    """Stands in for `safe_open`, whose private mapping would count against the memory that a process may have."""

    def __init__(self, path: str, **_: Any) -> None:
        with safe_open(path, framework="numpy"):  # it validates the header
            whole = np.asarray(np.memmap(path, mode="r"))
        start = 8 + int(whole[:8].view("<u8")[0])
        self._entries: dict[str, Any] = json.loads(whole[8:start].tobytes())
        self._entries.pop("__metadata__", None)
        self._data = whole[start:]

    def __exit__(self, *_: object) -> None:
        """The file stays mapped while a tensor refers to it."""

    def keys(self) -> Iterable[str]:
        return self._entries.keys()

    def get_slice(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        values = self._data[slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
        # Vectors are small, and a family may adjust one in place once it is loaded.
        return Deferred(stored(object(), values)) if values.ndim > 1 else as_tensor(values.copy())


def _from_fp8(
    operation: Any, codes: torch.Tensor, scales: torch.Tensor, output_dtype: torch.dtype | None = None
) -> Deferred:
    """Some checkpoints of this format pack their experts as 4-bit floats."""
    values = as_lazy(codes) if codes.is_floating_point() else _unpacked(codes)
    grid = as_lazy(scales)
    grid = grid if grid.ndim >= 2 else grid.reshape((1,) * values.ndim)
    configured = operation.hf_quantizer.quantization_config.weight_block_size or (0, 0)
    blocks = [
        block if block and -(-size // block) == count else _even_block(size, count)
        for size, count, block in zip(values.shape[-2:], grid.shape[-2:], configured, strict=True)
    ]
    return Deferred(_scaled(values, grid, blocks, output_dtype or torch.float32))


def _from_mxfp4(blocks: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    values = _unpacked(blocks.flatten(-2))
    return Deferred(_scaled(values, as_lazy(scales), [1, _MXFP4_BLOCK], dtype)).transpose(1, 2)


def _even_block(size: int, count: int) -> int:
    if size % count:
        raise ValueError(f"{count} scales do not fit {size} weights")
    return size // count


def _scaled(codes: Lazy, scales: Lazy, blocks: list[int], dtype: torch.dtype) -> Lazy:
    if scales.dtype == np.uint8:
        scales = mapped(_as_powers, _E8M0, scales)
    stack, grid = (part.reshape((math.prod(part.shape[:-2]), *part.shape[-2:])) for part in (codes, scales))
    values = scaled_floats(stack, cast(grid, FLOAT32), tile=(blocks[0], blocks[1]))
    return cast(values.reshape(codes.shape), numpy_dtype(dtype))


def _unpacked(packed: torch.Tensor) -> Lazy:
    return four_bit_floats(cast(as_lazy(packed), np.dtype(np.uint8)), (*packed.shape[:-1], 2 * packed.shape[-1]))


def _as_powers(exponents: Array) -> Array:
    return np.asarray(exponents.view(_E8M0))
