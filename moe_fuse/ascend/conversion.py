"""The job of `moe-fuse ascend`: fuse if need be, lower, preflight, write, check, and run ATC."""

import dataclasses
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from moe_fuse.ascend import driver, folder, graphs, operators, preflight
from moe_fuse.ascend.check import Agreement, check
from moe_fuse.ascend.lowering import for_atc, lower
from moe_fuse.ascend.shapes import Shapes, choose_shapes, left_free
from moe_fuse.choices import ChipType
from moe_fuse.compare.runners import has_fused_nodes
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import ModelFile, open_model
from moe_fuse.fusion import fuse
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
    progress: Progress = silent,
) -> Conversion:
    """Fills the folder `output` with all that ATC needs. If anything fails, an earlier output stays as it was."""
    preflight.check_chip(soc)
    source = open_model(model)
    shapes = choose_shapes(graphs.fed_inputs(source.proto.graph), input_shape, dynamic_dims)
    flags = driver.atc_flags(soc, shapes, atc_flags)
    with folder.staging(Path(output), source.files) as hidden:
        fused = _fused(source, hidden / "fused.onnx", progress)
        progress("Lowering", 0, 0)
        draft = lower(fused, dtype)
        if free := left_free(shapes, input_shape):
            more = f" and {len(free) - 1} more" if free[1:] else ""
            draft.notes.append(f"Input {free[0]!r}{more} may still take any size; --input-shape can fix that too.")
        lowered = for_atc(draft.proto)
        if problems := preflight.find_problems(lowered, listed_shapes=bool(shapes.listed), allowed=allowed_operators):
            raise preflight.PreflightError(problems)
        written = folder.write_model(hidden, lowered, draft.constants, progress)
        agreement = _check(fused, written, draft.notes, progress) if checked else None
        conversion = Conversion(soc, dtype, shapes, recorded_blocks(fused.proto), draft.notes, agreement)
        folder.write_package(hidden, soc, flags)
        (hidden / folder.SUMMARY).write_text(json.dumps(dataclasses.asdict(conversion), indent=2))
        folder.publish(hidden)
    return conversion


def _fused(source: ModelFile, path: Path, progress: Progress) -> ModelFile:
    if any(entry.domain == operators.DOMAIN for entry in source.proto.opset_import):
        raise MoeFuseError(f"{source.path} is already lowered; run convert.sh beside it, or name the original model")
    if has_fused_nodes(source.proto):
        return source
    report = fuse(source.path, path, progress=progress)
    if report["output"]:
        return open_model(path)
    if not report["blocks"]:
        raise NothingFusedError(f"{source.path} has no MoE block; give it to atc as it is")
    first = report["blocks"][0]
    raise NothingFusedError(
        f"no block of {source.path} was fused: at node {first['node']!r}, {first['reason']}; see `moe-fuse inspect`"
    )


def _check(fused: ModelFile, written: Path, notes: list[str], progress: Progress) -> Agreement | None:
    progress("Checking the lowered model", 0, 0)
    try:
        return check(fused, written)
    except CheckError:
        raise
    except MoeFuseError as error:
        notes.append(f"There is no reference to check against: {error}")
        return None
