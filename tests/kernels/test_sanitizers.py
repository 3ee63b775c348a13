"""The kernels under AddressSanitizer, UBSan and ThreadSanitizer, on sound nodes and on damaged ones."""

from dataclasses import replace

import numpy as np
import pytest

from moe_fuse.arrays import FLOAT_TYPES
from moe_fuse.operators.definitions import MoERouter
from tests.kernels import cases, model_cases
from tests.kernels.cases import pick
from tests.kernels.drivers import Driver, host_levels

INTEGERS = (-(2**63), -1, 0, 1, 2, 3, 4, 8, 16, 17, 1000, 2**24 + 1, 2**31, 2**63 - 1)
REALS = (np.nan, np.inf, -np.inf, 0.0, -1e38, 1e38)


def damage_attribute(rng, attributes, inputs):
    if attributes:
        name = pick(rng, list(attributes))
        words = (
            "plain",
            "panels",
            "fp8_panels",
            "mxfp4_panels",
            "+0+1",
            "+9",
            "bf16",
            "int8",
            "fp32",
            "none",
            "nonsense",
        )
        kind = type(attributes[name]) if rng.random() < 0.9 else pick(rng, (int, float, str))
        attributes[name] = pick(rng, {int: INTEGERS, float: REALS, str: words}[kind])


def damage_values(rng, attributes, inputs):
    """NaN and infinite numbers, indices out of range, and offsets that do not rise."""
    name = pick(rng, list(inputs))
    array = inputs[name] = inputs[name].copy()
    values = REALS if array.dtype in FLOAT_TYPES else (-(2**31), -1, 0, 1, array.size, 2**31 - 1)
    places = rng.random(array.shape) < pick(rng, (1.5 / (array.size + 1), 0.3, 1))
    with np.errstate(over="ignore"):
        array[places] = rng.choice(values, places.sum()).astype(array.dtype)


def damage_shape(rng, attributes, inputs):
    name = pick(rng, list(inputs))
    shape = list(inputs[name].shape) or [1]
    axis = rng.integers(len(shape))
    shape[axis : axis + 1] = pick(rng, ([], [0], [shape[axis] + 1], [max(shape[axis] - 1, 0)], [shape[axis], 1]))
    inputs[name] = np.resize(inputs[name], shape)


def damage_type(rng, attributes, inputs):
    name = pick(rng, list(inputs))
    inputs[name] = np.zeros(inputs[name].shape, pick(rng, (*FLOAT_TYPES, np.int32, np.uint8)))


def drop_something(rng, attributes, inputs):
    holder = attributes if attributes and rng.random() < 0.5 else inputs
    del holder[pick(rng, list(holder))]


def damaged(rng, case):
    attributes, inputs = dict(case.attributes), dict(case.inputs)
    for _ in range(pick(rng, (1, 1, 2))):
        if inputs:
            damages = (damage_attribute, damage_values) * 2 + (damage_shape, damage_type, drop_something)
            pick(rng, damages)(rng, attributes, inputs)
    return replace(case, attributes=attributes, inputs=inputs)


# Between them, a level for each width of vector. The wide ones take minutes to build.
_WIDE = sorted({*host_levels()[1:2], host_levels()[-1]})


@pytest.fixture(scope="module", params=[["portable"], pytest.param(_WIDE, marks=pytest.mark.release)], ids=",".join)
def sanitised(request, tmp_path_factory):
    flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all"
    return Driver(tmp_path_factory.mktemp("asan"), request.param, flags)


def test_sound_nodes(sanitised):
    sound = cases.valid_cases(seed=1, repeats=1) + model_cases.random_cases(np.random.default_rng(1), repeats=1)
    sound.append(cases.large_output_case(np.random.default_rng(1), ("bf16", "fp32", False)))
    for level in sanitised.levels:
        sanitised.check(sound, level)


def test_damaged_nodes(sanitised):
    for seed, level in enumerate(sanitised.levels):
        rng = np.random.default_rng(seed)
        nodes = [damaged(rng, case) for case in cases.random_cases(rng, repeats=2) * 10]
        nodes += [damaged(rng, case) for case in model_cases.random_cases(rng, repeats=1) * 8]
        ran = [pair for pair in zip(nodes, sanitised.run(nodes, level), strict=True) if not isinstance(pair[1], str)]
        assert 0.2 < len(ran) / len(nodes) < 0.8  # the damage reaches both the checks and the kernels behind them
        for node, outputs in ran:
            if node.kind is MoERouter:  # whatever the logits, each token gets distinct experts and a sound plan
                assert all(len(set(ids)) == len(ids) for ids in outputs[1])
                cases.assert_plan(outputs[2:], outputs[1], node.attributes["experts"])


@pytest.mark.release
def test_concurrent_runs_share_no_data(tmp_path):
    # ThreadSanitizer's shadow memory does not fit beside the address randomisation of newer kernels.
    driver = Driver(tmp_path, host_levels()[-1:], "-Og -fsanitize=thread", launcher=("setarch", "-R"))
    rng = np.random.default_rng(2)
    nodes = [*cases.random_cases(rng, repeats=1), cases.every_height_case(rng, ("int8", "int8", False))]
    nodes += model_cases.random_cases(rng, repeats=1)
    driver.check(nodes, driver.levels[0], threads=3, callers=2)
    np.testing.assert_equal(*(driver.run(nodes, driver.levels[0], threads) for threads in (1, 16)))
