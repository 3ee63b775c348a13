"""`--dense`: gives the matrices outside the experts the experts' storages and kernels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto

from moe_fuse.arrays import FLOAT32, Array, DType
from moe_fuse.choices import FIRST_OPSET_WITH_BFLOAT16, Compute, DenseChoice, require_bfloat16_support
from moe_fuse.dense.uses import Use, find_tables, packed_uses
from moe_fuse.files import ModelWriter
from moe_fuse.graph import edit
from moe_fuse.graph.facts import opset_of
from moe_fuse.graph.index import Index
from moe_fuse.graph.names import free_prefixes
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, DenseGather, DenseMatmul, GroupedMatmul
from moe_fuse.operators.storage import Storage, choose_storage
from moe_fuse.report import DenseReport, Progress, silent

__all__ = ["is_lossy", "pack_dense", "unpack_dense"]

_LOSSY = "moe_fuse.dense_is_lossy"
_SLAB = 2048  # rows that are packed at a time, so that memory does not follow the vocabulary
# The arithmetic that each storage can take, other than float32.
_FASTER: dict[DenseChoice, Compute] = {"bf16": "bf16", "int8": "int8", "int4": "int8"}


def is_lossy(model: ModelProto) -> bool:
    """Whether `--dense` has rounded a matrix of the model, or its arithmetic."""
    return any(entry.key == _LOSSY for entry in model.metadata_props)


def pack_dense(
    model: ModelProto,
    writer: ModelWriter,
    dense: DenseChoice,
    compute: Compute = "fp32",
    progress: Progress = silent,
    block_size: int | None = None,
) -> DenseReport | None:
    """Edits `model`, whose tensors `writer` can read. `compute` applies if it suits the storage.

    `block_size` replaces the format's own.
    """
    if dense == "keep":
        return None
    require_bfloat16_support(opset_of(model), dense)
    bfloat16 = opset_of(model) >= FIRST_OPSET_WITH_BFLOAT16
    compute = compute if _FASTER.get(dense) == compute else "fp32"
    tables = find_tables(Index(model.graph, writer.array))
    builder, names, lossy = _builder(model), [], is_lossy(model)
    for done, uses in enumerate(tables):
        progress("Storing the dense matrices", done, len(tables))
        if dense == "auto" and uses[0].is_packed:
            continue
        values = uses[0].values()
        slabs = [values[start : start + _SLAB] for start in range(0, len(values), _SLAB)]
        storage = choose_storage(GroupedMatmul(*uses[0].shape[::-1]), slabs, dense, compute, False, bfloat16)
        if block_size:
            storage = replace(storage, op=replace(storage.op, block_size=block_size))
        stored = _store(model, writer, builder, storage, slabs)
        for use in uses:
            _call(builder, use, storage.op, stored)
        names.append(storage.name)
        lossy |= storage.lossy
    if not names:
        return None
    _replace(model, builder)
    bodies.attach(model, builder.functions.values())
    if lossy and not is_lossy(model):
        model.metadata_props.add(key=_LOSSY, value="true")
    return DenseReport(matrices=len(names), weights=", ".join(dict.fromkeys(names)), lossy=lossy)


def unpack_dense(model: ModelProto, writer: ModelWriter) -> None:
    """Turns DenseMatmul and DenseGather back into MatMul and Gather, with the values that they store."""
    builder, uses = _builder(model), packed_uses(Index(model.graph, writer.array))
    for use in uses:
        values = use.values().astype(use.dtype, copy=False)
        plain = _write(model, writer, builder.name("matrix"), values if use.looks_up else values.T)
        kind, operands = ("Gather", [plain, use.operand]) if use.looks_up else ("MatMul", [use.operand, plain])
        builder.node(kind, operands, use.node.output)
    if uses:
        _replace(model, builder)


def _builder(model: ModelProto) -> Builder:
    return Builder(opset_of(model), next(free_prefixes(model, f"{DOMAIN}.dense")))


def _write(model: ModelProto, writer: ModelWriter, name: str, values: Array) -> str:
    model.graph.initializer.append(writer.store(name, values))
    return name


def _store(
    model: ModelProto, writer: ModelWriter, builder: Builder, storage: Storage, slabs: Sequence[Array]
) -> dict[str, tuple[str, DType]]:
    """Returns the inputs of the nodes that use the matrix."""
    packed = [storage.with_outputs(len(slab)).pack(slab) for slab in slabs]
    inputs = {}
    for slot in ("weights", "scales") if storage.op.bits else ("weights",):
        panels = np.concatenate([getattr(part, slot) for part in packed])
        inputs[slot] = _write(model, writer, builder.name(slot), panels[None]), panels.dtype
    return inputs


def _call(builder: Builder, use: Use, op: GroupedMatmul, stored: dict[str, tuple[str, DType]]) -> None:
    if use.looks_up:
        ids = builder.cast(use.operand, np.dtype(np.int64)) if not use.is_packed else use.operand
        gather = DenseGather(*use.shape, op.bits, op.block_size)
        (rows,) = bodies.call(builder, gather, ids=(ids, np.dtype(np.int64)), **stored)
        if use.dtype != FLOAT32:
            builder.cast(rows, use.dtype)
    else:
        matmul = DenseMatmul(op.in_features, op.out_features, op.bits, op.block_size, op.compute, use.dtype.name)
        (products,) = bodies.call(builder, matmul, x=(use.operand, use.dtype), **stored)
        if use.bias:
            builder.op("Add", products, use.bias)
    builder.nodes[-1].output[0] = use.node.output[0]


def _replace(model: ModelProto, builder: Builder) -> None:
    """The builder's nodes take the place of those that write the same names."""
    edit.replace_nodes(model.graph, builder.nodes)
    edit.drop_uncalled_functions(model, DOMAIN)
