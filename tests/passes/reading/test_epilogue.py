"""What goes inside a GroupedMatmul, and what must not."""

import pytest

from moe_fuse.arrays import FLOAT16, FLOAT32
from moe_fuse.passes.reading.epilogue import read_layer
from moe_fuse.passes.tracing import formulas
from moe_fuse.passes.tracing.algebra import apply, cast
from moe_fuse.passes.tracing.formulas import with_number
from tests.passes.symbols import leaf, product, top_k

[ID] = top_k(leaf("keys", 3), 1)
GATE, UP = (product(leaf("x", 4), seed, ID) for seed in range(2))
HALF_GATE, HALF_UP = (product(leaf("x", 4, FLOAT16), seed, ID, dtype=FLOAT16) for seed in range(2))
WIDE = apply("Mul", apply("Relu", cast(HALF_GATE, FLOAT32)), cast(HALF_UP, FLOAT32))
CLAMPED_UP = with_number("Add", with_number("Min", with_number("Max", UP, -7), 7), 1)


@pytest.mark.parametrize(
    ("value", "attributes"),
    [
        (GATE, {}),
        (formulas.gelu(GATE), {"activation": "gelu"}),
        (apply("Mul", UP, formulas.gelu(GATE, "tanh")), {"activation": "gelu_tanh", "gated": 1}),
        (formulas.silu(with_number("Max", HALF_GATE, -65504)), {"activation": "silu"}),
        (cast(WIDE, FLOAT16), {"activation": "relu", "gated": 1}),
        (
            apply("Mul", formulas.silu(with_number("Min", GATE, 7), 2), CLAMPED_UP),
            {"activation": "silu", "alpha": 2, "gated": 1, "gate_max": 7, "up_min": -7, "up_max": 7, "up_offset": 1},
        ),
    ],
)
def test_a_built_in_epilogue(value, attributes):
    assert read_layer(value).op.attributes() == {"in_features": 4, "out_features": 4, **attributes}


@pytest.mark.parametrize(
    "value",
    [
        WIDE,  # the node's output would be narrower
        apply("Relu", cast(cast(GATE, FLOAT16), FLOAT32)),
        with_number("Min", formulas.silu(GATE), 7),
        formulas.silu(with_number("Max", GATE, -7)),
        apply("Mul", with_number("Min", GATE, 7), apply("Sigmoid", GATE)),
        with_number("Mul", with_number("Mul", GATE, 1e-30), 1e30),
        apply("Mul", with_number("Mul", GATE, 0.5), with_number("Add", apply("Erf", with_number("Mul", GATE, 0.7)), 1)),
    ],
)
def test_anything_else_is_no_epilogue(value):
    assert read_layer(value) is None
