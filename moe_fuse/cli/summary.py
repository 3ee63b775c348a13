"""A report, for the terminal and for `--report`."""

import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.filesize import decimal

from moe_fuse.cli.options import CHECK_FAILED
from moe_fuse.cli.terminal import complain, say, say_table
from moe_fuse.compare.wording import expert_count, stored_weights

if TYPE_CHECKING:
    from moe_fuse.files import ModelFile
    from moe_fuse.report import BlockReport, Report


def check_report_file(path: Path | None, model: Path, output: Path | None) -> None:
    if path:
        from moe_fuse.files import check_destination, open_model

        check_destination(path, "--report", [*open_model(model).files, *filter(None, [output])])


def save_report(path: Path | None, report: "Report") -> None:
    if path:
        from moe_fuse.files import save_text

        save_text(path, json.dumps(report, indent=2) + "\n")


def fail_if_strict(report: "Report", strict: bool, verb: str) -> None:
    if strict and (declined := len(report["blocks"]) - count_fused(report)):
        complain(
            f"{declined} of {len(report['blocks'])} blocks were declined, so no model was written; "
            f"without --strict they stay as they are and any others are {verb}"
        )
        raise typer.Exit(CHECK_FAILED)


def say_written(output: Path) -> "ModelFile":
    from moe_fuse.files import open_model

    written = open_model(output)
    say(f"Wrote {' and '.join(str(written.path.with_name(file.name)) for file in written.files)}")
    return written


def say_report(report: "Report", verb: str = "Fused") -> None:
    say_blocks(report["blocks"])
    for line in report.get("for_cpu", []):
        say(line)
    if seen := sorted(count for block in report["blocks"] for count in block.get("calibration_tokens", [])):
        say(f"Calibrated: each expert saw {seen[0]:,} to {seen[-1]:,} tokens, the median one {seen[len(seen) // 2]:,}.")
    if dense := report.get("dense"):
        say(f"Stored {dense['matrices']} other matrices as {dense['weights']}{', lossy' if dense['lossy'] else ''}.")
    for note in report.get("notes", []):
        say(f"Note: {note}.", "yellow")
    if "after" in report:
        before, after = report["before"], report["after"]
        nodes = f"{before['nodes']:,} -> {after['nodes']:,} nodes"
        size = f"{decimal(before['bytes'])} -> {decimal(after['bytes'])}"
        say(f"{verb} {count_fused(report)} of {len(report['blocks'])} MoE blocks: {nodes}, {size}.", "bold green")


def say_blocks(blocks: list["BlockReport"]) -> None:
    """A table in which like blocks share a row, then the reasons and notes."""
    if not blocks:
        return
    checked = any("error" in block for block in blocks)
    rows = []
    # A lossy block's error matters, so it gets a row of its own.
    kinds = [(*_kind(block), at if block.get("lossy") else None) for at, block in enumerate(blocks)]
    for (status, experts, description, weights, _), run in itertools.groupby(range(len(blocks)), kinds.__getitem__):
        positions = list(run)
        errors = [blocks[at]["error"] for at in positions if "error" in blocks[at]]
        measured = [weights, f"{max(errors):.1e}" if errors else None] if checked else []
        rows.append([_ranges(positions), status, experts, description, *measured])
    say_table(["block", "status", "experts", "structure", *(["weights", "error"] if checked else [])], rows)
    say()
    if remarks := _remarks(blocks):
        for line in remarks:
            say(line, "yellow")
        say()


def count_fused(report: "Report") -> int:
    return sum(block["status"] != "declined" for block in report["blocks"])


def _kind(block: "BlockReport") -> tuple[str, str | None, str | None, str | None]:
    return block["status"], expert_count(block), block.get("description"), stored_weights(block)


def _remarks(blocks: list["BlockReport"]) -> list[str]:
    """Each distinct reason or note once, with the first node that it applies to."""
    positions: dict[str, list[int]] = {}
    for position, block in enumerate(blocks):
        for remark in filter(None, [block.get("reason"), *block.get("notes", [])]):
            positions.setdefault(remark, []).append(position)
    return [
        f"Block {_ranges(where)}, {'first ' if where[1:] else ''}at node {blocks[where[0]]['node']}: {remark}"
        for remark, where in positions.items()
    ]


def _ranges(positions: list[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    runs = ([at for _, at in run] for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
