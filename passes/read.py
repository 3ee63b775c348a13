"""Explains each block of a model as one description, or says why it cannot."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from moe_fuse.arrays import FLOAT_TYPES
from moe_fuse.operators.bodies import OLDEST_OPSET
from moe_fuse.passes.declined import Declined, OriginalFails
from moe_fuse.passes.description import Block
from moe_fuse.passes.find import Site, find_sites
from moe_fuse.passes.graph import Graph, Node, Source
from moe_fuse.passes.reading import contrib
from moe_fuse.passes.reading.describe import describe
from moe_fuse.passes.reading.probes import Context, Tokens
from moe_fuse.passes.reading.survey import NotRouter, Survey
from moe_fuse.passes.tracing.evaluation import INVALID_OPERANDS, Constants, is_float
from moe_fuse.passes.tracing.shapes import Derived, Outline

UNFORESEEN = "moe-fuse could not read this block"
_FROZEN = (
    "the original cannot run on an input that reaches every expert ({}), so a size was frozen while tracing; "
    "export again with transformers 5 (`moe-fuse export`) or torch.onnx.export(dynamo=True)"
)


@dataclass(frozen=True)
class Refusal:
    """A block that stays as it is."""

    node: Node
    reason: str
    experts: int | None = None
    top_k: int | None = None


def find_candidates(graph: Graph) -> list[Site | Node]:
    """In the order of the graph."""
    candidates: list[Site | Node] = [
        *find_sites(graph),
        *(node for node in graph.nodes if node.op in contrib.OPERATORS),
    ]
    return sorted(candidates, key=lambda found: (found if isinstance(found, Node) else found.gate).index)


class Reader:
    def __init__(self, constants: Constants) -> None:
        self._context = Context(constants)
        self._graph = constants.graph

    def read(self, candidate: Site | Node) -> Block | Refusal | None:
        """None where the candidate proves to be no MoE. Call it in the order of the graph."""
        try:
            with np.errstate(all="ignore"):
                found = self._read_operator(candidate) if isinstance(candidate, Node) else self._read_site(candidate)
        except INVALID_OPERANDS as error:  # one odd block must not cost the user the others
            node = candidate if isinstance(candidate, Node) else candidate.gate
            return Refusal(node, f"{UNFORESEEN} ({error!r}); please report it")
        if not isinstance(found, Block):
            return found
        if reason := self._unsupported(found):
            return Refusal(found.gate, reason, len(found.experts), found.router.k)
        self._context.derived[found.output] = Derived(found.tokens, found.output_shape, found.output_type)
        return found

    def _unsupported(self, block: Block) -> str | None:
        if self._graph.opset < OLDEST_OPSET:
            return f"the model has opset {self._graph.opset}; export it again with opset {OLDEST_OPSET} or later"
        if block.dtype not in FLOAT_TYPES:
            return f"the experts compute in {block.dtype}; float32, float16 and bfloat16 are supported"
        return "its sum is entangled with that of another block" if block.output in self._context.derived else None

    def _read_operator(self, node: Node) -> Block | Refusal:
        try:
            return contrib.read_contrib(node, self._context)
        except Declined as declined:
            return Refusal(node, declined.reason, None, node.attributes.get("k", 1))

    def _read_site(self, site: Site) -> Block | Refusal | None:
        refusals = []
        for tokens in self._inputs_to_try(site):
            survey = Survey(site, self._context, tokens)
            try:
                survey.conduct()
                return describe(survey)
            except NotRouter:
                return None
            except Declined as declined:
                reason = _FROZEN.format(declined.reason) if isinstance(declined, OriginalFails) else declined.reason
                refusals.append(
                    Refusal(declined.node or site.gate, reason, survey.experts or None, survey.stride or None)
                )
        unread = Refusal(site.gate, "the shape of the gate's input cannot be worked out; export the model with shapes")
        return [*refusals, unread][0] if site.has_experts else None

    def _inputs_to_try(self, site: Site) -> Iterator[Tokens]:
        """The gate's input is nearly always the experts' too."""
        shapes, row = self._context.shapes((2, 3)), self._gate_input(site.gate)

        def holds_rows(name: str, width: Outline | None = None) -> bool:
            found = shapes.outline(name)
            return found is not None and is_float(found.dtype) and (not width or found.shape[-1:] == width.shape)

        if first := next((name for name in site.gate_inputs if holds_rows(name, row)), None):
            yield Tokens(first)
        elif row and is_float(row.dtype):
            for leading in ((1, 1), (1,)):
                yield Tokens(site.gate_inputs[0], replace(row, shape=leading + row.shape))
        yield from (Tokens(name) for name in site.other_inputs if name != first and holds_rows(name))

    def _gate_input(self, gate: Node) -> Outline | None:
        """The width and type of the rows that the gate takes, where its weights show them."""
        if gate.op == "Einsum" or self._graph.source(gate.inputs[1]) is not Source.CONSTANTS:
            return None
        if "K" in gate.attributes:
            return Outline((gate.attributes["K"],), self._context.constants[gate.inputs[2]].dtype)
        weights = self._context.constants[gate.inputs[1]]
        if len(getattr(weights, "shape", ())) != 2 or gate.attributes.get("transA"):
            return None
        return Outline((weights.shape[gate.attributes.get("transB", 0)],), weights.dtype)
