"""A lazy expression reads what NumPy computes, whole or cropped."""

import numpy as np
import pytest

from moe_fuse.passes.weights import join, mapped, stored


def _box(random, shape):
    starts = [int(random.integers(size)) for size in shape]
    return tuple(
        range(start, int(random.integers(start, size)) + 1, int(random.integers(1, 4)))
        for start, size in zip(starts, shape, strict=True)
    )


def _step(random, lazy, array):
    axis = int(random.integers(array.ndim))
    match random.integers(6):
        case 0:
            order = random.permutation(array.ndim).tolist()
            return lazy.transpose(order), array.transpose(order)
        case 1:
            first = int(random.choice([size for size in range(1, 13) if array.size % size == 0]))
            second = 2 if array.size // first % 2 == 0 else 1
            shape = tuple(random.permutation([first, second, array.size // first // second]).tolist())
            return lazy.reshape(shape), array.reshape(shape)
        case 2:
            indices = random.integers(-array.shape[axis], array.shape[axis], 4)
            return lazy.take(indices, axis), array.take(indices, axis)
        case 3:
            return join([lazy, mapped(np.negative, array.dtype, lazy)], axis), np.concatenate([array, -array], axis)
        case 4:
            row = random.standard_normal(array.shape[-1])
            return mapped(np.add, array.dtype, lazy, row), array + row
    box = _box(random, array.shape)
    return lazy.crop(box), array[np.ix_(*box)]


@pytest.mark.parametrize("seed", range(5))
def test_random_expressions(seed):
    random = np.random.default_rng(seed)
    for _ in range(60):
        array = random.standard_normal((4, 6, 8))
        lazy = stored("weights", array)
        for _ in range(6):
            lazy, array = _step(random, lazy, array)
            box = _box(random, array.shape)
            np.testing.assert_array_equal(lazy.read(), array, strict=True)
            np.testing.assert_array_equal(lazy.crop(box).read(), array[np.ix_(*box)], strict=True)


def test_an_expert_is_a_view_of_the_stored_tensor():
    array = np.zeros((4, 6, 8), np.float32)
    expert = stored("weights", array).transpose((0, 2, 1)).take(np.array(2), 0)
    assert np.shares_memory(expert.read(), array[2])


@pytest.mark.parametrize("axis", [0, 1])
def test_halves_that_are_joined_in_their_order_are_not_copied(axis):
    array = np.arange(36, dtype=np.float32).reshape(6, 6).T
    gate, up = (stored("weights", array).narrow(axis, half) for half in (range(3), range(3, 6)))
    assert np.shares_memory(join([gate, up], axis).read(), array)
    np.testing.assert_array_equal(join([gate, up], axis).read(), array)
    np.testing.assert_array_equal(join([up, gate], axis).read(), np.roll(array, 3, axis))
