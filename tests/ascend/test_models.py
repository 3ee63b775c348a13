"""Whole models: lowered, written, run on a stock onnxruntime and on the emulator."""

import json

import numpy as np
import onnx
import pytest

import moe_fuse
from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.ascend import conversion, operators
from moe_fuse.ascend.backends import sim_runner
from moe_fuse.ascend.lowering import ATC_DOMAIN, from_atc, lower
from moe_fuse.ascend.lowering.rules import RULES
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.files import open_model, tensors
from moe_fuse.graph import edit, facts
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import MoERouter
from tests.ascend.helpers import SOC, normal, parse, run_stock, saved, worst_token_error
from tests.corpus import EXPORTS


def fused(export, tmp_path, **options):
    moe_fuse.fuse(export.path, tmp_path / "fused.onnx", **options)
    return open_model(tmp_path / "fused.onnx")


def emulate(model, feeds, dtype=None):
    return sim_runner(model, soc=SOC, dtype=dtype).run(feeds, [value.name for value in model.proto.graph.output])


# One of each exporter, router and form of block. Releases take all.
TYPICAL = {"deepseekv3_gather_dynamo", "gptoss_dense_optimum", "granitemoe_sorted_hf", "llama4_block_dense_dynamo"}
TYPICAL |= {
    "qwen2moe_loop_ts",
    "qwen3moe_gather_fp16",
    "hand_dense_einsum",
    "hand_gather_gelu",
    "ernie45_gather_unoptimised",
}


@pytest.mark.parametrize(
    "export",
    [
        pytest.param(export, id=name, marks=[] if name in TYPICAL else pytest.mark.release)
        for name, export in EXPORTS.items()
        if export.expect == "fuse"
    ],
)
def test_corpus(export, tmp_path):
    model, feeds = fused(export, tmp_path), export.inputs()
    assert conversion.emit(model.path, tmp_path / "out", soc=SOC).agreement
    path = tmp_path / "out/model.atc.onnx"
    written = onnx.load(path, load_external_data=False)
    assert [node.op_type for node in written.graph.node].count("MoeFuseRouter") == export.blocks
    assert {node.domain for node in written.graph.node} == {ATC_DOMAIN, operators.DOMAIN}
    keys = {entry.key for tensor in written.graph.initializer for entry in tensor.external_data}
    assert keys == {"location", "length"}
    onnx.save(from_atc(written), path.with_name("standard.onnx"))
    onnx.checker.check_model(path.with_name("standard.onnx"), full_check=True)

    expected = run_stock(export.path, feeds)
    for found in (run_stock(path, feeds), emulate(model, feeds)):
        assert max(map(worst_token_error, found, expected)) < (1e-4 if export.dtype == "float32" else 1e-2)


def test_a_router_that_stays_in_the_graph(tmp_path):
    export = EXPORTS["phimoe_loop_ts"]
    assert conversion.emit(export.path, tmp_path / "out", soc=SOC).blocks[0]["status"] == "experts-fused"
    found = emulate(fused(export, tmp_path), export.inputs())
    assert worst_token_error(found[0], run_stock(export.path, export.inputs())[0]) < 1e-4


@pytest.mark.parametrize("kernels", ["own", "cann"])
@pytest.mark.parametrize("biased", [False, True])
def test_a_scale_for_each_expert(biased, kernels, fused_block, tmp_path):
    model = onnx.load(fused_block)
    router = next(node for node in model.graph.node if node.op_type == "MoERouter")
    op, builder = MoERouter.from_node(router), Builder(facts.opset_of(model), "scaled/")
    given = {"logits": router.input[0], "expert_scale": builder.constant(normal(op.experts) + 3)}
    given |= {"selection_bias": builder.constant(normal(op.experts) / 8)} if biased else {}
    bodies.call(builder, op, **{role: (name, FLOAT32) for role, name in given.items()})
    builder.nodes[-1].output[:] = router.output
    edit.replace_nodes(model.graph, builder.nodes)
    bodies.attach(model, builder.functions.values())
    model, feeds = saved(model, tmp_path), {"x": normal(2, 9, 32)}
    conversion.emit(model.path, tmp_path / "out", soc=SOC, kernels=kernels)
    (expected,) = run_stock(model.path, feeds)
    assert worst_token_error(run_stock(fused_block, feeds)[0], expected) > 0.1
    for (found,) in (emulate(model, feeds), run_stock(tmp_path / "out/model.atc.onnx", feeds)):
        assert worst_token_error(found, expected) < 1e-5


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4", "fp8", "mxfp4"])
def test_packed_weights_keep_their_values_and_integers_stay_narrow(weights, tmp_path):
    export, kernel = EXPORTS["hand_gather_swiglu"], "Narrow" if weights.startswith("int") else "Grouped"
    model, feeds = fused(export, tmp_path, weights=weights), export.inputs()
    option = weights if kernel == "Narrow" else None
    notes = conversion.emit(model.path, tmp_path / "out", soc=SOC, weights=option).notes
    assert any("Widened" in note for note in notes) == (kernel == "Grouped")
    path = tmp_path / "out/model.atc.onnx"
    assert f"MoeFuse{kernel}Matmul" in {node.op_type for node in open_model(path).proto.graph.node}
    (expected,) = moe_fuse.session(model.path).run(None, feeds)
    assert (
        max(worst_token_error(found, expected) for (found,) in (emulate(model, feeds), run_stock(path, feeds))) < 1e-5
    )


def test_weights_quantises_an_original_or_a_fused_model_alike(fused_block, tmp_path):
    export, results = EXPORTS["hand_gather_swiglu"], []
    for source in (export.path, fused_block):
        conversion.emit(source, tmp_path / "out", soc=SOC, dtype="fp16", weights="int8")
        results += run_stock(tmp_path / "out/model.atc.onnx", export.inputs())
    assert (results[0] == results[1]).all()
    assert 2e-3 < worst_token_error(results[0], run_stock(export.path, export.inputs())[0]) < 5e-2


def test_weights_turns_floating_codes_into_integers(tmp_path):
    model = fused(EXPORTS["hand_gather_swiglu"], tmp_path, weights="mxfp4")
    conversion.emit(model.path, tmp_path / "out", soc=SOC, weights="int8")
    assert b"MoeFuseNarrowMatmul" in (tmp_path / "out/model.atc.onnx").read_bytes()


def test_packed_dense_matrices_are_unpacked(tmp_path):
    model = fused(EXPORTS["mixtral_gather_dynamo"], tmp_path, dense="int8")
    assert "DenseMatmul" in {node.op_type for node in model.proto.graph.node}
    assert conversion.emit(model.path, tmp_path / "out", soc=SOC).agreement["worst_error"] < 1e-5


def test_lossy_cpu_arithmetic_is_not_held_against_the_lowered_model(tmp_path):
    model = fused(EXPORTS["hand_gather_swiglu"], tmp_path, compute="int8")
    assert conversion.emit(model.path, tmp_path / "out", soc=SOC).agreement["worst_error"] < 1e-5


@pytest.mark.parametrize("taken", [False, True])
def test_a_block_in_a_branch(taken, fused_block, tmp_path):
    model = onnx.load(fused_block)
    block = onnx.helper.make_graph(model.graph.node, "block", [], model.graph.output, model.graph.initializer)
    outer = parse("(float[B,T,32] x, bool c) => (float[B,T,?] z) { z = If<else_branch=e () => (n) { n = Neg(x) }>(c) }")
    outer.graph.node[0].attribute.append(onnx.helper.make_attribute("then_branch", block))
    model.graph.CopyFrom(outer.graph)
    model, feeds = saved(model, tmp_path), {"x": normal(1, 9, 32), "c": np.array(taken)}
    assert "inside If nodes" in conversion.emit(model.path, tmp_path / "out", soc=SOC).notes[-1]
    assert worst_token_error(emulate(model, feeds)[0], run_stock(model.path, feeds)[0]) < 1e-5


def test_a_wrong_lowering_is_caught_and_nothing_is_written(monkeypatch, tmp_path):
    monkeypatch.setitem(RULES, ("", "RMSNormalization"), lambda site: [site.input(0)])
    with pytest.raises(CheckError, match="differs from the fused one"):
        conversion.emit(EXPORTS["gptoss_gather_dynamo"].path, tmp_path / "out", soc=SOC)
    assert not (tmp_path / "out").exists()


def test_diff_counts_the_work_of_each_core(command, fused_block):
    export = EXPORTS["hand_gather_swiglu"]
    words = ("diff", export.path, fused_block, "--backend", "ascend-sim", "--inputs", export.inputs_path)
    outcome = command(*words)
    assert outcome.status == 0 and "not hardware" in outcome.out and "busiest / mean" in outcome.out
    counts = {entry["kernel"]: entry["cores"] for entry in json.loads(command(*words, "--json").out)["kernel_counts"]}
    rows = export.inputs()["x"].size // 32 * export.top_k
    assert len(counts["MoeFuseGroupedMatmul"]) == 20
    assert (
        sum(core["multiply_adds"] for core in counts["MoeFuseGroupedMatmul"]) == rows * 3 * 32 * 24
    )  # gate, up and down


@pytest.mark.parametrize(
    ("name", "option"), [("deepseekv3_gather_dynamo", "bf16"), ("gptoss_sorted_hf", "fp16"), ("phimoe_loop_ts", "bf16")]
)
def test_dtype_narrows_the_weights_and_keeps_routing_and_angles(name, option, tmp_path):
    export, (dtype, rounding) = EXPORTS[name], {"fp16": (FLOAT16, 2**-11), "bf16": (BFLOAT16, 2**-8)}[option]
    model = fused(export, tmp_path)
    agreement = conversion.emit(model.path, tmp_path / "out", soc=SOC, dtype=option).agreement
    assert rounding / 2 < agreement["median_error"] < 10 * rounding

    lowered = lower(model, option).proto
    types = facts.infer_types(lowered)
    producers = {output: node for node in lowered.graph.node for output in node.output}
    pending = [n.input[0] for n in lowered.graph.node if n.op_type in ("MoeFuseRouter", "Cos", "ArgMax")]
    while pending:
        value = pending.pop()
        assert facts.dtype_of(types, value) not in (FLOAT16, BFLOAT16)
        if value in producers and producers[value].op_type not in ("MatMul", "Gemm", "Shape"):
            pending += filter(None, producers[value].input)
    large = [tensor for tensor in lowered.graph.initializer if tensors.is_external(tensor)]
    wide = sum(tensors.byte_size(tensor) for tensor in large if facts.dtype_of(types, tensor.name) != dtype)
    assert wide < sum(map(tensors.byte_size, large)) / 4

    (found, *_), (expected, *_) = emulate(model, export.inputs(), option), run_stock(export.path, export.inputs())
    assert found.dtype == FLOAT32
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.median(errors) < 10 * rounding


def test_an_fp16_model_runs_on_a_stock_onnxruntime(tmp_path):
    export = EXPORTS["deepseekv3_gather_dynamo"]
    conversion.emit(export.path, tmp_path / "out", soc=SOC, dtype="fp16", checked=False)
    found, expected = (run_stock(path, export.inputs())[0] for path in (tmp_path / "out/model.atc.onnx", export.path))
    assert 1e-5 < worst_token_error(found, expected) < 1e-2


def with_projection(fused_block, weights, tmp_path):
    model = onnx.load(fused_block)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "huge"))
    model.graph.node.append(onnx.helper.make_node("MatMul", [model.graph.output[0].name, "huge"], ["projected"]))
    model.graph.output[0].name = "projected"
    return saved(model, tmp_path).path


@pytest.mark.parametrize(("size", "complaint"), [(1e5, "'huge' holds 100000, which overflows"), (6e4, "an overflow")])
def test_what_overflows_fp16_is_refused_and_fits_bf16(size, complaint, fused_block, tmp_path):
    path = with_projection(fused_block, np.full((16, 16), size, np.float32), tmp_path)
    with pytest.raises(CheckError, match=complaint):
        conversion.emit(path, tmp_path / "out", soc=SOC, dtype="fp16")
    assert conversion.emit(path, tmp_path / "out", soc=SOC, dtype="bf16").agreement


def test_dtype_does_not_convert_between_16_bit_types(tmp_path):
    with pytest.raises(MoeFuseError, match="this one is float16"):
        lower(fused(EXPORTS["qwen3moe_gather_fp16"], tmp_path), "bf16")
