"""Exports a checkpoint, fuses it, checks it against PyTorch and publishes the folder."""

import gc
import io
import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

from transformers.utils import logging as transformers_logging

from moe_fuse.calibration.samples import is_feed, read_windows
from moe_fuse.choices import Compute, DenseChoice, Machine, WeightChoice, require_choice
from moe_fuse.conversion import after_fusing, convert
from moe_fuse.conversion.plan import Data, Plan, settle
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import StagedFolder, open_model, staged_folder
from moe_fuse.files.folders import RECORD
from moe_fuse.fusion import fuse
from moe_fuse.generating.genai import write_genai_config
from moe_fuse.generating.text import Text
from moe_fuse.models import generation
from moe_fuse.models.export.checkpoint import copy_tokenizer, load_model, root_cause
from moe_fuse.models.export.options import MANIFEST, MODEL, UNFUSED, ExportDType, StaticShape
from moe_fuse.models.export.probes import Probe, Token, record_probes
from moe_fuse.models.export.recipe import trace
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

    Tracing is the slow step, so when a later one fails or fuses nothing, its result is left in `folder/unfused`.
    """
    plan = settle(weights, compute, dense, False, calibrate, for_)
    _require_compatible(plan, dtype, static, ort_fusions)
    folder = Path(folder)
    with staged_folder(folder) as staged, _hushed():
        if not staged.is_empty():
            raise MoeFuseError(f"{folder} exists and is not an empty folder; remove it, or choose another with -o")
        unfused, fused = staged.scratch / UNFUSED, staged.scratch / "fused"
        probes = _export_unfused(str(checkpoint), unfused, dtype, static, ort_fusions, plan, progress)
        gc.collect()  # the traced program is held in reference cycles
        try:
            report, exact = _fuse_folder(unfused, fused, plan, progress)
            if report["output"] is None:
                _publish(staged, None, unfused)
                return Export(report)
            progress("Comparing with PyTorch", 0, 0)
            result = _check(exact, fused, report, probes, dtype)
        except MoeFuseError as error:
            _publish(staged, None, unfused)
            raise type(error)(f"{error}; the unfused export is in {folder / UNFUSED}") from error
        progress("Publishing", 0, 0)
        _publish(staged, fused, unfused if keep_unfused else None)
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


def _publish(staged: StagedFolder, fused: Path | None, unfused: Path | None) -> None:
    """The manifests go last: a folder that has one is whole."""
    if fused:
        fused.replace(staged.path)
    if unfused:
        unfused.replace(staged.path / UNFUSED)
    staged.publish(last=[f"{UNFUSED}/{MANIFEST}", MANIFEST])


def _export_unfused(
    name: str,
    folder: Path,
    dtype: ExportDType,
    static: StaticShape | None,
    ort_fusions: bool,
    plan: Plan,
    progress: Progress,
) -> list[Probe]:
    progress("Loading the checkpoint", 0, 0)
    model = load_model(name, dtype)
    copy_tokenizer(name, folder)
    if isinstance(plan.calibrate, Path):  # its faults should show before the tracing
        read_windows(Text(folder), plan.calibrate, getattr(model.config, "max_position_embeddings", None))
    try:
        progress("Running PyTorch", 0, 0)
        # The plain loop over experts shares no code with what is traced.
        model.set_experts_implementation("eager")
        probes = record_probes(model, static, single=ort_fusions)
        progress("Tracing (minutes for a large model)", 0, 0)
        # The loop would be frozen on the experts that the sample reaches; grouped_mm takes several times as long.
        model.set_experts_implementation("batched_mm")
        exported = trace(model, static, ort_fusions)
    except Exception as error:  # a model's own code runs here, and may raise anything
        raise MoeFuseError(
            f"transformers cannot export this {model.config.model_type} model: {root_cause(error)}; "
            "export it to ONNX another way, then run moe-fuse on the file"
        ) from error
    progress("Saving the export", 0, 0)
    exported.save_pretrained(folder)
    # onnxscript's optimiser keeps the last graph that it saw, and through it PyTorch's weights.
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
    for initializer in exported.program.graph.initializers.values():
        initializer.const_value = None
    return probes


def _fuse_folder(unfused: Path, fused: Path, plan: Plan, progress: Progress) -> tuple[Report, Path]:
    """Also returns a folder that holds the model before anything was rounded."""
    if not (plan.for_cpu or plan.calibrate):
        return _fuse_once(unfused, fused, plan, progress), unfused
    exact = fused.with_name("exact")
    report = _fuse_once(unfused, exact, settle("auto", None, None), progress)
    if report["output"] is None:
        return report, unfused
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


def _fuse_once(unfused: Path, fused: Path, plan: Plan, progress: Progress) -> Report:
    shutil.copytree(unfused, fused, ignore=shutil.ignore_patterns(f"{MODEL}*"))
    report = fuse(
        unfused / MODEL, fused / MODEL, weights=plan.weights, compute=plan.compute, dense=plan.dense, progress=progress
    )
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
    errors = _compare(exact if lossy else fused, probes, token, _TOLERANCES[dtype])
    lossy_errors = _compare(fused, probes, "median", _UNRELATED) if lossy else {}
    return Export(report, errors, lossy_errors, token, _TOLERANCES[dtype])


def _compare(folder: Path, probes: list[Probe], token: Token, tolerance: float) -> dict[str, float]:
    try:
        model = generation.load(folder)
        errors = {probe.description: probe.error(model, token) for probe in probes}
    except Exception as failure:  # onnxruntime's errors have no base class of their own
        raise CheckError(f"onnxruntime cannot run the export: {root_cause(failure)}") from failure
    for description, error in errors.items():
        if error > tolerance:
            raise CheckError(f"on {description}, the logits are {error:.1e} from PyTorch's (limit {tolerance:g})")
    return errors


@contextmanager
def _hushed() -> Iterator[None]:
    """PyTorch and transformers print pages of notes for their own developers, some on standard output."""
    disabled, bars = logging.root.manager.disable, transformers_logging.is_progress_bar_enabled()
    logging.disable(logging.ERROR)
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
        if bars:
            transformers_logging.enable_progress_bar()  # type: ignore[no-untyped-call]
