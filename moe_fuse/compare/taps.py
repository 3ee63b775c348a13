"""Finds the values at which a block can be watched in both models."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import onnx

from moe_fuse.operators.definitions import DOMAIN, MoECombine, MoEDispatch, MoERouter, operator_of
from moe_fuse.report import BlockReport

PREFIX = "moe_fuse.diff/"
PRODUCTS = ("Einsum", "Gemm", "MatMul", "MatMulNBits")
_RESHAPES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Tap:
    """The names of one block's values."""

    output: str  # in both models
    entries: tuple[str, ...]  # in both: what the gate and the experts read, and what is added to their result
    gate: str | None  # in both: the one product from which the choice follows
    original_ids: str | None
    ids: str
    experts: int
    top_k: int
    is_reversed: bool  # the fused model numbers the experts from the original's last
    router: MoERouter | None  # None for a router that stayed in the graph
    router_inputs: tuple[str, ...]
    mix: str | None
    routed: str | None  # the experts' weighted sum, before anything is added to it

    @property
    def own_output(self) -> str:
        """The fused block's result, ahead of its switch."""
        return f"{PREFIX}own/{self.output}"

    @property
    def in_original(self) -> list[str]:
        return [name for name in (self.output, *self.entries, self.gate, self.original_ids) if name]

    @property
    def in_fused(self) -> list[str]:
        routed = self.routed if self.routed != self.output else None
        return [name for name in (self.own_output, self.ids, *self.router_inputs, self.mix, routed) if name]


def find_taps(original: onnx.GraphProto, fused: onnx.GraphProto, blocks: list[BlockReport]) -> dict[int, Tap]:
    """By position in `blocks`, those whose recorded values are still in both main graphs."""
    finder = _Finder(original, fused)
    return {position: tap for position, block in enumerate(blocks) if (tap := finder.tap(block))}


class _Finder:
    def __init__(self, original: onnx.GraphProto, fused: onnx.GraphProto) -> None:
        self._theirs = {name: node for node in original.node for name in node.output}
        self._ours = {name: node for node in fused.node for name in node.output}
        self._plans = {node.name: node for node in fused.node if operator_of(node) in (MoERouter, MoEDispatch)}
        self._combines = {node.input[1]: node for node in fused.node if operator_of(node) is MoECombine}
        self._constants = {tensor.name for tensor in fused.initializer} | {""}
        for node in fused.node:
            if self._constants.issuperset(node.input) or node.op_type in ("Shape", "Size"):
                self._constants.update(node.output)

    def tap(self, block: BlockReport) -> Tap | None:
        names, top_k = block.get("tensors"), block["top_k"]
        if not (names and top_k and self._is_shared(names["output"]) and (plan := self._plans.get(names["router"]))):
            return None
        router = MoERouter.from_node(plan) if operator_of(plan) is MoERouter else None
        combine = self._combines.get(plan.output[-2])
        choosing = list(self._upstream(plan.input[:1], lambda node: node.op_type not in PRODUCTS))
        gates = [node for node in choosing if node.op_type in PRODUCTS]
        gate = gates[0] if len(gates) == 1 and self._is_shared(gates[0].output[0]) else None
        entries = [self._origin(name) for name in (names["tokens"], *(gate.input if gate else ()))]
        entries += self._addends(names["output"])
        is_contrib = self._theirs[names["output"]].op_type in ("MoE", "QMoE")
        new_steps = {node.op_type for node in choosing if node.output[0] not in self._theirs}
        return Tap(
            output=names["output"],
            entries=tuple(dict.fromkeys(n for n in entries if self._is_shared(n) and n not in self._constants)),
            gate=gate.output[0] if gate else None,
            original_ids=names["original_ids"] if names["original_ids"] in self._theirs else None,
            ids=plan.output[1] if router else plan.input[0],
            experts=router.experts if router else MoEDispatch.from_node(plan).experts,
            top_k=top_k,
            is_reversed=is_contrib and router is not None and not new_steps.isdisjoint({"Gather", "Slice"}),
            router=router,
            router_inputs=tuple(filter(None, plan.input)) if router else (),
            mix=plan.output[0] if router else next(iter(combine.input[2:]), None) if combine else None,
            routed=combine.output[0] if combine else None,
        )

    def _is_shared(self, name: str) -> bool:
        return name in self._theirs and name in self._ours

    def _upstream(self, names: Iterable[str], passes: Callable[[onnx.NodeProto], bool]) -> Iterator[onnx.NodeProto]:
        """The fused model's nodes that give `names` their values, as far back as `passes` allows."""
        pending, seen = list(names), set[str]()
        while pending:
            name = pending.pop()
            if name in self._ours and name not in self._constants and name not in seen:
                node = self._ours[name]
                seen.update(node.output)
                yield node
                pending += node.input if passes(node) else ()

    def _origin(self, name: str) -> str:
        """What the value was reshaped from, since the gate and the experts may each have their own view of it."""
        chain = self._upstream([name], lambda node: node.op_type in _RESHAPES)
        return [name, *(node.output[0] for node in chain if self._is_shared(node.output[0]))][-1]

    def _addends(self, output: str) -> list[str]:
        def is_new(node: onnx.NodeProto) -> bool:
            return node.domain != DOMAIN and (output in node.output or node.output[0] not in self._theirs)

        sums = (node for node in self._upstream([output], is_new) if is_new(node) and node.op_type == "Add")
        return [self._origin(name) for node in sums for name in node.input]
