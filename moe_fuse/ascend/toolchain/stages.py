"""The .om files that a conversion makes: one, or with `--devices` one for each stage."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from moe_fuse.ascend import limits
from moe_fuse.ascend.lowering import Draft
from moe_fuse.ascend.lowering.sizes import types_at
from moe_fuse.ascend.lowering.stages import Layers
from moe_fuse.ascend.toolchain.shapes import ANY, MAX_AXES, Shapes
from moe_fuse.graph import facts

_FOR_WEIGHTS = 0.9  # of a chip's memory; activations, a cache and the runtime need the rest
_GIB = 1 << 30


@dataclass(frozen=True)
class Stage:
    folder: str  # within the output
    shapes: Shapes
    outputs: list[str]


def plan(draft: Draft, shapes: Shapes, soc: str, devices: int | None) -> list[tuple[Stage, onnx.ModelProto]]:
    """Adds a note to `draft` if a stage cannot fit its chip."""
    layers = Layers(draft)
    models = [draft.proto] if devices is None else layers.cut(devices)
    _note_memory(draft, layers, soc, len(models))
    stages = [Stage(".", shapes, _outputs(draft.proto))]
    if devices is not None:
        sized = [types_at(draft, shapes.fixed(entry)) for entry in range(len(shapes.listed) or 1)]
        stages = [
            Stage(f"stage{n}", _shapes_of(model, shapes, sized), _outputs(model)) for n, model in enumerate(models)
        ]
    if any(stage.shapes.listed and stage.shapes.has_too_many_axes for stage in stages):
        draft.notes.append(
            f"Warning: ACL takes no listed shapes for inputs of over {MAX_AXES} axes in all; use ranges or --devices."
        )
    return list(zip(stages, models, strict=True))


def _outputs(model: onnx.ModelProto) -> list[str]:
    return [value.name for value in model.graph.output]


def _note_memory(draft: Draft, layers: Layers, soc: str, count: int) -> None:
    memory, (largest, _) = limits.MEMORY_GIB[soc], layers.balance(count)
    if largest <= _FOR_WEIGHTS * memory * _GIB:
        return
    needed = layers.devices_for(_FOR_WEIGHTS * memory * _GIB)
    draft.notes.append(
        f"Warning: {largest / _GIB:.1f} GiB of weights will not fit an {soc}, which has {memory} GiB; "
        + (f"--devices {needed} would." if needed else "not even one layer would, so store them in fewer bits.")
    )


def _shapes_of(model: onnx.ModelProto, whole: Shapes, sized: Sequence[facts.Types]) -> Shapes:
    """`sized` holds the types at each listed shape, or at the one set of sizes that the other kinds fix."""
    axes = {
        value.name: list(zip(*(facts.shape_of(types, value.name) or () for types in sized), strict=True))
        for value in model.graph.input
    }
    inputs = {
        name: whole.inputs.get(name)
        or [str(sizes[0]) if len({*sizes, None}) == 2 and all(sizes) else ANY for sizes in own]
        for name, own in axes.items()
    }
    free = [
        sizes for name, own in axes.items() for sizes, choice in zip(own, inputs[name], strict=True) if choice == ANY
    ]
    entries = [list(entry) for entry in dict.fromkeys(zip(*free, strict=True))]
    return Shapes(inputs, entries if len(entries) > 1 and all(map(all, entries)) else [])
