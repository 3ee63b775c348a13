"""`moe-fuse demo`: the whole path, on a model that it builds itself."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

import moe_fuse
from moe_fuse.cli import summary, terminal
from moe_fuse.cli.bench import say_bench
from moe_fuse.cli.diff import say_diff
from moe_fuse.cli.terminal import command_line, say
from moe_fuse.errors import CheckError, MoeFuseError

_TOKENS = (1, 16, 128)
_SECONDS = 0.7


def demo(
    keep: Annotated[
        Path | None, typer.Option(help="Keep the two models in this folder.", show_default="a temporary one")
    ] = None,
) -> None:
    """Build a small MoE language model, then fuse, compare and time it.

    It takes a few seconds and downloads nothing.

    Example:

        moe-fuse demo --keep demo
    """
    if keep is None:
        with tempfile.TemporaryDirectory(prefix="moe-fuse-demo-") as folder:
            _run(Path(folder))
    else:
        from moe_fuse.files.folders import RECORD, staged_folder

        with staged_folder(keep) as staged:
            if not (staged.is_empty() or (keep / RECORD).exists()):
                raise MoeFuseError(f"{keep} is not empty; give --keep a new folder")
            try:
                _run(staged.path)
            except CheckError:
                staged.publish()  # the evidence
                raise
            staged.publish()
    say()
    say("Next, your own model: moe-fuse model.onnx")


def _run(folder: Path) -> None:
    from moe_fuse.models import demo as model

    original, fused = folder / "demo.onnx", folder / "demo.fused.onnx"
    size = model.Size()
    say(f"Building a model with random weights: {size}.")
    model.save(original, size)

    _announce(original.name)
    with terminal.progress() as progress:
        report = moe_fuse.fuse(original, fused, strict=True, progress=progress)
    summary.say_report(report)
    if report["output"] is None:
        raise CheckError("the demo model was not fused; please report this, with the lines above")

    _announce("diff", original.name, fused.name)
    with terminal.progress() as progress:
        difference = moe_fuse.diff(original, fused, progress=progress)
    say_diff(difference)
    if not difference["passed"]:
        raise CheckError("the fused demo model disagrees with its original; please report this, with the lines above")

    _announce("bench", original.name, fused.name, "--tokens", ",".join(map(str, _TOKENS)))
    with terminal.progress() as progress:
        timings = moe_fuse.bench(original, fused, tokens=_TOKENS, seconds=_SECONDS, progress=progress)
    say_bench(timings)


def _announce(*arguments: str) -> None:
    say()
    say(f"$ {command_line(*arguments)}", "bold cyan")
