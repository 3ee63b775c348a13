"""Operations that exporters spell as several nodes, whose single steps cannot be followed on their own."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from moe_fuse.passes.graph import Graph, Node
from moe_fuse.passes.tracing import arithmetic, products
from moe_fuse.passes.tracing.cells import Cells
from moe_fuse.passes.weights import Lazy


def _made_by(graph: Graph, name: str, op: str) -> Node | None:
    node = graph.producers.get(name)
    return node if node and node.op == op else None


def _operands(node: Node, values: Mapping[str, Any]) -> list[Any]:
    return [values.get(name) for name in node.inputs]


def _product(graph: Graph, node: Node, values: Mapping[str, Any]) -> Any:
    """ReduceSum(rows * weights) over the features."""
    multiplication = _made_by(graph, node.inputs[0], "Mul")
    terms, *axes = _operands(node, values)
    if (
        not multiplication
        or not isinstance(terms, Cells)
        or terms.axis not in arithmetic.reduced_axes(node, terms, *axes)
    ):
        return None
    a, b = _operands(multiplication, values)
    return (
        products.sum_of_products(node, a, b, *axes) if any(isinstance(v, Lazy | np.ndarray) for v in (a, b)) else None
    )


def _softmax(graph: Graph, node: Node, values: Mapping[str, Any]) -> Cells | None:
    """Exp(x) / ReduceSum(Exp(x)), where x may be shifted by its maximum."""
    power, total = _made_by(graph, node.inputs[0], "Exp"), _made_by(graph, node.inputs[1], "ReduceSum")
    if not power or not total or total.inputs[0] != node.inputs[0] or not total.attributes.get("keepdims", 1):
        return None
    scores = values[power.inputs[0]]
    if not isinstance(scores, Cells) or len(axes := arithmetic.reduced_axes(total, *_operands(total, values))) != 1:
        return None
    if shifted := _made_by(graph, power.inputs[0], "Sub"):
        unshifted, shift = _operands(shifted, values)
        if (
            isinstance(unshifted, Cells)
            and shift.shape == values[node.inputs[1]].shape
            and unshifted.shape == scores.shape
        ):
            scores = unshifted
    return arithmetic.softmax(scores, axes[0])


# By the operator of the last node. Each gives None where the nodes before it are not its own.
IDIOMS: dict[str, Callable[[Graph, Node, Mapping[str, Any]], Any]] = {"Div": _softmax, "ReduceSum": _product}
