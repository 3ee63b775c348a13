"""Feeds tokens to an exported graph, and remembers which ones its cache holds."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from moe_fuse import runtime
from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.generating import interface
from moe_fuse.generating.caches import Cache, open_cache

_FATAL_ONLY = 4  # errors reach us as exceptions


class ContextFull(MoeFuseError):
    """The model has no position left for another token."""


def decoding_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The mask grows with every token, so no plan of the memory would be used twice.
    options.enable_mem_pattern = False
    return options


def open_graph(path: Path, threads: int = 0, kernels: bool = True) -> Cache:
    with _reporting(f"open {path}"):
        chained = interface.chained_path(path)
        graph = chained if kernels and chained.is_file() else path
        session = runtime.session(graph, kernels=kernels, threads=threads, options=decoding_options())
    names = [value.name for value in session.get_inputs()]
    if interface.IDS not in names or not any(name.startswith(interface.PAST) for name in names):
        raise MoeFuseError(f"{path} has no KV cache; make a folder with `moe-fuse export`")
    return open_cache(session)


class Decoder:
    def __init__(self, cache: Cache, vocabulary: int, context: int | None = None) -> None:
        self.tokens: list[int] = []  # those in the cache
        self.context = min(filter(None, (context, cache.limit)), default=None)
        self._cache, self._vocabulary = cache, vocabulary

    def feed(self, ids: Sequence[int] | Array, all_logits: bool = False) -> Array:
        new = np.asarray(ids)
        if new.ndim != 1 or not new.size or new.dtype.kind not in "iu":
            raise MoeFuseError("there is nothing to feed; give a flat list of one or more token ids")
        if (outside := new[(new < 0) | (new >= self._vocabulary)]).size:
            raise MoeFuseError(f"{outside[0]} is no token of this model, whose ids are 0 to {self._vocabulary - 1}")
        self.require_room(len(self.tokens) + len(new))
        parts = []
        for start in range(0, len(new), self._cache.step):
            piece = new[start : start + self._cache.step].astype(np.int64)
            with _reporting("run the model"):
                logits = self._cache.extend(piece, len(self.tokens), all_logits)
            self.tokens += piece.tolist()
            parts.append(logits if all_logits else logits[-1:].copy())
        return (np.concatenate(parts) if all_logits else parts[-1]).astype(np.float32, copy=False)

    def require_room(self, tokens: int) -> None:
        if self.context is not None and tokens > self.context:
            remedy = ", or export with a larger --context" if self.context == self._cache.limit else ""
            raise ContextFull(
                f"the context is full: the model takes {self.context} tokens, and this needs {tokens}; "
                f"use a shorter text{remedy}"
            )

    def rewind(self, ids: Sequence[int]) -> int:
        """Keeps what the cache shares with the start of `ids`, short of its last token. Returns how many that is."""
        shared = min(len(self.tokens), len(ids) - 1)
        shared = next((i for i in range(shared) if self.tokens[i] != ids[i]), shared)
        del self.tokens[shared if self._cache.reaches_back(shared) else 0 :]
        return len(self.tokens)


@contextlib.contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except (MoeFuseError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise MoeFuseError(f"onnxruntime cannot {action}: {' '.join(str(error).split())}") from error
