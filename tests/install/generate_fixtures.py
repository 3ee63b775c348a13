"""Adds the missing files of the current format: `python -m tests.install.generate_fixtures`.

A file that exists is never rewritten, since it stands for the models that users already have. Each goes
from `x` to `y`, with an input and the NumPy reference's answer beside it.
"""

from typing import NamedTuple

import numpy as np
import onnx

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.operators import bodies, reference, storage
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import (
    VERSION,
    CachedAttention,
    DenseGather,
    DenseMatmul,
    GroupedMatmul,
    MoECombine,
    MoEDispatch,
    MoERouter,
)
from tests.corpus import EXPORTS
from tests.install.run_fixtures import FOLDER
from tests.operators.graphs import model_of, pack, value_info, with_zero_points

WHOLE_SOURCE = EXPORTS["mixtral_gather_dynamo"]
WHOLE_MODEL, WHOLE_REPORT = FOLDER / "mixtral.fused.onnx", FOLDER / "mixtral.report.json"
EXPERTS, K, HIDDEN, WIDTH, TOKENS = 4, 2, 38, 9, 21


class Case(NamedTuple):
    weights: str
    router: dict
    first: dict  # the first product's attributes
    compute: str = "fp32"
    portable: bool = False
    dtype: np.dtype = FLOAT32
    zero_point_bits: int = 0
    biases: bool = False
    kept_router: bool = False  # adds MoEDispatch, and scales the rows on the way in
    expert_scale: bool = False


SWIGLU = {"activation": "silu", "gated": 1}
CLAMPED = SWIGLU | {"alpha": 1.702, "gate_max": 1.0, "up_min": -0.5, "up_max": 0.75, "up_offset": 1.0}
TOP_SOFTMAX = {"select_on": "logits", "normalize": 1}
GROUPED = {"scoring": "sigmoid", "groups": 2, "group_top": 2, "normalize": 1, "epsilon": 0.125, "scale": 2.5}
CASES = {
    "plain_fp32": Case("fp32", {}, SWIGLU, portable=True),
    "plain_fp16": Case("fp16", TOP_SOFTMAX, {"activation": "relu"}, portable=True, dtype=FLOAT16),
    "plain_bf16": Case("bf16", {"scoring": "sigmoid"}, {"activation": "tanh"}, portable=True, dtype=BFLOAT16),
    "panels_fp32": Case("fp32", GROUPED, CLAMPED, biases=True),
    "panels_fp16": Case("fp16", {"groups": 2, "group_mask": "zero"}, {"activation": "gelu"}, kept_router=True),
    "panels_bf16": Case("bf16", {"scoring": "none", "normalize": 1, "min_sum": 1.5}, {"activation": "relu2"}),
    "panels_int8": Case("int8", {}, {"activation": "gelu_tanh", "gated": 1}),
    "panels_int4": Case("int4", {}, {"activation": "sigmoid"}),
    "panels_int8_zero_points": Case("auto", {}, SWIGLU, zero_point_bits=8),
    "panels_int4_zero_points": Case("auto", {}, SWIGLU, zero_point_bits=4),
    "compute_bf16": Case("bf16", TOP_SOFTMAX, SWIGLU, compute="bf16"),
    "compute_int8": Case("int8", TOP_SOFTMAX, SWIGLU, compute="int8"),
}


class Block:
    """Builds nodes and computes their values side by side."""

    def __init__(self, case):
        self.case, self.builder, self.rng = case, Builder(18, ""), np.random.default_rng(0)
        self.constants, self.values = {}, {}

    def draw(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def constant(self, array):
        name = self.builder.name("constant")
        self.constants[name] = self.values[name] = array
        return name

    def cast(self, name, dtype):
        result = self.builder.cast(name, dtype)
        self.values[result] = self.values[name].astype(dtype)
        return result

    def call(self, op, answers, **inputs):
        typed = {key: (name, self.values[name].dtype) for key, name in inputs.items()}
        outputs = bodies.call(self.builder, op, **typed)
        self.values.update(zip(outputs, answers, strict=True))
        return outputs

    def read(self, inputs):
        return {key: self.values[name] for key, name in inputs.items()}

    def route(self):
        op = MoERouter(EXPERTS, K, **self.case.router)
        inputs = {"logits": self.builder.op("Slice", "x", [0], [EXPERTS], [1])}
        self.values[inputs["logits"]] = self.values["x"][:, :EXPERTS]
        if self.case.biases:
            inputs["selection_bias"] = self.constant(self.draw(EXPERTS) / 4)
        if self.case.expert_scale:
            inputs["expert_scale"] = self.constant(1 + self.draw(EXPERTS) / 4)
        choice = reference.route(op, **self.read(inputs))
        answers = reference.dispatch(choice[1], EXPERTS)
        mix, ids, *plan = self.call(op, [*choice, *answers], **inputs)
        return mix, *(self.call(MoEDispatch(EXPERTS), answers, ids=ids) if self.case.kept_router else plan)

    def multiply(self, op, **inputs):
        case = self.case
        matrices = list(self.draw(EXPERTS, op.weight_rows, op.in_features) / np.float32(op.in_features**0.5))
        if case.zero_point_bits:
            matrices = [with_zero_points(matrix, case.zero_point_bits) for matrix in matrices]
        chosen = storage.choose_storage(op, matrices, case.weights, case.compute, case.portable)
        packed, plain = pack(chosen, matrices)
        if case.biases:
            inputs["bias"] = self.constant(self.draw(EXPERTS, op.weight_rows))
        answer = reference.grouped_matmul(op, weights=plain, **self.read(inputs))
        return self.call(chosen.op, [answer], **inputs, **{key: self.constant(part) for key, part in packed.items()})[0]

    def save(self, path):
        case = self.case
        self.values["x"] = self.draw(TOKENS, HIDDEN)
        mix, order, inverse, offsets = self.route()
        before, after = ({"mix": mix}, {}) if case.kept_router else ({}, {"mix": mix})
        first = GroupedMatmul(HIDDEN, WIDTH, k=K, **case.first)
        rows = self.multiply(first, x=self.cast("x", case.dtype), offsets=offsets, order=order, **before)
        inputs = {"rows": self.multiply(GroupedMatmul(WIDTH, HIDDEN), x=rows, offsets=offsets), "inverse": inverse}
        inputs |= after
        y = self.cast(self.call(MoECombine(), [reference.combine(**self.read(inputs))], **inputs)[0], FLOAT32)
        self.write(path, y, {"fp32": 5e-6, "bf16": 6e-3, "int8": 2e-2}[case.compute] if case.dtype == FLOAT32 else 1e-2)

    def save_dense(self, path):
        """A product with a table, plus rows of that table."""
        self.values["x"] = self.draw(TOKENS, HIDDEN)
        table = [self.draw(HIDDEN, HIDDEN)]
        chosen = storage.choose_storage(GroupedMatmul(HIDDEN, HIDDEN), table, self.case.weights, "fp32", False)
        packed, (plain,) = pack(chosen, table)
        stored, scheme = (
            {key: self.constant(part) for key, part in packed.items()},
            (chosen.op.bits, chosen.op.block_size),
        )
        ids = self.rng.integers(HIDDEN, size=TOKENS)
        (product,) = self.call(DenseMatmul(HIDDEN, HIDDEN, *scheme), [self.values["x"] @ plain.T], x="x", **stored)
        (rows,) = self.call(DenseGather(HIDDEN, HIDDEN, *scheme), [plain[ids]], ids=self.constant(ids), **stored)
        y = self.builder.op("Add", product, rows)
        self.values[y] = self.values[product] + self.values[rows]
        self.write(path, y, 5e-6)

    def save_attention(self, path):
        """Two heads of queries on one of keys, after five cached positions."""
        width, past, op = 16, 5, CachedAttention(scale=0.25, window=12)
        self.values["x"] = self.draw(TOKENS, 2 * width)
        query = self.builder.op("Reshape", "x", [1, TOKENS, 2, width])
        self.values[query] = self.values["x"].reshape(1, TOKENS, 2, width)
        shapes = dict.fromkeys(("key", "value"), (1, TOKENS, 1, width)) | dict.fromkeys(
            ("cos", "sin"), (1, TOKENS, width)
        )
        shapes |= dict.fromkeys(("past_keys", "past_values"), (1, 1, 32, width)) | {"sinks": (2,)}
        inputs = {key: self.constant(self.draw(*shape)) for key, shape in shapes.items()} | {"query": query}
        inputs["visible"] = self.constant(np.tri(TOKENS, past + TOKENS, past, bool)[None, None])
        result, *_ = self.call(op, reference.attention(op, **self.read(inputs)), **inputs)
        y = self.builder.op("Reshape", result, [TOKENS, -1])
        self.values[y] = self.values[result].reshape(TOKENS, -1)
        self.write(path, y, 5e-6)

    def write(self, path, y, tolerance):
        ends = ([value_info(name, FLOAT32, ["tokens", self.values[name].shape[1]])] for name in ("x", y))
        onnx.save(model_of(self.builder, *ends, self.constants), path)
        np.savez(path.with_suffix(".npz"), x=self.values["x"], y=self.values[y], tolerance=tolerance)


if __name__ == "__main__":
    # Version 2 stores the experts as version 1 does, so one block stands for its numbered bodies.
    writers = {
        "block": Block(CASES["panels_int4_zero_points"]._replace(biases=True, kept_router=True)).save,
        "dense": Block(CASES["panels_int8"]).save_dense,
        "attention": Block(CASES["plain_fp32"]).save_attention,
        "fp8": Block(Case("fp8", {}, SWIGLU, expert_scale=True)).save,
        "mxfp4": Block(Case("mxfp4", {}, SWIGLU)).save,
    }
    for name, write in writers.items():
        path = FOLDER.with_name(f"format{VERSION}") / f"{name}.onnx"
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            write(path)
