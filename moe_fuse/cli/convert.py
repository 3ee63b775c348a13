"""`moe-fuse convert`: a fused model in another storage, or with other operators."""

from pathlib import Path
from typing import Annotated

import typer

import moe_fuse
from moe_fuse.choices import Target
from moe_fuse.cli import options, summary, terminal
from moe_fuse.cli.terminal import command_line, say

_OUTCOMES = {
    "contrib": "The blocks were checked on onnxruntime's CPU provider. Nothing has been run on a GPU.",
    "plain": "It holds no function and needs no kernel library.",
}


def convert(
    fused: Annotated[Path, typer.Argument(metavar="FUSED", help="A fused model, or a folder that export wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new model; a folder for an export.")],
    to: Annotated[
        Target, typer.Option(help="Our operators, onnxruntime's MoE or QMoE, or standard operators alone.")
    ] = "fused",
    report: options.ReportFile = None,
    strict: options.Strict = False,
    weights: options.Weights = "auto",
    compute: options.OpenArithmetic = None,
    dense: options.OpenDense = None,
    calibrate: options.Calibrate = None,
    for_: options.For = None,
    portable: options.Portable = False,
) -> None:
    """Change a fused model's storage, or write it for another runtime.

    It needs no original. Each block is checked, and stays as it was if it cannot be converted.

    Example:

        moe-fuse convert model.fused.onnx -o small.onnx --weights int8
        moe-fuse convert granite -o granite-4bit --for cpu --weights int4
        moe-fuse convert model.fused.onnx -o plain.onnx --to plain
    """
    with terminal.progress(logged=bool(calibrate or for_)) as progress:
        summary.check_report_file(report, fused, output)
        result = moe_fuse.convert(
            fused,
            output,
            to=to,
            weights=weights,
            compute=compute,
            dense=dense,
            calibrate=calibrate,
            for_=for_,
            portable=portable,
            strict=strict,
            progress=progress,
        )
    summary.save_report(report, result)
    summary.say_report(result, "Converted")
    if result["output"] is None:
        summary.fail_if_strict(result, strict, "converted")
        if result["blocks"]:
            say("Nothing was converted: every block was declined for the reason above. No model was written.")
        else:
            say(f"{fused} holds no fused block; no model was written. Fuse it first: {command_line(fused)}")
        raise typer.Exit(options.NOTHING_FUSED)
    summary.say_written(Path(result["output"]))
    if to in _OUTCOMES:
        say(_OUTCOMES[to])
