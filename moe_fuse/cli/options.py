"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from moe_fuse.choices import Compute, DenseChoice, Machine, Ties, WeightChoice

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file, or a folder that holds one.")]
Original = Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The model as it was exported.")]
Fused = Annotated[Path, typer.Argument(metavar="FUSED", help="The file that moe-fuse made from it.")]
Tolerance = Annotated[
    float | None,
    typer.Option(help="The relative L2 error allowed for each token.", show_default="1e-4, or 1e-2 in 16 bits"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ReportFile = Annotated[Path | None, typer.Option(help="Also write each block's outcome to this JSON file.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail, and write no model, if a block is declined.")]
Weights = Annotated[WeightChoice, typer.Option(help="How the experts' weights are stored; auto is lossless.")]
_ARITHMETIC = "The experts' arithmetic; bf16 and int8 are lossy."
_DENSE = "How the large matrices outside the experts are stored; auto is lossless."
Arithmetic = Annotated[Compute, typer.Option(help=_ARITHMETIC)]
Dense = Annotated[DenseChoice, typer.Option(help=_DENSE)]
# For the commands that have --for.
OpenArithmetic = Annotated[Compute | None, typer.Option(help=_ARITHMETIC, show_default="fp32, or as --for chooses")]
OpenDense = Annotated[DenseChoice | None, typer.Option(help=_DENSE, show_default="keep, or as --for chooses")]
For = Annotated[
    Machine | None,
    typer.Option("--for", help="The fastest graph for generating there. Lossless, unless --weights is int8 or int4."),
]
Calibrate = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|self|none", help="Round the experts for this text or .npz, or for text that the model writes."
    ),
]
Portable = Annotated[
    bool, typer.Option("--portable", help="Keep plain weights, which run faster without the kernel library.")
]
TieRule = Annotated[Ties, typer.Option(help="With lower, an exact tie between experts may go to the lower id.")]
FreezeInputs = Annotated[
    bool, typer.Option("--freeze-inputs", help="Turn the initializers that are also inputs into constants.")
]

CHECK_FAILED = 1
NOTHING_FUSED = 3
