"""Choosing a storage, and packing to it and back."""

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx import helper

from moe_fuse import runtime
from moe_fuse.errors import MoeFuseError
from moe_fuse.operators import layouts
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul
from moe_fuse.operators.storage import Quantised, choose_storage, emit_unpack, unpack

OPS = [GroupedMatmul(64, 32), GroupedMatmul(64, 16, gated=1), GroupedMatmul(1, 1), GroupedMatmul(141, 19, gated=1)]
OP = OPS[0]


def normal(op, dtype=np.float32):
    return np.random.default_rng(0).standard_normal((op.in_features, op.weight_rows)).astype(dtype).T


def arriving(op, bits, block_size, zero_points, scale_type=np.float32):
    rng = np.random.default_rng(1)
    blocks = (op.weight_rows, -(-op.in_features // block_size))
    return Quantised(
        rng.integers(0, 2**bits, (op.weight_rows, op.in_features), np.uint8),
        rng.standard_normal(blocks).astype(scale_type).astype(np.float32),
        rng.integers(0, 2**bits, blocks, np.uint8) if zero_points else None,
        bits,
        block_size,
    )


def unpack_in_onnx(op, packed):
    builder = Builder(13, "")
    weights, scales, zero_points = (None if part is None else builder.constant(part) for part in packed)
    plain = emit_unpack(builder, op, (weights, packed.weights.dtype), scales, zero_points)
    output = helper.make_tensor_value_info(plain, onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(builder.nodes, "unpack", [], [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return runtime.session(model.SerializeToString(), kernels=False).run(None, {})[0]


def round_trip(storage, matrix):
    packed = storage.pack(matrix)
    values = unpack(storage.op, packed)
    np.testing.assert_array_equal(unpack_in_onnx(storage.op, packed), values)
    return values


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("portable", [False, True])
def test_auto_keeps_type_and_values(op, dtype, portable):
    matrix = normal(op, dtype)
    storage = choose_storage(op, [matrix], "auto", "fp32", portable)
    assert (storage.lossy, storage.pack(matrix).weights.dtype) == (False, dtype)
    np.testing.assert_array_equal(round_trip(storage, matrix), matrix.astype(np.float32))


def test_auto_narrows_only_if_every_expert_is_bfloat16():
    exact = normal(OP, bfloat16).astype(np.float32)
    assert choose_storage(OP, [exact, exact], "auto", "fp32", False).dtype == bfloat16
    assert choose_storage(OP, [exact, exact], "auto", "fp32", True).dtype == np.float32
    experts = iter([exact, normal(OP), exact])
    assert choose_storage(OP, experts, "auto", "fp32", False).dtype == np.float32
    assert len(list(experts)) == 1


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("bits", "block_size"), [(8, 32), (4, 16), (4, 7), (8, 1000), (2, 32)])
@pytest.mark.parametrize("zero_points", [False, True])
def test_quantised_weights_keep_their_values(op, bits, block_size, zero_points):
    matrix = arriving(op, bits, block_size, zero_points)
    storage = choose_storage(op, [matrix], "auto", "fp32", False)
    assert not storage.lossy
    np.testing.assert_array_equal(round_trip(storage, matrix), matrix.values())


def test_quantised_weights_keep_their_size():
    matrix = arriving(OP, 4, 32, False, np.float16)
    packed = choose_storage(OP, [matrix], "auto", "fp32", False).pack(matrix)
    assert (packed.weights.nbytes, packed.scales.nbytes) == (matrix.codes.size // 2, matrix.scales.size * 2)


def test_experts_quantised_differently_keep_their_values():
    matrices = [arriving(OP, 4, 32, False), arriving(OP, 8, 16, True), normal(OP)]
    storage = choose_storage(OP, matrices, "auto", "fp32", False)
    np.testing.assert_array_equal(round_trip(storage, matrices[1]), matrices[1].values())


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("bits", [8, 4])
def test_quantising_errs_by_half_a_step(op, bits):
    matrix = normal(op)
    matrix[0] = 0
    storage = choose_storage(op, [matrix], f"int{bits}", "fp32", False)
    largest = np.abs(matrix).max(1, keepdims=True)
    bound = largest * (0.5 / (2 ** (bits - 1) - 0.5) + 2**-8)  # the second term: the scale is a bfloat16
    assert storage.lossy
    errors = np.abs(round_trip(storage, matrix) - matrix)
    if bits == 4:  # a block's extreme may be clipped where that serves its other weights
        assert (errors <= 2 * bound).all()
        errors = np.sqrt(np.square(errors).mean(1, keepdims=True))
    assert (errors <= bound).all()


@pytest.mark.parametrize(
    ("source", "weights", "compute", "lossy"),
    [
        (np.float32, "fp16", "fp32", True),
        (np.float16, "bf16", "fp32", True),
        (np.float16, "fp32", "fp32", False),
        (bfloat16, "fp32", "fp32", False),
        (bfloat16, "auto", "bf16", True),
        (bfloat16, "auto", "int8", True),
    ],
)
def test_loss_is_declared(source, weights, compute, lossy):
    assert choose_storage(OP, [normal(OP, source)], weights, compute, False).lossy == lossy


@pytest.mark.parametrize(
    ("value", "weights", "compute", "portable", "message"),
    [
        (1, "fp32", "int8", False, "use --weights int8 or int4"),
        (1, "int4", "bf16", False, "use --weights bf16"),
        (1, "int8", "fp32", True, "rules out --weights int8"),
        (1, "auto", "bf16", True, "rules out --compute bf16"),
        (1e5, "fp16", "fp32", False, "100000 overflows fp16"),
        (np.nan, "int8", "fp32", False, "NaN weights"),
    ],
)
def test_refusals(value, weights, compute, portable, message):
    matrix = normal(OP)
    matrix[3, 5] = value
    with pytest.raises(MoeFuseError, match=message):
        choose_storage(OP, [matrix], weights, compute, portable).pack(matrix)


@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 1), (bfloat16, 2), (np.uint8, 4)])
@pytest.mark.parametrize(("outputs", "inputs"), [(32, 8), (19, 37), (1, 7), (5, 1)])
def test_a_matrix_that_is_stored_transposed_gives_the_same_panels(dtype, depth, outputs, inputs):
    op = GroupedMatmul(inputs, outputs, gated=1)
    matrix = np.random.default_rng(0).uniform(0, 200, (2 * outputs, inputs)).astype(dtype)
    panels = layouts.to_panels(op, np.asfortranarray(matrix), depth)
    np.testing.assert_array_equal(panels, layouts.to_panels(op, matrix, depth))
    np.testing.assert_array_equal(layouts.from_panels(op, panels, inputs), matrix)
