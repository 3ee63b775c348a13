"""Products, in every spelling. Each is a contraction of two operands whose axes have labels."""

import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes import quantised
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import algebra, folding, formulas, inference, layout, moves, reductions, rows
from moe_fuse.passes.tracing.alignment import as_weights, elementwise, lift, refine
from moe_fuse.passes.tracing.arithmetic import combine, settled
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.terms import Term
from moe_fuse.passes.tracing.traced import Kind, Traced
from moe_fuse.passes.weights import lazy

_BATCH = string.ascii_uppercase


@dataclass(frozen=True)
class Unsummed:
    """A Mul with weights whose only reader is a ReduceSum. Together they may be a product."""

    data: Traced
    weights: Any


def holds_weights(value: Any) -> bool:
    if isinstance(value, Traced):
        return all(cell.op == "weights" for cell in value.cells.flat)
    return layout.is_constant(value) and folding.is_float(value.dtype) and value.size > 1


def contract(context: Context, a: Any, a_labels: str, b: Any, b_labels: str, result_labels: str) -> Traced:
    if holds_weights(a) and not holds_weights(b):
        a, a_labels, b, b_labels = b, b_labels, a, a_labels
    labels = result_labels + "".join(dict.fromkeys(c for c in a_labels + b_labels if c not in result_labels))
    summed = range(len(result_labels), len(labels))
    data = _in_order(settled(lift(a)), a_labels, labels)
    sums_rows = any(factor.kind is Kind.FEATURES for axis in summed for factor in data.axes[axis])
    if holds_weights(b) and sums_rows:
        matrices = _in_order(b if isinstance(b, Traced) else as_weights(lazy(b)), b_labels, labels)
        products = _multiply(context, data, matrices, summed)
    else:
        products = combine(context, "Mul", data, _in_order(lift(b), b_labels, labels))
    return reductions.without_axes(reductions.reduced(context, "ReduceSum", products, summed), summed)


def _in_order(value: Traced, own: str, labels: str) -> Traced:
    if len(own) != len(value.axes) or len(set(own)) != len(own):
        raise Declined("has an equation that is not understood")
    ordered = value.transpose([own.index(label) for label in labels if label in own])
    axes = iter(ordered.axes)
    return replace(ordered, axes=tuple(next(axes) if label in own else () for label in labels))


def _multiply(context: Context, data: Traced, matrices: Traced, summed: range) -> Traced:
    """Sums over the features that both have on the summed axes. Lanes on those axes are left to the caller."""
    pair = [data.merged(), matrices.merged()]
    for axis in range(len(data.axes)):
        if axis in summed and pair[0].shape[axis] != pair[1].shape[axis]:
            raise Declined("sums over an axis that only one operand has")
        refine(pair, axis)
        for position in range(len(pair[0].axes[axis])):
            dims = [value.dims_of(axis)[position] if value.axes[axis] else None for value in pair]
            kinds = {value.factors[dim].kind for value, dim in zip(pair, dims, strict=True) if dim is not None}
            if axis not in summed or kinds != {Kind.FEATURES}:
                pair = [v if dim is None else v.without_features([dim]) for v, dim in zip(pair, dims, strict=True)]
    data, matrices = pair[0].in_feature_order(), pair[1].in_feature_order()
    inputs = data.width
    outputs = matrices.width // inputs
    if inputs == 1:
        return combine(context, "Mul", data, matrices)

    def times(row: Term, matrix: Term) -> Term:
        bank = matrix.data.reshape((matrix.data.shape[0], outputs, inputs))
        return rows.product(row, algebra.weights(bank, *matrix.args))

    matrices = _without_summed_features(matrices, summed)
    strides = [replace(f, stride=f.stride // inputs) if f.kind is Kind.FEATURES else f for f in matrices.factors]  # type: ignore[operator]
    data, matrices = _without_summed_features(data, summed), matrices.with_factors(strides, matrices.cells)
    # The outputs' digits are set aside, so that aligning the rest leaves the rows alone.
    plain = [replace(f, kind=Kind.LANES, stride=1) if f.kind is Kind.FEATURES else f for f in matrices.factors]
    result = elementwise(context, times, data, matrices.with_factors(plain, matrices.cells))
    axes = (
        own if any(f.kind is Kind.FEATURES for f in own) else new
        for own, new in zip(matrices.axes, result.axes, strict=True)
    )
    return _with_axes(result, tuple(axes), matrices)


def _with_axes(result: Traced, axes: tuple[Any, ...], matrices: Traced) -> Traced:
    """Aligning may have merged the set-aside digits, which have no cells of their own."""
    lengths = []
    for axis, factors in enumerate(axes):
        own = [result.cells.shape[dim] for dim in result.dims_of(axis)]
        lengths += own if factors == result.axes[axis] else [matrices.cells.shape[d] for d in matrices.dims_of(axis)]
    return Traced(axes, result.cells.reshape(lengths), result.dtype)


def _without_summed_features(value: Traced, summed: range) -> Traced:
    for dim in reversed([dim for axis in summed for dim in value.dims_of(axis)]):
        if value.factors[dim].kind is Kind.FEATURES:
            value = value.replace_factor(dim, [], value.cells.squeeze(dim))
    return value


def _matmul(context: Context, a: Any, b: Any, a_turned: bool = False, b_turned: bool = False) -> Traced:
    batch = _BATCH[: max(len(a.shape), len(b.shape), 2) - 2]

    def labels(value: Any, last: str, turned: bool) -> str:
        rank = len(value.shape)
        return "k" if rank == 1 else batch[len(batch) + 2 - rank :] + (last[::-1] if turned else last)

    left, right = labels(a, "mk", a_turned), labels(b, "kn", b_turned)
    return contract(context, a, left, b, right, batch + "m" * ("m" in left) + "n" * ("n" in right))


def _scaled(value: Any, factor: float) -> Any:
    return value if factor == 1 else lift(value).map(lambda cell: formulas.with_number("Mul", cell, factor))


def _gemm(context: Context, node: Node, a: Any, b: Any, bias: Any = None) -> Traced:
    get = node.attributes.get
    if get("transBatchA") or get("transBatchB"):
        raise Declined("transposes its batch axes")
    result: Traced = _scaled(_matmul(context, a, b, bool(get("transA")), bool(get("transB"))), get("alpha", 1))
    if bias is not None:
        result = combine(context, "Add", result, _scaled(bias, get("beta", 1)))
    if (activation := get("activation")) is None:
        return result
    if activation not in ("Relu", "Sigmoid", "Tanh", "LeakyRelu"):
        raise Declined(f"has the activation {activation!r}, which is not understood")
    attributes = (("alpha", get("activation_alpha", 0.01)),) if activation == "LeakyRelu" else None
    return result.map(lambda cell: algebra.apply(activation, cell, attributes=attributes))


def _einsum(context: Context, node: Node, *operands: Any) -> Traced:
    labels, wanted = inference.einsum_labels(node, operands)
    result, own = operands[0], labels[0]
    if len(operands) == 1:
        return contract(context, result, own, np.ones((), result.dtype), "", wanted)
    for number in range(1, len(operands)):
        later = wanted + "".join(labels[number + 1 :])
        kept = "".join(dict.fromkeys(c for c in later if c in own + labels[number]))
        result, own = contract(context, result, own, operands[number], labels[number], kept), kept
    traced: Traced = result
    return traced


def _convolution(context: Context, node: Node, images: Any, filters: Any, bias: Any = None) -> Traced:
    get, places = node.attributes.get, _BATCH[: len(filters.shape) - 2]
    is_pointwise = all(size == 1 for size in (*filters.shape[2:], *get("strides", ()), get("group", 1)))
    if not is_pointwise or any(get("pads", ())):
        raise Declined("is not a plain 1x1 convolution")
    result = contract(context, images, f"bc{places}", filters.reshape(filters.shape[:2]), "nc", f"bn{places}")
    return result if bias is None else combine(context, "Add", result, bias.reshape((*bias.shape, *[1] * len(places))))


def _matmul_n_bits(
    context: Context,
    node: Node,
    a: Any,
    codes: Any,
    scales: Any,
    zeros: Any = None,
    order: Any = None,
    bias: Any = None,
) -> Traced:
    get = node.attributes.get
    if order is not None or get("weight_prepacked"):
        raise Declined("has its weights in an order of its own")
    shape = node.attributes["N"], node.attributes["K"]
    matrix = quantised.packed_matrices(shape, get("bits", 4), node.attributes["block_size"], codes, scales, zeros)
    result = _matmul(context, a, matrix, b_turned=True)
    return result if bias is None else combine(context, "Add", result, bias)


def _grouped_matmul(context: Context, node: Node, a: Any, matrices: Any, ids: Any, bias: Any = None) -> Traced:
    chosen = moves.gather(context, matrices, ids, 0)
    result = contract(context, a, "mk", chosen, "msnk" if node.attributes.get("transB") else "mskn", "msn")
    return result if bias is None else combine(context, "Add", result, moves.gather(context, bias, ids, 0))


def sum_of_products(context: Context, node: Node, operands: Unsummed, axes: Array | None = None) -> Traced:
    data, weights = operands.data, operands.weights
    rank = max(len(data.shape), len(weights.shape))
    summed, labels = reductions.reduced_axes(node, rank, axes), _BATCH[:rank]
    shapes = [(1,) * (rank - len(value.shape)) + tuple(value.shape) for value in (data, weights)]
    if any(shapes[0][axis] != shapes[1][axis] for axis in summed):
        result: Traced = reductions.RULES["ReduceSum"](context, node, combine(context, "Mul", data, weights), axes)
        return result
    kept = "".join(label for axis, label in enumerate(labels) if axis not in summed)
    result = contract(
        context, data, labels[rank - len(data.shape) :], weights, labels[rank - len(weights.shape) :], kept
    )
    return _in_order(result, kept, labels) if node.attributes.get("keepdims", 1) else result


RULES: dict[str, Callable[..., Any]] = {
    "Conv": _convolution,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GroupedMatMul": _grouped_matmul,
    "MatMul": _gemm,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": _gemm,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
}
