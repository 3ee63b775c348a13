"""Small models to compare, and ways to spoil them."""

from contextlib import contextmanager
from typing import NamedTuple

import onnx
from onnx import numpy_helper

import moe_fuse
from moe_fuse.models import demo

SMALL = demo.Size(layers=3, experts=8, top_k=2, hidden=32, expert_width=32)


class Pair(NamedTuple):
    original: object
    fused: object


def build(folder, size=SMALL, **options):
    demo.save(folder / "model.onnx", size)
    return fuse(folder / "model.onnx", folder, **options)


def fuse(original, folder, **options):
    fused = folder / "model.fused.onnx"
    assert moe_fuse.fuse(original, fused, **options)["output"]
    return Pair(original, fused)


@contextmanager
def editing(path, saved_as=None):
    model = onnx.load(path)
    yield model
    onnx.save(model, saved_as or path)


@contextmanager
def editing_weight(model, name):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    values = numpy_helper.to_array(tensor).copy()
    yield values
    tensor.CopyFrom(numpy_helper.from_array(values, name))


def with_changed_expert(pair, folder, layer, expert, factor=1.05):
    """The original, with a model that was fused from a slightly different one."""
    changed = folder / "changed.onnx"
    with editing(pair.original, changed) as model, editing_weight(model, f"layers.{layer}.moe/down") as down:
        down[expert] *= factor
    return Pair(pair.original, fuse(changed, folder).fused)
