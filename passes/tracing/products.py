"""Matrix products on cells. Every spelling is first turned into an Einsum equation."""

import operator
import string
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes import quantised
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import arithmetic, concrete
from moe_fuse.passes.tracing.cells import Cells, constant_cells, elementwise, encode, fold, pieces_of
from moe_fuse.passes.tracing.layout import Tensor
from moe_fuse.passes.weights import lazy

Operand = tuple[Tensor, str]  # with a label for each axis
_BATCH_LABELS = string.digits


def _arrange(operand: Operand, labels: str) -> Tensor:
    """The operand with one axis for each of `labels`, of size 1 where it had none."""
    value, own = operand
    ordered = value.transpose([own.index(label) for label in labels if label in own])
    return ordered.reshape(tuple(value.shape[own.index(label)] if label in own else 1 for label in labels))


def _new_feature(constant: Operand, other: Operand) -> str:
    """Of the axes that only the constant has, the one that holds a row. The others count experts, or gate and up."""
    sizes = dict(zip(other[1], other[0].shape, strict=True))
    free = [
        (size > 2, size > 1, axis)
        for axis, size in enumerate(constant[0].shape)
        if sizes.get(constant[1][axis], 1) == 1
    ]
    if not free or not max(free)[1]:
        raise Declined("reduces each row to a single number")
    return constant[1][max(free)[2]]


def _linear(rows: Cells, feature: int, weights: Tensor, output: int) -> Cells:
    """Both operands have the same axes. Multiplies along `feature`; the new rows lie along `output`."""
    algebra, width = rows.algebra, weights.shape[output]
    if weights.shape[feature] != rows.width:
        raise ValueError(f"cannot multiply rows of {rows.width} by a matrix with {weights.shape[feature]} inputs")
    pieces = pieces_of(lazy(weights), [feature, output])
    if output < feature:
        matrices = [piece.reshape((width, rows.width)) for piece in pieces]
    else:
        matrices = [piece.reshape((rows.width, width)).transpose((1, 0)) for piece in pieces]
    outer = [1 if axis in (feature, output) else size for axis, size in enumerate(weights.shape)]
    handles = encode(np.array([algebra.make("matrix", matrix).id for matrix in matrices]).reshape(outer))
    pairs = np.stack(np.broadcast_arrays(rows.codes, handles), -1)
    codes = fold(algebra, lambda row, handle: algebra.linear(row, handle.atom.args[0]), pairs)
    return replace(rows, codes=codes, axis=output, width=width)


def _contract(a: Operand, b: Operand, wanted: str) -> Operand:
    if not isinstance(a[0], Cells) or (isinstance(b[0], Cells) and a[0].axis is None):
        a, b = b, a
    labels = "".join(dict.fromkeys(a[1] + b[1]))
    kept = "".join(label for label in labels if label in wanted)
    left, right = _arrange(a, labels), _arrange(b, labels)
    if not isinstance(left, Cells):
        return np.einsum(
            concrete.array(left),
            range(len(labels)),
            concrete.array(right),
            range(len(labels)),
            [labels.index(label) for label in kept],
        ), kept
    if isinstance(right, Cells):
        product = elementwise(operator.mul, left, right)
    elif left.axis is not None and labels[left.axis] not in wanted:
        product = _linear(left, left.axis, right, labels.index(_new_feature(b, a)))
    elif (
        left.axis is None
        and set(b[1]) & set(wanted) - set(a[1])
        and set(concrete.array(right).ravel().tolist()) - {0, 1}
    ):
        # Routing weights times a table of biases, as opposed to a mask.
        axis = labels.index(_new_feature(b, a))
        product = elementwise(operator.mul, left, constant_cells(left.algebra, right, axis, right.shape[axis]))
    else:
        product = elementwise(operator.mul, left, right)
    summed = [axis for axis, label in enumerate(labels) if label not in wanted]
    return arithmetic.without(arithmetic.total(product, summed), summed), kept


def _einsum(operands: list[Operand], output: str) -> Tensor:
    if any(len(set(labels)) != len(labels) or len(labels) != value.ndim for value, labels in operands):
        raise Declined("uses an equation that is not a plain product")
    # Rows meet their matrices before their weights.
    rank = {
        id(value): 0 if getattr(value, "axis", None) is not None else 1 + isinstance(value, Cells)
        for value, _ in operands
    }
    result, *rest = sorted(operands, key=lambda operand: rank[id(operand[0])])
    rest = rest or [(np.ones((), result[0].dtype), "")]
    while rest:
        other, *rest = rest
        result = _contract(result, other, output + "".join(labels for _, labels in rest))
    return _arrange(result, output)


def _batch(count: int) -> str:
    return _BATCH_LABELS[len(_BATCH_LABELS) - count :]


def _einsum_node(node: Node, *values: Tensor) -> Tensor:
    inputs, arrow, output = node.attributes["equation"].replace(" ", "").partition("->")
    terms = zip(values, inputs.split(","), strict=True)
    operands = [(value, term.replace("...", _batch(value.ndim - len(term) + 3))) for value, term in terms]
    used = "".join(labels for _, labels in operands)
    if not arrow:
        output = "..." + "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
    return _einsum(operands, output.replace("...", _batch(len(set(used) & set(_BATCH_LABELS)))))


def _matmul(a: Tensor, b: Tensor, transpose_a: int = 0, transpose_b: int = 0) -> Tensor:
    left = "k" if a.ndim == 1 else _batch(a.ndim - 2) + ("km" if transpose_a else "mk")
    right = "k" if b.ndim == 1 else _batch(b.ndim - 2) + ("nk" if transpose_b else "kn")
    if a.shape[left.index("k")] != b.shape[right.index("k")]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    if isinstance(a, Cells) and a.axis == left.index("k") == a.ndim - 1 and b.ndim == 2 and not isinstance(b, Cells):
        # One matrix for all rows, as in every expert of an unrolled loop: worth a short cut.
        matrix = lazy(b) if transpose_b else lazy(b).transpose((1, 0))
        if matrix.shape[0] > 1:
            return replace(a.map(lambda row: a.algebra.linear(row, matrix)), width=matrix.shape[0])
    output = _batch(max(a.ndim, b.ndim, 2) - 2) + "m" * (a.ndim > 1) + "n" * (b.ndim > 1)
    return _einsum([(a, left), (b, right)], output)


def sum_of_products(node: Node, a: Tensor, b: Tensor, axes: Array | None = None) -> Tensor:
    """A ReduceSum of a Mul, which is a matrix product spelled out."""
    labels = string.ascii_letters[: max(a.ndim, b.ndim)]
    summed = {labels[axis] for axis in concrete.axes_of(node, axes)}
    kept = "".join(label for label in labels if label not in summed)
    result = _einsum([(value, labels[len(labels) - value.ndim :]) for value in (a, b)], kept)
    return _arrange((result, kept), labels) if node.attributes.get("keepdims", 1) else result


def _gemm(node: Node, a: Tensor, b: Tensor, bias: Tensor = None) -> Tensor:
    """Also onnxruntime's FusedGemm and FusedMatMul."""
    get = node.attributes.get
    activation = get("activation")
    if get("transBatchA") or get("transBatchB") or (activation and activation not in arithmetic.FORMULAS):
        raise Declined("is a fused product whose options are not supported")
    product = _matmul(a, b, get("transA", 0), get("transB", 0))
    addend = np.zeros((), product.dtype) if bias is None else bias
    result = elementwise(lambda y, c: y * get("alpha", 1.0) + c * get("beta", 1.0), product, addend)
    return result.map(partial(arithmetic.FORMULAS[activation], {})) if activation else result


def _matmul_n_bits(node: Node, a: Tensor, *inputs: Any) -> Tensor:
    codes, scales, zero_points, groups, bias = (*inputs, None, None, None)[:5]
    if groups is not None or node.attributes.get("weight_prepacked"):
        raise Declined("has reordered or prepacked weights")
    shape = (node.attributes["N"], node.attributes["K"])
    bits, block_size = node.attributes.get("bits", 4), node.attributes["block_size"]
    product = _matmul(a, quantised.packed_matrices(shape, bits, block_size, codes, scales, zero_points), transpose_b=1)
    return product if bias is None else elementwise(operator.add, product, bias)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Einsum": _einsum_node,
    "Gemm": _gemm,
    "MatMul": lambda _, a, b: _matmul(a, b),
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": _gemm,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
}
