"""Tensors that stay in the checkpoint's files until a computation needs them.

transformers loads a checkpoint by stacking, joining and transposing its tensors. Done to a `Deferred`, those steps only
build an expression, from which one expert's matrix can later be read alone.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from moe_fuse.arrays import Array, DType
from moe_fuse.passes.weights import Lazy, join, mapped, stored, widen

_aten, _CPU = torch.ops.aten, torch.device("cpu")


class Deferred(torch.Tensor):
    """Moves and casts give another `Deferred`. Any other operation reads the values, and does not keep them."""

    lazy: Lazy
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, lazy: Lazy) -> "Deferred":
        tensor = torch.Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=torch_dtype(lazy.dtype), device=_CPU)
        tensor.lazy = lazy
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.dtype}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _RULES:
            return tree_map_only(Lazy, cls, _RULES[op](*tree_map_only(torch.Tensor, as_lazy, args), **kwargs))
        if op is _aten.bmm.default:  # a family that multiplies by all its experts at once
            return torch.stack([left @ right for left, right in zip(*args, strict=True)])
        if op is _aten.embedding.default:
            rows, places = args[1].unique(return_inverse=True)
            return torch.stack([as_tensor(_select(args[0].lazy, 0, row).read()) for row in rows.tolist()])[places]
        if op._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(f"it changes a weight in place, with {op}")
        args, kwargs = tree_map_only(cls, lambda tensor: as_tensor(tensor.lazy.read()), (args, kwargs))
        return op(*args, **kwargs)


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def numpy_dtype(dtype: torch.dtype) -> DType:
    return np.dtype(str(dtype).removeprefix("torch."))


def as_lazy(tensor: torch.Tensor) -> Lazy:
    if isinstance(tensor, Deferred):
        return tensor.lazy
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return stored(object(), data.view(numpy_dtype(tensor.dtype)).reshape(tuple(tensor.shape)))


def cast(values: Lazy, dtype: DType) -> Lazy:
    if dtype == values.dtype:
        return values
    return mapped(widen if dtype.itemsize > values.dtype.itemsize else np.asarray, dtype, values)


def as_tensor(array: Array) -> torch.Tensor:
    """Through integers, since PyTorch does not know NumPy's narrow floats."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))


def _to_copy(x: Lazy, dtype: torch.dtype | None = None, **_: Any) -> Lazy:
    return x if dtype is None else cast(x, numpy_dtype(dtype))


def _outline(x: Lazy) -> Array:
    """Has the shape, and takes no memory."""
    return np.broadcast_to(False, x.shape)


def _unsqueeze(x: Lazy, dim: int) -> Lazy:
    return x.reshape(np.expand_dims(_outline(x), dim).shape)


def _squeeze(x: Lazy, dim: int) -> Lazy:
    return x.reshape(_outline(x).squeeze(dim).shape) if x.shape[dim] == 1 else x


def _swap(x: Lazy, first: int = 0, second: int = -1) -> Lazy:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return x.transpose(axes)


def _slice(x: Lazy, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Lazy:
    return x.narrow(dim % x.ndim, range(x.shape[dim])[start:end:step])


def _select(x: Lazy, dim: int, index: int) -> Lazy:
    index = range(x.shape[dim])[index]
    return _squeeze(_slice(x, dim, index, index + 1), dim)


def _split(x: Lazy, sizes: int | Sequence[int], dim: int = 0) -> list[Lazy]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.shape[dim] // sizes)
    return [_slice(x, dim, *run) for run in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _cat(pieces: Sequence[Lazy], dim: int = 0) -> Lazy:
    return join(pieces, dim % pieces[0].ndim)


_RULES: dict[Any, Callable[..., Lazy | list[Lazy]]] = {
    **dict.fromkeys((_aten.alias.default, _aten.detach.default, _aten.clone.default), lambda x, **_: x),
    **dict.fromkeys(
        (_aten.view.default, _aten._unsafe_view.default), lambda x, shape: x.reshape(_outline(x).reshape(shape).shape)
    ),
    **dict.fromkeys((_aten.split.Tensor, _aten.split_with_sizes.default), _split),
    **dict.fromkeys((_aten.t.default, _aten.transpose.int), _swap),
    _aten._to_copy.default: _to_copy,
    _aten.unsqueeze.default: _unsqueeze,
    _aten.squeeze.dim: _squeeze,
    _aten.permute.default: lambda x, axes: x.transpose([axis % x.ndim for axis in axes]),
    _aten.slice.Tensor: _slice,
    _aten.select.int: _select,
    _aten.unbind.int: lambda x, dim=0: [_select(x, dim, index) for index in range(x.shape[dim])],
    _aten.cat.default: _cat,
    _aten.stack.default: lambda pieces, dim=0: _cat([_unsqueeze(piece, dim) for piece in pieces], dim),
}
