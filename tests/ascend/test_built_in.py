"""`--kernels cann`. Its nodes run by their function bodies here."""

import onnx
import pytest

from moe_fuse.arrays import FLOAT16
from moe_fuse.ascend import conversion, limits, operators, vendor
from moe_fuse.ascend.toolchain.preflight import PreflightError, find_problems
from moe_fuse.files import open_model
from moe_fuse.graph import facts
from moe_fuse.models import demo
from tests.ascend.helpers import SOC, run_stock, worst_token_error
from tests.corpus import EXPORTS

A3, P310 = "Ascend910_9391", "Ascend310P3"
ALWAYS = {"Routing", "GroupedMatmul", "Combine"}


def built_in(folder):
    nodes = open_model(folder / "model.atc.onnx").proto.graph.node
    return {node.op_type.removeprefix("MoeFuseCann") for node in nodes if node.domain == operators.DOMAIN}


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("mixtral_gather_dynamo", {"Gating", "SwiGlu"}),
        ("deepseekv3_gather_dynamo", {"SwiGlu"}),  # a sigmoid router with groups
        ("gptoss_gather_dynamo", {"Gating"}),  # biases and clamps
        ("llama4_block_dense_dynamo", {"SwiGlu"}),  # the mix scales the input
        ("phimoe_loop_ts", {"SwiGlu"}),  # the router stays
    ],
)
def test_blocks_use_the_operators_that_fit_them(name, more, tmp_path):
    export = EXPORTS[name]
    conversion.emit(export.path, tmp_path, soc=A3, kernels="cann")
    assert built_in(tmp_path) - {"RmsNorm", "Rotary"} == ALWAYS | more
    found, expected = (run_stock(path, export.inputs())[0] for path in (tmp_path / "model.atc.onnx", export.path))
    assert worst_token_error(found, expected) < 1e-4


def test_only_a_plugin_is_built_and_the_self_test_covers_it(command, calls, on_npu, fused_block, monkeypatch, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "g++").write_text('#!/usr/bin/env bash\nls ops/framework/cann_plugin/*.cc && touch "${*: -1}"')
    (tools / "g++").chmod(0o755)
    monkeypatch.setenv("PATH", str(tools), prepend=":")
    output = tmp_path / "out"
    assert (
        command("ascend", fused_block, "-o", output, "--soc", SOC, "--kernels", "cann", "--dtype", "bf16").status == 0
    )
    assert (output / "opp/vendors/moe_fuse/framework/onnx/libcust_onnx_parsers.so").exists()
    assert not (calls / "msopgen").exists() and not (output / "ops/op_kernel").exists()
    assert on_npu(output / "selftest.py", "--all").status == 0
    report = (output / "selftest-report.txt").read_text()
    assert all(f"ok      MoeFuseCann{kind}(" in report for kind in (*ALWAYS, "Gating", "SwiGlu"))


def test_a_block_that_does_not_fit_and_a_chip_that_needs_it_are_named(command, fused_block, monkeypatch, tmp_path):
    assert "use --kernels cann" in command("ascend", fused_block, "-o", tmp_path, "--soc", A3).err
    monkeypatch.setattr(vendor, "MAX_EXPERTS", 3)
    with pytest.raises(PreflightError, match=r"node .*GroupedMatmul.* experts, and the Ascend kernels take 1 to 3"):
        conversion.emit(fused_block, tmp_path, soc=A3, kernels="cann")


@pytest.mark.parametrize(
    ("hidden", "width", "kinds", "reason"),
    [
        (32, 64, {*ALWAYS, "SwiGlu", "RmsNorm"}, "the 310P has no usable MoeGatingTopKSoftmaxV2"),
        (48, 16, {"Routing", "GroupedMatmul", "RmsNorm"}, "RoutingV2 takes rows of a multiple of 32, not 48"),
    ],
)
def test_the_310p_gets_the_operators_that_it_has(hidden, width, kinds, reason, tmp_path):
    demo.save(tmp_path / "model.onnx", demo.Size(layers=1, experts=4, top_k=2, hidden=hidden, expert_width=width))
    result = conversion.emit(tmp_path / "model.onnx", tmp_path / "out", soc=P310, kernels="cann", dtype="fp16")
    assert built_in(tmp_path / "out") == kinds and reason in " ".join(result.notes)
    assert result.agreement["median_error"] < 2e-3
    for path in (tmp_path / "out/selftest").glob("*MoeFuse*.onnx"):
        model = onnx.load(path)
        assert find_problems(model, soc=P310) == []
        shapes = [facts.shape_of(facts.infer_types(model), "x0")]
        assert not limits.unfit(operators.kernel_of(model.graph.node[0]), FLOAT16, shapes, P310)


@pytest.mark.parametrize(
    ("dtype", "reason"),
    [(None, "takes no float32; use --dtype fp16"), ("bf16", "no bfloat16"), ("fp16", "a multiple of 16, not 24")],
)
def test_a_block_that_the_310p_cannot_multiply_is_named(dtype, reason, fused_block, tmp_path):
    with pytest.raises(PreflightError) as refusal:
        conversion.emit(fused_block, tmp_path, soc=P310, kernels="cann", dtype=dtype)
    assert any("GroupedMatmul" in each.culprit and reason in str(each) for each in refusal.value.problems)
