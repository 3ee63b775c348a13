"""The input shapes that ATC compiles for: static, listed or ranged, in ATC's own notation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx

from moe_fuse.errors import MoeFuseError

ANY = "-1"
_SIZE = re.compile(r"-1|[0-9]+(~[0-9]+)?")
_MAX_LISTED = 100
MAX_AXES = 128


@dataclass(frozen=True)
class Shapes:
    inputs: dict[str, list[str]]  # each size is a number, a range `1~512`, or ANY
    listed: list[list[int]]  # each entry gives every ANY of `inputs` a size, in order

    @property
    def kind(self) -> Literal["static", "listed", "ranged"]:
        if self.listed:
            return "listed"
        return "static" if all(size.isdigit() for sizes in self.inputs.values() for size in sizes) else "ranged"

    def accepts(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether an .om that was compiled for these shapes runs on inputs of `shapes`."""
        if any(len(shapes[name]) != len(sizes) for name, sizes in self.inputs.items()):
            return False
        axes = [axis for name, sizes in self.inputs.items() for axis in zip(sizes, shapes[name], strict=True)]
        if self.listed and [size for choice, size in axes if choice == ANY] not in self.listed:
            return False
        return all(choice == ANY or nearest(choice, size) == size for choice, size in axes)

    @property
    def is_unbounded(self) -> bool:
        return not self.listed and any(ANY in sizes for sizes in self.inputs.values())

    @property
    def has_too_many_axes(self) -> bool:
        """For ACL to choose among listed shapes."""
        return sum(map(len, self.inputs.values())) > MAX_AXES

    def fixed(self, entry: int = 0) -> dict[str, list[int | None]]:
        """The sizes that leave no choice, given that entry of the listed shapes. None stands for the others."""
        free = iter(self.listed[entry] if self.listed else ())
        return {
            name: [next(free, None) if size == ANY else None if "~" in size else int(size) for size in sizes]
            for name, sizes in self.inputs.items()
        }

    def atc_flags(self) -> list[str]:
        flags = [f"--input_shape={spell(self.inputs)}"]
        if self.listed:
            flags.append("--dynamic_dims=" + ";".join(",".join(map(str, entry)) for entry in self.listed))
        return flags


def nearest(choice: str, size: int) -> int:
    low, _, high = choice.partition("~")
    return min(max(size, int(low)), int(high or low))


def spell(inputs: dict[str, list[str]]) -> str:
    return ";".join(f"{name}:{','.join(sizes)}" for name, sizes in inputs.items())


def choose_shapes(inputs: Sequence[onnx.ValueInfoProto], input_shape: str | None, dynamic_dims: str | None) -> Shapes:
    """Checks the user's choice against the model, and completes it.

    An input that is left out takes its sizes from the given axes of the same name; its other free axes take any size.
    """
    declared = {value.name: value.type.tensor_type for value in inputs}
    chosen = _parse_input_shape(input_shape or "")
    for name, sizes in chosen.items():
        if name not in declared:
            raise MoeFuseError(f"--input-shape names {name!r}, but the model's inputs are {list(declared)}")
        if declared[name].HasField("shape"):
            _check_fit(name, sizes, declared[name].shape)
    by_axis_name = {
        axis.dim_param: size
        for name, sizes in chosen.items()
        for axis, size in zip(declared[name].shape.dim, sizes, strict=False)
        if axis.dim_param
    }
    for name, tensor in declared.items():
        if ";" in name:
            raise MoeFuseError(f"ATC cannot be given the shape of input {name!r}, whose name holds a ';'; rename it")
        if name not in chosen:
            if not tensor.HasField("shape"):
                raise MoeFuseError(f"the model gives no shape for input {name!r}; give it with --input-shape")
            chosen[name] = [_fixed_size(axis) or by_axis_name.get(axis.dim_param, ANY) for axis in tensor.shape.dim]
    shapes = Shapes(chosen, _parse_dynamic_dims(dynamic_dims, chosen) if dynamic_dims else [])
    empty = [name for name, sizes in shapes.fixed().items() if 0 in sizes]
    if empty and shapes.kind != "ranged":
        raise MoeFuseError(
            f"input {empty[0]!r} has a size of 0, which ATC refuses in a static shape (E10011); give that axis -1, or "
            "use a masked cache of fixed size, as `moe-fuse export --context` writes"
        )
    return shapes


def left_free(shapes: Shapes, input_shape: str | None) -> list[str]:
    """The inputs that the user's `--input-shape` did not reach, and that therefore take any size."""
    if not input_shape or shapes.listed:
        return []
    given = _parse_input_shape(input_shape)
    return [name for name, sizes in shapes.inputs.items() if name not in given and ANY in sizes]


def _fixed_size(axis: onnx.TensorShapeProto.Dimension) -> str | None:
    return str(axis.dim_value) if axis.HasField("dim_value") and axis.dim_value >= 0 else None


def _parse_input_shape(text: str) -> dict[str, list[str]]:
    inputs: dict[str, list[str]] = {}
    for entry in filter(str.strip, text.split(";")):
        name, _, shape = entry.strip().rpartition(":")
        sizes = [size.strip() for size in shape.split(",")] if shape else []
        if not name or not all(map(_SIZE.fullmatch, sizes)):
            raise MoeFuseError(f"cannot read {entry!r} in --input-shape; write it like 'ids:1,128;x:1,1~512,-1'")
        if name in inputs:
            raise MoeFuseError(f"--input-shape names {name!r} twice; keep one")
        for low, _, high in (size.partition("~") for size in sizes):
            if high and int(low) > int(high):
                raise MoeFuseError(f"the range {low}~{high} in --input-shape is empty; write the smaller size first")
        inputs[name] = sizes
    return inputs


def _check_fit(name: str, sizes: list[str], shape: onnx.TensorShapeProto) -> None:
    fixed = [_fixed_size(axis) for axis in shape.dim]
    if len(fixed) != len(sizes) or any(own not in (None, size) for own, size in zip(fixed, sizes, strict=True)):
        pattern = ",".join(size or "?" for size in fixed)
        raise MoeFuseError(
            f"--input-shape gives {name!r} the shape {','.join(sizes)}, but the model's is {pattern}; choose only the ?"
        )


def _parse_dynamic_dims(text: str, inputs: dict[str, list[str]]) -> list[list[int]]:
    sizes = [size for shape in inputs.values() for size in shape]
    entries = [entry.replace(" ", "").split(",") for entry in text.split(";") if entry.strip()]
    if any("~" in size for size in sizes):
        raise MoeFuseError(
            "--dynamic-dims cannot be combined with a range; write -1 in --input-shape for a listed axis"
        )
    if not all(re.fullmatch("[1-9][0-9]*", size) for entry in entries for size in entry):
        raise MoeFuseError(f"cannot read --dynamic-dims {text!r}; write positive sizes like '1,1;128,128'")
    if not 2 <= len(entries) <= _MAX_LISTED:
        raise MoeFuseError(f"--dynamic-dims takes 2 to {_MAX_LISTED} entries; for one shape use --input-shape alone")
    if any(len(entry) != sizes.count(ANY) for entry in entries):
        raise MoeFuseError(
            f"each entry of --dynamic-dims needs one size for each of the {sizes.count(ANY)} -1 in {spell(inputs)!r}"
        )
    return [[int(size) for size in entry] for entry in entries]
