import numpy as np
import pytest

from moe_fuse.checking.measures import token_errors
from moe_fuse.compare.outputs import OutputTally
from moe_fuse.compare.wording import percentage, rounded_up


def judged(expected, actual, tolerance=1e-4):
    tally = OutputTally("y")
    tally.add(np.asarray(expected), np.asarray(actual))
    return tally.judge(tolerance)


def test_one_bad_token_does_not_hide_in_an_average():
    expected = np.ones((100_000, 4), np.float32)
    actual = expected.copy()
    actual[7] *= 1.001
    assert judged(expected, actual)["error"] == pytest.approx(1e-3, rel=1e-3)


def test_a_row_that_cancels_is_measured_against_the_others():
    expected = np.array([[1.0], [1.0], [0.0]])
    assert token_errors(expected, expected + 1e-7).max() < 1e-5
    assert token_errors(expected, expected + np.array([[0], [0], [1e-3]])).max() > 1e-4


def test_masked_logits_agree_only_where_both_are_masked():
    assert judged([[1, -np.inf]], [[1, -np.inf]])["passed"]
    for actual in ([[1, np.inf]], [[1, 0.0]], [[np.nan, -np.inf]], [[2, -np.inf]]):
        assert not judged([[1, -np.inf]], actual)["passed"]


def test_no_tolerance_excuses_other_integers_or_shapes():
    assert "integers" in judged([10**9, 1], [10**9, 2], tolerance=1)["problem"]
    assert "shape" in judged(np.ones((2, 3)), np.ones((1, 3)), tolerance=1)["problem"]


def test_rounding_never_flatters():
    assert rounded_up(1.201e-5) == "1.3e-05"
    assert percentage(0.99999) == "99.9%"
