"""`moe-fuse inspect`: what a run would fuse."""

import moe_fuse
from moe_fuse.cli import summary, terminal
from moe_fuse.cli.options import AsJson, FreezeInputs, Model, TieRule
from moe_fuse.cli.terminal import command_line, say


def inspect(model: Model, as_json: AsJson = False, ties: TieRule = "keep", freeze_inputs: FreezeInputs = False) -> None:
    """List a model's MoE blocks, and why any would be declined.

    It reads the graph only: it runs no numeric check and writes nothing.

    Example:

        moe-fuse inspect model.onnx
    """
    with terminal.progress() as progress:
        report = moe_fuse.inspect(model, ties=ties, freeze_inputs=freeze_inputs, progress=progress)
    if as_json:
        terminal.say_json(report)
        return
    if report["already_fused"]:
        from moe_fuse.files import open_model
        from moe_fuse.report import recorded_blocks

        summary.say_blocks(recorded_blocks(open_model(model).proto))
        say(f"{model} is already fused.")
        if not summary.count_fused(report):
            return
    summary.say_blocks(report["blocks"])
    if fusable := summary.count_fused(report):
        consents = [*(["--ties", ties] if ties != "keep" else []), *(["--freeze-inputs"] if freeze_inputs else [])]
        say(f"{fusable} of {len(report['blocks'])} MoE blocks can be fused. Next: {command_line(model, *consents)}")
    elif report["blocks"]:
        say("No block can be fused.")
    else:
        say(f"No MoE block was found in {model}. docs/recognition.md lists the known forms.")
