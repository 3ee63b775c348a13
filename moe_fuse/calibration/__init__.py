"""`--calibrate`: learns what each expert is given, so that its rounding errors can go where they matter least."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.calibration.stages import Stages
from moe_fuse.checking.sessions import Feed
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, operator_of

# An expert's covariance is blended with its layer's, which counts for this many tokens for each input. So an expert
# that the data seldom reaches is rounded for the layer's tokens.
_LAYER_TOKENS = 0.25
_LAYER_ROWS = 8192  # enough to know the layer's covariance
_DAMPING = 0.02  # of the mean variance; it keeps a direction that the data lacks from taking all the error


@dataclass(frozen=True)
class _Sample:
    x: Array
    rows: Array  # the row of x that each sorted row is
    weights: Array  # how much each sorted row counts in the block's result
    offsets: Array


class Statistics:
    """Of the inputs of one GroupedMatmul."""

    def __init__(self, samples: list[_Sample]) -> None:
        self._samples = samples
        self.tokens: list[int] = sum(np.diff(sample.offsets) for sample in samples).tolist()  # type: ignore[union-attr]

    def covariance(self, expert: int) -> Array:
        """Positive definite, at no particular scale."""
        parts = [(sample, slice(*sample.offsets[expert : expert + 2])) for sample in self._samples]
        weights = np.concatenate([sample.weights[own] for sample, own in parts])
        rows = np.concatenate([sample.x[sample.rows[own]] for sample, own in parts])
        squares = weights.astype(np.float64) ** 2
        # A few heavy tokens tell less than many equal ones.
        tokens = float(squares.sum() ** 2 / (squares**2).sum()) if squares.any() else 0.0
        share = tokens / (tokens + _LAYER_TOKENS * rows.shape[1])
        blend = share * _normalised(rows * weights[:, None]) + (1 - share) * self._layer
        return np.asarray(blend + _DAMPING * np.eye(len(blend), dtype=FLOAT32))

    @functools.cached_property
    def _layer(self) -> Array:
        step = max(1, sum(len(sample.x) for sample in self._samples) // _LAYER_ROWS)
        rows = np.concatenate([sample.x[::step] for sample in self._samples])
        doubt = rows.shape[1] / (len(rows) * step + rows.shape[1])  # little data leaves most directions unseen
        return np.asarray((1 - doubt) * _normalised(rows) + doubt * np.eye(rows.shape[1], dtype=FLOAT32))


def _normalised(rows: Array) -> Array:
    """The covariance about zero, with a mean variance of 1."""
    rows = rows.astype(FLOAT32) / (float(np.abs(rows).max(initial=0)) or 1)
    products = rows.T @ rows
    return np.asarray(products / (products.diagonal().mean() or 1))


class Calibration:
    """Ask for the nodes in the order of the graph: the model then runs once, a block at a time."""

    def __init__(self, source: ModelFile, samples: Sequence[Feed]) -> None:
        nodes = source.proto.graph.node
        plans = {node.output[-2]: node.output[-1] for node in nodes if operator_of(node) and len(node.output) > 2}
        # By the offsets of their plan, the inverse and the mix of the sums that weigh their rows.
        sums = {plans.get(n.input[1]): n.input[1:] for n in nodes if operator_of(n) is MoECombine and n.input[2:]}
        self._roles: dict[str, dict[str, str]] = {}
        for node in (node for node in nodes if operator_of(node) is GroupedMatmul):
            roles = dict(zip(GroupedMatmul.inputs, node.input[:5], strict=False))
            roles |= dict(zip(("inverse", "final_mix"), sums.get(roles["offsets"], ()), strict=False))
            self._roles[node.output[0]] = {role: name for role, name in roles.items() if name and role != "weights"}
        self._stages = Stages(source, samples, [name for roles in self._roles.values() for name in roles.values()])

    def observe(self, products: Sequence[NodeProto]) -> list[Statistics] | None:
        """For the products of one block. None for a block inside a subgraph, whose values cannot be watched."""
        if any(node.output[0] not in self._roles for node in products):
            return None
        roles = [self._roles[node.output[0]] for node in products]
        values = self._stages.take([name for own in roles for name in own.values()])
        return [
            Statistics([_sample(node, {role: taken[name] for role, name in own.items()}) for taken in values])
            for node, own in zip(products, roles, strict=True)
        ]


def _sample(node: NodeProto, values: dict[str, Array]) -> _Sample:
    if not np.isfinite(values["x"]).all():
        raise MoeFuseError(f"the calibration data gives {node.name} inputs that are not finite; use other data")
    count = int(values["offsets"][-1])
    rows = values["order"] // GroupedMatmul.from_node(node).k if "order" in values else np.arange(count)
    weights = np.ones(count, FLOAT32)
    if "final_mix" in values:
        weights[values["inverse"]] = values["final_mix"]
    if "mix" in values:
        weights *= values["mix"].ravel()[values["order"]]
    return _Sample(values["x"], rows, weights, values["offsets"])
