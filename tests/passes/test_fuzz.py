"""Whole corpus models with random damage: the outcome is a right fusion, a decline or a clear error."""

import numpy as np
import onnx

from moe_fuse import MoeFuseError
from tests.corpus import for_exports
from tests.passes.running import TOLERANCES, assert_same_results, fuse


def _swap_inputs(random, node, other):
    node.input[:] = random.permutation(node.input[:]).tolist()


def _drop_an_input(random, node, other):
    del node.input[-1:]


def _blank_an_input(random, node, other):
    node.input[random.integers(len(node.input))] = ""


def _borrow_an_input(random, node, other):
    node.input[random.integers(len(node.input))] = other.input[-1]


def _borrow_an_operator(random, node, other):
    node.op_type = other.op_type


def _drop_the_attributes(random, node, other):
    del node.attribute[:]


def _add_an_output(random, node, other):
    node.output.insert(random.integers(2), f"extra{random.integers(1 << 30)}")


DAMAGES = [
    _swap_inputs,
    _drop_an_input,
    _blank_an_input,
    _borrow_an_input,
    _borrow_an_operator,
    _drop_the_attributes,
    _add_an_output,
]


def check_damage(export, seed, folder):
    random, model = np.random.default_rng(seed), onnx.load(export.path)
    nodes = [node for node in model.graph.node if node.input]
    for _ in range(2):
        node, other = (nodes[index] for index in random.integers(len(nodes), size=2))
        if node.input and other.input:
            DAMAGES[random.integers(len(DAMAGES))](random, node, other)
    try:
        report, fused = fuse(model, folder)
    except MoeFuseError as refusal:
        assert "\n" not in str(refusal)
        return
    assert all(block["reason"] for block in report["blocks"] if block["status"] != "fused")
    if fused:
        assert_same_results(model, fused, [export.inputs()], TOLERANCES.get(export.dtype, 1e-4))


@for_exports(lambda export: export.expect != "leave")
def test_a_damaged_graph_never_crashes_the_pass(export, tmp_path):
    for seed in range(2):
        check_damage(export, seed, tmp_path)
