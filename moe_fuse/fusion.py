"""The main job: find, read, rewrite, check and write."""

from collections.abc import Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeVar

import onnx

from moe_fuse import remarks, report
from moe_fuse.calibration.samples import SELF, read_samples, require_language_model
from moe_fuse.checking import block as checking
from moe_fuse.checking.subject import Verdict, Veto
from moe_fuse.choices import Consent, DenseChoice, Ties, require_bfloat16_support, require_choice
from moe_fuse.conversion import after_fusing
from moe_fuse.conversion.plan import Data, Plan, settle
from moe_fuse.conversion.rewriting import rewrite
from moe_fuse.dense import pack_dense
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile, ModelWriter, copy_model, open_model
from moe_fuse.graph import surgeon
from moe_fuse.graph.edit import remove_where
from moe_fuse.graph.facts import opset_of
from moe_fuse.graph.names import free_prefixes
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, Compute, WeightChoice
from moe_fuse.operators.storage import check_choices
from moe_fuse.passes.description import Block
from moe_fuse.passes.graph import Graph
from moe_fuse.passes.read import Refusal, read_blocks
from moe_fuse.passes.rewrite import Precision, Replacement
from moe_fuse.passes.splice import splice
from moe_fuse.passes.tracing.statics import Statics, TensorReader
from moe_fuse.report import BlockReport, Progress, Report, Size, silent

if TYPE_CHECKING:
    from onnx_graphsurgeon import Graph as SurgeonGraph

StrPath = str | PathLike[str]
InMemory = TypeVar("InMemory", bound="onnx.ModelProto | SurgeonGraph")
_IR_WITH_OVERRIDABLE_INITIALIZERS = 4


def inspect(model: StrPath, *, ties: Ties = "keep", freeze_inputs: bool = False, progress: Progress = silent) -> Report:
    """Lists the blocks with the outcome that `fuse` would aim for. Runs no numeric check and writes nothing."""
    consent = _consent(ties, freeze_inputs)
    source = open_model(model)
    result = _begin(source, consent)
    found = _read_blocks(Statics(Graph(source.proto), source.array), consent, "Reading blocks", progress)
    result["blocks"] = [_block_report(block) for block in found]
    return result


def fuse(
    model: StrPath,
    output: StrPath | None = None,
    *,
    weights: WeightChoice = "auto",
    compute: Compute = "fp32",
    dense: DenseChoice = "keep",
    calibrate: Data | None = None,
    portable: bool = False,
    strict: bool = False,
    ties: Ties = "keep",
    freeze_inputs: bool = False,
    progress: Progress = silent,
) -> Report:
    """Writes the fused model to `output`, by default `<stem>.fused.onnx` beside `model`, and returns the report.

    Nothing is written if no block was fused, or if `strict` is set and one was declined. The input is never changed.
    """
    precision, consent = _precision(weights, compute, dense, portable), _consent(ties, freeze_inputs)
    source, plan = open_model(model), settle(weights, compute, dense, portable, calibrate)
    output = source.path.with_suffix(".fused.onnx") if output is None else output
    if plan.calibrate:
        return _fuse_calibrated(source, output, plan, consent, strict, progress)
    return _fuse_to_file(source, output, precision, dense, consent, strict, progress)


def fuse_opened(source: ModelFile, read: TensorReader, output: StrPath, plan: Plan, progress: Progress) -> Report:
    """As `fuse` without calibration, for a model whose tensors the pass gets from `read`. Edits `source.proto`."""
    precision, consent = _precision(plan.weights, plan.compute, plan.dense, plan.portable), _consent("keep", False)
    return _fuse_to_file(source, output, precision, plan.dense, consent, False, progress, read)


def _fuse_to_file(
    source: ModelFile,
    output: StrPath,
    precision: Precision,
    dense: DenseChoice,
    consent: Consent,
    strict: bool,
    progress: Progress,
    read: TensorReader | None = None,
) -> Report:
    with ModelWriter(output, source) as writer:
        result = _begin(source, consent)
        if _rewrite(source, writer, precision, dense, consent, strict, result, progress, read):
            progress("Writing", 0, 1)
            result["after"] = Size(nodes=report.count_nodes(source.proto), bytes=writer.publish(source.proto))
            result["output"] = str(writer.path)
            progress("Writing", 1, 1)
    return result


def _fuse_calibrated(
    source: ModelFile, output: StrPath, plan: Plan, consent: Consent, strict: bool, progress: Progress
) -> Report:
    """Calibration runs on the exact fused model, which is much the faster, and then converts it."""
    with ModelWriter(output, source) as writer:
        folder = writer.path.parent  # the output is known to be writable, and none of the input's files
    result = _begin(source, consent)
    samples = read_samples(source, plan.calibrate) if isinstance(plan.calibrate, Path) else []
    if not samples:
        require_language_model(source, source.path.parent)
    with TemporaryDirectory(prefix=".moe-fuse-", dir=folder if folder.is_dir() else None) as scratch:
        with ModelWriter(Path(scratch, "exact.onnx"), source) as writer:
            if not _rewrite(source, writer, Precision(), "keep", consent, strict, result, progress):
                return result
            writer.publish(source.proto)
        exact = open_model(writer.path)
        samples, converted = (
            samples or read_samples(exact, SELF, progress, source.path.parent),
            report.new_report(exact),
        )
        with ModelWriter(output, exact) as writer:
            if rewrite(exact, writer, "fused", plan, samples, strict, converted, progress):
                converted["after"] = Size(nodes=report.count_nodes(exact.proto), bytes=writer.publish(exact.proto))
                converted["output"] = str(writer.path)
    return after_fusing(result, converted)


def fuse_model(
    model: InMemory,
    *,
    weights: WeightChoice = "auto",
    compute: Compute = "fp32",
    dense: DenseChoice = "keep",
    portable: bool = False,
    strict: bool = False,
    ties: Ties = "keep",
    freeze_inputs: bool = False,
    progress: Progress = silent,
) -> tuple[InMemory, Report]:
    """Fuses a copy of a `ModelProto` or an onnx-graphsurgeon `Graph`, and returns it, of that type, with the report.

    Where `fuse` would write nothing, the copy is unchanged and the report has no `after`.
    """
    precision, consent = _precision(weights, compute, dense, portable), _consent(ties, freeze_inputs)
    proto = surgeon.to_proto(model)
    source = copy_model(proto)
    # The check maps the new weights from a file, which keeps onnxruntime from copying them.
    with TemporaryDirectory(prefix="moe-fuse-") as scratch, ModelWriter(Path(scratch, "model"), source) as writer:
        result = _begin(source, consent)
        if _rewrite(source, writer, precision, dense, consent, strict, result, progress):
            writer.embed(source.proto)
            result["after"] = Size(nodes=report.count_nodes(source.proto), bytes=source.size)
        else:
            source.proto.CopyFrom(proto)
    return surgeon.like(model, source.proto), result


def _precision(weights: WeightChoice, compute: Compute, dense: DenseChoice, portable: bool) -> Precision:
    check_choices(weights, compute, portable, dense)
    return Precision(weights, compute, portable)


def _consent(ties: Ties, freeze_inputs: bool) -> Consent:
    require_choice("ties", ties, Ties)
    if freeze_inputs not in (True, False):
        raise MoeFuseError(f"freeze_inputs cannot be {freeze_inputs!r}; give True or False")
    return Consent(lower_ties=ties == "lower", freeze_inputs=bool(freeze_inputs))


def _begin(source: ModelFile, consent: Consent) -> Report:
    """Starts the report, and freezes the inputs if that is allowed."""
    result, model = report.new_report(source), source.proto
    if consent.lower_ties:
        result["ties"] = "lower"
    if consent.freeze_inputs:
        result["freeze_inputs"] = True
        if model.ir_version >= _IR_WITH_OVERRIDABLE_INITIALIZERS:
            constants = {tensor.name for tensor in model.graph.initializer}
            remove_where(model.graph.input, lambda value: value.name in constants)
    return result


def _rewrite(
    source: ModelFile,
    writer: ModelWriter,
    precision: Precision,
    dense: DenseChoice,
    consent: Consent,
    strict: bool,
    result: Report,
    progress: Progress,
    read: TensorReader | None = None,
) -> bool:
    """Fills in the report's blocks. Returns whether `source.proto` has become the fused model."""
    require_bfloat16_support(opset_of(source.proto), precision.weights, precision.compute, dense)
    earlier = [block for block in report.recorded_blocks(source.proto) if block["status"] != "declined"]
    if not result["already_fused"]:
        earlier = []  # of blocks that `convert` has turned into other operators
    stored, graph = remarks.stored_weights(source.proto), Graph(source.proto)
    replacements: list[Replacement] = []
    prefixes = free_prefixes(source.proto, DOMAIN)
    for found in _read_blocks(Statics(graph, read or source.array), consent, "Fusing blocks", progress):
        entry = _block_report(found)
        result["blocks"].append(entry)
        if isinstance(found, Block):
            parts = [Replacement(part, Builder(graph.opset, next(prefixes)), writer, precision) for part in found.parts]
            try:
                _complete(entry, found, parts, [_check(source, part, writer) for part in parts], graph)
                replacements += parts
            except Veto as veto:
                entry["status"], entry["reason"] = "declined", str(veto)
                writer.discard([tensor for part in parts for tensor in part.tensors])
    if not replacements or (strict and any(block["status"] == "declined" for block in result["blocks"])):
        return False
    splice(graph, replacements)
    if packed := pack_dense(source.proto, writer, dense, precision.compute, progress):
        result["dense"] = packed
    report.record(source.proto, earlier + result["blocks"], result)
    if notes := remarks.notes_on(source.proto, stored):
        result["notes"] = notes
    return True


def _read_blocks(statics: Statics, consent: Consent, stage: str, progress: Progress) -> Iterator[Block | Refusal]:
    return read_blocks(statics, consent.lower_ties, partial(progress, stage))


def _check(source: ModelFile, replacement: Replacement, writer: ModelWriter) -> Verdict:
    """Rounding would hide a misreading, so a lossy replacement is checked together with an exact twin."""
    cut, builder, folder = replacement.part.cut, replacement.builder, writer.path.parent
    if not replacement.lossy:
        return checking.check(source, cut, replacement.candidate(), None, folder)
    twin = Replacement(replacement.part, Builder(builder.opset, f"{builder.prefix}exact/"), writer, Precision())
    try:
        return checking.check(source, cut, twin.candidate(), replacement.candidate(), folder)
    finally:
        writer.discard(twin.tensors)


def _complete(
    entry: BlockReport, block: Block, parts: list[Replacement], verdicts: list[Verdict], graph: Graph
) -> None:
    """Adds what the check found, and where `diff` can watch the block."""
    entry["error"], entry["tolerance"] = max(v.error for v in verdicts), max(v.tolerance for v in verdicts)
    entry["weights"] = ", ".join(dict.fromkeys(storage.name for part in parts for storage in part.storages))
    entry["lossy"] = any(part.lossy for part in parts)
    if notes := [*dict.fromkeys([*block.notes, *(note for verdict in verdicts for note in verdict.notes)])]:
        entry["notes"] = notes
    tokens, output, ids = block.tokens, parts[-1].part.output, block.original_ids
    if not graph.places[output].path:
        entry["tensors"] = {
            "tokens": tokens,
            "output": output,
            "original_ids": ids if ids and not graph.places[ids].path else None,
            "router": parts[-1].router_node,
        }


def _block_report(found: Block | Refusal) -> BlockReport:
    if isinstance(found, Refusal):
        return BlockReport(
            status="declined", node=found.node.label, experts=found.experts, top_k=found.top_k, reason=found.reason
        )
    entry = BlockReport(
        status="fused", node=found.gate.label, experts=found.experts, top_k=found.top_k, description=found.summary()
    )
    if why := found.router_stays:
        entry["status"], entry["node"] = "experts-fused", (why.node or found.gate).label
        entry["reason"] = f"the router stays as it is: {why.reason}"
    if found.notes:
        entry["notes"] = list(found.notes)
    return entry
