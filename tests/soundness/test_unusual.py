"""Each hand-made block is declined or reproduced, by the rules alone."""

import numpy as np
import pytest

from tests.soundness import oracle, respelled, trial, unusual  # noqa: F401  (`respelled` adds its cases)


@pytest.mark.parametrize("build", unusual.CASES, ids=lambda build: build.__name__)
def test_never_a_wrong_model(build, tmp_path):
    case = build()
    session = oracle.open_session(case.model.SerializeToString())
    assert all(np.isfinite(session.run(None, feed)[0]).all() for feed in case.feeds)
    with trial.rules_alone():
        outcome, finding = trial.judge(case.model, session, case.feeds, tmp_path, [True, False], strict=True)
    assert outcome != "wrong", finding
    assert outcome != "declined" or not case.must_fuse, finding
