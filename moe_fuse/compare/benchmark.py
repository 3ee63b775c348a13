"""`bench`: times the original, and the fused model with and without the kernels, after checking their answers."""

import itertools
import os
import statistics
import time
from collections.abc import Sequence

from moe_fuse.checking.inputs import InputMaker
from moe_fuse.checking.sessions import OnnxRuntime, RunError, Runner
from moe_fuse.choices import DEFAULT_TOKEN_COUNTS
from moe_fuse.compare.comparison import Comparison
from moe_fuse.compare.difference import StrPath, check_tolerance, open_pair, with_switches
from moe_fuse.compare.recording import Recording
from moe_fuse.compare.results import Bench, Timing
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.report import FORMAT, Progress, silent

_CHECKED_TOKENS = 64
_FEWEST_RUNS = 3
_MEMORY_SHARE = 0.25  # of the machine's, for a gather-form original's largest copy; its neighbours need as much again


def bench(
    original: StrPath,
    fused: StrPath,
    *,
    tokens: Sequence[int] = DEFAULT_TOKEN_COUNTS,
    threads: int = 0,
    seconds: float = 2.0,
    tolerance: float | None = None,
    progress: Progress = silent,
) -> Bench:
    """Spends about `seconds` on each token count. Raises CheckError, and times nothing, if the answers differ."""
    if not tokens or min(tokens) < 1:
        raise MoeFuseError("--tokens takes counts of 1 or more; give a list such as 1,16,128")
    check_tolerance(tolerance)
    source, target = open_pair(original, fused)
    recording = Recording(source, target)
    recording.record(None, _CHECKED_TOKENS, progress)
    error = max(_check(recording, target, kernels, tolerance, progress) for kernels in (True, False))

    progress("Opening the models", 0, 0)
    models = {"original": source, "kernels": target, "portable": target}
    runners: dict[str, Runner] = {
        label: OnnxRuntime(model, kernels=label == "kernels", tuned=True, threads=threads)
        for label, model in models.items()
    }
    backends = {label: runner.name for label, runner in runners.items()}
    result = Bench(format=FORMAT, backends=backends, threads=threads, error=error, timings=[], notes=[])

    maker = recording.maker
    counts = list(dict.fromkeys(maker.count_tokens(maker.make(count, seed=0)) for count in tokens))
    if not set(counts) <= set(tokens):
        result["notes"].append("The model's fixed shapes decide the token counts.")
    if recording.bytes_per_token:
        result["notes"].append("This original copies weights for each token; other forms of export gain less.")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for done, count in enumerate(counts):
        progress("Timing", done, len(counts))
        contenders, copied = dict(runners), count * recording.bytes_per_token
        if copied > _MEMORY_SHARE * memory:
            del contenders["original"]
            result["notes"].append(
                f"At {count} tokens the original would copy {copied / 1e9:.0f} GB of weights at once."
            )
        result["timings"].append(_time(contenders, maker, count, seconds, result["notes"]))
    return result


def _check(recording: Recording, fused: ModelFile, kernels: bool, tolerance: float | None, progress: Progress) -> float:
    """The worst output's error."""
    comparison = Comparison(recording, tolerance)
    runner = OnnxRuntime(with_switches(fused, comparison), kernels=kernels)
    comparison.run(runner, progress)
    if not comparison.passed():
        raise CheckError(
            f"{fused.path} disagrees with the original on {runner.name}, so nothing was timed; "
            f"`moe-fuse diff --backend {'cpu' if kernels else 'portable'}` shows where, "
            "and --tolerance accepts a loss"
        )
    return max(output["error"] for output in comparison.outputs())


def _time(contenders: dict[str, Runner], maker: InputMaker, tokens: int, seconds: float, notes: list[str]) -> Timing:
    """Each round has new inputs, so that the same few experts do not stay in the CPU's cache. The first warms up."""
    times: dict[str, list[float]] = {label: [] for label in contenders}
    deadline = time.perf_counter() + seconds
    for runs in itertools.count():
        feed = maker.make(tokens, seed=runs)
        for label in list(times):
            start = time.perf_counter()
            try:
                contenders[label].run(feed, [])
                times[label].append(time.perf_counter() - start)
            except RunError as error:
                del times[label]
                notes.append(f"At {tokens} tokens, {error}")
        if not times or (runs >= _FEWEST_RUNS and time.perf_counter() >= deadline):
            break
    median = {label: statistics.median(samples[1:]) for label, samples in times.items()}.get
    return Timing(
        tokens=tokens, runs=runs, original=median("original"), kernels=median("kernels"), portable=median("portable")
    )
