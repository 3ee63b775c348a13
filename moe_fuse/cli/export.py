"""`moe-fuse export`: a Hugging Face checkpoint to a fused ONNX folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moe_fuse.choices import DEFAULT_SOC
from moe_fuse.cli import options, summary, terminal
from moe_fuse.cli.options import NOTHING_FUSED
from moe_fuse.cli.terminal import command_line, say, say_table
from moe_fuse.errors import MoeFuseError
from moe_fuse.models.export.options import MODEL, UNFUSED, ExportDType, StaticShape

if TYPE_CHECKING:
    from moe_fuse.models.export.pipeline import Export

_STATIC = "Static shapes, as NPUs prefer"


def export(
    checkpoint: Annotated[
        str, typer.Argument(metavar="NAME_OR_DIR", help="A name on the Hugging Face Hub, or a checkpoint's folder.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[ExportDType, typer.Option(help="The type of the whole graph.")] = "fp32",
    weights: options.Weights = "auto",
    compute: options.OpenArithmetic = None,
    dense: options.OpenDense = None,
    calibrate: options.Calibrate = None,
    for_: options.For = None,
    ort_fusions: Annotated[
        bool,
        typer.Option("--ort-fusions", help="Use onnxruntime's own attention operators: batches of 1, and no Ascend."),
    ] = False,
    keep_unfused: Annotated[
        bool, typer.Option("--keep-unfused", help=f"Keep the export as it was before fusing, in DIR/{UNFUSED}.")
    ] = False,
    context: Annotated[
        int | None, typer.Option(min=2, help="Fix all shapes, with a KV cache this long.", rich_help_panel=_STATIC)
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences per call.", rich_help_panel=_STATIC)] = 1,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens per sequence and call.", rich_help_panel=_STATIC)] = 1,
) -> None:
    """Export a Hugging Face checkpoint with a KV cache, fuse it, and check it against PyTorch.

    Batch and length stay dynamic unless --context is given. Needs the `export` extra.

    Example:

        moe-fuse export ibm-granite/granite-3.1-1b-a400m-instruct -o granite --for cpu
        moe-fuse export ./checkpoint -o npu --dtype fp16 --context 1024
    """
    static = _static_shape(context, batch, tokens)
    with terminal.progress(logged=True) as progress:
        progress("Importing PyTorch", 0, 0)
        try:
            from moe_fuse.models.export import pipeline
        except ImportError as error:
            raise MoeFuseError(
                f"exporting needs the export extra ({error}); in moe-fuse's source folder, run: pip install '.[export]'"
            ) from error
        result = pipeline.export(
            checkpoint,
            output,
            dtype=dtype,
            static=static,
            ort_fusions=ort_fusions,
            weights=weights,
            compute=compute,
            dense=dense,
            calibrate=calibrate,
            for_=for_,
            keep_unfused=keep_unfused,
            progress=progress,
        )
    summary.say_report(result.report)
    if result.report["output"] is None:
        cause = "every block was declined for the reason above" if result.report["blocks"] else "no MoE block was found"
        say(f"Nothing was fused: {cause}. The unfused export is in {output / UNFUSED}.")
        raise typer.Exit(NOTHING_FUSED)
    _say_check(result)
    _say_next_steps(output, for_ascend=not (ort_fusions or for_))


def _static_shape(context: int | None, batch: int, tokens: int) -> StaticShape | None:
    if context is not None:
        return StaticShape(context, batch, tokens)
    if (batch, tokens) != (1, 1):
        raise MoeFuseError("--batch and --tokens fix the shapes of a static export; add --context, or drop them")
    return None


def _say_check(result: "Export") -> None:
    say()
    checked = "exact" if result.lossy_errors else "fused"
    columns = {f"{checked}, {result.token} token": result.errors}
    if result.layer_errors:
        columns["worst layer"] = result.layer_errors
    if result.lossy_errors:
        columns["lossy, median token"] = result.lossy_errors
    rows = ([probe, *(f"{errors[probe]:.1e}" for errors in columns.values())] for probe in result.errors)
    say_table(["error of the logits on", *columns], rows)
    say()
    say(f"The {checked} model agrees with PyTorch to within {result.tolerance:g}.", "bold green")


def _say_next_steps(folder: Path, for_ascend: bool) -> None:
    say(f"Wrote {folder}")
    say()
    say("Next, generate text:")
    say(f"    {command_line('generate', folder, 'Why is the sky blue?')}", "cyan")
    if for_ascend:
        say("or take it to an Ascend NPU:")
        say(f"    {command_line('ascend', folder / MODEL, '-o', 'ascend', '--soc', DEFAULT_SOC)}", "cyan")
