"""`moe-fuse convert`: rewrites a fused model without its original. See docs/commands.md."""

import shutil
from os import PathLike
from pathlib import Path

from moe_fuse import report
from moe_fuse.choices import Compute, Target, WeightChoice, require_bfloat16_support, require_choice
from moe_fuse.conversion.repacking import Choices
from moe_fuse.conversion.rewriting import rewrite
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile, ModelWriter, open_model, staged_folder
from moe_fuse.files.formats import as_path
from moe_fuse.files.staging import is_among
from moe_fuse.graph.facts import opset_of
from moe_fuse.models.export.options import MANIFEST
from moe_fuse.operators.storage import check_choices
from moe_fuse.report import Progress, Report, Size, silent

_WEIGHTS_OF = {"contrib": ("auto", "int8", "int4"), "plain": ("auto",)}


def convert(
    fused: str | PathLike[str],
    output: str | PathLike[str],
    *,
    to: Target = "fused",
    weights: WeightChoice = "auto",
    compute: Compute = "fp32",
    portable: bool = False,
    strict: bool = False,
    progress: Progress = silent,
) -> Report:
    """Writes the model in another storage or with other operators, and returns the report of its blocks.

    A folder that `export` wrote becomes a folder, unless `output` ends in `.onnx`. A block that cannot be converted is
    declined and stays fused. Nothing is written if none was converted, or if `strict` is set and one was declined.
    """
    choices = _checked(to, weights, compute, portable)
    source, output = open_model(fused), as_path(output)
    require_bfloat16_support(opset_of(source.proto), weights, compute)
    result = report.new_report(source)

    def write(path: Path) -> bool:
        with ModelWriter(path, source) as writer:
            if not (result["already_fused"] and rewrite(source, writer, to, choices, strict, result, progress)):
                return False
            progress("Writing", 0, 1)
            result["after"] = Size(nodes=report.count_nodes(source.proto), bytes=writer.publish(source.proto))
            progress("Writing", 1, 1)
            return True

    if output.suffix == ".onnx" or not (Path(fused) / MANIFEST).is_file():
        result["output"] = str(output) if write(output) else None
        return result
    companions, model = _companions(Path(fused), source), source.path.relative_to(fused)
    with staged_folder(output, [*source.files, *companions]) as staged:
        staged.check_free([str(model)])
        if write(staged.path / model):
            for file in companions:
                shutil.copyfile(file, staged.path / file.name)
            # transformers' loader insists on this name, whichever data file the model reads.
            (staged.path / f"{model}.data").touch()
            staged.publish(last=[str(model), MANIFEST])
            result["output"] = str(output / model)
    return result


def _checked(to: Target, weights: WeightChoice, compute: Compute, portable: bool) -> Choices:
    require_choice("to", to, Target)
    require_choice("weights", weights, WeightChoice)
    require_choice("compute", compute, Compute)
    check_choices(weights, compute, portable)
    if to != "fused" and (portable or compute != "fp32"):
        raise MoeFuseError(f"--portable and --compute are for our own operators; drop them, or drop --to {to}")
    if to != "fused" and weights not in _WEIGHTS_OF[to]:
        raise MoeFuseError(f"--to {to} cannot store {weights} weights; use --weights {' or '.join(_WEIGHTS_OF[to])}")
    return Choices(weights, compute, portable)


def _companions(folder: Path, source: ModelFile) -> list[Path]:
    """The tokenizer, the configuration and the like: all of an export's own files but its model."""
    files = (file for file in sorted(folder.iterdir()) if file.is_file() and not file.name.startswith("."))
    return [file for file in files if file.suffix not in (".onnx", ".data") and not is_among(file, source.files)]
