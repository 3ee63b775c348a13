"""The rules that drop a step, and the steps that they must keep."""

import numpy as np
import pytest

from moe_fuse.arrays import FLOAT16, FLOAT32
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing import algebra, merging, rows
from moe_fuse.passes.tracing.algebra import apply, cast, where
from moe_fuse.passes.tracing.sizes import unknown
from moe_fuse.passes.tracing.terms import INT64
from tests.passes.symbols import leaf, number, product, top_k

X, KEYS = leaf("x", 4), leaf("keys", 3)
FIRST, SECOND = top_k(KEYS)


def _is(slot, expert):
    return apply("Equal", slot, number(expert, INT64))


def test_only_neutral_steps_vanish():
    assert apply("Add", apply("Mul", number(1), X), number(0)) is X
    assert cast(cast(X, np.dtype(np.float64)), FLOAT32) is X
    assert cast(cast(X, FLOAT16), FLOAT32) is not X
    assert apply("Sub", apply("Add", X, number(1e8)), number(1e8)) is not X
    assert apply("Min", X, number(65504)) is not X


def test_a_function_of_an_id_is_computed_for_every_id():
    assert apply("Min", FIRST, number(2, INT64)) is FIRST
    assert apply("GreaterOrEqual", FIRST, number(3, INT64)).is_zero
    slot, table = algebra.function_of_id(where(_is(FIRST, 2), number(0, INT64), apply("Add", FIRST, number(1, INT64))))
    assert (slot, table.tolist()) == (FIRST, [1, 2, 0])


def test_a_position_is_exact_only_while_its_type_holds_it():
    token = algebra.amount(unknown())
    position = apply("Add", apply("Mul", token, number(2, INT64)), number(1, INT64))
    assert apply("Div", position, number(2, INT64)) is token
    assert apply("Less", position, number(512, INT64)).op == "Less"
    rounded = apply("Sub", apply("Add", cast(token, FLOAT32), number(1e9)), number(1e9))
    assert rounded is not cast(token, FLOAT32)


def test_cases_of_one_choice_exclude_each_other_and_those_of_two_do_not():
    [other] = top_k(leaf("others", 3), 1)
    assert algebra.vanishes(where(_is(FIRST, 0), X, number(0)), _is(SECOND, 0))
    assert not algebra.vanishes(where(_is(FIRST, 0), X, number(0)), _is(SECOND, 1))
    assert not algebra.vanishes(where(_is(other, 0), X, number(0)), _is(SECOND, 0))


def test_a_sum_over_all_experts_is_a_sum_over_the_slots():
    def total(experts):
        scores = [rows.part_of(KEYS, [expert]) for expert in experts]
        hits = zip(experts, scores, strict=True)
        return algebra.add(*(where(_is(slot, e), score, number(0)) for e, score in hits for slot in (FIRST, SECOND)))

    assert merging.collapsed(total([0, 1, 2])) is algebra.add(rows.pick(KEYS, FIRST), rows.pick(KEYS, SECOND))
    assert merging.collapsed(total([0, 1])) is total([0, 1])


def test_experts_merge_if_only_their_constants_differ():
    products = [product(X, seed) for seed in range(3)]
    biased = [apply("Add", result, number(bias)) for result, bias in zip(products, (0, 1, 2), strict=True)]
    merged = merging.choose(FIRST, [apply("Relu", result) for result in biased])
    assert (merged.op, merged.indices) == ("Relu", {FIRST})
    with pytest.raises(Declined, match="expert 2 has Tanh"):
        merging.choose(FIRST, list(map(apply, ("Relu", "Relu", "Tanh"), products)))


def test_half_of_a_product_is_a_product_with_half_the_matrix():
    whole = product(X, 0)
    odd = rows.rearranged(apply("Relu", whole), 4, rows.digit_change([4], [0], {0: range(1, 4, 2)}))
    np.testing.assert_array_equal(odd.args[0].args[1].data.read(), whole.args[1].data.read()[:, 1::2])
