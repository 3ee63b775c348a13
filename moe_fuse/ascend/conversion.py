"""The job of `moe-fuse ascend`: fuse if need be, lower, preflight, write, check, and run ATC."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import onnx

from moe_fuse.arrays import FLOAT32
from moe_fuse.ascend import language, limits, operators
from moe_fuse.ascend.check import Agreement, Written
from moe_fuse.ascend.choices import ChipWeights, Kernels
from moe_fuse.ascend.lowering import Draft, for_atc, lower
from moe_fuse.ascend.lowering.decoding import Decoding
from moe_fuse.ascend.toolchain import answers, driver, examples, folder, parts, preflight, stages, unrecorded
from moe_fuse.ascend.toolchain.shapes import Shapes, choose_shapes, left_free
from moe_fuse.ascend.toolchain.stages import Stage
from moe_fuse.checking.sessions import has_fused_nodes
from moe_fuse.choices import ChipType, require_choice
from moe_fuse.conversion import convert
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import ModelFile, open_model, staged_folder
from moe_fuse.files.folders import StagedFolder
from moe_fuse.fusion import fuse
from moe_fuse.graph import facts, walk
from moe_fuse.operators.definitions import GroupedMatmul, operator_of
from moe_fuse.quantisation.formats import FORMATS, INTEGER_FORMATS
from moe_fuse.report import BlockReport, Progress, recorded_blocks, silent


class NothingFusedError(MoeFuseError):
    exit_status = 3


@dataclass(frozen=True)
class Conversion:
    """What was written. The output folder holds it as conversion.json."""

    soc: str
    dtype: ChipType | None
    shapes: Shapes
    blocks: list[BlockReport]
    notes: list[str]
    agreement: Agreement | None  # None if it was not checked, and then a note says why
    # For each slow choice, such as "float32", the options that would replace it.
    faster: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    stages: list[Stage] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)
    decoding: Decoding | None = None  # for a language model


def emit(
    model: str | PathLike[str],
    output: str | PathLike[str],
    *,
    soc: str,
    dtype: ChipType | None = None,
    input_shape: str | None = None,
    dynamic_dims: str | None = None,
    atc_flags: Sequence[str] = (),
    allowed_operators: Collection[str] = (),
    checked: bool = True,
    kernels: Kernels = "own",
    context: int | None = None,
    devices: int | None = None,
    weights: ChipWeights | None = None,
    fused_layers: bool = True,
    progress: Progress = silent,
) -> Conversion:
    """Fills the folder `output` with all that ATC needs. If anything fails, an earlier output stays as it was."""
    require_choice("kernels", kernels, Kernels)
    limits.check_chip(soc, kernels)
    if weights and kernels == "cann":
        raise MoeFuseError("only our own kernels read --weights; drop it, or --kernels cann")
    if weights is not None:
        require_choice("weights", weights, ChipWeights)
    source = open_model(model)
    generates = not (input_shape or dynamic_dims) and language.is_language_model(Path(model), source)
    obstacle = language.why_not_generating(Path(model), source)
    if context is not None and obstacle:
        raise MoeFuseError(f"--context is for generating, which {model} cannot do on an NPU: {obstacle}")
    if context is not None and not generates:
        raise MoeFuseError("--context is for a folder that `moe-fuse export` wrote with its defaults, and no shapes")
    shapes = choose_shapes(facts.fed_inputs(source.proto.graph), input_shape, dynamic_dims)
    flags = driver.atc_flags(soc, shapes, atc_flags)
    with staged_folder(Path(output), source.files) as staged:
        staged.adopt(unrecorded.files_in(Path(output)))
        staged.check_free([*[folder.MODEL] * (devices is None), folder.SCRIPT, folder.SUMMARY])
        fused = _fused(source, staged.scratch / "fused.onnx", weights, progress)
        decoding = None
        if generates:
            growing, (fused, decoding, shapes) = fused, language.prepare(Path(model), fused, context, dtype)
            if checked:
                progress("Checking the cache", 0, 0)
                language.check_cache(growing, fused, decoding)
            language.write_runner(Path(model), staged.path)
        progress("Lowering", 0, 0)
        draft = lower(fused, dtype, allowed_operators, kernels, soc=soc, fused_layers=fused_layers)
        if obstacle and not (input_shape or dynamic_dims):
            draft.notes.append(f"This .om will not generate: {obstacle}.")
        if free := left_free(shapes, input_shape):
            more = f" and {len(free) - 1} more" if free[1:] else ""
            draft.notes.append(f"Input {free[0]!r}{more} may still take any size; --input-shape can fix that too.")
        if problems := preflight.find_problems(
            for_atc(draft.proto),
            listed_shapes=bool(shapes.listed),
            allowed=allowed_operators,
            obstacles=draft.obstacles,
            soc=soc,
        ):
            raise preflight.PreflightError(problems)
        planned = stages.plan(draft, shapes, soc, devices)
        paths = [_write_stage(staged, stage, for_atc(proto), draft, progress) for stage, proto in planned]
        agreement, runs = _check(Written(fused, paths), shapes, draft.notes, progress) if checked else (None, [])
        progress("Writing the self-test", 0, 0)
        answers.write(staged.path, runs, *parts.parts_of(draft.proto, draft.types), driver.shared_flags(flags))
        by_stage = {stage.folder: driver.atc_flags(soc, stage.shapes, atc_flags) for stage, _ in planned}
        folder.write_package(staged.path, soc, by_stage, kernels, built_in=_has_built_in_nodes(draft))
        blocks, faster = recorded_blocks(fused.proto), _faster_options(fused, draft, dtype, shapes)
        outputs = [value.name for value in draft.proto.graph.output]
        conversion = Conversion(
            soc,
            dtype,
            shapes,
            blocks,
            draft.notes,
            agreement,
            faster,
            [stage for stage, _ in planned],
            outputs,
            decoding,
        )
        (staged.path / folder.SUMMARY).write_text(json.dumps(dataclasses.asdict(conversion), indent=2))
        staged.publish(last=[str(path.relative_to(staged.path)) for path in paths])
    return conversion


def _has_built_in_nodes(draft: Draft) -> bool:
    return any(function.name not in operators.KERNELS for function in draft.proto.functions)


def _write_stage(staged: StagedFolder, stage: Stage, model: onnx.ModelProto, draft: Draft, progress: Progress) -> Path:
    def rename(weights: Path) -> str:
        return staged.name_by_content(str(weights.relative_to(staged.path)))

    return folder.write_model(staged.path / stage.folder, model, draft.constants, progress, rename)


def _fused(source: ModelFile, path: Path, weights: ChipWeights | None, progress: Progress) -> ModelFile:
    if any(entry.domain == operators.DOMAIN for entry in source.proto.opset_import):
        raise MoeFuseError(f"{source.path} is already lowered; run convert.sh beside it, or name the original model")
    if has_fused_nodes(source.proto):
        products = [
            GroupedMatmul.from_node(node) for node in walk.nodes(source.proto) if operator_of(node) is GroupedMatmul
        ]
        narrow_enough = [each for each in INTEGER_FORMATS.values() if weights and each.bits <= FORMATS[weights].bits]
        if weights is None or all(op.format in narrow_enough for op in products):
            return source
        if not convert(source.path, path, weights=weights, strict=True, progress=progress)["output"]:
            raise CheckError(
                f"the experts cannot be stored as {weights}; `moe-fuse convert --weights {weights}` says why"
            )
        return open_model(path)
    report = fuse(source.path, path, weights=weights or "auto", progress=progress)
    if report["output"]:
        return open_model(path)
    if not report["blocks"]:
        raise NothingFusedError(f"{source.path} has no MoE block; give it to atc as it is")
    first = report["blocks"][0]
    raise NothingFusedError(
        f"no block of {source.path} was fused: at node {first['node']!r}, {first['reason']}; see `moe-fuse inspect`"
    )


def _check(
    written: Written, shapes: Shapes, notes: list[str], progress: Progress
) -> tuple[Agreement | None, Iterable[answers.Example]]:
    progress("Checking the lowered model", 0, 0)
    try:
        agreement = written.check()
    except CheckError:
        raise
    except MoeFuseError as error:
        notes.append(f"There is no reference to check against: {error}")
        return None, []
    return agreement, _examples(written, shapes, notes)


def _examples(written: Written, shapes: Shapes, notes: list[str]) -> Iterator[answers.Example]:
    try:
        yield from written.examples(shapes)
    except CheckError as error:
        notes.append(f"The self-test has no answers for the whole model: at the chosen shapes, {error}")


def _faster_options(fused: ModelFile, draft: Draft, dtype: ChipType | None, shapes: Shapes) -> dict[str, list[str]]:
    nodes, faster = list(walk.nodes(draft.proto.graph)), {}
    products = filter(operators.plan_of, nodes)
    if dtype is None and all(facts.dtype_of(draft.types, node.input[0]) == FLOAT32 for node in products):
        faster["float32"] = ["--dtype", "fp16"]
    listed = not shapes.has_too_many_axes and not any(node.op_type in preflight.SHAPED_BY_DATA for node in nodes)
    if shapes.is_unbounded and (options := examples.suggested_shapes(fused.proto, shapes, listed=listed)):
        faster["unbounded shapes"] = options
    return faster
