"""One SwiGLU block at a real model's size: its answer in NumPy, and the ONNX forms that a user could run today."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from moe_fuse.arrays import Array
from moe_fuse.files import tensors
from moe_fuse.operators import reference
from moe_fuse.operators.builder import Builder
from moe_fuse.quantisation.floats import round_to
from moe_fuse.quantisation.formats import Format

_QMOE_BLOCK = 32
_PAGE = 4096


class Shape(NamedTuple):
    experts: int
    k: int
    hidden: int
    width: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.width

    def __str__(self) -> str:
        return f"{self.experts} experts, top {self.k}, {self.hidden} x {self.width}"


SHAPES = {
    "granite-1b": Shape(32, 8, 1024, 512),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "mixtral-quarter": Shape(8, 2, 2048, 7168),
    "odd": Shape(27, 5, 1056, 608),
}


@dataclass(frozen=True)
class Block:
    shape: Shape
    router: Array  # [hidden, experts]
    gate: Array  # these three are [experts, out, in]
    up: Array
    down: Array

    @classmethod
    def draw(cls, shape: Shape, bfloat16: bool, shipped: Format | None = None) -> "Block":
        """Published checkpoints are bfloat16, or `shipped`, so their float32 exports hold nothing in the low bits."""
        rng = np.random.default_rng(0)

        def matrices(*dims: int) -> Array:
            values = rng.random(dims, np.float32)
            values -= 0.5
            values *= 3.4 / dims[-1] ** 0.5  # about unit variance in, unit variance out
            if bfloat16:
                values.view(np.uint32)[...] &= 0xFFFF0000
            if shipped and values.ndim == 3:
                for matrix in values:
                    matrix[...] = round_to(shipped, matrix).values()
            return values

        e, _, h, w = shape
        return cls(shape, matrices(e, h).T.copy(), matrices(e, w, h), matrices(e, w, h), matrices(e, h, w))

    def choose(self, x: Array) -> tuple[Array, Array]:
        """The ids and logits of each token's experts."""
        logits = x @ self.router
        ids = reference.best(logits, self.shape.k)
        return ids, np.take_along_axis(logits, ids, -1)

    def answer(self, x: Array) -> Array:
        """In float64."""
        x = x.astype(np.float64)
        ids, logits = self.choose(x)
        mix, y = np.exp(logits - logits[:, :1]), np.zeros_like(x)
        mix /= mix.sum(-1, keepdims=True)
        for expert in np.unique(ids):
            token, choice = np.nonzero(ids == expert)
            gate, up = (x[token] @ matrices[expert].T for matrices in (self.gate, self.up))
            y[token] += (gate * reference.sigmoid(gate) * up) @ self.down[expert].T * mix[token, choice, None]
        return y


class _Model(Builder):
    """From `x` to `y`, with its weights in a data file."""

    def __init__(self, block: Block, path: Path) -> None:
        super().__init__(18, "")
        self._block, self._path, self._data = block, path, path.with_suffix(".data")
        self._weights: list[TensorProto] = []
        self._data.write_bytes(b"")
        self.logits = self.op("MatMul", "x", self.weight(block.router))

    def weight(self, values: Array) -> str:
        return self.stack([values], ())

    def stack(self, parts: Iterable[Array], outer: tuple[int, ...]) -> str:
        """Writes one part at a time."""
        with self._data.open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            start = file.tell()
            for part in parts:
                file.write(np.ascontiguousarray(part).data)
            extent = tensors.Extent(self._data.name, start, file.tell() - start)
        data_type = helper.np_dtype_to_tensor_dtype(part.dtype)
        tensor = TensorProto(name=self.name("weight"), data_type=data_type, dims=[*outer, *part.shape])
        tensors.set_extent(tensor, extent)
        self._weights.append(tensor)
        return tensor.name

    def route(self) -> tuple[str, str]:
        top, ids = self.node("TopK", [self.logits, [self._block.shape.k]], ["top", "ids"])
        return ids, self.op("Softmax", top)

    def save(self) -> None:
        self.nodes[-1].output[0] = "y"
        shape: list[str | int] = ["tokens", self._block.shape.hidden]
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
        graph = helper.make_graph(self.nodes, "block", [x], [y], self._weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), self._path)


def swiglu(builder: Builder, gate: str, up: str) -> str:
    return builder.op("Mul", builder.op("Mul", gate, builder.op("Sigmoid", gate)), up)


def write_loop(block: Block, path: Path, hidden: Callable[[Builder, str, str], str] = swiglu) -> None:
    """A sparse loop over the experts: the fastest spelling in standard operators, and the model that is fused."""
    model = _Model(block, path)
    op, (ids, mix) = model.op, model.route()
    y = op("ConstantOfShape", op("Shape", "x"))
    for expert in range(block.shape.experts):
        gate, up, down = (model.weight(matrices[expert].T) for matrices in (block.gate, block.up, block.down))
        places = op("Transpose", op("NonZero", op("Equal", ids, expert)))
        tokens = op("Gather", places, 0, axis=1)
        rows = op("Gather", "x", tokens)
        rows = op("MatMul", hidden(model, op("MatMul", rows, gate), op("MatMul", rows, up)), down)
        rows = op("Mul", rows, op("Unsqueeze", op("GatherND", mix, places), [1]))
        y = op("ScatterND", y, op("Unsqueeze", tokens, [1]), rows, reduction="add")
    model.save()


def write_contrib(block: Block, path: Path, bits: int = 0) -> None:
    """onnxruntime's own fused operator: MoE, or QMoE if there are `bits`."""
    model, (experts, k, hidden, _) = _Model(block, path), block.shape
    inputs = ["x", model.logits]
    interleaved = (np.stack(pair, 1).reshape(-1, hidden) for pair in zip(block.gate, block.up, strict=True))
    for matrices in (interleaved, block.down):
        parts = zip(*(_quantise(matrix, bits) for matrix in matrices), strict=True) if bits else [matrices]
        inputs += [*(model.stack(part, (experts,)) for part in parts), ""]  # no bias
    model.op(
        "QMoE" if bits else "MoE",
        *inputs[:-1],
        domain="com.microsoft",
        k=k,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=1.0,
        activation_beta=0.0,
        **({"expert_weight_bits": bits, "block_size": _QMOE_BLOCK, "accuracy_level": 4} if bits else {}),
    )
    model.save()


def _quantise(matrix: Array, bits: int) -> tuple[Array, Array]:
    blocks, zero = matrix.reshape(len(matrix), -1, _QMOE_BLOCK), 2 ** (bits - 1)
    scales = np.abs(blocks).max(-1) / (zero - 1)
    codes = (np.rint(blocks / scales[..., None]) + zero).astype(np.uint8).reshape(matrix.shape)
    return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4, scales
