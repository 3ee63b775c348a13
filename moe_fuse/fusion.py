"""The main job: find, read, rewrite, check and write."""

import itertools
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from moe_fuse import report
from moe_fuse.files import ModelFile, ModelWriter, open_model
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, Compute, WeightChoice
from moe_fuse.operators.storage import Storage, check_choices
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Block, KeptRouter
from moe_fuse.passes.functions import all_nodes
from moe_fuse.passes.graph import Graph
from moe_fuse.passes.read import Reader, Refusal, find_candidates
from moe_fuse.passes.rewrite import Precision, Replacement
from moe_fuse.passes.splice import splice
from moe_fuse.passes.tracing.evaluation import Constants
from moe_fuse.report import BlockReport, Progress, Report, Size, silent
from moe_fuse.verify import Verdict, verify

StrPath = str | PathLike[str]


def inspect(model: StrPath, *, progress: Progress = silent) -> Report:
    """Lists the blocks with the outcome that `fuse` would aim for. Runs no numeric check and writes nothing."""
    source = open_model(model)
    result = _empty_report(source)
    result["blocks"] = [_block_report(found) for found in _read_blocks(_constants(source), "Reading blocks", progress)]
    return result


def fuse(
    model: StrPath,
    output: StrPath | None = None,
    *,
    weights: WeightChoice = "auto",
    compute: Compute = "fp32",
    portable: bool = False,
    strict: bool = False,
    progress: Progress = silent,
) -> Report:
    """Writes the fused model to `output`, by default `<stem>.fused.onnx` beside `model`, and returns the report.

    Nothing is written if no block was fused, or if `strict` is set and one was declined. The input is never changed.
    """
    check_choices(weights, compute, portable)
    source = open_model(model)
    path = source.path.with_suffix(".fused.onnx") if output is None else Path(output)
    result, constants = _empty_report(source), _constants(source)
    replacements: list[Replacement] = []
    prefixes = _free_prefixes(constants.graph)
    with ModelWriter(path, source) as writer:
        for found in _read_blocks(constants, "Fusing blocks", progress):
            entry = _block_report(found)
            result["blocks"].append(entry)
            if isinstance(found, Block):
                builder = Builder(constants.graph.opset, next(prefixes))
                replacement = Replacement(found, builder, writer, Precision(weights, compute, portable))
                if _check(source, constants, replacement, writer, path.parent, entry):
                    replacements.append(replacement)
                else:
                    writer.discard(replacement.tensors)
        if replacements and not (strict and len(replacements) < len(result["blocks"])):
            progress("Writing", 0, 1)
            earlier = [block for block in report.recorded_blocks(source.proto) if block["status"] != "declined"]
            splice(constants.graph, replacements)
            report.record(source.proto, earlier + result["blocks"])
            nodes = _count_nodes(source)
            result["after"] = Size(nodes=nodes, bytes=writer.publish(source.proto))
            result["output"] = str(path)
            progress("Writing", 1, 1)
    return result


def _constants(source: ModelFile) -> Constants:
    constants = Constants(Graph(source.proto), source.array)
    constants.refuse_huge_expansions()
    return constants


def _read_blocks(constants: Constants, stage: str, progress: Progress) -> Iterator[Block | Refusal]:
    reader, candidates = Reader(constants), find_candidates(constants.graph)
    for done, candidate in enumerate(candidates):
        progress(stage, done, len(candidates))
        if found := reader.read(candidate):
            yield found
    progress(stage, len(candidates), len(candidates))


def _free_prefixes(graph: Graph) -> Iterator[str]:
    taken = {name.partition("/")[0] for name in (*graph.names, *(node.proto.name for node in graph.nodes))}
    return (f"{prefix}/" for number in itertools.count() if (prefix := f"{DOMAIN}.{number}") not in taken)


def _verify(
    source: ModelFile, constants: Constants, replacement: Replacement, writer: ModelWriter, folder: Path
) -> Verdict:
    if not replacement.lossy:
        return verify(source, constants.graph, replacement, None, folder)
    builder = Builder(constants.graph.opset, f"{replacement.builder.prefix}exact/")
    twin = Replacement(replacement.block, builder, writer, Precision())
    try:
        return verify(source, constants.graph, twin, replacement, folder)
    finally:
        writer.discard(twin.tensors)


def _check(
    source: ModelFile,
    constants: Constants,
    replacement: Replacement,
    writer: ModelWriter,
    folder: Path,
    entry: BlockReport,
) -> bool:
    """Completes the block's entry with the outcome."""
    block = replacement.block
    try:
        verdict = _verify(source, constants, replacement, writer, folder)
    except Declined as declined:
        entry["status"], entry["reason"] = "declined", declined.reason
        return False
    entry["error"], entry["tolerance"] = verdict.error, verdict.tolerance
    entry["weights"] = ", ".join(dict.fromkeys(map(_storage_name, replacement.storages)))
    entry["lossy"] = replacement.lossy
    if verdict.notes:
        entry["notes"] = [*block.notes, *verdict.notes]
    output = constants.graph.producers[block.output]
    if output.scope == 0 and not any(
        n and n.call for n in (output, block.gate, constants.graph.producers.get(block.tokens))
    ):
        ids = block.router.ids
        entry["tensors"] = {
            "tokens": block.tokens,
            "output": block.output,
            "original_ids": (ids[0] if len(ids) == 1 else None) if isinstance(ids, tuple) else ids,
            "router": replacement.router_node,
        }
    return True


def _storage_name(storage: Storage) -> str:
    return f"int{storage.op.bits}" if storage.op.bits else storage.dtype.name


def _block_report(found: Block | Refusal) -> BlockReport:
    if isinstance(found, Refusal):
        return BlockReport(
            status="declined", node=found.node.label, experts=found.experts, top_k=found.top_k, reason=found.reason
        )
    entry = BlockReport(
        status="fused",
        node=found.gate.label,
        experts=len(found.experts),
        top_k=found.router.k,
        description=found.summary(),
    )
    if isinstance(found.router, KeptRouter):
        why = found.router.why
        entry["status"], entry["node"] = "experts-fused", (why.node or found.gate).label
        entry["reason"] = f"the router stays as it is: {why.reason}"
    if found.notes:
        entry["notes"] = list(found.notes)
    return entry


def _count_nodes(source: ModelFile) -> int:
    return sum(1 for _ in all_nodes(source.proto.graph))


def _empty_report(source: ModelFile) -> Report:
    return Report(
        format=report.FORMAT,
        blocks=[],
        already_fused=any(node.domain == DOMAIN for node in all_nodes(source.proto.graph)),
        output=None,
        before=Size(nodes=_count_nodes(source), bytes=source.size),
    )
