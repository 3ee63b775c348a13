"""`moe-fuse diff`: the numeric comparison."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import moe_fuse
from moe_fuse.choices import DEFAULT_SOC, Backend, ChipType
from moe_fuse.cli import terminal
from moe_fuse.cli.options import CHECK_FAILED, AsJson, Fused, Original, Tolerance
from moe_fuse.cli.terminal import say, say_table
from moe_fuse.compare.wording import by_interest, changed_routing, explanation, percentage, rounded_up, text_figures

if TYPE_CHECKING:
    from moe_fuse.compare.results import Diff

_BACKENDS = "What runs FUSED: the CPU kernels, the function bodies, the Ascend emulator, or an NPU (FUSED is an .om)."


def diff(
    original: Original,
    fused: Fused,
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz with one array per input.", show_default="made up")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(help="How many tokens to make up, or to read of --text.", show_default="enough for every expert"),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(help="Compare two language models on this text: perplexity, KL and routing.")
    ] = None,
    backend: Annotated[Backend, typer.Option(help=_BACKENDS)] = "cpu",
    tolerance: Tolerance = None,
    soc: Annotated[str, typer.Option(help="The chip that ascend-sim emulates.")] = DEFAULT_SOC,
    dtype: Annotated[ChipType | None, typer.Option(help="The 16-bit type that the chip computes in.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write the result as one self-contained page.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare a fused model with its original on onnxruntime CPU.

    Every output and every block is compared token by token. The exit status is 1 if any is past its tolerance.

    Example:

        moe-fuse diff model.onnx model.fused.onnx --html report.html
    """
    with terminal.progress() as progress:
        if html:
            from moe_fuse.files import check_destination, open_model

            models = [original] if backend == "om" else [original, fused]
            files = [path for model in models for path in open_model(model).files]
            check_destination(html, "--html", [*files, fused, *filter(None, [inputs, text])])
        result = moe_fuse.diff(
            original,
            fused,
            inputs=inputs,
            backend=backend,
            tolerance=tolerance,
            tokens=tokens,
            soc=soc,
            dtype=dtype,
            text=text,
            progress=progress,
        )
    if html:
        from moe_fuse.files import save_text

        save_text(html, moe_fuse.html_report(result))
    if as_json:
        terminal.say_json(result)
    else:
        say_diff(result)
        if html:
            say(f"Wrote {html}")
        if not result["passed"]:
            say(_advice(result, original, fused, backend))
    if not result["passed"]:
        raise typer.Exit(CHECK_FAILED)


def _advice(result: "Diff", original: Path, fused: Path, backend: Backend) -> str:
    if any(block["report"].get("lossy") for block in result["blocks"]):
        return "This model is lossy. Next, fuse with wider --weights or --compute, or accept the loss with --tolerance."
    if backend == "portable":
        return f"Next, fuse again, in case the file was made from another model: {terminal.command_line(original)}"
    if backend == "om":
        return "Next, compare the fused .onnx with --backend ascend-sim, which shows each block."
    command = terminal.command_line("diff", original, fused, "--backend", "portable")
    return f"Next, see whether the fault lies in the file or in the kernels: {command}"


def say_diff(result: "Diff") -> None:
    say(f"Original: {result['reference']}")
    say(f"Fused:    {result['backend']}")
    say(f"Inputs:   {result['tokens']} tokens, {result['inputs']}")
    if result["trials"]:
        ran = [trial for trial in result["trials"] if trial["tokens"]]
        total = sum(trial["tokens"] for trial in ran)
        say(f"          and {total} in {len(ran)} of {len(result['trials'])} hostile trials; --json lists them")
    say()
    listed, rest = by_interest(result["outputs"])
    say_table(
        ["output", "max abs", "max rel", "cosine", "top-1", "passes at", "tolerance", ""],
        (
            [
                output["name"],
                f"{output['max_abs_error']:.1e}",
                f"{output['max_rel_error']:.1e}",
                f"{output['cosine']:.6f}",
                percentage(output["top1_agreement"]),
                None if "problem" in output else rounded_up(output["error"]),
                f"{output['tolerance']:.1e}",
                _mark(output["passed"]),
            ]
            for output in listed
        ),
    )
    if rest:
        say(f"and {len(rest)} more outputs, none worse; --json lists all.")
    say()
    if measured := {at: block["measured"] for at, block in enumerate(result["blocks"]) if block["measured"]}:
        say_table(
            ["block", "error", "tolerance", "same routing", "near-tie flips", "experts reached", ""],
            (
                [
                    position,
                    f"{block['error']:.1e}",
                    f"{block['tolerance']:.1e}",
                    percentage(block["routing_agreement"]),
                    block["near_tie_flips"],
                    f"{sum(map(bool, block['tokens_per_expert']))}/{len(block['tokens_per_expert'])}",
                    _mark(block["passed"]),
                ]
                for position, block in measured.items()
            ),
        )
        say()
    if "text" in result:
        shares = ([position, changed_routing(result, position)] for position in range(len(result["blocks"])))
        say_table(["block", "changed routing on the text"], shares)
        say()
        for name, figure in text_figures(result["text"]).items():
            say(f"{name}: {figure}")
        say()
    if "kernel_counts" in result:
        from moe_fuse.ascend.backends import count_table

        say("Counted by the emulator, in its last run:")
        say_table(*count_table(result["kernel_counts"]))
        say()
    for note in result["notes"]:
        say(note, "yellow")
    verdict, style = ("PASS", "bold green") if result["passed"] else ("FAIL", "bold red")
    say(f"{verdict}: {' '.join(explanation(result))}", style)


def _mark(passed: bool) -> str:
    return "ok" if passed else terminal.FAIL
