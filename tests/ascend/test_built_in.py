"""`--kernels cann`. Its nodes run by their function bodies here."""

import pytest

from moe_fuse.ascend import conversion, operators, vendor
from moe_fuse.ascend.toolchain.preflight import PreflightError
from moe_fuse.files import open_model
from tests.ascend.helpers import SOC, run_stock, worst_token_error
from tests.corpus import EXPORTS

A3 = "Ascend910_9391"
ALWAYS = {"Routing", "GroupedMatmul", "Combine"}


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
    nodes = open_model(tmp_path / "model.atc.onnx").proto.graph.node
    assert {node.op_type for node in nodes if node.domain == operators.DOMAIN} == {
        f"MoeFuseCann{n}" for n in ALWAYS | more
    }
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
    assert all(f"ok      {kind.__name__}(" in report for kind in vendor.BuiltIn.__subclasses__())


def test_a_block_that_does_not_fit_and_a_chip_that_needs_it_are_named(command, fused_block, monkeypatch, tmp_path):
    assert "use --kernels cann" in command("ascend", fused_block, "-o", tmp_path, "--soc", A3).err
    monkeypatch.setattr(vendor, "MAX_EXPERTS", 3)
    with pytest.raises(PreflightError, match=r"node .*GroupedMatmul.* experts, and the Ascend kernels take 1 to 3"):
        conversion.emit(fused_block, tmp_path, soc=A3, kernels="cann")
