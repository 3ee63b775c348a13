from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import moe_fuse
from moe_fuse import MoeFuseError
from moe_fuse.checking.sessions import OnnxRuntime
from moe_fuse.compare.wording import rounded_up
from moe_fuse.files import open_model
from tests.compare import samples
from tests.compare.samples import Pair, editing, editing_weight
from tests.corpus import EXPORTS

IDS = np.random.default_rng(0).integers(512, size=(2, 40))


def measured(result):
    return [block["measured"] for block in result["blocks"]]


def test_the_figures_are_those_of_running_both_models_by_hand(pair, tmp_path):
    changed = samples.with_changed_expert(pair, tmp_path, layer=2, expert=0, factor=3)
    expected, actual = (
        moe_fuse.session(path).run(None, {"input_ids": IDS})[0].reshape(IDS.size, -1).astype(float) for path in changed
    )
    result = moe_fuse.diff(*changed, inputs={"input_ids": IDS})
    difference, norm = actual - expected, np.linalg.norm
    by_hand = {
        "error": (norm(difference, axis=1) / norm(expected, axis=1)).max(),
        "max_abs_error": abs(difference).max(),
        "max_rel_error": abs(difference).max() / abs(expected).max(),
        "cosine": (actual * expected).sum() / norm(actual) / norm(expected),
        "top1_agreement": (actual.argmax(1) == expected.argmax(1)).mean(),
    }
    assert by_hand["top1_agreement"] < 1
    assert {key: result["outputs"][0][key] for key in by_hand} == pytest.approx(by_hand, rel=1e-4)
    assert (result["inputs"], result["tokens"]) == ("given", IDS.size)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_only_the_block_with_a_changed_expert_is_blamed(pair, tmp_path, backend):
    result = moe_fuse.diff(*samples.with_changed_expert(pair, tmp_path, layer=1, expert=5), backend=backend, tokens=128)
    assert not result["passed"]
    assert result["first_departure"] == 1
    assert [block["passed"] for block in measured(result)] == [True, False, True]
    assert [block.get("suspect_expert") for block in measured(result)] == [None, 5, None]
    assert measured(result)[2]["accumulated_error"] > 1e-3 > 1e-5 > measured(result)[2]["error"]


def test_the_printed_tolerance_passes_and_a_smaller_one_does_not(pair):
    result = moe_fuse.diff(*pair)
    worst = max(entry["error"] for entry in (*result["outputs"], *measured(result)))
    assert moe_fuse.diff(*pair, tolerance=float(rounded_up(worst)))["passed"]
    assert not moe_fuse.diff(*pair, tolerance=worst * 0.9)["passed"]


def test_it_names_what_ran(pair):
    assert "moe-fuse kernels" in moe_fuse.diff(*pair, tokens=1)["backend"]
    assert "function bodies, no kernels" in moe_fuse.diff(*pair, backend="portable", tokens=1)["backend"]


def test_the_emulator_is_named_and_its_work_counted(pair):
    result = moe_fuse.diff(*pair, backend="ascend-sim", tokens=8)
    assert result["passed"]
    assert "not hardware" in result["backend"]
    assert sum(core["multiply_adds"] for kernel in result["kernel_counts"] for core in kernel["cores"]) > 0


def test_on_the_emulator_no_block_is_blamed_for_rounded_matrices_before_it(pair, tmp_path):
    moe_fuse.convert(pair.fused, tmp_path / "dense.onnx", dense="int8")
    result = moe_fuse.diff(pair.original, tmp_path / "dense.onnx", backend="ascend-sim", tokens=8)
    assert result["passed"]
    assert all(block["error"] < 1e-5 < 1e-4 < block["accumulated_error"] for block in measured(result))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_conversion_to_16_bits_passes_and_a_changed_expert_still_fails(pair, tmp_path, dtype):
    options = {"backend": "ascend-sim", "dtype": dtype, "tokens": 32}
    assert moe_fuse.diff(*pair, **options)["passed"]
    changed = samples.with_changed_expert(pair, tmp_path, layer=1, expert=5)
    assert moe_fuse.diff(*changed, **options)["first_departure"] == 1


def test_a_wrong_router_is_no_near_tie(pair, tmp_path):
    with editing(pair.fused, tmp_path / "wrong.onnx") as model, editing_weight(model, "layers.0.moe/router") as gate:
        gate[:, [0, 1]] = gate[:, [1, 0]]
    result = moe_fuse.diff(pair.original, tmp_path / "wrong.onnx", tolerance=100, tokens=64)
    block = measured(result)[0]
    assert result["first_departure"] == 0
    assert block["misrouted"] > 0 == block["near_tie_flips"]
    assert block["routing_agreement"] == 1 - block["misrouted"] / block["tokens"]
    assert "other experts" in block["problem"]


def test_near_tie_flips_are_counted_apart(pair, tmp_path):
    """Experts 0 and 1 tie in the original, and differ by a rounding in the fused model."""
    gate_name = "layers.0.moe/router"
    with editing(pair.original, tmp_path / "tied.onnx") as model, editing_weight(model, gate_name) as gate:
        gate[:, 1] = gate[:, 0]
    tied = samples.fuse(tmp_path / "tied.onnx", tmp_path)
    with editing(tied.fused) as model, editing_weight(model, gate_name) as gate:
        gate[:, 1] *= 1 + 2e-6
    result = moe_fuse.diff(*tied)
    assert result["passed"]
    assert measured(result)[0]["near_tie_flips"] > 0 == measured(result)[0]["misrouted"]
    assert result["outputs"][0]["with_flips"]["error"] > 1e-2
    assert "flips aside" in result["notes"][0]


def test_no_tolerance_excuses_nan(pair, tmp_path):
    with editing(pair.fused, tmp_path / "nan.onnx") as model, editing_weight(model, "head/out") as head:
        head[0, 0] = np.nan
    result = moe_fuse.diff(pair.original, tmp_path / "nan.onnx", tolerance=1e9, tokens=8)
    assert not result["passed"]
    assert result["first_departure"] is None
    assert "NaN" in result["outputs"][0]["problem"]


def test_experts_that_got_no_token_are_pointed_out(pair):
    result = moe_fuse.diff(*pair, tokens=1)
    assert [sum(block["tokens_per_expert"]) for block in measured(result)] == [2, 2, 2]
    assert "18 of 24 experts got no token" in result["notes"][0]


def test_a_model_without_its_record_is_still_compared(pair, tmp_path):
    changed = samples.with_changed_expert(pair, tmp_path, layer=0, expert=3)
    with editing(changed.fused) as model:
        model.ClearField("metadata_props")
    result = moe_fuse.diff(*changed, tokens=64)
    assert not result["passed"]
    assert "no record of its blocks" in result["notes"][0]


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_lossy_model_is_held_to_its_own_bound(pair, tmp_path, weights):
    lossy = samples.fuse(pair.original, tmp_path, weights=weights)
    result = moe_fuse.diff(*lossy)
    assert result["passed"]
    assert all(1e-4 < block["error"] < block["tolerance"] for block in measured(result))
    assert not moe_fuse.diff(*lossy, tolerance=1e-4, tokens=8)["passed"]


def test_an_output_of_zeros_fails_however_many_lossy_blocks_there_are(tmp_path):
    lossy = samples.build(tmp_path, replace(samples.SMALL, layers=6), weights="int4")
    with editing(lossy.fused) as model, editing_weight(model, "head/out") as head:
        head[:] = 0
    assert not moe_fuse.diff(*lossy, tokens=8)["outputs"][0]["passed"]


def test_the_reference_does_not_quantise_activations(tmp_path):
    random, size, block = np.random.default_rng(0), 64, 32
    codes = random.integers(256, size=(size, size // block, block), dtype=np.uint8)
    x = random.standard_normal((4, size), np.float32)
    attributes = {"K": size, "N": size, "bits": 8, "block_size": block, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", ["x", "codes", "scales"], ["y"], domain="com.microsoft", **attributes)
    weights = {"codes": codes, "scales": np.ones(size * size // block, np.float32)}
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy")
    graph = helper.make_graph([node], "product", *ends, [numpy_helper.from_array(v, k) for k, v in weights.items()])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), tmp_path / "product.onnx")
    (y,) = OnnxRuntime(open_model(tmp_path / "product.onnx"), kernels=False).run({"x": x}, ["y"])
    exact = x @ (codes.reshape(size, size) - 128.0).T
    assert np.linalg.norm(y - exact) < 1e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"ids": IDS}}, "lacks the input 'input_ids'"),
        ({"inputs": {"input_ids": IDS, "mask": IDS}}, "'mask', which is no input"),
        ({"inputs": {"input_ids": IDS[0]}}, "save it with that type and shape"),
        ({"inputs": {"input_ids": IDS / 2}}, "save it with that type and shape"),
        ({"inputs": {"input_ids": IDS + 512}}, "check the values of --inputs"),
        ({"inputs": {"input_ids": IDS[:, :0]}}, "--inputs"),
        ({"inputs": "missing.npz"}, "cannot read missing.npz"),
        ({"inputs": __file__}, "is not an .npz file"),
        ({"inputs": {"input_ids": IDS}, "tokens": 4}, "no --inputs"),
        ({"tokens": 0}, "1 or more"),
        ({"tolerance": float("nan")}, "no error bound"),
        ({"backend": "gpu"}, "choose one of cpu"),
        ({"dtype": "fp16"}, "is for the Ascend back ends"),
    ],
)
def test_bad_options_are_refused(pair, options, message):
    with pytest.raises(MoeFuseError, match=message):
        moe_fuse.diff(*pair, **options)


def test_models_that_are_no_pair_are_refused(pair):
    for wrong, message in (
        (Pair(pair.fused, pair.original), "name the original first"),
        (Pair(pair.original, pair.original), "has no fused nodes"),
        (Pair(EXPORTS["hand_gather_single"].path, pair.fused), "only one of"),
        (Pair(pair.original, "model.om"), "--backend om"),
    ):
        with pytest.raises(MoeFuseError, match=message):
            moe_fuse.diff(*wrong)
