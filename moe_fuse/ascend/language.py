"""Prepares a folder that `moe-fuse export` wrote for generating on an NPU."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT16
from moe_fuse.ascend.lowering.decoding import Decoding, cache_obstacle, has_growing_cache, with_fixed_cache
from moe_fuse.ascend.toolchain import folder
from moe_fuse.ascend.toolchain.shapes import Shapes, choose_shapes
from moe_fuse.checking import tolerances
from moe_fuse.checking.inputs import InputMaker
from moe_fuse.checking.measures import token_errors
from moe_fuse.checking.sessions import OnnxRuntime
from moe_fuse.choices import ChipType
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.generating import interface
from moe_fuse.generating.settings import Settings

DEFAULT_CONTEXT = 2048
_STEPS = (1, 16, 128)  # any prompt is a sum of these, so no call is padded
_TEXT_FILES = ("*config.json", "tokenizer*", "chat_template*", "special_tokens_map.json", interface.MANIFEST)
_CHECKED_TOKENS = 4
_ATTEMPTS = 3


def is_language_model(given: Path, source: ModelFile) -> bool:
    return (given / interface.MANIFEST).is_file() and has_growing_cache(source.proto)


def why_not_generating(given: Path, source: ModelFile) -> str | None:
    """For an exported folder that `is_language_model` turned down."""
    return cache_obstacle(source.proto) if (given / interface.MANIFEST).is_file() else None


def prepare(
    export: Path, fused: ModelFile, context: int | None, dtype: ChipType | None
) -> tuple[ModelFile, Decoding, Shapes]:
    longest = Settings(export).context
    if context is not None and not 1 <= context <= (longest or context):
        raise MoeFuseError(f"--context takes 1 to the {longest} positions that the model has")
    context = context or min(DEFAULT_CONTEXT, longest or DEFAULT_CONTEXT)
    steps = [*_STEPS[:2], *(step for step in _STEPS[2:] if step <= context)]
    proto, decoding = with_fixed_cache(fused.proto, context, steps, BFLOAT16 if dtype == "bf16" else FLOAT16)
    free = f"{interface.IDS}:1,-1;{interface.POSITIONS}:1,-1"
    shapes = choose_shapes(proto.graph.input, free, ";".join(f"{step},{step}" for step in steps))
    return replace(fused, proto=proto), decoding, shapes


def check_cache(original: ModelFile, fixed: ModelFile, decoding: Decoding) -> None:
    """A graph that takes a position from the cache's length, and not from `position_ids`, would silently go wrong."""
    feeds = [
        InputMaker(original.proto).make(min(_CHECKED_TOKENS, decoding.context + 1), seed) for seed in range(_ATTEMPTS)
    ]
    session = OnnxRuntime(original, kernels=True)
    answers = [session.run(feed, [interface.LOGITS])[0][:, -1:] for feed in feeds]
    session, empty = OnnxRuntime(fixed, kernels=True), InputMaker(fixed.proto).make(1, 0)
    for feed, expected in zip(feeds, answers, strict=True):
        caches = {name: np.ones_like(empty[name]) for name in decoding.caches}  # as an earlier text would leave them
        for part in (np.s_[:, :-1], np.s_[:, -1:]):
            tokens = {name: feed[name][part] for name in (interface.IDS, interface.POSITIONS)}
            logits, *results = session.run(tokens | caches, [interface.LOGITS, *decoding.caches.values()])
            caches = dict(zip(decoding.caches, results, strict=True))
        # The cache's rounding may reroute a token, but not on every input.
        if (error := token_errors(expected, logits).max()) <= tolerances.HALF:
            return
    raise CheckError(
        f"with a 16-bit cache of fixed size this model's logits are off by {error:.1e}; try --dtype bf16, or give "
        "--input-shape for an .om that does not generate"
    )


def write_runner(export: Path, output: Path) -> None:
    """With the checkpoint's tokenizer and settings."""
    for path in {path for pattern in _TEXT_FILES for path in export.glob(pattern) if path.is_file()}:
        if path.name != "genai_config.json":  # it describes the CPU's graph
            shutil.copyfile(path, output / path.name)
    folder.write_generator(output)
