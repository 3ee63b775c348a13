"""FP8 and MXFP4: what the codes mean, how they are stored, and rounding to them."""

from dataclasses import replace

import numpy as np
import pytest

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.errors import MoeFuseError
from moe_fuse.operators.definitions import GroupedMatmul
from moe_fuse.operators.storage import choose_storage, read_back, unpack
from moe_fuse.quantisation.floats import round_to
from moe_fuse.quantisation.formats import FP8, MXFP4, Quantised

OP = GroupedMatmul(160, 20, gated=1)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], FLOAT32)


def fp8():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 127, (40, 160), np.uint8) | rng.integers(0, 2, (40, 160), np.uint8) << 7
    return Quantised(codes, rng.uniform(1e-4, 1e-3, (40, 2)).astype(FLOAT32), None, 8, 128, floating=True)


def mxfp4():
    rng = np.random.default_rng(0)
    scales = np.exp2(rng.integers(-9, -3, (40, 5))).astype(FLOAT32)
    return Quantised(rng.integers(0, 16, (40, 160), np.uint8), scales, None, 4, 32, floating=True)


def chosen(matrix, weights="auto", compute="fp32"):
    return choose_storage(OP, [matrix], weights, compute, False)


def test_codes_mean_what_the_standard_says():
    np.testing.assert_array_equal(MXFP4.levels, E2M1)
    exponents, fractions = np.divmod(np.arange(127), 8)
    sizes = np.where(exponents, (8 + fractions) * 2.0 ** (exponents - 10), fractions * 2.0**-9)
    np.testing.assert_array_equal(FP8.levels, [*sizes, np.nan, *-sizes, np.nan])


@pytest.mark.parametrize(
    ("source", "shape", "scales"), [(fp8, (4, 40, 16, 4), FLOAT32), (mxfp4, (4, 20, 16, 4), np.uint8)]
)
def test_codes_and_scales_are_kept(source, shape, scales):
    matrix = source()
    for weights in ("auto", source.__name__):
        storage = chosen(matrix, weights)
        packed = storage.pack(matrix)
        assert (storage.op.weight_layout, storage.lossy) == (f"{source.__name__}_panels", False)
        assert (packed.weights.shape, packed.scales.dtype, packed.zero_points) == (shape, scales, None)
        np.testing.assert_equal(vars(read_back(storage.op, packed)), vars(matrix))


@pytest.mark.parametrize(
    ("scale", "zeros", "stored"),
    [
        (2.0**-127, True, np.uint8),
        (0, True, np.uint8),
        (2.0**-127, False, BFLOAT16),
        (2.0**-126, False, np.uint8),
        (-0.25, False, BFLOAT16),
        (1 + 2.0**-10, False, FLOAT16),
        (0.1, False, FLOAT32),
    ],
)
def test_exponents_stand_only_for_the_same_weights(scale, zeros, stored):
    matrix = mxfp4()
    matrix.scales[3, 4] = scale
    matrix.codes[3, 128:] &= 8 if zeros else 15
    storage = chosen(matrix)
    packed = storage.pack(matrix)
    assert packed.scales.dtype == stored
    assert packed.scales[0, 4, 3, 0] != 0
    np.testing.assert_array_equal(unpack(storage.op, packed), matrix.values())


@pytest.mark.parametrize(
    ("source", "part", "value"),
    [(fp8, "codes", 0x7F), (fp8, "codes", 0xFF), (mxfp4, "scales", np.nan), (mxfp4, "scales", 2.0**127)],
)
def test_what_is_not_finite_is_stored_as_values(source, part, value):
    matrix = source()
    getattr(matrix, part)[1, 1] = value
    storage = choose_storage(OP, [source(), matrix], "auto", "fp32", False)
    assert (storage.name, storage.lossy) == ("float32", False)
    np.testing.assert_array_equal(unpack(storage.op, storage.pack(matrix)), matrix.values())
    with pytest.raises(MoeFuseError, match="infinite or NaN"):
        chosen(matrix, source.__name__).pack(matrix)


@pytest.mark.parametrize(
    ("source", "weights", "compute", "name", "losses"),
    [
        (fp8, "auto", "bf16", "fp8", ("bfloat16",)),
        (fp8, "auto", "int8", "int8", ("int8",)),
        (fp8, "int8", "fp32", "int8", ("int8",)),
        (fp8, "mxfp4", "fp32", "mxfp4", ("mxfp4",)),
        (mxfp4, "auto", "int8", "mxfp4", ("int8",)),
        (mxfp4, "auto", "bf16", "mxfp4", ()),
        (mxfp4, "int4", "fp32", "int4", ("int4",)),
        (mxfp4, "fp8", "fp32", "fp8", ()),
        (mxfp4, "bf16", "fp32", "bfloat16", ()),
        (lambda: mxfp4().values().astype(BFLOAT16), "mxfp4", "fp32", "mxfp4", ()),
        (lambda: replace(mxfp4(), floating=False), "mxfp4", "fp32", "mxfp4", ("mxfp4",)),
        (lambda: replace(mxfp4(), floating=False), "fp8", "fp32", "fp8", ()),
    ],
)
def test_a_choice_says_what_it_loses(source, weights, compute, name, losses):
    matrix = source()
    storage = chosen(matrix, weights, compute)
    assert (storage.name, storage.losses) == (name, losses)
    values = matrix if isinstance(matrix, np.ndarray) else matrix.values()
    assert np.array_equal(unpack(storage.op, storage.pack(matrix)), values) == (name not in losses)


@pytest.mark.parametrize(("target", "bound"), [(FP8, 0.028), (MXFP4, 0.115)])
def test_rounding_takes_the_nearest_code(target, bound):
    matrix = np.random.default_rng(0).standard_normal((40, 150), FLOAT32)
    matrix[1], matrix[2] = 0, matrix[2] * 1e-42
    rounded = round_to(target, matrix)
    scales = rounded.scales.repeat(target.block_size, 1)[:, :150]
    least = np.nanmin(np.abs(matrix[..., None] - scales[..., None] * target.levels), -1)
    np.testing.assert_array_equal(np.abs(rounded.values() - matrix), least)
    assert np.linalg.norm(least) < bound * np.linalg.norm(matrix)


def test_an_unknown_layout_is_not_taken_for_another():
    storage = chosen(fp8())
    with pytest.raises(MoeFuseError, match="'fp6_panels' with bits=8 is unknown"):
        unpack(replace(storage.op, weight_layout="fp6_panels"), storage.pack(fp8()))
