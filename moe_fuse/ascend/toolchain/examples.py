"""Made-up inputs of shapes that an .om accepts, and the shapes to suggest for a model."""

import copy
from collections.abc import Mapping, Sequence

import onnx

from moe_fuse.arrays import Array
from moe_fuse.ascend.toolchain.shapes import ANY, Shapes, nearest, spell
from moe_fuse.checking.inputs import InputMaker
from moe_fuse.errors import MoeFuseError

_SUGGESTED_TOKENS = (1, 128)
_SUGGESTED_CACHE = 1024

_Sizes = Mapping[str, Sequence[int | None]]


def pinned(model: onnx.ModelProto, sizes: _Sizes) -> onnx.ModelProto:
    """A copy whose inputs have these sizes. None leaves an axis as it is."""
    model = copy.deepcopy(model)
    for value in model.graph.input:
        _pin(value, sizes.get(value.name, ()))
    return model


def _pin(value: onnx.ValueInfoProto, sizes: Sequence[int | None]) -> None:
    axes = value.type.tensor_type.shape.dim
    axes.extend(onnx.TensorShapeProto.Dimension() for _ in sizes[len(axes) :])
    for axis, size in zip(axes, sizes, strict=False):
        if size is not None:
            axis.dim_value = size


def feed_within(model: onnx.ModelProto, shapes: Shapes, tokens: int, entry: int = 0) -> dict[str, Array]:
    """Of about `tokens` tokens, or of that entry of the listed shapes. In the order of `shapes.inputs`."""
    model = pinned(model, shapes.fixed(entry))
    feed = InputMaker(model).make(tokens, 0)
    # A mask follows from the other inputs, so it moves into its range only after they have.
    for masks in (False, True):
        inputs = [
            value for value in model.graph.input if value.name in feed and ("mask" in value.name.lower()) == masks
        ]
        for value in inputs:
            axes = zip(shapes.inputs[value.name], feed[value.name].shape, strict=True)
            _pin(value, [nearest(choice, size) if "~" in choice else None for choice, size in axes])
        feed = InputMaker(model).make(tokens, 0)
    return {name: feed[name] for name in shapes.inputs}


def suggested_shapes(model: onnx.ModelProto, shapes: Shapes, *, listed: bool) -> list[str]:
    """Options for one token and for a prompt, as a list or else as a range. Empty if no inputs can be made up."""
    model = pinned(model, shapes.fixed())
    try:
        empty = InputMaker(model).make(1, 0)
        model = pinned(
            model,
            {name: [None if size else _SUGGESTED_CACHE for size in values.shape] for name, values in empty.items()},
        )
        short, long = (InputMaker(model).make(tokens, 0) for tokens in _SUGGESTED_TOKENS)
    except MoeFuseError:
        return []
    axes = {name: list(zip(short[name].shape, long[name].shape, strict=True)) for name in shapes.inputs}
    inputs = {
        name: [str(low) if low == high else ANY if listed else f"{low}~{high}" for low, high in pairs]
        for name, pairs in axes.items()
    }
    free = [pair for pairs in axes.values() for pair in pairs if pair[0] != pair[1]]
    entries = ";".join(",".join(map(str, entry)) for entry in zip(*free, strict=True))
    return ["--input-shape", spell(inputs), *(["--dynamic-dims", entries] if listed and free else [])]
