"""Builds ATC's command line, and runs the script that builds the operators and calls ATC."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from moe_fuse.ascend.toolchain.folder import MODEL, SCRIPT
from moe_fuse.ascend.toolchain.shapes import Shapes
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.report import Progress

_ONNX = 5  # in ATC's numbering of frameworks
_OURS = {
    "model": "name the model before the options",
    "framework": "leave it out",
    "output": "use -o",
    "soc_version": "use --soc",
    "input_shape": "use --input-shape",
    "dynamic_dims": "use --dynamic-dims",
}


def atc_flags(soc: str, shapes: Shapes, passed: Sequence[str]) -> list[str]:
    """The paths are relative to the output folder: ATC allows few characters in them."""
    given = {flag.lstrip("-").partition("=")[0] for flag in passed if flag.startswith("-")}
    for name in sorted(given & _OURS.keys()):
        raise MoeFuseError(f"moe-fuse sets ATC's --{name} itself; {_OURS[name]}")
    flags = [f"--framework={_ONNX}", f"--model={MODEL}", "--output=model", f"--soc_version={soc}", *shapes.atc_flags()]
    if "input_format" not in given:
        flags.append("--input_format=ND")
    # ATC's default would run every node, the router too, in float16. It refuses two precision flags.
    if given.isdisjoint(("precision_mode", "precision_mode_v2")):
        flags.append("--precision_mode_v2=origin")
    return [*flags, *passed]


def shared_flags(flags: Sequence[str]) -> list[str]:
    """Those that bear on a result and name nothing in the model, for the self-test's tiny models."""
    kept, pairs = ("framework", "soc_version", "input_format", "precision_mode"), zip(["", *flags], flags, strict=False)
    return [
        flag
        for before, flag in pairs
        if (flag if flag.startswith("-") or "=" in before else before).lstrip("-").startswith(kept)
    ]


def finish(folder: Path, progress: Progress, say: Callable[[str], object]) -> Path:
    """Returns the first stage's .om. `say` gets what the self-test prints.

    The script prints each stage as it begins, and at last the .om's path or one line of error.
    """
    command = ["bash", str(folder.absolute() / SCRIPT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as script:
        last = ""
        for line in script.stdout or ():
            if line.startswith("== "):
                progress(line.removeprefix("== ").strip(), 0, 0)
                continue
            if last:
                say(last)
            last = line.rstrip("\n")
    if script.returncode:
        error = MoeFuseError if script.returncode == MoeFuseError.exit_status else CheckError
        raise error(last or f"{SCRIPT} was stopped; run it again")
    made = Path(last)
    return folder / made.name if made.parent.samefile(folder) else folder / made.parent.name / made.name
