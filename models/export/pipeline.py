"""Exports a checkpoint, fuses it, checks it against PyTorch and publishes the folder."""

import io
import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
from transformers import PreTrainedModel
from transformers.exporters.base import ExportedComponent, ExportedModel
from transformers.utils import logging as transformers_logging

from moe_fuse.calibration.samples import is_feed, read_windows
from moe_fuse.choices import Compute, DenseChoice, Machine, WeightChoice, require_choice
from moe_fuse.conversion import after_fusing, convert
from moe_fuse.conversion.plan import Data, Plan, settle
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import open_model, staged_folder
from moe_fuse.files.folders import RECORD
from moe_fuse.fusion import fuse_opened
from moe_fuse.generating.genai import write_genai_config
from moe_fuse.generating.interface import LOGITS
from moe_fuse.generating.text import Text
from moe_fuse.models.export.checkpoint import (
    EXPORT_IT_YOURSELF,
    context_of,
    copy_tokenizer,
    load_model,
    outline_model,
    root_cause,
)
from moe_fuse.models.export.options import MANIFEST, MODEL, UNFUSED, ExportDType, StaticShape
from moe_fuse.models.export.probes import Probe, Tapped, Token, record_probes
from moe_fuse.models.export.recipe import trace_outline
from moe_fuse.models.export.source import streamed_model
from moe_fuse.models.export.state import Untraceable
from moe_fuse.models.export.weights import attach_weights
from moe_fuse.report import Progress, Report, silent

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
_UNRELATED = 1.0  # logits this far off are no closer than zeros


@dataclass(frozen=True)
class Export:
    """The errors are the logits' against PyTorch, by probe. There are none when nothing was fused."""

    report: Report  # of the fusion
    errors: dict[str, float] = field(default_factory=dict)  # of the fused model, before any lossy step
    lossy_errors: dict[str, float] = field(default_factory=dict)  # of a lossy model's median token
    token: Token = "worst"  # whose `errors` were held to `tolerance`
    tolerance: float = 0.0
    layer_errors: dict[str, float] = field(default_factory=dict)  # as `errors`, of the worst layer's output


def export(
    checkpoint: str | Path,
    folder: str | Path,
    *,
    dtype: ExportDType = "fp32",
    static: StaticShape | None = None,
    ort_fusions: bool = False,
    weights: WeightChoice = "auto",
    compute: Compute | None = None,
    dense: DenseChoice | None = None,
    calibrate: Data | None = None,
    for_: Machine | None = None,
    keep_unfused: bool = False,
    progress: Progress = silent,
) -> Export:
    """Fills `folder`, which must be new or empty. A model that fails its check is not published.

    When a step after tracing fails or fuses nothing, the unfused export is left in `folder/unfused`, if it fits.
    """
    plan = settle(weights, compute, dense, False, calibrate, for_)
    _require_compatible(plan, dtype, static, ort_fusions)
    folder = Path(folder)
    with staged_folder(folder) as staged, _hushed():
        if not staged.is_empty():
            raise MoeFuseError(f"{folder} exists and is not an empty folder; remove it, or choose another with -o")
        companions, fused = staged.scratch / "companions", staged.scratch / "fused"
        exported, probes = _trace(str(checkpoint), companions, dtype, static, ort_fusions, plan, progress)

        def publish(with_fused: bool, with_unfused: bool) -> None:
            """The manifests go last: a folder that has one is whole."""
            if with_fused:
                fused.replace(staged.path)
            if with_unfused:
                progress("Saving the unfused export", 0, 0)
                exported.save_pretrained(shutil.copytree(companions, staged.path / UNFUSED))
            progress("Publishing", 0, 0)
            staged.publish(last=[f"{UNFUSED}/{MANIFEST}", MANIFEST])

        try:
            report, exact = _fuse_folder(exported.program, companions, fused, plan, progress)
            if report["output"] is None:
                publish(False, True)
                return Export(report)
            progress("Comparing with PyTorch", 0, 0)
            result = _check(exact, fused, report, probes, dtype)
        except MoeFuseError as error:
            if shutil.disk_usage(staged.path).free < _size_of(exported.program):
                raise
            publish(False, True)
            raise type(error)(f"{error}; the unfused export is in {folder / UNFUSED}") from error
        if exact != fused:
            shutil.rmtree(exact)
        publish(True, keep_unfused)
    report["output"] = str(folder / MODEL)
    return result


def _require_compatible(plan: Plan, dtype: ExportDType, static: StaticShape | None, ort_fusions: bool) -> None:
    require_choice("dtype", dtype, ExportDType)
    if static and ort_fusions:
        raise MoeFuseError("--ort-fusions is for onnxruntime's CPU provider and --context for NPUs; drop one of them")
    if plan.for_cpu and (static or ort_fusions or dtype != "fp32"):
        raise MoeFuseError("--for cpu makes its own attention, in float32; drop --context, --ort-fusions and --dtype")
    if plan.calibrate and (static or is_feed(plan.calibrate)):
        raise MoeFuseError("export calibrates on text, without --context; for an .npz file, export and then convert")


def _trace(
    name: str,
    companions: Path,
    dtype: ExportDType,
    static: StaticShape | None,
    ort_fusions: bool,
    plan: Plan,
    progress: Progress,
) -> tuple[ExportedModel, list[Probe]]:
    """Fills `companions` with all the files of an export but its model."""
    progress("Reading the configuration", 0, 0)
    outline = outline_model(name, dtype)

    def load() -> PreTrainedModel:
        progress("Opening the checkpoint", 0, 0)
        return load_model(name, dtype)

    # Faults in files that are at hand show before the tracing, and nothing is downloaded for a model that fails it.
    model = load() if any(Path(name).glob("*.safetensors")) else None
    copy_tokenizer(name, companions)
    if isinstance(plan.calibrate, Path):
        read_windows(Text(companions), plan.calibrate, context_of(outline.config))
    progress("Tracing", 0, 0)
    with _refusing(outline):
        exported = trace_outline(outline, static, single=ort_fusions)
    model = model or load()
    with _refusing(outline):
        attach_weights(exported, model, ort_fusions)
        probes = record_probes(model, static, ort_fusions, progress)
    # transformers writes its manifest only together with a program.
    nothing = ir.Model(ir.Graph([], [], nodes=[]), ir_version=exported.program.ir_version)
    components = {name: ExportedComponent(nothing, part.metadata) for name, part in exported.components.items()}
    ExportedModel(components, exported.export_format, exported.config, exported.generation_config).save_pretrained(
        companions
    )
    for file in companions.glob(f"{MODEL}*"):
        file.unlink()
    return exported, probes


@contextmanager
def _refusing(model: PreTrainedModel) -> Iterator[None]:
    kind = f"this {model.config.model_type} model"
    try:
        yield
    except Untraceable as error:
        raise MoeFuseError(f"{kind} cannot be traced: {error}; {EXPORT_IT_YOURSELF}") from error
    except Exception as error:  # a model's own code runs here, and may raise anything
        raise MoeFuseError(f"transformers cannot export {kind}: {root_cause(error)}; {EXPORT_IT_YOURSELF}") from error


def _size_of(program: ir.Model) -> int:
    return sum(
        value.const_value.nbytes for value in program.graph.initializers.values() if value.const_value is not None
    )


def _fuse_folder(
    program: ir.Model, companions: Path, fused: Path, plan: Plan, progress: Progress
) -> tuple[Report, Path]:
    """Also returns a folder that holds the model before anything was rounded."""
    is_exact = plan.weights in ("auto", "fp32") and plan.dense in ("keep", "auto") and plan.compute == "fp32"
    if is_exact and not plan.for_cpu:
        return _fuse_once(program, companions, fused, plan, progress), fused
    exact = fused.with_name("exact")
    report = _fuse_once(program, companions, exact, settle("auto", None, None), progress)
    if report["output"] is None:
        return report, exact
    converted = convert(
        exact,
        fused,
        weights=plan.weights,
        compute=plan.compute,
        dense=plan.dense,
        calibrate=plan.calibrate or "none",
        for_="cpu" if plan.for_cpu else None,
        progress=progress,
    )
    if converted["output"] is None:
        raise CheckError(f"no block could be stored so: {converted['blocks'][0].get('reason')}")
    (fused / RECORD).unlink()
    return after_fusing(report, converted), exact


def _fuse_once(program: ir.Model, companions: Path, fused: Path, plan: Plan, progress: Progress) -> Report:
    shutil.copytree(companions, fused)
    with TemporaryDirectory(dir=fused.parent) as scratch:
        source = streamed_model(program, Path(scratch))
        report = fuse_opened(source, source.expression, fused / MODEL, plan, progress)
    if report["output"] is not None:
        write_genai_config(fused, open_model(fused / MODEL).proto)
    # transformers' loader insists on this file, even beside a model that is small enough to hold its own weights.
    (fused / f"{MODEL}.data").touch()
    return report


def _check(exact: Path, fused: Path, report: Report, probes: list[Probe], dtype: ExportDType) -> Export:
    # Rounding to 16 bits reroutes a few tokens, so there the median token counts.
    token: Token = "worst" if dtype == "fp32" else "median"
    # A tolerance wide enough for lossy experts would hide a fault in tracing, so the graph is checked without them.
    lossy = any(block.get("lossy") for block in report["blocks"]) or ("dense" in report and report["dense"]["lossy"])
    names = list(probes[0].draws[0].expected)
    found = _compare(exact if lossy else fused, names, probes, token, _TOLERANCES[dtype])
    rounded = _compare(fused, [LOGITS], probes, "median", _UNRELATED) if lossy else {}
    errors, lossy_errors = ({probe: each[probe].pop(LOGITS) for probe in each} for each in (found, rounded))
    layer_errors = {probe: max(layers.values()) for probe, layers in found.items() if layers}
    return Export(report, errors, lossy_errors, token, _TOLERANCES[dtype], layer_errors)


def _compare(
    folder: Path, names: list[str], probes: list[Probe], token: Token, tolerance: float
) -> dict[str, dict[str, float]]:
    """The errors by probe and name. The first name that is too far off is blamed."""
    try:
        model = Tapped(folder, names)
        found = {probe.description: probe.errors(model, token, tolerance) for probe in probes}
    except Exception as failure:  # onnxruntime's errors have no base class of their own
        raise CheckError(f"onnxruntime cannot run the export: {root_cause(failure)}") from failure
    for description, errors in found.items():
        for name, error in errors.items():
            if error > tolerance:
                what = "the logits are" if name == LOGITS else f"{name} is"
                raise CheckError(f"on {description}, {what} {error:.1e} from PyTorch's (limit {tolerance:g})")
    return found


@contextmanager
def _hushed() -> Iterator[None]:
    """PyTorch and transformers print pages of notes for their own developers, some on standard output."""
    disabled, bars = logging.root.manager.disable, transformers_logging.is_progress_bar_enabled()
    logging.disable(logging.ERROR)
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        if bars:
            transformers_logging.enable_progress_bar()  # type: ignore[no-untyped-call]
