"""Evaluates values on demand, each once, depth first and without recursion."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_fuse.passes.declined import INVALID_OPERANDS, Declined
from moe_fuse.passes.graph import Graph, Node


@dataclass(frozen=True)
class Unknown:
    """A value that cannot be followed. Only a block that needs it is declined."""

    cause: Declined


class Evaluation:
    """A subclass says which values it knows outright and how to run a node."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values: dict[str, Any] = {"": None}

    def given(self, name: str) -> Any:
        """The value if it needs no node to be run; otherwise None."""
        raise NotImplementedError

    def run(self, node: Node, inputs: list[Any]) -> Any:
        """The node's output, or a tuple of them. Raises `Declined` where no rule covers it."""
        raise NotImplementedError

    def needs(self, node: Node) -> tuple[str, ...]:
        """An If needs its condition, and then the outputs of the branch that this takes."""
        condition = self.values.get(node.inputs[0]) if node.op == "If" else None
        if not isinstance(condition, np.ndarray):
            return node.inputs
        return (*node.inputs, *branch_outputs(node, bool(condition.all())))

    def keep(self, name: str, value: Any, node: Node) -> None:
        self.values[name] = value

    def __getitem__(self, name: str) -> Any:
        values, pending = self.values, [name]
        while pending:
            wanted = pending.pop()
            if wanted in values:
                continue
            if (value := self.given(wanted)) is not None:
                values[wanted] = value
                continue
            node = self.graph.producers[wanted]
            needs = self.needs(node)
            if missing := [need for need in needs if need not in values]:
                pending += [wanted, *missing]
            else:
                self._keep_results(node, self._try(node, [values[need] for need in needs]))
        return values[name]

    def _try(self, node: Node, inputs: list[Any]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self.run(node, inputs)
        except Declined as declined:
            if declined.node:
                return Unknown(declined)
            return Unknown(type(declined)(f"{node.proto.op_type} {declined.reason}", node))
        except INVALID_OPERANDS as error:
            return Unknown(Declined(f"{node.proto.op_type} is not understood ({error})", node))

    def _keep_results(self, node: Node, result: Any) -> None:
        if isinstance(result, Unknown):
            result = (result,) * len(node.outputs)
        results = iter(result if isinstance(result, tuple) else (result,))
        for name in node.outputs:
            value = next(results, None)
            if value is None:
                value = Unknown(Declined(f"{node.proto.op_type} has an output that is not understood", node))
            if name and name not in self.values:
                self.keep(name, value, node)


def branch_outputs(node: Node, taken: bool) -> list[str]:
    return [output.name for output in node.attributes["then_branch" if taken else "else_branch"].output]


def require_known(inputs: list[Any]) -> None:
    for value in inputs:
        if isinstance(value, Unknown):
            raise value.cause
