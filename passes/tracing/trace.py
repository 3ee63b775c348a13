"""One run of a block: its shapes and routing are concrete, its floating-point data are formulas."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined, OriginalFails
from moe_fuse.passes.graph import SHAPE_READERS, Node, Source
from moe_fuse.passes.tracing import arithmetic, choices, indexing, layout, products
from moe_fuse.passes.tracing.algebra import Algebra, Formula
from moe_fuse.passes.tracing.cells import Cells, Regrouped, encode
from moe_fuse.passes.tracing.evaluation import Constants, Evaluation, Unknown, cast_type, is_float
from moe_fuse.passes.tracing.idioms import IDIOMS
from moe_fuse.passes.tracing.shapes import Outline, Shapes

_ON_CELLS: dict[str, Callable[..., Any]] = arithmetic.OPERATORS | products.OPERATORS
# The inputs through which a residual or a shared expert can join the routed sum.
_ACCUMULATORS = {"Add": (0, 1), "Sum": range(1 << 10), "ScatterElements": (0,), "ScatterND": (0,)}

FROZEN_SPLIT = (
    "Split has the tokens per expert of the traced input frozen into it, so the export is wrong for any other input; "
    "export again with transformers 5 (`moe-fuse export`) or torch.onnx.export(dynamo=True)"
)
_IN_A_LOOP = "the experts take turns in a Loop or Scan; export with that loop unrolled, by tracing and not by scripting"


@dataclass(frozen=True)
class Probe:
    """The inputs of one run."""

    shapes: Shapes
    tokens: Outline
    gate: Outline
    logits: Array  # [T,E]


class Trace(Evaluation):
    def __init__(self, constants: Constants, algebra: Algebra, tokens: str, logits: str, probe: Probe) -> None:
        super().__init__(constants.graph)
        self.algebra, self.logits, self.probe = algebra, logits, probe
        self.count, experts = probe.logits.shape
        self.chooser = choices.Chooser(probe.logits)
        self.routed = {logits}  # the values that the routing influences
        self.from_rows = {tokens}  # those that the tokens' rows influence
        self.faults: list[Declined] = []  # of a broken export, noted so that the trace can go on to the next
        self._constants = constants
        self._inputs = (tokens, logits)
        self._start = min(self.graph.position(tokens), self.graph.position(logits))
        self.values[tokens] = self._rows(algebra.make("input", range(probe.tokens.shape[-1])), probe.tokens)
        self.values[logits] = self._numbers([algebra.make("logit", expert) for expert in range(experts)], probe.gate)

    def explore(self) -> list[Node]:
        """Runs the nodes that the logits lead to, in order, for as long as their results can be followed."""
        visited: list[Node] = []
        pending = [node.index for node in self.graph.data_consumers(self.logits)]
        heapq.heapify(pending)
        while pending:
            node = self.graph.nodes[heapq.heappop(pending)]
            if not visited or visited[-1] is not node:
                visited.append(node)
                for name in filter(None, node.outputs):
                    # An unknown step of the router is followed further: the experts may still be plain.
                    if not isinstance(self[name], Unknown) or self._router_outline(name):
                        for consumer in self.graph.data_consumers(name):
                            heapq.heappush(pending, consumer.index)
        return visited

    def is_outside(self, name: str) -> bool:
        """Whether the value is data that the block takes in: its own inputs, or anything else that is not followed."""
        if self.graph.source(name) is not Source.DATA:
            return False
        unknown = isinstance(self.values.get(name), Unknown) and name not in self.routed
        return unknown or name in self._inputs or self.graph.position(name) <= self._start

    def given(self, name: str) -> Any:
        if self.graph.source(name) is Source.CONSTANTS:
            return self._constants[name]
        if name in self.graph.loop_inputs:
            return Unknown(Declined(_IN_A_LOOP))
        if self.is_outside(name):
            return Unknown(Declined(f"the block also depends on {name!r}", self.graph.producers.get(name)))
        return None

    def run(self, node: Node, inputs: list[Any]) -> Any:
        data = node.data_inputs
        for influenced in (self.routed, self.from_rows):
            if not influenced.isdisjoint(data):
                influenced.update(node.outputs)
        if any(isinstance(value, Unknown) for value in inputs):
            inputs = [self._stand_in(node, position, value) for position, value in enumerate(inputs)]
            if unknown := next((value for value in inputs if isinstance(value, Unknown)), None):
                return self.failed(node, inputs, unknown.cause)
        if not data or not any(isinstance(value, Cells | Regrouped) for value in inputs):
            return self.compute(node, inputs)
        return self._on_cells(node, inputs)

    def _on_cells(self, node: Node, inputs: list[Any]) -> Any:
        op = node.op
        if op in indexing.OPERATORS:
            return indexing.OPERATORS[op](node, *inputs)
        if op in IDIOMS and (whole := IDIOMS[op](self.graph, node, self.values)) is not None:
            return whole
        if op in _ON_CELLS:
            return _ON_CELLS[op](node, *map(layout.settled, inputs))
        if op in choices.OPERATORS:
            return self.chooser(node, *map(layout.settled, inputs))
        if op == "Cast" and cast_type(node) == np.bool_ and inputs[0].axis is None:
            return ~self.chooser.compare(node, "Equal", inputs[0], np.zeros(()))
        if op == "Split" and self._is_frozen_split(node, *inputs):
            self.faults.append(Declined(FROZEN_SPLIT, node))
            inputs = [inputs[0], np.diff(np.linspace(0, len(inputs[0].codes), len(node.outputs) + 1).astype(int))]
        if op in layout.MOVES or op in layout.JOINS or op in ("Cast", "CastLike", "If"):
            return self.compute(node, inputs)
        raise Declined("is not an operation that the fused experts or router can express")

    def _is_frozen_split(self, node: Node, rows: Any, sizes: Any = None) -> bool:
        """Fixed, unequal shares of rows that the routing has sorted."""
        return (
            sizes is not None
            and self.graph.source(node.inputs[1]) is Source.CONSTANTS
            and node.inputs[0] in self.routed
            and isinstance(rows, Cells)
            and (rows.ndim, rows.axis, node.attributes.get("axis", 0)) == (2, 1, 0)
            and len(node.outputs) == self.probe.logits.shape[1]
            and (len(set(sizes.tolist())) > 1 or sizes.sum() != len(rows.codes))
        )

    def _stand_in(self, node: Node, position: int, value: Any) -> Any:
        """What can take the place of an unknown input: its outline, or its rows as a term of a sum."""
        if not isinstance(value, Unknown) or isinstance(value.cause, OriginalFails) or node.op == "If":
            return value
        name = node.inputs[position]
        if name in self.routed and name in self.from_rows:
            return value
        if node.op in SHAPE_READERS or (node.op, position) == ("CastLike", 1):
            return self.probe.shapes.outline(name) or value
        joins_sum = node.outputs[0] in self.routed and node.outputs[0] in self.from_rows
        if joins_sum and name not in self.routed and position in _ACCUMULATORS.get(node.op, ()):
            outline = self.probe.shapes.outline(name)
            if outline and is_float(outline.dtype) and math.prod(outline.shape[:-1]) == self.count:
                return self._rows(self.algebra.make("foreign", name), outline)
        return value

    def failed(self, node: Node, inputs: list[Any], cause: Declined) -> Any:
        """An unknown step of the router yields fresh routing numbers, which only a kept router can explain."""
        name = node.outputs[0]
        outline = None if isinstance(cause, OriginalFails) else self._router_outline(name)
        if outline is None or not is_float(outline.dtype):
            return Unknown(cause)
        if not any(math.prod(outline.shape[:axis]) == self.count for axis in range(len(outline.shape) + 1)):
            return Unknown(cause)
        self.chooser.choices.append(choices.Choice(node, None))
        columns = range(math.prod(outline.shape) // self.count)
        return self._numbers([self.algebra.make("opaque", name, column) for column in columns], outline)

    def _router_outline(self, name: str) -> Any:
        """The outline of a value that can be part of the router: free of rows, and no larger than the logits."""
        outline = self.probe.shapes.outline(name) if name in self.routed and name not in self.from_rows else None
        return outline if outline is not None and math.prod(outline.shape) <= self.probe.logits.size else None

    def _rows(self, formula: Formula, outline: Outline) -> Cells:
        codes = encode(np.array(formula.id), np.arange(self.count)).reshape(*outline.shape[:-1], 1)
        return Cells(self.algebra, codes, outline.dtype, codes.ndim - 1, outline.shape[-1])

    def _numbers(self, formulas: list[Formula], outline: Outline) -> Cells:
        codes = encode(np.array([formula.id for formula in formulas]), np.arange(self.count)[:, None])
        return Cells(self.algebra, codes.reshape(outline.shape), outline.dtype)
