"""`--dense`, on small graphs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import moe_fuse
from moe_fuse.arrays import BFLOAT16
from moe_fuse.dense import is_lossy, pack_dense, unpack_dense
from moe_fuse.files import ModelWriter, open_model

IDS = np.array([[3, -1, 2100, 17]])
WIDTH, ROWS = 40, 2101  # more rows than one slab


def weights(seed, *shape):
    return (np.random.default_rng(seed).standard_normal(shape) / 6).astype(BFLOAT16).astype(np.float32)


def save(path, nodes, constants, opset=18, inputs=()):
    nodes = [
        helper.make_node(kind, operands.split(), outputs.split(), **rest) for outputs, kind, operands, rest in nodes
    ]
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, [1, None])
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    free = [helper.make_tensor_value_info(name, TensorProto.FLOAT, constants[name].shape) for name in inputs]
    graph = helper.make_graph(
        nodes, "g", [ids, *free], [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)], tensors
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    return path


def language_model(path, head="copy", **options):
    table = weights(0, ROWS, WIDTH)
    constants = {"table": table, "up": weights(1, 48, WIDTH), "bias": weights(2, 48), "down": weights(3, 48, WIDTH)}
    nodes = [
        ("x", "Gather", "table ids", {}),
        ("rows", "Flatten", "x", {"axis": 2}),
        ("wide", "Gemm", "rows up bias", {"transB": 1}),
        ("narrow", "MatMul", "wide down", {}),
        *([("head", "Transpose", "table", {})] if head == "transpose" else []),
        ("y", "MatMul", "narrow head", {}),
    ]
    other = table.T.copy()
    other[-1, -1] *= 2 if head == "untied" else 1
    return save(path, nodes, constants if head == "transpose" else constants | {"head": other}, **options)


def rewrite(path, edit):
    source, output = open_model(path), path.with_stem(f"{path.stem}_")
    with ModelWriter(output, source) as writer:
        result = edit(source.proto, writer)
        writer.publish(source.proto)
    return output, result


def pack(path, dense, compute="fp32"):
    return rewrite(path, lambda model, writer: pack_dense(model, writer, dense, compute))


def run(path, kernels=True):
    return moe_fuse.session(path, kernels=kernels, threads=1).run(None, {"ids": IDS})[0]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("head", "matrices"), [("copy", 3), ("transpose", 3), ("untied", 4)])
def test_auto_is_lossless_and_stores_a_tied_table_once(tmp_path, head, matrices):
    source = language_model(tmp_path / "m.onnx", head)
    packed, report = pack(source, "auto", compute="int8")
    assert report == {"matrices": matrices, "weights": "bfloat16", "lossy": False}
    assert packed.stat().st_size < (matrices - 2 + 0.2) * ROWS * WIDTH * 2
    assert max(error(run(packed, kernels), run(source)) for kernels in (True, False)) < 1e-6


@pytest.mark.parametrize(("dense", "opset", "least", "most"), [("int8", 18, 1e-3, 0.02), ("int4", 11, 0.05, 0.25)])
def test_a_lossy_file_unpacks_to_the_same_values(tmp_path, dense, opset, least, most):
    source = language_model(tmp_path / "m.onnx", opset=opset)
    packed, _ = pack(source, dense)
    assert is_lossy(onnx.load(packed))
    assert least < error(run(packed), run(source)) < most
    assert error(run(packed, kernels=False), run(packed)) < 1e-6
    plain, _ = rewrite(packed, unpack_dense)
    assert {node.domain for node in onnx.load(plain).graph.node} == {""}
    assert error(run(plain), run(packed)) < 1e-6


def test_a_packed_file_can_be_packed_again(tmp_path):
    source = language_model(tmp_path / "m.onnx")
    straight = run(pack(source, "int4")[0])
    again, report = pack(pack(source, "auto")[0], "int4")
    assert report["matrices"] == 3
    np.testing.assert_array_equal(run(again), straight)
    assert pack(again, "auto")[1] is None


def test_routers_inputs_and_other_tables_stay(tmp_path):
    names = ("table", "gate_in", "gate", "replaceable", "shared", "scaled", "projection")
    constants = {name: weights(seed, 32, 32) for seed, name in enumerate(names)}
    nodes = [
        ("x", "Gather", "table ids", {}),
        ("hidden", "MatMul", "x gate_in", {}),
        ("scores", "MatMul", "hidden gate", {}),
        ("mix choice", "TopK", "scores k", {}),
        ("a", "MatMul", "x replaceable", {}),
        ("b", "MatMul", "a shared", {}),
        ("c", "Gemm", "shared scaled", {"alpha": 2.0}),
        ("d", "MatMul", "b c", {}),
        ("e", "MatMul", "d projection", {}),
        ("turn", "Gather", "angles ids", {}),
        ("y", "Concat", "e turn mix", {"axis": 2}),
    ]
    constants |= {"angles": weights(9, 32, 16), "k": [2]}
    packed, _ = pack(save(tmp_path / "m.onnx", nodes, constants, inputs=["replaceable"]), "int4")
    kept = {tensor.name for tensor in onnx.load(packed).graph.initializer}
    assert {"gate", "replaceable", "shared", "scaled", "angles"} <= kept
    assert kept.isdisjoint({"table", "projection"})
