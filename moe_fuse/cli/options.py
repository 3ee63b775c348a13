"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file, or a folder that holds one.")]
Original = Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The model as it was exported.")]
Fused = Annotated[Path, typer.Argument(metavar="FUSED", help="The file that moe-fuse made from it.")]
Tolerance = Annotated[
    float | None,
    typer.Option(help="The relative L2 error allowed for each token.", show_default="1e-4, or 1e-2 in 16 bits"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

CHECK_FAILED = 1
NOTHING_FUSED = 3
