"""The nodes' attributes and limits, and what the host code refuses."""

import math

import numpy as np
import pytest
from onnx import helper

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.ascend import limits, operators
from moe_fuse.ascend.emulation import emulator
from moe_fuse.ascend.operators import (
    MoeFuseActivation,
    MoeFuseCombine,
    MoeFuseDispatch,
    MoeFuseGather,
    MoeFuseGroupedMatmul,
    MoeFuseRouter,
)
from moe_fuse.errors import MoeFuseError
from moe_fuse.operators.builder import Builder

GATED = MoeFuseActivation(BFLOAT16, "gelu_tanh", 1, float(np.float32(1.2345678)), 7.0, -math.inf, math.inf, 0.0)
PRODUCT = MoeFuseGroupedMatmul(FLOAT32)


def floats(*shape, dtype=FLOAT32):
    return np.zeros(shape, dtype)


def integers(*shape):
    return np.zeros(shape, np.int32)


def expanded(kind, inputs, outputs=("y",), **attributes):
    builder = Builder(18, "")
    operators.expand(builder, helper.make_node(kind, inputs, outputs, **attributes), FLOAT16)
    return builder.nodes


def test_attributes_are_integers_and_survive_exactly():
    builder = Builder(18, "")
    GATED.add_to(builder, ["x"])
    assert {attribute.type for attribute in builder.nodes[0].attribute} == {builder.nodes[0].attribute[0].INT}
    assert operators.kernel_of(builder.nodes[0]) == GATED


def test_a_plain_product_is_one_node_and_a_gated_one_three():
    (plain,) = expanded("GroupedMatmul", ["x", "w", "offsets", "", "", "bias"], in_features=4, out_features=4)
    assert (plain.input, plain.output) == (["x", "w", "offsets", "bias"], ["y"])
    gated = expanded("GroupedMatmul", ["x", "w", "offsets", "order"], in_features=4, out_features=4, gated=1)
    assert [node.op_type for node in gated] == ["MoeFuseGather", "MoeFuseGroupedMatmul", "MoeFuseActivation"]
    assert operators.kernel_of(gated[1]).output_type == FLOAT32


def test_no_input_or_output_is_left_empty():
    (node,) = expanded("MoERouter", ["logits", ""], ["mix", "", "order"], experts=4, k=2)
    assert node.input == ["logits"]
    assert len(node.output) == 5
    assert all(node.output)


@pytest.mark.parametrize(
    ("op", "shapes", "reason"),
    [
        (MoeFuseRouter(512, 8), [None], None),
        (MoeFuseRouter(513, 8), [None], "513 experts"),
        (MoeFuseDispatch(1000), [None], "1000 experts"),
        (PRODUCT, [None, (512, 65535, 65535)], None),
        (PRODUCT, [None, (8, 65536, 64)], "65536 rows"),
        (PRODUCT, [None, (8, 64, "K")], "not fixed"),
    ],
)
def test_limits(op, shapes, reason):
    found = limits.exceeded(op, shapes)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("op", "inputs", "reason"),
    [
        (MoeFuseRouter(513, 2), [floats(1, 513)], "attribute is out of range"),
        (MoeFuseRouter(8, 9), [floats(1, 8)], "attribute is out of range"),
        (MoeFuseRouter(8, 2, groups=3), [floats(1, 8)], "attribute is out of range"),
        (MoeFuseRouter(8, 2), [floats(1, 2, 8)], "logits must be"),
        (MoeFuseRouter(8, 2), [floats(1, 8), floats(7)], "logits must be"),
        (MoeFuseRouter(8, 2), [floats(1, 8), floats(8, dtype=FLOAT16)], "these types"),
        (MoeFuseRouter(8, 2), [], "number of inputs"),
        (MoeFuseDispatch(513), [integers(1, 2)], "512 experts"),
        (MoeFuseDispatch(4), [integers()], "ids must be"),
        (MoeFuseGather(2), [floats(3, 4), integers(5)], "x must be"),
        (MoeFuseGather(1), [floats(3, 0), integers(3)], "rows are empty"),
        (PRODUCT, [floats(3, 4), floats(2, 5, 4), integers(2)], "x must be"),
        (PRODUCT, [floats(3, 4), floats(2, 5, 4), integers(3), floats(2, 4)], "x must be"),
        (PRODUCT, [floats(1, 65536), floats(1, 1, 65536), integers(2)], "65535"),
        (PRODUCT, [floats(3, 4), floats(2, 5, 4, dtype=FLOAT16), integers(3)], "these types"),
        (MoeFuseGroupedMatmul(FLOAT16), [floats(3, 4), floats(2, 5, 4), integers(3)], "these types"),
        (GATED, [floats(3, 5)], "N even"),
        (MoeFuseCombine(), [floats(5, 4), integers(3, 2)], "rows must be"),
    ],
)
def test_host_code_refuses_a_malformed_node(op, inputs, reason, capfd):
    with pytest.raises(emulator.EmulatorError) as refusal:
        emulator.run(op, inputs)
    assert reason in str(refusal.value) + capfd.readouterr().err


def test_a_missing_emulator_is_named(tmp_path):
    with pytest.raises(MoeFuseError, match="reinstall"):
        emulator.run(MoeFuseDispatch(2), [integers(1, 1)], library=tmp_path / "gone.so")
