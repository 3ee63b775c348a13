"""`diff`: the original on onnxruntime CPU against the fused model, on one of the back ends."""

import dataclasses
import math
from collections.abc import Iterator
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import get_args

from moe_fuse.checking.sessions import OnnxRuntime, Runner, has_fused_nodes
from moe_fuse.checking.signature import check_same_interface
from moe_fuse.choices import DEFAULT_SOC, Backend, ChipType, require_choice
from moe_fuse.compare import language
from moe_fuse.compare.comparison import Comparison
from moe_fuse.compare.recording import GivenInputs, Recording
from moe_fuse.compare.results import BlockDiff, Diff, ModelSize
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile, open_model
from moe_fuse.graph import walk
from moe_fuse.report import FORMAT, Progress, silent

StrPath = str | PathLike[str]


def diff(
    original: StrPath,
    fused: StrPath,
    *,
    inputs: GivenInputs | None = None,
    backend: Backend = "cpu",
    tolerance: float | None = None,
    tokens: int | None = None,
    soc: str = DEFAULT_SOC,
    dtype: ChipType | None = None,
    text: StrPath | None = None,
    progress: Progress = silent,
) -> Diff:
    """Compares the two models token by token. A difference raises nothing: look at the result's `passed`.

    `inputs` is an .npz file or a mapping of arrays. Without it they are made up: `tokens` tokens, or by default enough
    to reach every expert and then hostile ones. `soc` and `dtype` describe the chip for the Ascend back ends.

    `text` is a file whose first `tokens` tokens take the place of the inputs, for models with a tokenizer beside them.
    """
    if text is not None and (inputs is not None or backend == "om"):
        raise MoeFuseError("--text goes with neither --inputs nor --backend om; leave one out")
    _check_options(backend, tolerance, tokens, inputs, dtype)
    if backend == "om":
        from moe_fuse.ascend.backends import om_runner, pin_shapes

        source, path = open_model(original), Path(fused)
        device = om_runner(path, source)
        if inputs is None:
            source = dataclasses.replace(source, proto=pin_shapes(path, source.proto))
        recording = Recording(source, None, on_cpu=False)
        recording.record(inputs, tokens, progress)
        size = ModelSize(path=str(fused), nodes=0, bytes=path.stat().st_size)
        return _judge(recording, Comparison(recording, tolerance, dtype), device, size, progress)

    source, target = open_pair(original, fused)
    if backend == "ascend-sim":
        from moe_fuse.ascend.backends import check_chip

        check_chip(soc)  # before the original's run, which may be long
    recording = Recording(source, target, on_cpu=backend != "ascend-sim")
    if text is None:
        recording.record(inputs, tokens, progress)
    else:
        recording.record_text(language.windows(Path(text), tokens, source, target), progress)
    progress("Opening the fused model", 0, 0)
    comparison = Comparison(recording, tolerance, dtype)
    watched = with_switches(target, comparison)
    if backend == "ascend-sim":
        from moe_fuse.ascend.backends import sim_runner

        emulator = sim_runner(watched, soc=soc, dtype=dtype)
        result = _judge(recording, comparison, emulator, _size(target), progress)
        result["kernel_counts"] = emulator.counts()
        return result
    return _judge(recording, comparison, OnnxRuntime(watched, kernels=backend == "cpu"), _size(target), progress)


def _judge(recording: Recording, comparison: Comparison, runner: Runner, size: ModelSize, progress: Progress) -> Diff:
    comparison.run(runner, progress)
    blocks = comparison.blocks()
    failed = (
        position for position, block in enumerate(blocks) if block["measured"] and not block["measured"]["passed"]
    )
    result = Diff(
        format=FORMAT,
        passed=comparison.passed(),
        original=_size(recording.original),
        fused=size,
        reference=recording.runner_name,
        backend=runner.name,
        inputs=recording.source,
        tokens=recording.tokens,
        trials=list(recording.trial_runs.values()),
        outputs=comparison.outputs(),
        blocks=blocks,
        first_departure=next(failed, None),
        notes=[*recording.notes, *comparison.notes(), *_blind_spots(blocks, size)],
    )
    if recording.text_batches:
        result["text"] = comparison.measure_text(runner, progress)
    return result


def open_pair(original: StrPath, fused: StrPath) -> tuple[ModelFile, ModelFile]:
    if Path(fused).suffix == ".om":
        raise MoeFuseError(f"{fused} is compiled for an NPU; compare it with `moe-fuse diff --backend om`")
    source, target = open_model(original), open_model(fused)
    if not has_fused_nodes(target.proto):
        swapped = has_fused_nodes(source.proto)
        advice = "name the original first" if swapped else "name the file that `moe-fuse MODEL` wrote"
        raise MoeFuseError(f"{target.path} has no fused nodes; {advice}")
    check_same_interface(source, target)
    return source, target


def with_switches(fused: ModelFile, comparison: Comparison) -> ModelFile:
    """A copy in which the recorded blocks can be watched."""
    proto = deepcopy(fused.proto)
    comparison.switches.add_to(proto)
    return dataclasses.replace(fused, proto=proto)


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise MoeFuseError(f"--tolerance {tolerance} is no error bound; give one such as 1e-3")


def _check_options(
    backend: Backend, tolerance: float | None, tokens: int | None, inputs: GivenInputs | None, dtype: ChipType | None
) -> None:
    if backend not in get_args(Backend):
        raise MoeFuseError(f"there is no back end {backend!r}; choose one of {', '.join(get_args(Backend))}")
    if dtype is not None:
        require_choice("dtype", dtype, ChipType)
    check_tolerance(tolerance)
    if tokens is not None and (tokens < 1 or inputs is not None):
        raise MoeFuseError("--tokens says how many tokens to make up; give 1 or more, and no --inputs")
    if dtype is not None and backend in ("cpu", "portable"):
        raise MoeFuseError("--dtype is for the Ascend back ends; leave it out, or add --backend ascend-sim")


def _size(model: ModelFile) -> ModelSize:
    nodes = sum(1 for _ in walk.nodes(model.proto.graph))
    return ModelSize(path=str(model.path), nodes=nodes, bytes=model.size)


def _blind_spots(blocks: list[BlockDiff], fused: ModelSize) -> Iterator[str]:
    """What a pass does not vouch for."""
    unseen = sum(block["report"]["status"] != "declined" and not block["measured"] for block in blocks)
    if not blocks:
        cause = "The model has no record of its blocks" if fused["nodes"] else "An .om file shows only its outputs"
        yield f"{cause}, so blocks are not compared one by one and near-tie flips count as errors."
    elif unseen:
        yield (
            f"{unseen} fused block(s) lie in a function or a branch, or were edited after fusing. They are compared "
            "only through the outputs, where near-tie flips count as errors."
        )
