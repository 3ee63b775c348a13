"""`--calibrate`: learns what each expert is given, so that its rounding errors can go where they matter least."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.calibration.stages import Stages
from moe_fuse.calibration.statistics import Sample, Statistics
from moe_fuse.checking.sessions import Feed
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, operator_of

__all__ = ["Calibration", "Statistics"]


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


def _sample(node: NodeProto, values: dict[str, Array]) -> Sample:
    if not np.isfinite(values["x"]).all():
        raise MoeFuseError(f"the calibration data gives {node.name} inputs that are not finite; use other data")
    count = int(values["offsets"][-1])
    rows = values["order"] // GroupedMatmul.from_node(node).k if "order" in values else np.arange(count)
    weights = np.ones(count, FLOAT32)
    if "final_mix" in values:
        weights[values["inverse"]] = values["final_mix"]
    if "mix" in values:
        weights *= values["mix"].ravel()[values["order"]]
    return Sample(values["x"], rows, weights, values["offsets"], is_shared="order" in values)
