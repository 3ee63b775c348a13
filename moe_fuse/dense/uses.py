"""Finds the matrices outside the experts, and the nodes that multiply by them or look up their rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES, Array, DType
from moe_fuse.graph import walk
from moe_fuse.graph.facts import attributes_of
from moe_fuse.graph.index import Index, is_standard
from moe_fuse.operators.definitions import DenseGather, DenseMatmul, GroupedMatmul, MoEDispatch, MoERouter, operator_of
from moe_fuse.operators.layouts import PANEL_WIDTH
from moe_fuse.operators.storage import Packed, unpack


@dataclass(frozen=True)
class Use:
    node: NodeProto
    operand: str  # the rows that are multiplied, or the ids
    tensor: TensorProto
    shape: tuple[int, int]  # N outputs or rows, by K
    dtype: DType  # of the result
    values: Callable[[], Array]  # [N,K]
    looks_up: bool = False
    bias: str = ""

    @property
    def is_packed(self) -> bool:
        return operator_of(self.node) is not None


def packed_uses(index: Index) -> list[Use]:
    return [_packed(index, node) for node in index.graph.node if operator_of(node) in (DenseMatmul, DenseGather)]


def find_tables(index: Index) -> list[list[Use]]:
    """The uses of each matrix that may be stored in another way. A table and a head with equal values are one."""
    routing = _routing(index)
    by_tensor: dict[str, list[Use]] = defaultdict(list)
    plain = list(_plain_uses(index))
    widths = {use.shape[1] for use in plain if not use.looks_up}
    widths |= {attributes_of(node).get("in_features", 0) for node in index.graph.node if operator_of(node)}
    for use in plain:
        # An embedding has the width of some product's input. A table of angles, say, must not be rounded.
        if use.looks_up and use.shape[1] not in widths:
            continue
        # A narrower matrix would be mostly padding.
        if use.node.output[0] not in routing and min(use.shape) >= PANEL_WIDTH and use.dtype in FLOAT_TYPES:
            by_tensor[_source_name(index, use.node)].append(use)
    # Anything else that reads a matrix would keep it, and the file would hold it twice.
    whole = [
        uses for name, uses in by_tensor.items() if _end_readers(index, name) == {use.node.output[0] for use in uses}
    ]
    tables: list[list[Use]] = []
    for use in [*(use for uses in whole for use in uses), *packed_uses(index)]:
        if table := next((table for table in tables if _are_equal(table[0], use)), None):
            table.append(use)
        else:
            tables.append([use])
    return tables


def _are_equal(a: Use, b: Use) -> bool:
    if a.shape != b.shape or (a.tensor.name != b.tensor.name and a.looks_up == b.looks_up):
        return False
    first, second = a.values(), b.values()
    return np.array_equal(first[0], second[0]) and np.array_equal(first, second)


def _packed(index: Index, node: NodeProto) -> Use:
    looks_up = operator_of(node) is DenseGather
    dense = DenseGather.from_node(node) if looks_up else DenseMatmul.from_node(node)
    op, dtype = dense.grouped(), np.dtype(dense.dtype) if isinstance(dense, DenseMatmul) else FLOAT32
    tensors = [index.constants[name] for name in node.input[1:]]

    def values() -> Array:
        return unpack(op, Packed(*(index.read(tensor)[0] for tensor in tensors)))

    return Use(node, node.input[0], tensors[0], (op.out_features, op.in_features), dtype, values, looks_up)


def _matrix_name(node: NodeProto) -> str:
    return node.input[0 if node.op_type == "Gather" else 1]


def _turn(index: Index, name: str) -> NodeProto | None:
    node = index.made_by(name, "Transpose")
    return node if node is not None and attributes_of(node).get("perm", [1, 0]) == [1, 0] else None


def _source_name(index: Index, node: NodeProto) -> str:
    turn = _turn(index, _matrix_name(node))
    return turn.input[0] if turn else _matrix_name(node)


def _end_readers(index: Index, name: str) -> set[str]:
    """The outputs of the nodes that read `name`, or its transpose."""
    readers = {name} & index.outputs
    for node in index.readers[name]:
        readers |= _end_readers(index, node.output[0]) if _turn(index, node.output[0]) else {node.output[0]}
    return readers


def _plain_uses(index: Index) -> Iterator[Use]:
    for node in index.graph.node:
        if not is_standard(node, "MatMul", "Gemm", "Gather"):
            continue
        tensor, options = index.constants.get(_source_name(index, node)), attributes_of(node)
        usual = {"axis": 0, "transA": 0, "alpha": 1.0, "beta": 1.0}
        if tensor is None or len(tensor.dims) != 2 or any(options.get(key, v) != v for key, v in usual.items()):
            continue
        looks_up = node.op_type == "Gather"
        by_rows = (looks_up or bool(options.get("transB"))) != bool(_turn(index, _matrix_name(node)))
        rows, columns = tensor.dims if by_rows else tensor.dims[::-1]

        def values(tensor: TensorProto = tensor, by_rows: bool = by_rows) -> Array:
            return index.read(tensor) if by_rows else index.read(tensor).T

        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        operand = node.input[1 if looks_up else 0]
        yield Use(node, operand, tensor, (rows, columns), dtype, values, looks_up, "".join(node.input[2:]))


def _routing(index: Index) -> set[str]:
    """The values that routers compute: those that serve nothing else, and the last product before any choice."""
    nodes = index.graph.node

    def data(node: NodeProto) -> list[str]:
        kind = operator_of(node)
        if kind in (MoERouter, MoEDispatch) or is_standard(node, "Shape", "Size"):
            return []
        if kind is not None:
            return [name for slot, name in zip(kind.inputs, node.input, strict=False) if slot != "mix"]
        return walk.reads(node)

    def up_to_product(node: NodeProto) -> list[str]:
        product = is_standard(node, "MatMul", "Gemm", "Einsum") or operator_of(node) in (GroupedMatmul, DenseMatmul)
        return [] if product else data(node)

    choices = [n.input[0] for n in nodes if operator_of(n) is MoERouter or is_standard(n, "TopK", "ArgMax", "ArgMin")]
    choices += [n.input[1] for n in nodes if n.domain == "com.microsoft" and n.op_type in ("MoE", "QMoE")]
    only_routing = index.producers.keys() - _upstream(index, list(index.outputs), data)
    return only_routing | _upstream(index, choices, up_to_product)


def _upstream(index: Index, pending: list[str], sources: Callable[[NodeProto], list[str]]) -> set[str]:
    reached = set()
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += sources(index.producers[name]) if name in index.producers else []
    return reached
