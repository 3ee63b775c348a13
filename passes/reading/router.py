"""Reads a router that `MoERouter` can express: its choices first, then its weights."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.operators.definitions import MoERouter, Scoring
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import KnownRouter
from moe_fuse.passes.reading.weighted_sum import Run
from moe_fuse.passes.tracing.algebra import MASKED, Algebra, Formula, close
from moe_fuse.passes.tracing.cells import Cells, formula_ids, token_numbers
from moe_fuse.passes.tracing.choices import SELECTIONS, Choice

_EXACT = 1e-9
_SCORINGS: tuple[Scoring, ...] = ("softmax", "sigmoid", "none")


def owner(weight: Formula) -> int | None:
    """The expert whose logit a weight is made from, denominators aside."""
    logits = [atom.args[0] for atom in weight.atoms(("pool", "reciprocal")) if atom.kind == "logit"]
    return logits[0] if len(logits) == 1 else None


def expert_choices(run: Run) -> list[Choice]:
    """The selections among all of a token's experts, the one that picks most first."""
    shape = run.trace.probe.logits.shape
    wide = [
        c
        for c in run.choices
        if c.keys and c.best is not None and (c.keys.size, c.keys.shape[-1]) == (math.prod(shape), shape[1])
    ]
    return sorted(wide, key=lambda choice: (-choice.count, choice.node.op not in SELECTIONS))


def read_router(runs: list[Run], k: int) -> KnownRouter:
    """The router's `scale` leaves out any constant factor that the experts apply."""
    first = runs[0]
    if unknown := next((choice for choice in first.choices if choice.keys is None), None):
        raise Declined(f"{unknown.node.op} is not a step of any known router", unknown.node)
    if not expert_choices(first):
        raise Declined("the experts are not chosen by a top-k over all of them")
    final = expert_choices(first)[0]
    algebra, experts = first.trace.algebra, first.trace.probe.logits.shape[1]
    op = _read_weights(runs, MoERouter(experts, k))
    grouping = _group_choices(first, final)
    keys = _by_token(grouping[0] if grouping else final, first).formulas()[:experts]
    op = _read_keys(op, keys, algebra, bool(grouping))
    if grouping:
        op = _read_groups(op, grouping, _by_token(final, first))
    for run in runs:
        _confirm(op, keys, run)
    bias = np.array([key.offset for key in keys], np.float32)
    has_ids = final.node.op in ("TopK", "ArgMax") and final.count == k and final.node.outputs[-1] in first.trace.values
    return KnownRouter(op, bias if bias.any() else None, final.node.outputs[-1] if has_ids else None)


def _scores(algebra: Algebra, scoring: Scoring, experts: list[int]) -> list[Formula]:
    logits = [algebra.make("logit", expert) for expert in experts]
    if scoring == "softmax":
        pool = algebra.pool(logits)
        return [algebra.softmax(logit, pool) for logit in logits]
    return [logit.apply("sigmoid") for logit in logits] if scoring == "sigmoid" else logits


def _read_weights(runs: list[Run], op: MoERouter) -> MoERouter:
    algebra, sample = runs[0].trace.algebra, runs[0].terms[0][0].weight
    atoms = {atom.kind: atom for atom in sample.atoms()}
    op = replace(op, scoring=next((s for s in _SCORINGS if s in atoms), "none"), scale=sum(sample.terms.values()))
    if "reciprocal" in atoms:
        total, floor = (atoms["clip"].args[:2]) if "clip" in atoms else (atoms["reciprocal"].args[0], -math.inf)
        op = replace(op, normalize=1, epsilon=total.offset, min_sum=floor)
    scores = _scores(algebra, op.scoring, list(range(op.experts)))
    softmax_of_chosen = "pool" in atoms and len(atoms["pool"].args) < op.experts
    for terms in {terms for run in runs for terms in run.terms}:
        ids = [expert for term in terms if (expert := owner(term.weight)) is not None]
        expected = _scores(algebra, "softmax", ids) if softmax_of_chosen else [scores[expert] for expert in ids]
        divisor = (algebra.sum(expected) + op.epsilon).clip(low=op.min_sum) if op.normalize else algebra.lift(1.0)
        pairs = zip(terms, expected, strict=False)
        if len(set(ids)) != op.k or not all(close(t.weight, e / divisor * op.scale, _EXACT) for t, e in pairs):
            raise Declined("the routing weights are not softmax or sigmoid scores, renormalised or not")
    if softmax_of_chosen:
        # The weights already sum to 1, so dividing by their sum is a constant factor.
        scale = op.scale / max(1 + op.epsilon, op.min_sum)
        return replace(op, select_on="logits", normalize=1, epsilon=0.0, min_sum=-math.inf, scale=scale)
    return op


def _read_keys(op: MoERouter, keys: list[Formula], algebra: Algebra, grouped: bool) -> MoERouter:
    unbiased = [key - key.offset for key in keys]
    if unbiased == keys and not grouped and all(key.atom and key.atom.kind == "log" for key in keys):
        keys = unbiased = [key.atom.operands[0] for key in keys if key.atom]
    scoring = next((s for s in _SCORINGS if unbiased == _scores(algebra, s, list(range(op.experts)))), None)
    if scoring and not grouped and unbiased == keys:
        # Every scoring ranks the experts as their logits do, until rounding makes ties.
        return replace(op, select_on="scores" if scoring == op.scoring else "logits")
    if scoring == op.scoring and op.select_on == "scores":
        return op
    if scoring == "none" and op.select_on == "scores":
        return replace(op, select_on="logits")
    raise Declined("the experts are not ranked by their scores, with or without a bias")


def _by_token(choice: Choice, run: Run) -> Cells:
    """The choice's keys, a row for each token."""
    if choice.rivals.size % run.trace.count == 0:
        keys = replace(choice.rivals, codes=choice.rivals.codes.reshape(run.trace.count, -1))
        tokens = token_numbers(keys.codes)
        if ((tokens < 0) | (tokens == np.arange(run.trace.count)[:, None])).all():
            return keys
    raise Declined(f"{choice.node.op} makes a choice that no known router makes", choice.node)


def _group_choices(run: Run, final: Choice) -> list[Choice]:
    """The best within each group, then the best groups; empty without a group limit."""
    wide = expert_choices(run)
    earlier = [c for c in run.choices if c.best is not None and c.node.index < final.node.index and c not in wide]
    return sorted(earlier, key=lambda choice: choice.node.index) if len(earlier) == 2 else []


def _read_groups(op: MoERouter, grouping: list[Choice], final_keys: Cells) -> MoERouter:
    within, among = grouping
    zeroed = final_keys.algebra.zero in final_keys.formulas()
    op = replace(op, groups=among.rivals.shape[-1], kept_groups=among.count, group_top=within.count)
    supported = op.group_top <= 2 and op.experts % op.groups == 0 and op.k <= op.experts // op.groups * op.kept_groups
    if not supported or (zeroed and (op.select_on == "logits" or op.scoring == "none")):
        raise Declined("the limit on groups of experts is not one that known routers use", among.node)
    return replace(op, group_mask="zero" if zeroed else "exclude")


def _confirm(op: MoERouter, keys: list[Formula], run: Run) -> None:
    """Every choice of the run must be one that `op` makes, or must follow from those."""
    algebra, count = run.trace.algebra, run.trace.count
    final = expert_choices(run)[0]
    grouping = _group_choices(run, final)
    unmasked = np.tile([key.id for key in keys], (count, 1))
    kept = _kept_by_groups(op, grouping, unmasked, run) if grouping else np.ones(unmasked.shape, bool)

    @cache
    def is_mask(index: int) -> bool:
        formula = algebra.formulas[index]
        return formula is algebra.zero if op.group_mask == "zero" else formula.offset <= MASKED

    ranked = formula_ids(_by_token(final, run).codes)
    chosen = np.sort(final.picks.reshape(count, -1)[:, : op.k]).tolist()
    served = [sorted(owner(term.weight) or 0 for term in terms) for terms in run.terms]
    if (ranked != unmasked)[kept].any() or not all(map(is_mask, ranked[~kept].tolist())) or chosen != served:
        raise Declined("the experts that run are not the best k by score", final.node)

    rivals = set(ranked.ravel().tolist())
    logits = {logit.id for logit in _scores(algebra, "none", list(range(op.experts)))}
    weights = {term.weight.id for terms in run.terms for term in terms} | {algebra.zero.id}
    for choice in run.choices:
        operands = set(formula_ids(choice.keys.codes).ravel().tolist()) if choice.keys else {-1}
        # A threshold at the k-th key, or a test of a positive weight against zero, only repeats the top-k.
        repeats = operands <= rivals or (op.scoring != "none" and operands <= weights and _tests_zero(choice))
        # A spelled-out softmax subtracts the largest logit, which cancels.
        repeats |= choice.node.op == "ReduceMax" and operands <= logits
        if choice not in grouping and not repeats:
            raise Declined(f"{choice.node.op} makes a choice that no known router makes", choice.node)


def _tests_zero(choice: Choice) -> bool:
    is_zero = formula_ids(choice.rivals.codes) == choice.rivals.algebra.zero.id
    return choice.best is None and bool(is_zero.any(-1).all())


def _kept_by_groups(op: MoERouter, grouping: list[Choice], unmasked: Array, run: Run) -> Array:
    """Marks the experts [T,E] in each token's best groups."""
    (within, among), algebra, count = grouping, run.trace.algebra, run.trace.count
    size = op.experts // op.groups
    if within.rivals.shape[-1] == size and np.array_equal(formula_ids(_by_token(within, run).codes), unmasked):
        best = np.take_along_axis(unmasked.reshape(-1, size), within.picks.reshape(-1, op.group_top), -1)
        if _by_token(among, run).formulas() == [algebra.sum(algebra.formulas[i] for i in ids) for ids in best.tolist()]:
            kept = np.zeros((count, op.groups), bool)
            np.put_along_axis(kept, among.picks.reshape(count, -1), True, -1)
            return kept.repeat(size, -1)
    raise Declined("the groups of experts are not scored by their best members", among.node)
