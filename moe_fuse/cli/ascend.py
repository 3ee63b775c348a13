"""`moe-fuse ascend`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moe_fuse.ascend.choices import ChipWeights, Kernels
from moe_fuse.choices import ChipType
from moe_fuse.cli import terminal
from moe_fuse.cli.options import Model

if TYPE_CHECKING:
    from moe_fuse.ascend.conversion import Conversion
    from moe_fuse.ascend.toolchain.preflight import Problem


def ascend(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to fill.")],
    soc: Annotated[str, typer.Option(help="The chip: `Ascend` plus the name that `npu-smi info` prints.")],
    atc_flags: Annotated[list[str] | None, typer.Argument(metavar="[-- ATC_FLAGS]", help="Passed to ATC.")] = None,
    emit_only: Annotated[bool, typer.Option("--emit-only", help="Leave building and ATC to DIR/convert.sh.")] = False,
    dtype: Annotated[
        ChipType | None,
        typer.Option(help="Convert a float32 model's weights and products. Routing stays in float32."),
    ] = None,
    kernels: Annotated[Kernels, typer.Option(help="Our Ascend C kernels, or CANN's built-in MoE operators.")] = "own",
    weights: Annotated[
        ChipWeights | None, typer.Option(help="Quantise the experts. Those that are already keep their rounding.")
    ] = None,
    input_shape: Annotated[
        str | None, typer.Option(help="As for ATC: `ids:1,128`, a range `ids:1,1~512`, or -1 for any size.")
    ] = None,
    dynamic_dims: Annotated[
        str | None, typer.Option(help="As for ATC: the sizes to compile for each -1, such as `1;128;512`.")
    ] = None,
    allow_op: Annotated[
        list[str] | None, typer.Option(metavar="TYPE", help="An operator that you know your CANN reads. Repeatable.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=1, help="For an exported folder: the positions of its cache.", show_default="2048")
    ] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Cut the model by layers into DIR/stage0 and so on.")
    ] = None,
    fused_layers: Annotated[
        bool, typer.Option(help="Give attention, RMS norms and rotary embeddings to CANN's fused operators.")
    ] = True,
    check: Annotated[bool, typer.Option(help="Run the lowered model beside the fused one, on the CPU.")] = True,
) -> None:
    """Converts an original or fused model to an .om for an Ascend Atlas A2, with our kernels for its MoE blocks.

    Writes DIR/model.atc.onnx, the operators in DIR/ops and DIR/convert.sh. That script builds the operators and runs
    ATC, here or on any host with CANN. If there is an NPU, it then checks the result with DIR/selftest.py.

    Example:

        moe-fuse ascend model.onnx -o out --soc Ascend910B3 --dtype fp16 --input-shape input_ids:1,128
        moe-fuse ascend model.onnx -o out --soc Ascend910B3 --emit-only -- --log=info
    """
    from moe_fuse.ascend import conversion
    from moe_fuse.ascend.toolchain import driver, folder, preflight

    try:
        with terminal.progress() as progress:
            result = conversion.emit(
                model,
                output,
                soc=soc,
                dtype=dtype,
                input_shape=input_shape,
                dynamic_dims=dynamic_dims,
                atc_flags=atc_flags or (),
                allowed_operators=allow_op or (),
                checked=check,
                kernels=kernels,
                context=context,
                devices=devices,
                weights=weights,
                fused_layers=fused_layers,
                progress=progress,
            )
    except preflight.PreflightError as error:
        _say_problems(error.problems)
        raise
    _say_conversion(result)
    models = [f"{stage.folder}/{folder.MODEL}" for stage in result.stages]
    written = ", ".join(str(output / name) for name in (*models, folder.OPERATORS, folder.SCRIPT))
    terminal.say(f"Wrote {written} and {output / folder.SELFTEST}.")
    if result.faster:
        chosen = {"--soc": soc, "--dtype": dtype, "--weights": weights, "--context": context, "--devices": devices}
        if "unbounded shapes" not in result.faster:
            chosen |= {"--input-shape": input_shape, "--dynamic-dims": dynamic_dims}
        words = [word for option, value in chosen.items() if value for word in (option, value)]
        words += [word for options in result.faster.values() for word in options]
        words += [word for kind in allow_op or () for word in ("--allow-op", kind)]
        words += ["--kernels", kernels] * (kernels != "own") + ["--no-fused-layers"] * (not fused_layers)
        words += ["--emit-only"] * emit_only + ["--no-check"] * (not check) + (["--", *atc_flags] if atc_flags else [])
        cost = "the slowest thing to ask of ATC" if len(result.faster) > 1 else "slow on an NPU"
        terminal.say(f"Using {' with '.join(result.faster)} is {cost}. For speed, and with your own sizes:", "yellow")
        terminal.say(f"  {terminal.command_line('ascend', model, '-o', output, *words)}")
    if emit_only:
        terminal.say(f"Next: copy {output} to a host with CANN, and run `bash {folder.SCRIPT}` in it.")
        return
    with terminal.progress() as progress:
        offline_model = driver.finish(output, progress, terminal.say)
    others = " and one for each further stage" if models[1:] else ""
    terminal.say(f"Wrote {offline_model}{others}.", "green")
    if result.decoding:
        terminal.say(f"Next, on the NPU: {terminal.command_line('generate', output, '--backend', 'om')}")
    elif not weights:  # diff would hold the quantised experts to the original's tolerance
        options = ["--backend", "om", *(["--dtype", dtype] if dtype else [])]
        terminal.say(
            f"To compare on your own --inputs: {terminal.command_line('diff', model, offline_model, *options)}"
        )


def _say_problems(problems: Sequence["Problem"]) -> None:
    """One row for each kind, since a model repeats a fault in every layer. A single kind is left to the error line."""
    counts = Counter(problem.reason for problem in problems)
    if len(counts) > 1:
        first = {problem.reason: problem for problem in reversed(problems)}
        rows = [(reason, count, first[reason].culprit, first[reason].advice) for reason, count in counts.items()]
        terminal.say_table(["problem", "count", "first at", "what to do"], rows)


def _say_conversion(result: "Conversion") -> None:
    declined = [block for block in result.blocks if block["status"] == "declined"]
    terminal.say(f"MoE blocks on the Ascend kernels: {len(result.blocks) - len(declined)} of {len(result.blocks)}.")
    for block in declined:
        terminal.say(f"Left as it was, at node {block['node']!r}: {block['reason']}", "yellow")
    for note in result.notes:
        terminal.say(note, "yellow" if note.startswith("Warning") else "")
    terminal.say(f"The preflight passed, for {result.soc} and {result.shapes.kind} shapes.")
    if result.decoding:
        terminal.say(
            f"It generates with a 16-bit cache of {result.decoding.context} positions, which stays on the device."
        )
    if not (found := result.agreement):
        terminal.say("The lowered model's outputs were not checked.", "yellow")
    elif found["exact"]:
        terminal.say(f"On onnxruntime CPU the outputs equal the fused model's: worst token {found['worst_error']:.1e}.")
    else:
        terminal.say(
            f"Error in 16 bits, on onnxruntime CPU with made-up inputs: median token {found['median_error']:.1e}, "
            f"worst {found['worst_error']:.1e}; {found['rerouted']:.1%} of routing decisions changed."
        )
