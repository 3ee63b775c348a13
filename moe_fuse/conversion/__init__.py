"""`moe-fuse convert`: rewrites a fused model without its original. See docs/commands.md."""

import shutil
from os import PathLike
from pathlib import Path

from moe_fuse import report
from moe_fuse.calibration.samples import SELF, read_samples
from moe_fuse.choices import (
    Compute,
    DenseChoice,
    Machine,
    Target,
    WeightChoice,
    require_bfloat16_support,
    require_choice,
)
from moe_fuse.conversion.plan import Data, Plan, settle
from moe_fuse.conversion.rewriting import rewrite
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile, ModelWriter, open_model, staged_folder
from moe_fuse.files.formats import as_path
from moe_fuse.files.staging import is_among
from moe_fuse.for_cpu import is_in_place, rewrite_for_cpu, write_chained
from moe_fuse.generating.genai import write_genai_config
from moe_fuse.generating.interface import CHAINED, MANIFEST
from moe_fuse.graph.facts import opset_of
from moe_fuse.report import Progress, Report, Size, silent

_WEIGHTS_OF = {"contrib": ("auto", "int8", "int4"), "plain": ("auto",)}


def convert(
    fused: str | PathLike[str],
    output: str | PathLike[str],
    *,
    to: Target = "fused",
    weights: WeightChoice = "auto",
    compute: Compute | None = None,
    dense: DenseChoice | None = None,
    calibrate: Data | None = None,
    for_: Machine | None = None,
    portable: bool = False,
    strict: bool = False,
    progress: Progress = silent,
) -> Report:
    """Writes the model in another storage or with other operators, and returns the report of its blocks.

    A folder that `export` wrote becomes a folder, unless `output` ends in `.onnx`. A block that cannot be converted is
    declined and stays fused. Nothing is written if none was converted, or if `strict` is set and one was declined.
    `compute`, `dense` and `calibrate` default to "fp32", "keep" and "none", or to what `for_` chooses.
    """
    choices = _checked(to, settle(weights, compute, dense, portable, calibrate, for_))
    source, output = open_model(fused), as_path(output)
    require_bfloat16_support(opset_of(source.proto), weights, choices.compute, choices.dense)
    result = report.new_report(source)

    def write(path: Path) -> bool:
        with ModelWriter(path, source) as writer:
            if not result["already_fused"]:
                return False
            # A file's faults show before any long work, and the model writes faster once it is rewritten.
            samples = read_samples(source, choices.calibrate) if isinstance(choices.calibrate, Path) else []
            if choices.for_cpu:
                result["for_cpu"] = [f"For the CPU: {choices}.", *rewrite_for_cpu(source, choices.rounds, progress)]
            if choices.calibrate == SELF:
                samples = read_samples(source, SELF, progress)
            if not rewrite(source, writer, to, choices, samples, strict, result, progress):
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
            write_genai_config(staged.path, source.proto)
            if to == "fused" and (choices.for_cpu or is_in_place(source.proto)):
                write_chained(staged.path / model)
            staged.publish(last=[str(model), MANIFEST])
            result["output"] = str(output / model)
    return result


def after_fusing(fused: Report, converted: Report) -> Report:
    """One report for both steps. A block that fusing declined is not in the second."""
    blocks = [*converted["blocks"], *(block for block in fused["blocks"] if block["status"] == "declined")]
    fused = fused.copy()
    fused.pop("notes", None)  # they describe a model that was not kept
    return {**fused, **converted, "blocks": blocks, "before": fused["before"], "already_fused": fused["already_fused"]}


def _checked(to: Target, plan: Plan) -> Plan:
    require_choice("to", to, Target)
    if to != "fused" and (
        plan.portable or plan.compute != "fp32" or plan.dense != "keep" or plan.calibrate or plan.for_cpu
    ):
        options = "--portable, --compute, --dense, --calibrate and --for"
        raise MoeFuseError(f"{options} are for our own operators; drop them, or drop --to {to}")
    if to != "fused" and plan.weights not in _WEIGHTS_OF[to]:
        choices = " or ".join(_WEIGHTS_OF[to])
        raise MoeFuseError(f"--to {to} cannot store {plan.weights} weights; use --weights {choices}")
    return plan


def _companions(folder: Path, source: ModelFile) -> list[Path]:
    """The tokenizer, the configuration and the like: all of an export's own files but its model."""
    files = (file for file in sorted(folder.iterdir()) if file.is_file() and not file.name.startswith("."))
    return [
        file for file in files if file.suffix not in (".onnx", ".data", CHAINED) and not is_among(file, source.files)
    ]
