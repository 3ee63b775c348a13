"""The points where routing numbers decide something: top-k, maxima and comparisons.

The probe's logits settle each one, and each is recorded, because a reading holds only if it explains them all.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from moe_fuse.arrays import Array
from moe_fuse.operators import reference
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import arithmetic, concrete
from moe_fuse.passes.tracing.algebra import FUNCTIONS, MASKED, Atom, Formula
from moe_fuse.passes.tracing.cells import Cells, aligned, formula_ids, token_numbers

SELECTIONS = frozenset({"TopK", "ArgMax"})
OPERATORS = SELECTIONS | {"ReduceMax", "ReduceMin", *concrete.COMPARISONS}


@dataclass(frozen=True, eq=False)
class Choice:
    node: Node
    keys: Cells | None  # rivals along the last axis; None for a node that is not understood
    best: Array | None = None  # the positions of the largest keys; None for a comparison

    @property
    def picks(self) -> Array:
        assert self.best is not None
        return self.best

    @property
    def rivals(self) -> Cells:
        assert self.keys is not None
        return self.keys

    @property
    def count(self) -> int:
        return int(self.picks.shape[-1])


class Chooser:
    def __init__(self, logits: Array) -> None:
        self.choices: list[Choice] = []
        self._logits = logits.astype(np.float64)
        self._values: dict[Atom, Array] = {}

    def __call__(self, node: Node, *values: Any) -> Any:
        if any(isinstance(value, Cells) and value.axis is not None for value in values):
            raise Declined("compares or ranks the features of a row")
        if node.op in concrete.COMPARISONS:
            return self.compare(node, node.op, *values)
        cells, extra = values[0], values[1] if values[1:] else None
        axes: tuple[int, ...]
        if node.op in SELECTIONS:
            axes = (normalize_axis_index(node.attributes.get("axis", -1 if node.op == "TopK" else 0), cells.ndim),)
        else:
            axes = arithmetic.reduced_axes(node, cells, extra)
        if len(axes) != 1:
            raise Declined("takes a maximum across tokens")
        count = concrete.array(extra).item() if node.op == "TopK" else 1
        largest = node.attributes.get("largest", node.op != "ReduceMin") == 1
        picked, positions = self._select(node, cells, axes[0], count, largest)
        if node.op == "TopK":
            return picked, positions
        result = positions if node.op == "ArgMax" else picked
        return result if node.attributes.get("keepdims", 1) else arithmetic.without(result, axes)

    def compare(self, node: Node, comparison: str, a: Any, b: Any) -> Array:
        left, right = aligned([a, b])
        pairs = replace(left, codes=np.stack(np.broadcast_arrays(left.codes, right.codes), -1))
        estimates = self._estimate(node, pairs, biased=True)
        self.choices.append(Choice(node, pairs))
        return np.asarray(concrete.COMPARISONS[comparison](estimates[..., 0], estimates[..., 1]))

    def _select(self, node: Node, cells: Cells, axis: int, count: int, largest: bool) -> tuple[Cells, Array]:
        if count > cells.shape[axis]:
            raise ValueError(f"cannot take {count} of {cells.shape[axis]}")
        keys = replace(cells, codes=np.moveaxis(cells.codes, axis, -1))
        keys = keys if largest else keys.map(lambda key: key * -1.0)
        # Without the selection bias, a probe reaches any expert that it favours.
        best = reference.best(self._estimate(node, keys, biased=False), count)
        self.choices.append(Choice(node, keys, best))
        positions = np.moveaxis(best, -1, axis)
        return replace(cells, codes=np.take_along_axis(cells.codes, positions, axis)), positions

    def _estimate(self, node: Node, keys: Cells, biased: bool) -> Array:
        tokens = token_numbers(keys.codes)
        if ((tokens >= 0) & (tokens != tokens.max(-1, keepdims=True))).any():
            raise Declined("ranks tokens against each other, where a router ranks one token's experts", node)
        ids, places = np.unique(formula_ids(keys.codes), return_inverse=True)
        table = np.empty((len(ids), len(self._logits)))
        for row, index in zip(table, ids.tolist(), strict=True):
            formula = keys.algebra.formulas[index]
            is_bias = not biased and formula.number is None and formula.offset > MASKED
            row[:] = self._value(formula, 0.0 if is_bias else formula.offset)
        return np.asarray(table[places.reshape(tokens.shape), tokens])

    def _value(self, formula: Formula, offset: float) -> Array:
        """The formula's value for every token, with `offset` as its constant term."""
        result = np.full(len(self._logits), offset)
        for monomial, coefficient in formula.terms.items():
            if monomial:
                result += coefficient * np.prod([self._atom_value(atom) for atom in monomial], 0)
        return result

    def _atom_value(self, atom: Atom) -> Array:
        if atom not in self._values:
            args = [self._value(arg, arg.offset) if isinstance(arg, Formula) else arg for arg in atom.args]
            match atom.kind:
                case "logit" | "opaque":
                    value = self._logits[:, args[-1] % self._logits.shape[1]]
                    value = value if atom.kind == "logit" else reference.sigmoid(value)
                case "pool":
                    value = np.logaddexp.reduce(np.reshape(args, (-1, len(self._logits))), 0)
                case "softmax":
                    value = np.exp(args[0] - args[1])
                case _:
                    value = FUNCTIONS[atom.kind](*args)
            self._values[atom] = value
        return self._values[atom]
