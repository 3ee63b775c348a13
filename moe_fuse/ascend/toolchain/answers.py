"""Writes the self-test's data: inputs, onnxruntime's answers, and the tiny models that narrow a fault."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, Array
from moe_fuse.ascend.emulation import rounding
from moe_fuse.ascend.lowering import for_atc
from moe_fuse.ascend.toolchain.parts import Part
from moe_fuse.ascend.toolchain.shapes import spell
from moe_fuse.checking import tolerances
from moe_fuse.errors import CheckError
from moe_fuse.graph import facts

DATA = "selftest"
_STORED_VALUES = 1 << 20  # over all outputs
_FEWEST_ROWS = 8
_PERIOD = 4093  # a prime, and short enough for the archive's compression to find
_ONE_NODE = {FLOAT16: tolerances.LOSSY["float16"], BFLOAT16: tolerances.LOSSY["bfloat16"]}


class Example(NamedTuple):
    """One run of the whole lowered model."""

    feeds: Mapping[str, Array]
    answers: Mapping[str, Array]
    tolerance: float
    by_median: bool


def compressible(values: Array) -> Array:
    """Made-up activations of a size that the user chose may be large. These repeat."""
    is_large = values.size > _STORED_VALUES // 4 and values.dtype.kind not in "biu"
    return np.resize(values.flat[:_PERIOD], values.shape) if is_large else values


def write(
    folder: Path, examples: Iterable[Example], parts: Sequence[Part], untested: Sequence[str], atc_flags: Sequence[str]
) -> None:
    """`atc_flags` are those that every tiny model is converted with."""
    data = folder / DATA
    data.mkdir()
    whole = list(map(partial(_model_case, data), itertools.count(), examples))  # a loop would hold two at once
    cases, skipped = [], list(untested)
    for number, part in enumerate(parts):
        try:
            cases.append(_part_case(data, f"{number}_{part.node.op_type}", part))
        except CheckError:  # onnxruntime lacks some operators for some types
            skipped.append(part.title)
    plan = {"version": metadata.version("moe-fuse"), "atc_flags": atc_flags, "model": whole, "parts": cases}
    (data / "plan.json").write_text(json.dumps(plan | {"untested": skipped}, indent=1))


def solved(part: Part) -> tuple[onnx.ModelProto, Example]:
    """The tiny model as ATC reads it, and onnxruntime's answers."""
    model, feeds = part.model()
    types = facts.infer_types(model)
    for value in model.graph.output:
        value.type.tensor_type.elem_type = types[value.name].tensor_type.elem_type
    reference = rounding.Reference(model)
    answers = dict(zip((value.name for value in model.graph.output), reference.run(feeds), strict=True))
    for value in model.graph.output:
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, answers[value.name].shape))
    computed = [part.dtypes[0], *(facts.dtype_of(types, name) for name in answers)]
    tolerance = max(_ONE_NODE.get(dtype, tolerances.FLOAT32) for dtype in computed if dtype is not None)
    return for_atc(model), Example(feeds, answers, tolerance, by_median=False)


def _model_case(data: Path, number: int, example: Example) -> dict[str, Any]:
    name, values = next(iter(example.feeds.items()))
    return _case(data, f"model{number}", f"the model, with {name} of shape {list(values.shape)}", example)


def _part_case(data: Path, file: str, part: Part) -> dict[str, Any]:
    model, example = solved(part)
    (data / f"{file}.onnx").write_bytes(model.SerializeToString())
    sizes = spell({name: list(map(str, values.shape)) for name, values in example.feeds.items()})
    return _case(data, file, part.title, example) | {"input_shape": sizes, "node": part.node.name, "count": part.count}


def _case(data: Path, file: str, title: str, example: Example) -> dict[str, Any]:
    arrays: dict[str, Any] = {
        f"input_{number}": values.astype(FLOAT32) if values.dtype == BFLOAT16 else values
        for number, values in enumerate(example.feeds.values())
    }
    for number, answer in enumerate(example.answers.values()):
        rows = answer.reshape(math.prod(answer.shape[:-1]), (answer.shape or (1,))[-1])
        wanted = max(_STORED_VALUES // len(example.answers) // max(rows.shape[1], 1), _FEWEST_ROWS)
        kept = np.sort(np.random.default_rng(number).permutation(len(rows))[:wanted])
        arrays |= {f"answer_{number}": rows[kept], f"rows_{number}": kept}
    np.savez_compressed(data / f"{file}.npz", **arrays)
    return {
        "file": file,
        "title": title,
        "inputs": list(example.feeds),
        "outputs": [(name, answer.shape) for name, answer in example.answers.items()],
        "tolerance": example.tolerance,
        "by_median": example.by_median,
    }
