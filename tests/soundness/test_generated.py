"""A slice of the generated cases. `python -m tests.soundness` runs any number."""

import collections

import pytest

from tests.soundness import trial
from tests.soundness.blocks import FORMS, Block

FAMILIES = 27
# From each block the unchanged one, and two mutants.
SEEDS = [
    family * trial.FAMILY + (turn and 1 + (family + 5 * turn) % 11) for family in range(FAMILIES) for turn in range(3)
]


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    return {seed: trial.run(seed, folder) for seed in SEEDS}


def test_the_rules_alone_make_no_wrong_model(trials):
    assert {seed: result for seed, result in trials.items() if result.outcome == "wrong"} == {}


def test_declining_everything_would_not_pass(trials):
    fused = [seed for seed, result in trials.items() if result.outcome != "declined"]
    assert {Block(seed // trial.FAMILY).form for seed in fused} == set(FORMS)
    unchanged = collections.Counter(seed % trial.FAMILY == 0 for seed in fused)
    assert unchanged[True] > 0.7 * FAMILIES
    assert unchanged[False] > 0.3 * FAMILIES
