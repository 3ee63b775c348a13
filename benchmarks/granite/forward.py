"""One forward pass of an export on onnxruntime. Imports no PyTorch, whose memory would count."""

import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from moe_fuse import runtime
from moe_fuse.arrays import Array
from moe_fuse.models.export.options import MODEL

TOLERANCE = 1e-4
_SETTLING_SECONDS = 0.2


def open_session(folder: Path, fused: bool, threads: int) -> ort.InferenceSession:
    return runtime.session(folder / MODEL, kernels=fused, threads=threads)


def logits(session: ort.InferenceSession, tokens: list[int]) -> Array:
    ids = np.array([tokens], np.int64)
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(tokens))[None]}
    feed = {
        value.name: given[value.name] if value.name in given else _empty_cache(value.shape)
        for value in session.get_inputs()
    }
    result: Array = session.run(["logits"], feed)[0][0]
    return result


def seconds(session: ort.InferenceSession, tokens: list[int]) -> float:
    # The other model's threads go on spinning after its turn, and would take a core from this one.
    settled = time.perf_counter() + _SETTLING_SECONDS
    while time.perf_counter() < settled:
        logits(session, tokens[:1])
    start = time.perf_counter()
    logits(session, tokens)
    return time.perf_counter() - start


def token_errors(actual: Array, expected: Array) -> Array:
    """Each token's largest difference, as a share of the largest logit."""
    errors: Array = np.abs(actual - expected).max(axis=-1) / np.abs(expected).max()
    return errors


def read_through(folder: Path) -> None:
    """Puts the files in the page cache, so that opening them is not a test of the disk."""
    for path in folder.glob(f"{MODEL}*"):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass


def _empty_cache(shape: list[int]) -> Array:
    return np.zeros((1, shape[1], 0, shape[3]), np.float32)
