"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file, or a folder that holds one.")]
Original = Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The model as it was exported.")]
Fused = Annotated[Path, typer.Argument(metavar="FUSED", help="The file that moe-fuse made from it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

CHECK_FAILED = 1
NOTHING_FUSED = 3
