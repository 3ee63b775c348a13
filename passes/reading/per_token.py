"""Nodes for terms that no expert has worked on: a matrix with a row for each token, and a column for each slot."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_fuse.arrays import FLOAT32
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Fused, Operand, Output, converted, standard
from moe_fuse.passes.reading.router import Router
from moe_fuse.passes.reading.sources import Sources
from moe_fuse.passes.reading.sums import Slots
from moe_fuse.passes.tracing import algebra, rows
from moe_fuse.passes.tracing.terms import BOOL, ID_OPERATORS, INT64, Term, chosen_id, const, term

INT32 = np.dtype(np.int32)


class PerToken:
    """What the model already computes is read. Only what hangs on a replaced choice is computed again."""

    def __init__(self, sources: Sources, router: Router | None) -> None:
        self._sources, self._router = sources, router
        self._done: dict[Slots, Operand] = {}
        self.tells_slots_apart = False
        self.router_node: Fused | None = None
        if router:
            logits = converted(self.columns((router.logits,)), FLOAT32)
            if not getattr(logits, "has_rows", False):
                raise Declined("its scores are the same for all tokens")
            inputs = {"logits": logits, "selection_bias": router.selection_bias, "expert_scale": router.expert_scale}
            self.router_node = Fused(router.op, {role: value for role, value in inputs.items() if value is not None})
            self.tells_slots_apart = False

    def columns(self, terms: Slots) -> Operand:
        """The terms side by side. Where they are all the same, there is only one, which broadcasts."""
        terms = terms[:1] if len(set(terms)) == 1 else terms
        if terms not in self._done:
            self._done[terms] = self._columns(terms)
        return self._done[terms]

    def as_float32(self, terms: Slots) -> Operand:
        """The router's own output is not rounded to 16 bits and back."""
        if self._router and self.router_node and terms == self._router.mix:
            return Output(self.router_node, "mix", FLOAT32)
        return converted(self.columns(terms), FLOAT32)

    def _columns(self, terms: Slots) -> Operand:
        router, first = self._router, terms[0]
        if router and self.router_node and terms == router.mix:
            return converted(self.as_float32(terms), first.dtype)
        is_replaced = router and any(router.choice in t.choices for t in terms)
        is_constant = all(t.op in ("const", "weights") and not t.args for t in terms)
        if not is_replaced and not is_constant and (found := self._sources.find(terms)) is not None:
            self.tells_slots_apart |= len(terms) > 1
            return found
        if len(terms) > 1 and first.width > 1:
            raise Declined("each slot has a row of its own, which no value of the model holds")
        if all(t.op == "const" for t in terms):
            self.tells_slots_apart |= len(terms) > 1
            return np.array([[t.data for t in terms]] if terms[1:] else first.data, first.dtype)
        if all(t.op == "id" for t in terms):
            return self._ids(terms)
        tables = [None if t.op in ID_OPERATORS else algebra.function_of_id(t) for t in terms]
        if all(table and np.array_equal(table[1], tables[0][1]) for table in tables):  # type: ignore[index]
            slots = tuple(table[0] for table in tables if table)
            return standard("Gather", tables[0][1], self.columns(slots))  # type: ignore[index]
        if all(t.op == "part" and t.args == first.args for t in terms):
            return self._part(first.args[0], [position for t in terms for position in t.data])
        if all(t.op == "case" for t in terms):
            return self.columns(tuple(map(as_where, terms)))
        require_alike(terms)
        return self._step(terms)

    def _ids(self, terms: Slots) -> Operand:
        router = self._router
        if not router or not self.router_node or any(t.data[0] is not router.choice for t in terms):
            if len(terms) == 1:
                raise Declined("the chosen ids are in no value of the model")
            return standard("Concat", *(self.columns((t,)) for t in terms), axis=1)
        ranks = [t.data[1] for t in terms]
        if max(ranks) >= router.op.k:
            raise Declined("it also reads the scores of experts that it does not run", router.choice.node)
        if ranks == list(range(router.op.k)):
            return converted(Output(self.router_node, "ids", INT32), INT64)
        self.tells_slots_apart = True
        every = self.columns(tuple(chosen_id(router.choice, rank) for rank in range(router.op.k)))
        return standard("Gather", every, ranks, axis=1)

    def _part(self, row: Term, positions: list[int]) -> Operand:
        whole = self.columns((row,))
        self.tells_slots_apart |= not row.choices
        if positions == list(range(row.width)):
            return whole
        self.tells_slots_apart |= bool(row.choices)
        return standard("Gather", whole, positions, axis=1)

    def _step(self, terms: Slots) -> Operand:
        first = terms[0]
        op, operands = first.op, list(zip(*(t.args for t in terms), strict=True))
        if op in ("given", "clipped"):
            return self._given(first, converted(self.columns(operands[0]), INT64))
        if op == "weights":
            bank = np.asarray(first.data.read())
            return standard("Gather", bank, standard("Reshape", self.columns(operands[0]), [-1])) if operands else bank
        if op == "pick" and len(set(operands[0])) == 1:
            row, index = self.columns(operands[0]), self.columns(operands[1])
            if getattr(row, "has_rows", False):
                return standard("GatherElements", row, index, axis=1)
            return standard("Gather", standard("Reshape", row, [-1]), index)
        if len(terms) > 1 and not rows.is_elementwise(first):
            return standard("Concat", *(self._with_rows(t) for t in terms), axis=1)
        if op == "row":
            return self._row(first)
        if op == "Add" and len(terms) == 1 and (shares := self._of_every_slot(first)):
            return standard("ReduceSum", self.columns(shares), axes=[1])
        return step_of(
            first, [self.columns(operand) for operand in operands if op != "product" or operand is operands[0]]
        )

    def _row(self, row: Term) -> Operand:
        if len(row.args) == row.width and len(set(row.args)) > 1:
            return self.columns(row.args)
        return standard("Concat", *map(self._with_rows, row.args), axis=1)

    def _with_rows(self, value: Term) -> Operand:
        result = self.columns((value,))
        if not getattr(result, "has_rows", False):
            raise Declined("a constant stands among a token's numbers")
        return result

    def _of_every_slot(self, total: Term) -> Slots | None:
        """The terms of a sum that has the same step for each of the router's slots."""
        parts = _added(total)
        is_even = self._router and len(parts) == self._router.op.k and len({part.form for part in parts}) == 1
        return tuple(parts) if is_even and total.width == 1 and len(set(parts)) == len(parts) else None

    @staticmethod
    def _given(index: Term, ids: Operand) -> Operand:
        if index.op == "clipped":
            other = np.array(index.data - 1, INT64)
            is_known = standard(
                "And",
                *(standard(op, ids, np.array(n, INT64), dtype=BOOL) for op, n in (("Greater", -1), ("Less", other))),
            )
            return standard("Where", is_known, ids, other, dtype=INT64)
        # The Gather counts a negative id from the end, and fails on one out of range, as the original's does.
        return converted(
            standard("Gather", np.arange(index.data, dtype=INT64), ids) if index.data else ids, index.dtype
        )


def _added(total: Term) -> list[Term]:
    return [part for arg in total.args for part in _added(arg)] if total.op == "Add" else [total]


def as_where(value: Term) -> Term:
    """A case, in ONNX's operators."""
    result = value.args[0]
    for slot, hit in algebra.hits_of(value).items():
        holds = term("Equal", (slot, const(value.data[0], slot.dtype)), None, BOOL)
        result = term("Where", (holds, hit, result), None, value.dtype, max(hit.width, result.width))
    return result


def require_alike(terms: Sequence[Term]) -> None:
    if len({(t.op, t.data, t.dtype, t.width, len(t.args)) for t in terms}) > 1:
        raise Declined("a token's choices are not all treated alike")


def step_of(value: Term, inputs: Sequence[Operand]) -> Operand:
    """The node for one step on rows, with the operands given."""
    op = value.op
    if op == "product" and not value.args[1].args:
        return standard("MatMul", inputs[0], np.ascontiguousarray(value.args[1].data.read()[0].T))
    if op == "part":
        return standard("Gather", inputs[0], list(value.data), axis=1)
    if op in rows.REDUCTIONS:
        return standard(op, inputs[0], axes=[1])
    if op in rows.SOFTMAXES:
        return standard(op, inputs[0], axis=1)
    if not rows.is_elementwise(value):
        raise Declined("it needs a size, a position or a number that no value of the model holds for each token")
    attributes: dict[str, Any] = dict(value.data or ())
    return standard(op, *inputs, dtype=value.dtype, **attributes)
