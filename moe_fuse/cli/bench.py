"""`moe-fuse bench`: the timing."""

from typing import TYPE_CHECKING, Annotated

import typer

import moe_fuse
from moe_fuse.choices import DEFAULT_TOKEN_COUNTS
from moe_fuse.cli import terminal
from moe_fuse.cli.options import AsJson, Fused, Original, Tolerance
from moe_fuse.cli.terminal import say
from moe_fuse.errors import MoeFuseError

if TYPE_CHECKING:
    from moe_fuse.compare.results import Bench

_DEFAULT_TOKENS = ",".join(map(str, DEFAULT_TOKEN_COUNTS))


def bench(
    original: Original,
    fused: Fused,
    tokens: Annotated[str, typer.Option(help="The token counts to time, separated by commas.")] = _DEFAULT_TOKENS,
    threads: Annotated[int, typer.Option(min=0, help="Threads per model; 0 is onnxruntime's default.")] = 0,
    seconds: Annotated[float, typer.Option(min=0, help="Roughly how long to spend on each token count.")] = 2.0,
    tolerance: Tolerance = None,
    as_json: AsJson = False,
) -> None:
    """Time the original, and the fused model with and without the kernels.

    The answers are checked first. Then the three take turns on the same inputs, and the medians are shown.

    Example:

        moe-fuse bench model.onnx model.fused.onnx --tokens 1,128
    """
    try:
        counts = [int(count) for count in tokens.split(",")]
    except ValueError as error:
        raise MoeFuseError(f"--tokens {tokens!r} is no list of numbers; give one such as 1,16,128") from error
    with terminal.progress() as progress:
        result = moe_fuse.bench(
            original, fused, tokens=counts, threads=threads, seconds=seconds, tolerance=tolerance, progress=progress
        )
    (terminal.say_json if as_json else say_bench)(result)


def say_bench(result: "Bench") -> None:
    say(f"Fused:   {result['backends']['kernels']}")
    say(f"Threads: {result['threads'] or 'default'}")
    say(f"Checked: the answers are within the tolerance, at an error of {result['error']:.1e}")
    say()
    terminal.say_table(
        ["tokens", "original", "fused", "speed-up", "without kernels", "speed-up", "runs"],
        (
            [
                timing["tokens"],
                _milliseconds(timing["original"]),
                _milliseconds(timing["kernels"]),
                _speed_up(timing["original"], timing["kernels"]),
                _milliseconds(timing["portable"]),
                _speed_up(timing["original"], timing["portable"]),
                timing["runs"],
            ]
            for timing in result["timings"]
        ),
    )
    for note in result["notes"]:
        say(note, "yellow")


def _milliseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1000:,.2f} ms"


def _speed_up(before: float | None, after: float | None) -> str | None:
    return f"{before / after:.2f}x" if before and after else None
