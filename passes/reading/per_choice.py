"""Nodes for the experts' terms, on the T*k rows that are sorted by expert."""

from collections import Counter
from dataclasses import replace

import numpy as np

from moe_fuse.arrays import FLOAT32, FLOAT_TYPES, Array
from moe_fuse.operators.definitions import MoECombine, MoEDispatch
from moe_fuse.passes.declined import Declined, Diagnosed
from moe_fuse.passes.description import Fused, Operand, Output, converted, standard
from moe_fuse.passes.reading.epilogue import Layer, Linear, before_jumps, read_layer
from moe_fuse.passes.reading.per_token import INT32, PerToken, as_where, require_alike, step_of
from moe_fuse.passes.reading.sources import Sources
from moe_fuse.passes.reading.sums import Mixture, Slots
from moe_fuse.passes.tracing import algebra
from moe_fuse.passes.tracing.terms import INT64, Term, subterms
from moe_fuse.passes.weights import Lazy, join


class PerChoice:
    def __init__(self, mixture: Mixture, per_token: PerToken, sources: Sources) -> None:
        self._mixture, self._per_token, self._sources = mixture, per_token, sources
        self._count = len(mixture.ids)
        self._done: dict[Slots, Operand] = {}
        self._readers = Counter(arg for part in subterms(mixture.rows[0]) for arg in part.args)
        self._before_jumps = before_jumps(mixture.rows[0], is_handed_on=not mixture.is_summed)
        tables = [table[1] for index in mixture.ids if (table := algebra.function_of_id(index))]
        self.experts = max(int(table.max()) for table in tables) + 1
        self.plan = per_token.router_node or Fused(MoEDispatch(self.experts), {"ids": converted(self._ids(), INT32)})
        self._order, self._inverse, self._offsets = (
            Output(self.plan, n, INT32) for n in ("order", "inverse", "offsets")
        )
        self._tokens = self._order if self._count == 1 else standard("Div", self._order, np.array(self._count, INT32))

    def result(self) -> Operand:
        """[T,N]; or [T,k,N] where the experts' results are not summed."""
        mixture = self._mixture
        rows = self._sorted(mixture.rows)
        if not mixture.is_summed:
            return standard("Gather", rows, self._inverse)
        mix = {"mix": self._weights(mixture.mix)} if mixture.mix else {}
        total = Output(Fused(MoECombine(), {"rows": rows, "inverse": self._inverse} | mix), "y", rows.dtype)
        return standard("Add", total, self._per_token.columns((mixture.addend,))) if mixture.addend else total

    def _ids(self) -> Operand:
        ids = self._per_token.columns(self._mixture.ids)
        if len(set(self._mixture.ids)) < self._count or not getattr(ids, "has_rows", False):
            raise Declined("the ids are not one for each token and slot")
        return ids

    def _for_each_choice(self, terms: Slots, value: Operand) -> Operand:
        """[T,k], from what broadcasts to that."""
        if len(set(terms)) == self._count and getattr(value, "has_rows", False):
            return value
        return standard("Expand", value, standard("Shape", self._inverse, dtype=INT64))

    def _weights(self, terms: Slots) -> Operand:
        return self._for_each_choice(terms, self._per_token.as_float32(terms))

    def _sorted(self, terms: Slots) -> Operand:
        if terms not in self._done:
            self._done[terms] = self._with_experts(terms) if terms[0].indices else self._without_experts(terms)
        return self._done[terms]

    def _without_experts(self, terms: Slots) -> Operand:
        first = terms[0]
        if any(t.indices for t in terms):
            raise Declined("a token's choices are not all treated alike")
        if first.op == "weights" and first.args:
            require_alike(terms)
            ids = standard("Reshape", self._sorted(tuple(t.args[0] for t in terms)), [-1])
            return standard("Gather", np.asarray(first.data.read()), ids)
        is_shared = len(set(terms)) == 1
        if first.width == 1 and (not is_shared or first.choices):
            columns = self._for_each_choice(terms, self._per_token.columns(terms))
            return standard("Gather", standard("Reshape", columns, [-1, 1]), self._order)
        if is_shared and not any(part.op == "weights" and part.args for part in subterms(first)):
            value = self._per_token.columns(terms)
            return standard("Gather", value, self._tokens) if getattr(value, "has_rows", False) else value
        found = self._of_each_choice(terms)
        return self._step(terms) if found is None else standard("Gather", found, self._order)

    def _of_each_choice(self, terms: Slots) -> Operand | None:
        """[T*k,K] in the order of the choices, where the model has it as a leaf."""
        found = self._sources.find(terms) if all(t.op == "input" for t in terms) else None
        if found is None or not getattr(found, "has_rows", False):
            return None
        self._per_token.tells_slots_apart = True
        return standard("Reshape", found, [-1, terms[0].width])

    def _with_experts(self, terms: Slots) -> Operand:
        layers = [layer for t in terms if (layer := read_layer(t))]
        is_one_layer = len(layers) == len(terms) and len({layer.op for layer in layers}) == 1
        would_show = is_one_layer and layers[0].approximates and terms[0] in self._before_jumps
        if is_one_layer and not would_show and self._holds_alone(terms[0], layers[0]):
            return self._product(layers)
        if terms[0].op == "product" and terms[0].dtype not in FLOAT_TYPES:
            raise Diagnosed(f"the experts compute in {terms[0].dtype}; float32, float16 and bfloat16 are supported")
        return self._step(terms)

    def _holds_alone(self, result: Term, layer: Layer) -> bool:
        """Whether nothing else reads what lies between the products and the result, which would be computed twice."""
        inner = {part for part in subterms(result) - subterms(layer.row) if part.indices}
        reads = Counter(arg for part in inner for arg in part.args)
        return all(self._readers[part] <= reads[part] for part in inner - {result})

    def _step(self, terms: Slots) -> Operand:
        first = terms[0]
        if all(t.op == "case" for t in terms):
            return self._sorted(tuple(map(as_where, terms)))
        require_alike(terms)
        operands = list(zip(*(t.args for t in terms), strict=True))
        if first.op == "product" and (first.args[1].args or len(set(operands.pop())) > 1):
            raise Declined("a token's choices are not all treated alike")
        inputs = [self._sorted(operand) for operand in operands]
        if first.op == "row" and all(getattr(value, "has_rows", False) for value in inputs):
            return standard("Concat", *inputs, axis=1)
        return step_of(first, inputs)

    def _product(self, layers: list[Layer]) -> Operand:
        first = layers[0]
        for layer, index in zip(layers, self._mixture.ids, strict=True):
            for half, like in zip(layer.halves, first.halves, strict=True):
                if half.product.args[1].args != (index,) or not self._are_the_same(half, like):
                    raise Diagnosed("tokens routed to one expert do not all meet the same weights")
        banks: list[Lazy] = [half.product.args[1].data for half in first.halves]
        matrices = tuple(
            join([bank.narrow(0, range(expert, expert + 1)).reshape(bank.shape[1:]) for bank in banks], 0)
            for expert in range(self.experts)
        )
        biases = [self._bias(half) for half in first.halves]
        bias = np.concatenate(biases, 1) if any(half.bias for half in first.halves) else None
        inputs, per_token = self._input(tuple(layer.row for layer in layers))
        node = Fused(replace(first.op, k=per_token), inputs | {"offsets": self._offsets}, matrices, bias)
        return Output(node, "y", first.row.dtype)

    def _are_the_same(self, a: Linear, b: Linear) -> bool:
        """An exporter may store a weight once for each slot."""
        banks = a.product.args[1].data, b.product.args[1].data
        entries = ([bank.narrow(0, range(e, e + 1)).read() for bank in banks] for e in range(self.experts))
        same_matrices = banks[0] == banks[1] or all(np.array_equal(*pair) for pair in entries)
        return same_matrices and (a.bias is b.bias or np.array_equal(self._bias(a), self._bias(b)))

    def _bias(self, half: Linear) -> Array:
        bias = half.bias
        if bias is None or bias.op == "const":
            values = np.array([[bias.data if bias else 0]])
        else:
            values = bias.data.read() if bias.op == "weights" else bias.data.values[:, None]
        return np.broadcast_to(values[: self.experts].astype(FLOAT32), (self.experts, half.product.width))

    def _input(self, terms: Slots) -> tuple[dict[str, Operand], int]:
        """The product gathers, and weighs, the tokens' rows itself. Returns its inputs and its `k`."""
        weights = None
        if terms[0].op == "Mul" and not terms[0].indices and all(t.op == "Mul" for t in terms):
            for rows, factors in _both_ways(terms):
                if len(set(rows)) == 1 and not rows[0].choices and all(f.width == 1 and f.choices for f in factors):
                    terms, weights = rows, factors
        if len(set(terms)) == 1 and not terms[0].indices and not terms[0].choices:
            x = self._per_token.columns(terms)
            if not getattr(x, "has_rows", False):
                raise Declined("the experts' input is the same for all tokens")
            return {"x": x, "order": self._order} | ({"mix": self._weights(weights)} if weights else {}), self._count
        if (found := self._of_each_choice(terms)) is not None:
            return {"x": found, "order": self._order}, 1
        return {"x": self._sorted(terms)}, 1


def _both_ways(terms: Slots) -> list[tuple[Slots, Slots]]:
    left, right = zip(*(t.args for t in terms), strict=True)
    return [(left, right), (right, left)]
