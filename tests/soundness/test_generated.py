"""A slice of the generated cases. `python -m tests.soundness` runs any number."""

import collections
import itertools

import pytest

from tests.soundness import trial
from tests.soundness.blocks import FORMS, Block

_BLOCKS_PER_FORM = 3


def _seeds():
    """From the first blocks of each form: the unchanged one, and two mutants."""
    taken = collections.Counter()
    for family in itertools.takewhile(lambda _: taken.total() < _BLOCKS_PER_FORM * len(FORMS), itertools.count()):
        if taken[form := Block(family).form] < _BLOCKS_PER_FORM:
            taken[form] += 1
            yield from (family * trial.FAMILY + variant for variant in (0, 1 + family % 5, 6 + family % 5))


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    return {seed: trial.run(seed, folder) for seed in _seeds()}


def test_the_rules_alone_make_no_wrong_model(trials):
    assert {seed: result for seed, result in trials.items() if result.outcome == "wrong"} == {}


def test_declining_everything_would_not_pass(trials):
    fused = [seed for seed, result in trials.items() if result.outcome != "declined"]
    assert {Block(seed // trial.FAMILY).form for seed in fused} == set(FORMS)
    unchanged = collections.Counter(seed % trial.FAMILY == 0 for seed in fused)
    assert unchanged[True] > 0.7 * len(trials) / 3
    assert unchanged[False] > 0.1 * len(trials)
