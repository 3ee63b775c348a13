"""Adds the missing files of format1/: `python -m tests.install.generate_fixtures`.

A file that exists is never rewritten, since it stands for the models that users already have. One is a whole model
with its report. The others are one block from `x` to `y`, with an input and the NumPy reference's answer beside it.
"""

import json
from typing import NamedTuple

import numpy as np
import onnx

import moe_fuse
from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.operators import bodies, reference, storage
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import GroupedMatmul, MoECombine, MoEDispatch, MoERouter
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
        ends = ([value_info(name, FLOAT32, ["tokens", HIDDEN])] for name in ("x", y))
        onnx.save(model_of(self.builder, *ends, self.constants), path)
        tolerance = {"fp32": 5e-6, "bf16": 6e-3, "int8": 2e-2}[case.compute] if case.dtype == FLOAT32 else 1e-2
        np.savez(path.with_suffix(".npz"), x=self.values["x"], y=self.values[y], tolerance=tolerance)


if __name__ == "__main__":
    for name, case in CASES.items():
        if not (FOLDER / f"{name}.onnx").exists():
            Block(case).save(FOLDER / f"{name}.onnx")
    if not WHOLE_MODEL.exists():
        report = moe_fuse.fuse(WHOLE_SOURCE.path, WHOLE_MODEL) | {"output": WHOLE_MODEL.name}
        WHOLE_REPORT.write_text(json.dumps(report, indent=2) + "\n")
