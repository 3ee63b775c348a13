"""What is said of two sizes holds for every value of their symbols."""

import itertools

import numpy as np
import pytest

from moe_fuse.passes.tracing import sizes
from moe_fuse.passes.tracing.sizes import COMPARISONS, unknown
from tests.passes.sketch import HIDDEN, Sketch
from tests.passes.symbols import statics_of

A, B = unknown(), unknown()
SIZES = [0, 3, A, A + 1, A * 2, A * 2 + 1, A * B, A * B * 2 + A, A - 1, A - B, (A + B) * (A + 2)]


def _at(size, a, b):
    return sizes.substitute(size, lambda symbol: a if symbol in sizes.symbols_of(A) else b)


def test_whatever_is_claimed_is_true():
    claims = 0
    for x, y in itertools.product(SIZES, repeat=2):
        for a, b in itertools.product(range(4), repeat=2):
            left, right = _at(x, a, b), _at(y, a, b)
            if (quotient := sizes.divide(x, y)) is not None:
                assert _at(quotient, a, b) * right == left
            if (parts := sizes.floor_divide(x, y)) and right:
                assert (_at(parts[0], a, b), parts[1]) == divmod(left, right)
            for op, function in COMPARISONS.items():
                verdict = sizes.compare(op, x, y)
                assert verdict in (None, function(left, right))
                claims += verdict is not None
    assert claims > 1000


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (sizes.divide((A + B) * (A + 2), A + B), A + 2),
        (sizes.divide(A * B, 2), None),
        (sizes.floor_divide(A * 2 + 1, 2), (A, 1)),
        (sizes.compare("Equal", A, -1), False),
        (sizes.compare("Greater", A, 8), None),
    ],
)
def test_arithmetic(found, expected):
    assert found == expected


def test_shapes_follow_a_reshape_by_computed_sizes():
    s = Sketch()
    doubled = s.op("Concat", s.op("Mul", s.op("Shape", "x", end=1), 2), [-1], axis=0)
    halves, first = s.op("Reshape", "x", doubled), s.op("Slice", "x", [0], [5])
    statics = statics_of(s.model(halves, first))
    tokens = statics.outline("x").shape[0]
    assert statics.outline(halves).shape == (tokens * 2, HIDDEN // 2)
    assert statics.outline(first).shape[0] not in (5, tokens)


def test_a_constant_that_nothing_asks_for_is_not_computed():
    s = Sketch()
    huge = s.op("Trilu", s.op("ConstantOfShape", np.array([40000, 40000])))
    statics = statics_of(s.model(s.op("Slice", huge, [0, 0], s.op("Shape", "x"))))
    assert statics.outline(huge).shape == (40000, 40000)
    assert huge not in statics.values


def test_an_einsum_broadcasts_its_operands():
    s = Sketch()
    result = s.op("Einsum", "x", s.weights(33, HIDDEN, 4), equation="th,thw->tw")
    assert statics_of(s.model(result)).outline(result).shape == (33, 4)
