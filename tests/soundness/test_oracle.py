"""The oracle tells a fault from rounding."""

import numpy as np
import pytest

from tests.soundness import oracle, trial
from tests.soundness.net import Net
from tests.soundness.unusual import TIED


def session(keys=lambda net: net.logits, finish=lambda net, y: y):
    net = Net()
    _, ids = net.top_k(keys(net))
    result = finish(net, net.gather(net.pick(net.Softmax(net.logits), ids), ids))
    return oracle.open_session(net.model(result).SerializeToString())


@pytest.mark.parametrize(
    ("finish", "words"),
    [
        (lambda net, y: net.Mul(y, 1.001), "rows of output 0 are off"),
        (lambda net, y: net.Sqrt(y), "by inf"),
        (lambda net, y: net.Transpose(y), "not float32(9, 16)"),
        (lambda net, y: net.Reshape(y, [7, -1]), "fails where the original runs"),
    ],
)
def test_a_fault_is_found(finish, words):
    assert words in oracle.disagreement(session(), session(finish=finish), Net().feed(9))


def test_a_near_tie_is_excused_and_an_exact_one_is_not():
    to_the_last = session(lambda net: net.Add(net.logits, (np.arange(8) * 5e-7).tolist()))
    assert oracle.disagreement(session(), to_the_last, Net().feed(4, logits=TIED))
    near = Net().feed(4, logits=[3, 2 + 3e-7, 0, 2, 0, 0, 0, 0])
    assert oracle.disagreement(session(), to_the_last, near, strict=True)
    assert not oracle.disagreement(session(), to_the_last, near)


def test_a_pass_that_overlooked_the_mutation_would_be_caught():
    """About half of the mutations change what a block computes, and the feeds show it."""
    caught = []
    for seed in range(1, 40 * trial.FAMILY, trial.FAMILY):
        (_, unchanged, *_), (_, mutant, feeds, _) = trial.mutant(seed - 1), trial.mutant(seed)
        if len(mutant.get_outputs()) == 1:
            caught.append(any(oracle.disagreement(mutant, unchanged, feed) for feed in feeds))
    assert np.mean(caught) > 0.4
