"""The large models that scale.py measures. None is ever whole in memory."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from moe_fuse.arrays import Array
from moe_fuse.files import tensors
from moe_fuse.operators.builder import Builder


class Sizes(NamedTuple):
    experts: int
    k: int
    hidden: int
    width: int


def expert_weights(sizes: Sizes, expert: int) -> list[Array]:
    """Gate, up and down, exact in bfloat16 as published checkpoints are."""
    rng = np.random.default_rng(expert)
    shapes = [(sizes.width, sizes.hidden)] * 2 + [(sizes.hidden, sizes.width)]
    matrices = [rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5) for shape in shapes]
    return [(matrix.view(np.uint32) & 0xFFFF0000).view(np.float32) for matrix in matrices]


def write_gather_model(path: Path, sizes: Sizes, layers: int, filled: Container[int]) -> None:
    """SwiGLU blocks whose logits are a token's first features. Experts not in `filled` are holes in a sparse file."""
    data = path.with_suffix(".data")
    builder, x = Builder(18, ""), "x"
    stacks: list[TensorProto] = []
    matrix_bytes = 4 * sizes.hidden * sizes.width
    stack_bytes = sizes.experts * matrix_bytes
    for _ in range(layers):
        for shape in [(sizes.width, sizes.hidden)] * 2 + [(sizes.hidden, sizes.width)]:
            stack = TensorProto(name=builder.name("stack"), data_type=TensorProto.FLOAT, dims=[sizes.experts, *shape])
            tensors.set_extent(stack, tensors.Extent(data.name, len(stacks) * stack_bytes, stack_bytes))
            stacks.append(stack)
        x = _gather_block(builder, x, sizes.k, *(stack.name for stack in stacks[-3:]))
    with data.open("wb") as file:
        file.truncate(len(stacks) * stack_bytes)
        for expert in filter(filled.__contains__, range(sizes.experts)):
            for number, matrix in enumerate(expert_weights(sizes, expert) * layers):
                file.seek(number * stack_bytes + expert * matrix_bytes)
                file.write(matrix.data)
    router = numpy_helper.from_array(np.eye(sizes.hidden, sizes.experts, dtype=np.float32), "router")
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", sizes.hidden])] for name in ("x", x))
    graph = helper.make_graph(builder.nodes, "gather", next(ends), next(ends), [router, *stacks])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", builder.opset)], ir_version=10)
    path.write_bytes(model.SerializeToString())


def _gather_block(builder: Builder, x: str, k: int, gate: str, up: str, down: str) -> str:
    op = builder.op
    top, ids = builder.node("TopK", [op("MatMul", x, "router"), [k]], [builder.name("top"), builder.name("ids")])
    column = op("Unsqueeze", x, [1, 3])
    gates, ups = (op("MatMul", op("Gather", stack, ids), column) for stack in (gate, up))
    rows = op("MatMul", op("Gather", down, ids), op("Mul", op("Mul", gates, op("Sigmoid", gates)), ups))
    weighted = op("Mul", rows, op("Unsqueeze", op("Softmax", top), [2, 3]))
    return op("Add", x, op("ReduceSum", weighted, [1, 3], keepdims=0))


def export_loop_layer(path: Path, sizes: Sizes) -> onnx.ModelProto:
    """One block with a Python loop over its experts, traced by PyTorch."""
    import torch
    from torch.nn import Linear, Module, ModuleList, functional

    class Layer(Module):
        def __init__(self) -> None:
            super().__init__()
            self.router = Linear(sizes.hidden, sizes.experts, bias=False)
            shapes = [(sizes.hidden, sizes.width)] * 2 + [(sizes.width, sizes.hidden)]
            self.gate, self.up, self.down = (
                ModuleList(Linear(*shape, bias=False) for _ in range(sizes.experts)) for shape in shapes
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            mix, ids = self.router(x).softmax(-1).topk(sizes.k)
            chosen = functional.one_hot(ids, sizes.experts).permute(2, 1, 0)
            y = torch.zeros_like(x)
            for expert in range(sizes.experts):
                slot, token = torch.where(chosen[expert])
                rows = x[None, token].reshape(-1, sizes.hidden)
                hidden = functional.silu(self.gate[expert](rows)) * self.up[expert](rows)
                y.index_add_(0, token, self.down[expert](hidden) * mix[token, slot, None])
            return x + y

    torch.manual_seed(0)
    example = (torch.randn(8 * sizes.experts, sizes.hidden),)
    axes = {"x": {0: "tokens"}, "y": {0: "tokens"}}
    torch.onnx.export(
        Layer(), example, path, input_names=["x"], output_names=["y"], dynamic_axes=axes, opset_version=17, dynamo=False
    )
    return onnx.load(path)


def write_stacked_model(path: Path, layer: onnx.ModelProto, layers: int) -> None:
    model = onnx.compose.add_prefix(layer, "0/")
    for number in range(1, layers):
        graph = onnx.compose.add_prefix_graph(layer.graph, f"{number}/")
        model.graph.node.append(helper.make_node("Identity", [model.graph.output[0].name], [graph.input[0].name]))
        model.graph.node.extend(graph.node)
        model.graph.initializer.extend(graph.initializer)
        model.graph.output[0].CopyFrom(graph.output[0])
    onnx.save(model, path)
