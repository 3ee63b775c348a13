"""The shape of any value once the model's inputs have sizes, without running the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moe_fuse.arrays import FLOAT32, DType, Shape
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node, Source
from moe_fuse.passes.tracing.evaluation import Constants, Evaluation, Unknown

_SHAPE_ELEMENTS = 64  # the longest input that inference may need to read


@dataclass(frozen=True)
class Outline:
    """A tensor of which only the shape and type are known."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class ShapeRule:
    """A shape in terms of the block's input. An entry is a size, or -1 - i for its axis i, or None for the tokens."""

    entries: tuple[int | None, ...] | None  # None for the input's own shape, whatever its rank

    @classmethod
    def fit(cls, samples: Sequence[tuple[Shape, Shape]]) -> Self | None:
        """From pairs of the input's shape and the shape to explain."""
        width = samples[0][1][-1:]
        # A single size fits many rules and a declared one can be stale, so the rules that hold for any size go first.
        if width and all(shape == (math.prod(given[:-1]), *width) for given, shape in samples):
            return cls((None, *width))
        if all(shape == given for given, shape in samples):
            return cls(None)
        if width and all(shape == given[:-1] + width for given, shape in samples):
            return cls((*(-1 - axis for axis in range(len(samples[0][0]) - 1)), *width))
        if len({len(shape) for _, shape in samples}) != 1:
            return None
        entries: list[int | None] = []
        for axis, size in enumerate(samples[0][1]):
            options = [size, None, *(-1 - a for a in range(len(samples[0][0]) - 1))]
            fits = [o for o in options if all(cls((o,)).shape(given) == (shape[axis],) for given, shape in samples)]
            if not fits:
                return None
            entries.append(fits[0])
        return cls(tuple(entries))

    def shape(self, given: Shape) -> Shape:
        if self.entries is None:
            return given
        return tuple(math.prod(given[:-1]) if e is None else given[-1 - e] if e < 0 else e for e in self.entries)


@dataclass(frozen=True)
class Derived:
    """A block's output, whose shape follows from its input's with no need to look inside."""

    source: str
    rule: ShapeRule
    dtype: DType


class Shapes(Evaluation):
    def __init__(self, constants: Constants, derived: dict[str, Derived], batch: int, length: int) -> None:
        super().__init__(constants.graph)
        self.batch, self.length = batch, length
        self._constants = constants
        self._derived = derived
        self._bound: dict[str, int] = {}
        inputs = [value for value in self.graph.model.graph.input if value.name not in self.graph.initializers]
        self._has_token_ids = any(len(value.type.tensor_type.shape.dim) == 2 for value in inputs)
        for value in sorted(inputs, key=lambda value: -len(_open_axes(value.type))):
            self.values[value.name] = self._input(value.name)

    def outline(self, name: str) -> Any:
        """Something with a shape and a type, or None."""
        value = self[name]
        return value if hasattr(value, "shape") else None

    def given(self, name: str) -> Any:
        if self.graph.source(name) is Source.CONSTANTS:
            return self._constants[name]
        if name not in self.graph.producers:
            return self._input(name)
        # A declared size that is not symbolic may be left over from tracing, so inference goes first.
        return self._declared(name) if self.graph.source(name) is Source.DATA and self._is_symbolic(name) else None

    def needs(self, node: Node) -> tuple[str, ...]:
        if derived := self._derived.get(node.outputs[0]):
            return (derived.source,)
        if node.op == "If" and self.graph.source(node.inputs[0]) is Source.DATA:
            return (*node.inputs, *node.branch_outputs[: len(node.outputs)])
        return super().needs(node)

    def run(self, node: Node, inputs: list[Any]) -> Any:
        name = node.outputs[0]
        if derived := self._derived.get(name):
            source = inputs[0]
            return source if isinstance(source, Unknown) else Outline(derived.rule.shape(source.shape), derived.dtype)
        if node.op == "If":
            return tuple(inputs[1:])
        if self.graph.source(name) is not Source.DATA:
            return super().run(node, inputs)
        inferred = self._infer(node, inputs)
        return tuple(
            inferred.get(output) or self._declared(output) or self._guess(node, inputs) for output in node.outputs
        )

    def _input(self, name: str) -> Outline | Unknown:
        """Of several open axes the first is the batch and the others are the length; a KV cache starts empty."""
        declared = self.graph.declared.get(name, onnx.TypeProto())
        dtype = _dtype(declared) or FLOAT32
        if not declared.tensor_type.HasField("shape"):
            if dtype.kind in "iu":
                return Outline((self.batch, self.length), dtype)
            return Unknown(Declined(f"the shape of input {name!r} is not declared"))
        dims, open_axes = declared.tensor_type.shape.dim, _open_axes(declared)
        shape = [dim.dim_value for dim in dims]
        for axis in open_axes:
            is_cache = self._has_token_ids and len(dims) == 4 and axis == 2 and 3 not in open_axes
            size = 0 if is_cache else self.batch if axis == open_axes[0] and len(open_axes) > 1 else self.length
            shape[axis] = self._bound.setdefault(dims[axis].dim_param, size) if dims[axis].dim_param else size
        return Outline(tuple(shape), dtype)

    def _is_symbolic(self, name: str) -> bool:
        return name in self.graph.declared and bool(_open_axes(self.graph.declared[name]))

    def _declared(self, name: str) -> Outline | None:
        return self._outline(self.graph.declared[name]) if name in self.graph.declared else None

    def _outline(self, declared: onnx.TypeProto) -> Outline | None:
        dims, dtype = declared.tensor_type.shape.dim, _dtype(declared)
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else self._bound.get(dim.dim_param, -1) for dim in dims
        )
        known = declared.tensor_type.HasField("shape") and min(shape, default=0) >= 0
        return Outline(shape, dtype) if known and dtype is not None else None

    def _infer(self, node: Node, inputs: list[Any]) -> dict[str, Outline | None]:
        named = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
        if node.branch_outputs or not all(hasattr(value, "shape") for value in named.values()):
            return {}
        if node.op == "com.microsoft.MatMulNBits":
            return {node.outputs[0]: Outline((*inputs[0].shape[:-1], node.attributes["N"]), inputs[0].dtype)}
        if node.op in ("com.microsoft.FusedMatMul", "com.microsoft.FusedGemm") and inputs[1].shape[2:] == ():
            width = inputs[1].shape[1 - node.attributes.get("transB", 0)]
            return {node.outputs[0]: Outline((*inputs[0].shape[:-1], width), inputs[0].dtype)}
        types = {
            n: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for n, v in named.items()
        }
        small = {n: v for n, v in named.items() if isinstance(v, np.ndarray) and v.size <= _SHAPE_ELEMENTS}
        data = {name: numpy_helper.from_array(value) for name, value in small.items()}
        try:
            schema = onnx.defs.get_schema(node.op, self.graph.opset)
            outputs = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, data)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return {}
        return {name: self._outline(inferred) for name, inferred in outputs.items()}

    def _guess(self, node: Node, inputs: list[Any]) -> Outline | Unknown:
        """Norms, attention and residual sums keep their input's shape. A block does not trace on a wrong guess."""
        outlines = (value for value in inputs if isinstance(value, Outline))
        return next(outlines, Unknown(Declined("its shape cannot be worked out", node)))


def _open_axes(declared: onnx.TypeProto) -> list[int]:
    dims = declared.tensor_type.shape.dim
    return [axis for axis, dim in enumerate(dims) if not dim.HasField("dim_value") or dim.dim_value < 0]


def _dtype(declared: onnx.TypeProto) -> DType | None:
    kind = declared.tensor_type.elem_type
    return np.dtype(helper.tensor_dtype_to_np_dtype(kind)) if kind in helper.get_all_tensor_dtypes() else None
