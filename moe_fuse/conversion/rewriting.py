"""Converts each block of a fused model in memory, checks it, and puts it in place."""

import copy
from collections.abc import Iterator, Sequence

import onnx
import onnx.inliner

from moe_fuse import remarks, report
from moe_fuse.arrays import FLOAT32
from moe_fuse.calibration import Calibration
from moe_fuse.checking import tolerances
from moe_fuse.checking.sessions import Feed
from moe_fuse.choices import Target
from moe_fuse.conversion import balancing, contrib, plain, repacking
from moe_fuse.conversion.blocks import Block, FusedModel, Product, Rewrite, Unconvertible
from moe_fuse.conversion.plan import Plan
from moe_fuse.conversion.trial import Trial, tolerance
from moe_fuse.dense import pack_dense, unpack_dense
from moe_fuse.files import ModelFile, ModelWriter
from moe_fuse.graph import edit, names, walk
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, MoERouter, operator_of
from moe_fuse.report import BlockReport, Progress, Report

_UNWATCHED = "it lies in a subgraph, where calibration cannot watch it, so it is rounded without"
_ROUNDED_TWICE = "its weights had been rounded already; fusing the original again would lose less"


def rewrite(
    source: ModelFile,
    writer: ModelWriter,
    to: Target,
    choices: Plan,
    samples: Sequence[Feed],
    strict: bool,
    result: Report,
    progress: Progress,
) -> bool:
    """Fills in the report's blocks. Returns whether `source.proto` has become the converted model.

    The rounding is calibrated on `samples`, if there are any.
    """
    proto = source.proto
    stored, recorded = remarks.stored_weights(proto), report.recorded_blocks(proto)
    _prepare(proto)
    model, prefixes = FusedModel(source), names.free_prefixes(proto, DOMAIN)
    blocks, calibration = model.blocks(), Calibration(source, samples) if samples else None
    rewrites: list[Rewrite] = []
    for done, (block, entry) in enumerate(zip(blocks, _entries(blocks, recorded), strict=True)):
        progress("Converting blocks", done, len(blocks))
        start = writer.reserve("start", FLOAT32, (0,))
        try:
            rewrites += _convert(model, block, writer, to, choices, calibration, prefixes, entry)
            result["blocks"].append(entry)
        except Unconvertible as reason:
            writer.discard([start])
            declined = BlockReport(status="declined", node=block.router.name, experts=block.experts, top_k=block.top_k)
            result["blocks"].append({**declined, "reason": str(reason)})
    progress("Converting blocks", len(blocks), len(blocks))
    if not rewrites or (strict and any(entry["status"] == "declined" for entry in result["blocks"])):
        return False
    _splice(proto, rewrites)
    if to != "fused":
        unpack_dense(proto, writer)
    elif packed := pack_dense(proto, writer, choices.dense, choices.compute, progress, choices.dense_block_size):
        result["dense"] = packed
    notes = plain.inline_functions(proto) if to == "plain" else []
    _tidy_imports(proto)
    report.record(proto, recorded)
    if notes := notes + remarks.notes_on(proto, stored):
        result["notes"] = notes
    return True


def _prepare(model: onnx.ModelProto) -> None:
    """Brings every fused node into the graph, under this version's names."""
    bodies.attach(model, [])
    if any(node.domain == DOMAIN for function in model.functions for node in walk.nodes(function)):
        others = [(function.domain, function.name) for function in model.functions if function.domain != DOMAIN]
        model.CopyFrom(onnx.inliner.inline_selected_functions(model, others))
    names.make_values_unique(model.graph)


def _entries(blocks: list[Block], recorded: list[BlockReport]) -> Iterator[BlockReport]:
    """Each block's entry in `recorded`, which gains one where a tool has dropped the record or renamed the nodes."""
    routers = {block.router.name for block in blocks}
    fused = [entry for entry in recorded if entry["status"] != "declined"]
    named = {entry["tensors"]["router"]: entry for entry in fused if "tensors" in entry}
    rest = [entry for entry in fused if "tensors" not in entry or entry["tensors"]["router"] not in routers]
    for block in blocks:
        alike = (at for at, e in enumerate(rest) if (e["experts"], e["top_k"]) == (block.experts, block.top_k))
        if block.router.name in named:
            yield named[block.router.name]
        elif (position := next(alike, None)) is not None:
            yield rest.pop(position)
        else:
            entry = BlockReport(status="fused", node=block.router.name, experts=block.experts, top_k=block.top_k)
            if operator_of(block.router) is not MoERouter:
                entry["status"], entry["reason"] = "experts-fused", "the router stays as it is"
            recorded.append(entry)
            yield entry


def _convert(
    model: FusedModel,
    block: Block,
    writer: ModelWriter,
    to: Target,
    choices: Plan,
    calibration: Calibration | None,
    prefixes: Iterator[str],
    entry: BlockReport,
) -> list[Rewrite]:
    """Updates `entry` once the block has passed."""
    products = [Product(model, node, block.experts) for node in block.products]
    trial, builders = Trial(block, writer.path.parent), (Builder(model.opset, prefix) for prefix in prefixes)
    if to == "plain":
        rewrites = [plain.unroll(product, next(builders), writer) for product in products]
    else:
        layers = [(product, repacking.storage_for(product, choices, model.opset)) for product in products]
        if to == "fused":
            rounds = not all(storage.keeps_codes for _, storage in layers)
            seen = calibration.observe(block.products) if calibration and rounds else None
            if seen:
                products, seen = balancing.balanced(model, layers, seen)
                layers = [(product, storage) for product, (_, storage) in zip(products, layers, strict=True)]
            rewrites = [
                repacking.repack(*layer, next(builders), writer, seen[at] if seen else None)
                for at, layer in enumerate(layers)
            ]
            if seen:
                entry["calibration_tokens"] = seen[0].tokens
            elif calibration and rounds:
                entry["notes"] = [*entry.get("notes", []), _UNWATCHED]
        else:
            rewrites = [contrib.spell_experts(model, block, layers, next(builders), writer)]
    if to == "contrib":
        _record(entry, products[0], rewrites, trial.of_experts(products, rewrites[0]))
        return [contrib.spell_router(block, next(builders)), *rewrites]
    _record(entry, products[0], rewrites, sum(map(trial.of_product, products, rewrites)))
    return rewrites


def _record(entry: BlockReport, product: Product, rewrites: list[Rewrite], error: float) -> None:
    """A loss adds to any earlier one, since `diff` compares with the original. A lossless rewrite keeps the figures."""
    losses = tuple(loss for rewrite in rewrites for loss in rewrite.losses)
    storage = ", ".join(dict.fromkeys(rewrite.storage for rewrite in rewrites))
    was_lossy = entry.get("lossy", False)
    if losses and was_lossy and storage != entry.get("weights") and _ROUNDED_TWICE not in entry.get("notes", []):
        entry["notes"] = [*entry.get("notes", []), _ROUNDED_TWICE]
    entry["error"] = error + entry.get("error", 0) if losses else max(error, entry.get("error", 0))
    headroom = tolerances.HEADROOM * entry["error"] if losses else 0
    entry["tolerance"] = max(tolerance(product, losses), entry.get("tolerance", 0), min(headroom, tolerances.LOOSEST))
    entry["weights"], entry["lossy"] = storage, was_lossy or bool(losses)


def _splice(model: onnx.ModelProto, rewrites: list[Rewrite]) -> None:
    """Nodes are told apart by their outputs, since protobuf copies them about."""
    old = [copy.deepcopy(node) for rewrite in rewrites for node in rewrite.old]
    new: dict[tuple[str, ...], list[onnx.NodeProto]] = {tuple(node.output): [] for node in old}
    new |= {tuple(rewrite.old[-1].output): rewrite.builder.nodes for rewrite in rewrites}
    for graph in reversed(list(walk.graphs(model.graph))):
        edit.set_nodes(graph, [added for node in graph.node for added in new.get(tuple(node.output), [node])])
    model.graph.initializer.extend(tensor for rewrite in rewrites for tensor in rewrite.tensors)
    edit.drop_uncalled_functions(model, DOMAIN)  # which frees their names
    bodies.attach(model, (function for rewrite in rewrites for function in rewrite.builder.functions.values()))

    used = {name for node in walk.nodes(model.graph) for name in node.input}
    used |= {value.name for graph in walk.graphs(model.graph) for value in (*graph.input, *graph.output)}
    dead = {name for node in old for name in (*node.input, *node.output)} - used
    for graph in walk.graphs(model.graph):
        edit.remove_where(graph.initializer, lambda tensor: tensor.name in dead)
        edit.remove_where(graph.value_info, lambda value: value.name in dead)
        edit.remove_where(graph.node, lambda node: node.op_type == "Constant" and node.output[0] in dead)


def _tidy_imports(model: onnx.ModelProto) -> None:
    domains = {node.domain for node in walk.nodes(model.graph)}
    if contrib.CONTRIB in domains and all(entry.domain != contrib.CONTRIB for entry in model.opset_import):
        model.opset_import.add(domain=contrib.CONTRIB, version=1)
    if DOMAIN not in domains:
        edit.remove_where(model.opset_import, lambda entry: entry.domain == DOMAIN)
