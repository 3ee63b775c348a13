"""`moe-fuse MODEL`: the main job."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import moe_fuse
from moe_fuse.choices import DEFAULT_SOC
from moe_fuse.cli import options, summary, terminal
from moe_fuse.cli.options import NOTHING_FUSED, Model
from moe_fuse.cli.terminal import command_line, say

if TYPE_CHECKING:
    from moe_fuse.report import Report


def fuse(
    model: Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The fused model.", show_default="NAME.fused.onnx")
    ] = None,
    report: options.ReportFile = None,
    strict: options.Strict = False,
    weights: options.Weights = "auto",
    compute: options.Arithmetic = "fp32",
    dense: options.Dense = "keep",
    calibrate: options.Calibrate = None,
    portable: options.Portable = False,
    ties: options.TieRule = "keep",
    freeze_inputs: options.FreezeInputs = False,
) -> None:
    """Fuse the MoE blocks of a model. This is the default command.

    Each block is checked against onnxruntime CPU, and stays as it was if it disagrees. The input is never changed.

    Example:

        moe-fuse model.onnx
        moe-fuse model.onnx -o small.onnx --weights int8 --report report.json
    """
    with terminal.progress() as progress:
        summary.check_report_file(report, model, output)
        result = moe_fuse.fuse(
            model,
            output,
            weights=weights,
            compute=compute,
            dense=dense,
            calibrate=calibrate,
            portable=portable,
            strict=strict,
            ties=ties,
            freeze_inputs=freeze_inputs,
            progress=progress,
        )
    summary.save_report(report, result)
    summary.say_report(result)
    if result["output"] is None:
        _refuse(model, result, strict)
    else:
        _say_next_steps(model, Path(result["output"]))


def _refuse(model: Path, result: "Report", strict: bool) -> None:
    summary.fail_if_strict(result, strict, "fused")
    if result["already_fused"]:
        say(f"{model} is already fused; no model was written. `moe-fuse convert` changes its storage.")
    elif result["blocks"]:
        say("Nothing was fused: every block was declined for the reason above. No model was written.")
    else:
        say(f"No MoE block was found in {model}; no model was written. docs/recognition.md lists the known forms.")
    raise typer.Exit(NOTHING_FUSED)


def _say_next_steps(model: Path, output: Path) -> None:
    from moe_fuse.remarks import computes_in_bfloat16

    written = summary.say_written(output)
    say()
    if computes_in_bfloat16(written.proto):
        say(
            "It computes in bfloat16, as the original does, so onnxruntime's CPU provider cannot load it, with the "
            "kernels or without. The check, diff and bench run a float32 copy. For a CPU, fuse a float32 export."
        )
    else:
        say("It runs on a stock onnxruntime, and is fast with the kernels:")
        say("    import moe_fuse, onnxruntime", "cyan")
        say("    options = onnxruntime.SessionOptions()", "cyan")
        say("    options.register_custom_ops_library(str(moe_fuse.library_path()))", "cyan")
        say(f"    session = onnxruntime.InferenceSession({str(output)!r}, options)", "cyan")
    say()
    say("Next, compare it with the original, time it, or take it to an Ascend NPU:")
    say(f"    {command_line('diff', model, output)}", "cyan")
    say(f"    {command_line('bench', model, output)}", "cyan")
    say(f"    {command_line('ascend', output, '-o', 'ascend', '--soc', DEFAULT_SOC)}", "cyan")
