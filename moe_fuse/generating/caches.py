"""The three kinds of KV cache that an export can have. Each makes the calls that extend it.

A hybrid model has running state beside it, which each call replaces.
"""

import json
import math
import mmap
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import onnxruntime as ort

from moe_fuse.arrays import Array, DType
from moe_fuse.generating import interface

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}
_FIRST_ROOM = 4096


class Cache(Protocol):
    @property
    def step(self) -> int:
        """The most tokens of one call."""

    @property
    def limit(self) -> int | None:
        """The positions that the graph has room for."""

    def extend(self, ids: Array, past: int, all_logits: bool) -> Array:
        """Returns logits that end with the last token's. Whatever the cache held from `past` on is replaced.

        `ids` are one sequence, or `[batch, tokens]` for a cache that was opened with a batch.
        """

    def reaches_back(self, past: int) -> bool:
        """Whether `extend` can go on from there."""


def open_cache(session: ort.InferenceSession, batch: int = 1) -> Cache:
    if interface.IN_PLACE in session.get_modelmeta().custom_metadata_map:
        return InPlaceCache(session, batch)
    shapes = {value.name: value.shape for value in session.get_inputs()}
    return StaticCache(session) if isinstance(shapes[interface.IDS][1], int) else CopiedCache(session, batch)


def empty_cache(session: ort.InferenceSession, batch: int) -> dict[str, Array]:
    """The cache inputs of a first call."""
    return {
        value.name: np.zeros(_shape(value.shape, batch, 0), _TYPES[value.type])
        for value in session.get_inputs()
        if value.name.startswith(interface.PAST)
    }


def _shape(declared: Sequence[int | str | None], batch: int, positions: int) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else positions if axis else batch for axis, size in enumerate(declared))


class _Graph:
    step = 512  # longer calls are no faster, and take more memory
    limit: int | None = None

    def __init__(self, session: ort.InferenceSession, batch: int) -> None:
        self.session, self.batch = session, batch
        self.inputs = {value.name: value for value in (*session.get_inputs(), *session.get_overridable_initializers())}
        empty = empty_cache(session, batch)
        self.pasts = [name for name in empty if interface.holds_positions(name)]
        self._counters = [name for name in empty if name.endswith(".cumulative_length")]
        self._first_state = {name: empty[name] for name in empty if name not in (*self.pasts, *self._counters)}
        self._states = {0: self._first_state}  # by the tokens that they have seen

    def reaches_back(self, past: int) -> bool:
        return not self._first_state or past in self._states

    def dtype(self, name: str) -> DType:
        return np.dtype(_TYPES[self.inputs[name].type])

    def shape(self, name: str, positions: int) -> tuple[int, ...]:
        return _shape(self.inputs[name].shape, self.batch, positions)

    def state_at(self, past: int) -> dict[str, Array]:
        counters = {name: np.full(self.inputs[name].shape, past, self.dtype(name)) for name in self._counters}
        return counters | (self._states[past] if self._first_state else {})

    def keep_state(self, results: dict[str, Array], end: int) -> None:
        self._states = {0: self._first_state, end: {name: results[name] for name in self._first_state}}

    def feeds(self, ids: Array, past: int, all_logits: bool) -> dict[str, Array]:
        """All that the graph takes, but for keys and values."""
        end = past + ids.shape[-1]
        feeds = {
            interface.IDS: np.broadcast_to(ids, (self.batch, end - past)).copy(),
            interface.POSITIONS: np.arange(past, end, dtype=np.int64)[None].repeat(self.batch, 0),
            interface.MASK: np.ones((self.batch, end), np.int64),
            interface.FIRST_LOGIT: np.array([0 if all_logits else -1], np.int64),
        }
        return {name: value for name, value in feeds.items() if name in self.inputs} | self.state_at(past)

    def run(self, feeds: dict[str, Array], end: int) -> tuple[Array, dict[str, Array]]:
        """The logits, and the next call's keys and values."""
        names = [*self.pasts, *self._first_state]
        logits, *cache = self.session.run([interface.LOGITS, *map(interface.present_of, names)], feeds)
        results = dict(zip(names, cache, strict=True))
        self.keep_state(results, end)
        return logits, {name: results[name] for name in self.pasts}


class CopiedCache(_Graph):
    """The graph returns a longer copy from each call."""

    def __init__(self, session: ort.InferenceSession, batch: int) -> None:
        super().__init__(session, batch)
        self._tensors = {name: np.zeros(self.shape(name, 0), self.dtype(name)) for name in self.pasts}

    def extend(self, ids: Array, past: int, all_logits: bool) -> Array:
        kept = {name: tensor[:, :, :past] for name, tensor in self._tensors.items()}
        logits, self._tensors = self.run(self.feeds(ids, past, all_logits) | kept, past + ids.shape[-1])
        return logits if ids.ndim == 2 else np.asarray(logits[0])


class StaticCache(_Graph):
    """Every shape is fixed. A short call is padded, and each sequence of the batch gets the same tokens."""

    limit: int

    def __init__(self, session: ort.InferenceSession) -> None:
        super().__init__(session, 1)
        self.batch, self.step = self.inputs[interface.IDS].shape
        self._room = self.inputs[interface.MASK].shape[1]
        self.limit = self._room - self.step + 1  # the padding of the last call needs room too
        self._tensors = {name: np.zeros(self.inputs[name].shape, self.dtype(name)) for name in self.pasts}

    def extend(self, ids: Array, past: int, all_logits: bool) -> Array:
        feeds = self.feeds(np.pad(ids, (0, self.step - len(ids))), past, all_logits)
        feeds[interface.MASK] = (np.arange(self._room) < past + len(ids)).astype(np.int64)[None].repeat(self.batch, 0)
        logits, self._tensors = self.run(feeds | self._tensors, past + len(ids))
        return logits[0, : len(ids)]


class InPlaceCache(_Graph):
    """One buffer is a layer's input and its output. Its pages take memory only from their first use."""

    def __init__(self, session: ort.InferenceSession, batch: int) -> None:
        super().__init__(session, batch)
        self._windows: dict[str, int] = json.loads(session.get_modelmeta().custom_metadata_map[interface.IN_PLACE])
        self._binding, self._outputs = session.io_binding(), {value.name for value in session.get_outputs()}
        self._vocabulary = next(value.shape[2] for value in session.get_outputs() if value.name == interface.LOGITS)
        self._buffers: dict[str, tuple[mmap.mmap, Array]] = {}
        self._room = 0
        self._released_at = 0  # the past at which the positions behind the windows were last given back

    def reaches_back(self, past: int) -> bool:
        windows = [window for window in self._windows.values() if window]
        is_held = past >= self._released_at or all(window >= self._released_at for window in windows)
        return is_held and super().reaches_back(past)

    def extend(self, ids: Array, past: int, all_logits: bool) -> Array:
        tokens = ids.shape[-1]
        if past + tokens > self._room:
            self._grow(past, max(_FIRST_ROOM // self.batch, 2 * (past + tokens)))
        self._released_at = min(self._released_at, past)
        if past - self._released_at >= self.step:
            self._release(past)
        feeds = self.feeds(ids, past, all_logits)
        for name, value in feeds.items():
            self._binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(value))
        rows = tokens if all_logits or interface.FIRST_LOGIT not in feeds else 1
        logits = np.empty((self.batch, rows, self._vocabulary), np.float32)
        self._binding.bind_output(interface.LOGITS, "cpu", 0, logits.dtype, logits.shape, logits.ctypes.data)
        state = {name: np.empty_like(value) for name, value in self._first_state.items()}
        for name, value in state.items():
            self._binding.bind_output(interface.present_of(name), "cpu", 0, value.dtype, value.shape, value.ctypes.data)
        self.session.run_with_iobinding(self._binding)
        self.keep_state(state, past + tokens)
        return logits if ids.ndim == 2 else np.asarray(logits[0])

    def _first_needed(self, name: str, past: int) -> int:
        return max(0, past - self._windows[name]) if self._windows[name] else 0

    def _grow(self, past: int, room: int) -> None:
        for name in self.pasts:
            shape, dtype = self.shape(name, room), self.dtype(name)
            pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
            tensor = np.frombuffer(pages, dtype).reshape(shape)
            if past:
                kept = np.s_[:, :, self._first_needed(name, self._released_at) : past]
                tensor[kept] = self._buffers[name][1][kept]
            self._binding.bind_input(name, "cpu", 0, dtype, shape, tensor.ctypes.data)
            if interface.present_of(name) in self._outputs:  # a chain writes into the input itself
                self._binding.bind_output(interface.present_of(name), "cpu", 0, dtype, shape, tensor.ctypes.data)
            self._buffers[name] = pages, tensor
        self._room = room

    def _release(self, past: int) -> None:
        """Gives back the pages that have left a sliding window."""
        self._released_at = past
        for name, (pages, tensor) in self._buffers.items():
            _, head_bytes, row_bytes, _ = tensor.strides
            for head in range(0, len(pages), head_bytes):
                start = -(-head // mmap.PAGESIZE) * mmap.PAGESIZE
                end = (head + self._first_needed(name, past) * row_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
                if start < end:
                    pages.madvise(mmap.MADV_DONTNEED, start, end - start)
