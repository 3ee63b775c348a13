"""Existing exports after onnxslim, onnxruntime's offline optimiser and onnxruntime's quantisers."""
# ruff: noqa: SIM905

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import onnxslim
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

from tests.corpus import FOLDER as CORPUS
from tests.exports.generate_case import error, run, strip

OPTIMISED_TOO = """olmoe_v446_eager_ts glm4_moe_v527_batched_mm_ts own_where_plus_equals_ts own_any_mask_ts
    own_repeated_rows_ts own_stack_and_weigh_ts own_dense_broadcast_ts own_gather_per_slot_ts""".split()
QUANTISED = "mixtral_loop_ts qwen2moe_loop_ts deepseekv2_block_sorted_ts hand_dense_linears".split()


@dataclass(frozen=True)
class Derived:
    source: Path
    row: dict
    suffix: str
    tool: Callable[[Path, Path], None]
    expect: str | None = None

    @property
    def name(self):
        return f"{self.row['name']}_{self.suffix}"

    def write(self, folder):
        """Writes the model and its feed, and returns its row of the manifest; `check` compares it with its source."""
        path, inputs = folder / f"{self.name}.onnx", self.source.with_suffix(".inputs.npz")
        self.tool(self.source, path)
        strip(path)
        shutil.copyfile(inputs, path.with_suffix(".inputs.npz"))
        feed = dict(np.load(inputs))
        moved = error(path, feed, run(self.source, feed))
        if moved is None:
            raise RuntimeError("the tool's output does not run")
        return self.row | {
            "name": self.name,
            "producer": f"{self.row['producer']}; then {self.suffix}",
            "expect": self.expect or self.row["expect"],
            "check": {"feed": moved},
        }


def _slim(source, target):
    onnx.save(onnxslim.slim(onnx.load(source)), target)


def _optimise(level, source, target):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(onnx.load(source).SerializeToString(), options)


def _blockwise(source, target, **settings):
    quantiser = MatMulNBitsQuantizer(
        onnx.load(source),
        bits=settings.get("bits", 4),
        algo_config=DefaultWeightOnlyQuantConfig(**({"block_size": 16} | settings)),
    )
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def _dynamic(source, target):
    quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"])


def _stacked_dequantize(source, target):
    """Puts each stacked weight behind a DequantizeLinear with a scale per expert, as QDQ tools do."""
    model = onnx.load(source)
    for tensor in [tensor for tensor in model.graph.initializer if len(tensor.dims) == 3 and min(tensor.dims) > 1]:
        values, name = onnx.numpy_helper.to_array(tensor), tensor.name
        scales = np.abs(values).max(axis=(1, 2)) / np.float32(127)
        codes = np.rint(values / scales[:, None, None]).astype(np.int8)
        tensor.CopyFrom(onnx.numpy_helper.from_array(codes, f"{name}.codes"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(scales, f"{name}.scales"))
        inputs = [f"{name}.codes", f"{name}.scales"]
        model.graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", inputs, [name], axis=0))
    onnx.save(model, target)


OPTIMISERS = {
    "onnxslim": _slim,
    "ort_basic": partial(_optimise, ort.GraphOptimizationLevel.ORT_ENABLE_BASIC),
    "ort_extended": partial(_optimise, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED),
}
QUANTISERS = {
    "nbits4": partial(_blockwise, is_symmetric=True),
    "nbits4_zero_points": partial(_blockwise, is_symmetric=False, block_size=32),
    "nbits8": partial(_blockwise, bits=8, is_symmetric=False),
    "qdq4": partial(_blockwise, is_symmetric=True, quant_format=quantization.QuantFormat.QDQ),
    "qdq4_zero_points": partial(_blockwise, is_symmetric=False, quant_format=quantization.QuantFormat.QDQ),
}


def _sources(folder):
    rows = json.loads((folder / "manifest.json").read_text())
    return {row["name"]: (folder / f"{row['name']}.onnx", row) for row in rows}


def cases(folder):
    corpus = _sources(CORPUS)
    sources = corpus | _sources(folder)
    for name in [*corpus, *(name for name in OPTIMISED_TOO if name in sources)]:
        for suffix, tool in OPTIMISERS.items():
            yield Derived(*sources[name], suffix, tool)
    for name in QUANTISED:
        for suffix, tool in QUANTISERS.items():
            yield Derived(*sources[name], suffix, tool)
    for name in ("mixtral_gather_dynamo", "granitemoe_sorted_hf", "hand_gather_swiglu", "hand_dense_einsum"):
        yield Derived(*sources[name], "stacked_qdq8", _stacked_dequantize)
    # Activations are quantised with one scale for all of an expert's rows, so tokens influence each other.
    yield Derived(*sources["mixtral_loop_ts"], "dynamic_int8", _dynamic, expect="fuse-or-leave")
