"""MoERouter takes over a choice only where it selects the same experts."""

import numpy as np
import pytest

from moe_fuse.arrays import FLOAT16
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.reading.router import read_router
from moe_fuse.passes.tracing import algebra, rows
from moe_fuse.passes.tracing.algebra import apply
from moe_fuse.passes.weights import lazy
from tests.passes.symbols import leaf, number, top_k

SCORES = apply("Sigmoid", leaf("logits", 4))


def _picks(scores, ids):
    return tuple(rows.pick(scores, index) for index in ids)


def _biased(scores):
    return apply("Add", scores, algebra.weights(lazy(np.array([[0, 1, 2, 3]], scores.dtype))))


def _in_best_group(keys, mask):
    halves = (rows.part_of(keys, half) for half in ([0, 1], [2, 3]))
    [group] = top_k(rows.joined([rows.along("ReduceMax", half, 2) for half in halves]), 1)
    return rows.joined([algebra.case(e // 2, {group: rows.part_of(keys, [e])}, number(mask)) for e in range(4)])


def test_the_scores_stay_and_the_rest_is_taken_in():
    ids = top_k(_in_best_group(_biased(SCORES), 0))
    picks = _picks(SCORES, ids)
    mix = tuple(apply("Mul", apply("Div", share, algebra.add(*picks)), number(2.5)) for share in picks)
    router = read_router(ids, [mix])
    assert (router.logits, router.mix, router.selection_bias.tolist()) == (SCORES, mix, [0, 1, 2, 3])
    expected = {"scoring": "none", "groups": 2, "group_mask": "zero", "normalize": 1, "scale": 2.5}
    assert router.op.attributes() == {"experts": 4, "k": 2, **expected}


def test_a_scale_is_taken_in_only_if_it_is_that_of_the_slot_s_own_expert():
    ids, table = top_k(SCORES), np.array([1, 2, 3, 4], np.float32)
    picks = _picks(SCORES, ids)
    own, crossed = (
        tuple(apply("Mul", share, algebra.lookup(index, table)) for share, index in zip(picks, order, strict=True))
        for order in (ids, ids[::-1])
    )
    router = read_router(ids, [own])
    assert (router.mix, router.expert_scale.tolist()) == (own, [1, 2, 3, 4])
    router = read_router(ids, [crossed])
    assert (router.mix, router.expert_scale) == (picks, None)


@pytest.mark.parametrize("keys", [_in_best_group(SCORES, -1e4), _biased(algebra.cast(SCORES, FLOAT16))])
def test_keys_that_it_cannot_compute_exactly_are_taken_as_they_are(keys):
    ids = top_k(keys)
    router = read_router(ids, [_picks(SCORES, ids)])
    assert (router.logits, router.mix, router.selection_bias, router.op.groups) == (keys, None, None, 1)


def test_weights_from_the_masked_keys_keep_the_mask_outside():
    keys = _in_best_group(SCORES, 0)
    ids = top_k(keys)
    assert read_router(ids, [_picks(keys, ids)]).logits is keys


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (top_k(SCORES, ties_go_lower=False), "--ties lower"),
        (top_k(SCORES, largest=False), "smallest"),
        (top_k(SCORES, 3)[1:], "not the best k"),
        (top_k(SCORES, 3, is_sorted=False)[:2], "no defined order"),
        (top_k(leaf("logits", 4, np.float64)), "float64"),
    ],
)
def test_any_other_choice_stays(ids, words):
    with pytest.raises(Declined, match=words):
        read_router(ids, [])
