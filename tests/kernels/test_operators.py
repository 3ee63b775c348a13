"""The installed kernels against the NumPy reference, on onnxruntime, at every level that this CPU runs."""

import numpy as np
import pytest

from moe_fuse import runtime
from tests.kernels import cases, model_cases
from tests.kernels.drivers import host_levels
from tests.kernels.sessions import open_case, run_case


@pytest.fixture(params=host_levels())
def level(request, monkeypatch):
    monkeypatch.setenv("MOE_FUSE_CPU", request.param)
    assert runtime.cpu_level() == request.param


@pytest.fixture(scope="module")
def sound():
    rng = np.random.default_rng(0)
    large = [cases.large_output_case(rng, storage) for storage in [("bf16", "fp32", False), ("int8", "int8", False)]]
    return cases.valid_cases(seed=0, repeats=2) + model_cases.random_cases(rng, repeats=4) + large


def test_operators_agree_with_the_reference(level, sound):
    for case in sound:
        case.verify(run_case(case))


def test_the_bits_do_not_depend_on_the_threads():
    rng = np.random.default_rng(1)
    heights = (cases.every_height_case(rng, storage) for storage in cases.STORAGES)
    for case in [*cases.random_cases(rng, 1), *heights, *model_cases.random_cases(rng, 1)]:
        alone, *shared = ([part.tobytes() for part in run_case(case, open_case(case, n))] for n in (1, 2, 5))
        assert shared == [alone, alone], case


@pytest.mark.parametrize("storage", [("bf16", "fp32", False), ("bf16", "bf16", False), ("int8", "int8", False)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(level, storage, poison):
    case = cases.every_height_case(np.random.default_rng(2), storage)
    (clean,) = run_case(case)
    case.inputs["x"][::3, 7] = poison
    (spoilt,) = run_case(case)
    assert not np.isfinite(spoilt[::3]).any()
    np.testing.assert_array_equal(np.delete(spoilt, np.s_[::3], 0), np.delete(clean, np.s_[::3], 0))
