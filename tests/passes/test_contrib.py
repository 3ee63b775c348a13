"""onnxruntime's own MoE and QMoE, and experts that arrive quantised."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.corpus import EXPORTS, FURTHER_EXPORTS
from tests.passes.editing import attributes
from tests.passes.running import assert_agree, fuse, statuses
from tests.passes.sketch import EXPERTS, FEED, HIDDEN, K, Sketch

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}
WIDTH = 32


def _model(op, layer, **settings):
    """`layer` gives the inputs for a matrix of a shape."""
    sketch = Sketch()
    logits = sketch.op("MatMul", "x", sketch.weights(HIDDEN, EXPERTS))
    rows = WIDTH * (2 if "swiglu_fusion" in settings else 1)
    inputs = [*layer(sketch, rows, HIDDEN), *layer(sketch, HIDDEN, WIDTH)]
    return sketch.model(sketch.op(op, "x", logits, *inputs, k=K, domain="com.microsoft", **settings))


def _plain(sketch, rows, columns):
    return sketch.weights(EXPERTS, rows, columns), sketch.weights(EXPERTS, rows)


@pytest.mark.parametrize("normalise", [0, 1])
@pytest.mark.parametrize(
    "settings", [*({"activation_type": kind} for kind in ("relu", "gelu", "silu", "identity")), SWIGLU, CLAMPED]
)
def test_moe(settings, normalise, tmp_path):
    model = _model("MoE", _plain, normalize_routing_weights=normalise, **settings)
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"], report["blocks"]
    assert_agree(model, fused, [FEED])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block_size", [0, 16])
def test_qmoe(bits, block_size, tmp_path):
    def layer(sketch, rows, columns):
        codes = sketch.random.integers(256, size=(EXPERTS, rows, columns * bits // 8), dtype=np.uint8)
        scales = sketch.random.uniform(0.5, 1, (EXPERTS, rows, *[columns // 16] * bool(block_size))) / 2**bits
        return sketch.constant(codes), sketch.constant(scales.astype(np.float32)), ""

    model = _model("QMoE", layer, expert_weight_bits=bits, **({"block_size": 16} if block_size else {}), **CLAMPED)
    report, fused = fuse(model, tmp_path)
    assert [(b["status"], b.get("weights"), b.get("lossy")) for b in report["blocks"]] == [
        ("fused", f"int{bits}", False)
    ]
    assert any("renormalises" in note for note in report["blocks"][0]["notes"])
    assert_agree(model, fused, [FEED])


def test_a_qmoe_that_the_cpu_provider_lacks_normalises_only_if_asked(tmp_path):
    def layer(sketch, rows, columns):
        codes = sketch.random.integers(256, size=(EXPERTS, rows, columns), dtype=np.uint8)
        return sketch.constant(codes), sketch.constant(np.full((EXPERTS, rows), 1 / 256, np.float32)), ""

    model = _model("QMoE", layer, expert_weight_bits=8, activation_type="swiglu", swiglu_fusion=2)
    report, fused = fuse(model, tmp_path)
    assert statuses(report) == ["fused"], report["blocks"]
    assert "normalize" not in attributes(next(node for node in fused.graph.node if node.op_type == "MoERouter"))


def test_a_token_whose_logits_overflow_gets_zeros_as_in_onnxruntime(tmp_path):
    model = _model("MoE", _plain, activation_type="relu")
    logits = next(node for node in model.graph.node if node.op_type == "MatMul")
    logits.output[0], name = "finite", logits.output[0]
    model.graph.initializer.append(numpy_helper.from_array(np.float32([[0], [1]]), "divisors"))
    model.graph.node.insert(2, onnx.helper.make_node("Div", ["finite", "divisors"], [name]))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    assert_agree(model, fuse(model, tmp_path)[1], [{"x": FEED["x"][:2]}])


def test_an_option_that_is_not_understood_is_declined(tmp_path):
    report, _ = fuse(_model("MoE", _plain, use_sparse_mixer=1), tmp_path)
    assert "use_sparse_mixer=1" in report["blocks"][0]["reason"]


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("gptoss_contrib_qmoe_int4", 4),
        ("gptoss_contrib_qmoe_int8", 8),
        ("hand_dense_linears_nbits4", 4),
        ("hand_dense_linears_nbits4_zero_points", 4),
        ("hand_dense_linears_nbits8", 8),
        ("hand_gather_swiglu_stacked_qdq8", 8),
    ],
)
def test_quantised_weights_keep_their_width_and_values(name, bits, tmp_path):
    export = (EXPORTS | FURTHER_EXPORTS)[name]
    report, fused = fuse(export.path, tmp_path)
    assert {(block["weights"], block["lossy"]) for block in report["blocks"]} == {(f"int{bits}", False)}
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in fused.graph.initializer}
    for node in (node for node in fused.graph.node if node.op_type.startswith("GroupedMatmul")):
        assert (attributes(node)["bits"], tensors[node.input[1]].dtype) == (bits, np.uint8)
    assert_agree(onnx.load(export.path), fused, [export.inputs()])
