"""Memory follows a few experts, and no step recurses over the graph."""

import itertools
import re
import subprocess
import sys
import tracemalloc

import onnx
import pytest
from onnx import helper

import moe_fuse
from benchmarks.scale_models import Sizes, write_gather_model
from tests.corpus import EXPORTS


def test_a_block_is_never_whole_in_memory(tmp_path):
    """tracemalloc sees NumPy's arrays but not onnxruntime's; benchmarks/scale.py measures the whole process."""
    write_gather_model(tmp_path / "model.onnx", Sizes(experts=64, k=2, hidden=512, width=512), 1, filled=range(64))
    fuse = moe_fuse.fuse  # imports the pass
    tracemalloc.start()
    try:
        report = fuse(tmp_path / "model.onnx", strict=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert report["output"]
    assert peak < report["before"]["bytes"] / 8


def lengthen(graph, name):
    """Puts more Identity nodes between a value and its readers than Python allows frames."""
    links = [name, *(f"{name}/{number}" for number in range(sys.getrecursionlimit() + 1))]
    for node in graph.node:
        node.input[:] = [links[-1] if read == name else read for read in node.input]
    graph.node.extend(helper.make_node("Identity", [a], [b]) for a, b in itertools.pairwise(links))


@pytest.mark.parametrize("place", ["before the block", "in the block", "after a weight"])
def test_a_chain_deeper_than_the_recursion_limit(tmp_path, place):
    model = onnx.load(EXPORTS["hand_gather_gelu"].path)
    graph = model.graph
    names = {
        "before the block": graph.input[0].name,
        "in the block": next(node.output[0] for node in graph.node if node.op_type == "TopK"),
        "after a weight": max(graph.initializer, key=lambda tensor: len(tensor.raw_data)).name,
    }
    lengthen(graph, names[place])
    onnx.save(model, tmp_path / "model.onnx")
    assert [block["status"] for block in moe_fuse.fuse(tmp_path / "model.onnx")["blocks"]] == ["fused"]


@pytest.mark.release
@pytest.mark.parametrize("case", ["block", "huge-tensor", "beyond-ram"])
def test_models_of_real_size(case):
    """The benchmark fails on a declined block or a wrong answer. It needs 20 GB in TMPDIR."""
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.scale", case], text=True)
    assert float(re.search(r"([\d.]+) GB private", printed)[1]) < 1.5
