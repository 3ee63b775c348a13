"""Catches a limit on tokens that no probe was large enough to reach.

Two traces of one routing at two sizes show how each count grows. If a count is held against a bound that it is
gaining on, the block behaves differently at some larger size.
"""

import itertools
from typing import Any

import numpy as np

from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node, Source
from moe_fuse.passes.tracing.concrete import COMPARISONS
from moe_fuse.passes.tracing.evaluation import Unknown
from moe_fuse.passes.tracing.layout import RESHAPES
from moe_fuse.passes.tracing.trace import Trace

_BOUNDING = frozenset({*COMPARISONS, "Clip", "Div", "Max", "Min", "Mod", "OneHot", "Sub"})
_UNBOUNDED = 2**31 - 1  # exporters write this, or more, for "to the end"

_DROPS_TOKENS = "limits the tokens that an expert takes (a capacity), and the fused operators drop no tokens"


def refuse_unseen_branches(nodes: list[Node], traces: list[Trace]) -> None:
    """Exporters wrap a squeeze in an If. Anything more in a branch that no probe took is unaccounted for."""
    for node in nodes:
        seen = any(node.outputs[0] in trace.values for trace in traces)
        if not seen and node.op not in RESHAPES and traces[0].graph.source(node.outputs[0]) is Source.DATA:
            raise Declined(f"{node.op} is in a branch that only some input sizes take", node)


def refuse_limits(nodes: list[Node], small: Trace, large: Trace) -> None:
    for node in nodes:
        is_constant = small.graph.source(node.outputs[0]) is Source.CONSTANTS
        if not is_constant and (node.op in _BOUNDING or node.op in ("Slice", "TopK")):
            for before, after in zip(_rivals(node, small), _rivals(node, large), strict=False):
                growths = [(now, now - then) for then, now in zip(before, after, strict=True)]
                for (count, gain), (bound, pace) in itertools.permutations(growths, 2):
                    if count <= bound < _UNBOUNDED and gain > max(pace, 0) + (1 if pace else 0):
                        raise Declined(f"{node.op} {_DROPS_TOKENS}", node)


def _rivals(node: Node, trace: Trace) -> list[list[float]]:
    """Groups of quantities that the node holds against each other."""
    values: list[Any] = [trace.values.get(name) for name in node.inputs]
    if any(isinstance(value, Unknown) for value in values) or not hasattr(trace.values.get(node.outputs[0]), "shape"):
        return []
    if node.op == "TopK":
        return [[values[0].shape[node.attributes.get("axis", -1)], _largest(values[1])]]
    if node.op == "Slice":
        axes = values[3].tolist() if len(values) > 3 and values[3] is not None else range(len(values[2]))
        return [
            [values[0].shape[axis], abs(bound)]
            for bounds in values[1:3]
            for axis, bound in zip(axes, bounds.tolist(), strict=True)
        ]
    return [[_largest(value) for value in values if isinstance(value, np.ndarray)]]


def _largest(value: Any) -> float:
    return float(np.abs(value.astype(np.float64)).max(initial=0))
