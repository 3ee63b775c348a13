"""What is known of a model without its data: its constants, its sizes, and the shape of every value."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.passes.declined import INVALID_OPERANDS, Declined
from moe_fuse.passes.graph import SHAPE_READERS, Graph, Node, Source
from moe_fuse.passes.tracing import folding, inference
from moe_fuse.passes.tracing.evaluation import Evaluation, Unknown, branch_outputs, require_known
from moe_fuse.passes.tracing.outline import Outline
from moe_fuse.passes.tracing.sizes import Polynomial, Size, Sizes, product_of, unknown
from moe_fuse.passes.weights import Lazy, stored

TensorReader = Callable[[onnx.TensorProto], Array | Lazy]
EXPANSION_LIMIT = 1 << 33  # elements that a constant expression may stand for
_EAGER_INDICES = 4096
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


class Statics(Evaluation):
    """`statics[name]` is an array, a `Lazy` or an array of sizes, worked out when first asked for; or `Unknown`."""

    def __init__(self, graph: Graph, read_tensor: TensorReader) -> None:
        super().__init__(graph)
        self.read_tensor = read_tensor
        self._owner = object()  # keeps these weights apart from another model's of the same name
        self._declared_sizes: dict[tuple[str, int], Size] = {}
        self._widths: dict[tuple[str, int], int] = {}
        self._infer_all()
        if self._widths:
            self._infer_all()

    def outline(self, name: str) -> Outline | None:
        found = self._outlines.get(name)
        return found if isinstance(found, Outline) else None

    def given(self, name: str) -> Any:
        node = self.graph.producers.get(name)
        if self.graph.source(name) is Source.DATA:
            return _DATA
        if node is not None and node.op != "Constant":
            return None
        if node is None or "value" in node.attributes:
            read = self.read_tensor(node.attributes["value"] if node else self.graph.initializers[name])
            if isinstance(read, Lazy):  # large weights that are in no ONNX file
                return read
            array = np.asarray(read)
            is_index = array.dtype in (*folding.INDEX_TYPES, bool)
            is_small = array.size <= (_EAGER_INDICES if is_index else folding.EAGER_ELEMENTS)
            return array if is_small else stored((self._owner, name), array)
        literals = (np.array(node.attributes[key], dtype) for key, dtype in _LITERALS.items() if key in node.attributes)
        return next(literals, Unknown(Declined("Constant holds a value that is not understood", node)))

    def needs(self, node: Node) -> tuple[str, ...]:
        return () if node.op in SHAPE_READERS else node.inputs[:1] if node.op == "CastLike" else super().needs(node)

    def run(self, node: Node, inputs: list[Any]) -> Any:
        if node.op in SHAPE_READERS or node.op == "CastLike":
            if (outline := self.outline(node.inputs[-1])) is None:
                raise Declined("reads a value whose shape or type cannot be worked out")
            if node.op in SHAPE_READERS:
                return read_shape(node, outline.shape)
            inputs = [*inputs, outline]
        require_known(inputs)
        return tuple(inputs[1:]) if node.op == "If" else folding.fold(node, inputs, self.graph.opset)

    def contents(self, name: str) -> Array | None:
        """The elements of a short tensor of sizes, with a symbol for each that is not known."""
        outline = self.outline(name)
        if outline is None or not isinstance(count := product_of(outline.shape), int) or count > _EAGER_INDICES:
            return None
        value, node = self[name], self.graph.producers.get(name)
        if not isinstance(value, Unknown):
            return np.asarray(folding.elements(value))
        if node and node.op == "Concat" and len(outline.shape) == 1:
            parts = [self.contents(part) for part in node.inputs]
            return folding.size_array([size for part in parts if part is not None for size in part.tolist()])
        return folding.size_array([unknown(signed=True) for _ in range(count)]).reshape(outline.shape)  # type: ignore[arg-type]

    def _infer_all(self) -> None:
        self.values = {"": None}
        self._outlines: dict[str, Any] = {}
        self._named_sizes: dict[str, Size] = {}
        graph = self.graph
        for name, tensor in graph.initializers.items():
            if dtype := inference.dtype_of(tensor.data_type):
                self._outlines[name] = Outline(tuple(tensor.dims), dtype)
        inputs = [v.name for v in graph.model.graph.input if graph.source(v.name) is Source.DATA]
        self._outlines.update((name, self._declared(name, trust_numbers=True)) for name in inputs)
        shapes = (outline.shape for name in inputs if (outline := self.outline(name)))
        self._is_static = all(isinstance(size, int) for shape in shapes for size in shape)
        self._carried = {
            value.name: start
            for node in graph.nodes
            if node.op == "Loop" and "body" in node.attributes
            for value, start in zip(node.attributes["body"].input[2:], node.inputs[2:], strict=False)
        }
        for node in graph.nodes:
            self._infer(node)

    def _infer(self, node: Node) -> None:
        for name in node.inputs:
            if name and name not in self._outlines:
                self._outlines[name] = self._declared(name) or self._carried_outline(name)
        try:
            results = self._inferred(node)
        except (Declined, *INVALID_OPERANDS):
            results = []
        for position, name in enumerate(node.outputs):
            inferred = results[position] if position < len(results) else None
            self._outlines[name] = self._completed(name, inferred)
        if node.op in ("ConstantOfShape", "Expand", "Range", "Tile"):
            self._refuse_huge_expansion(node)
        if self._declared_sizes:
            self._learn_width(node)

    def _inferred(self, node: Node) -> list[Any]:
        if node.op == "If":
            condition = self[node.inputs[0]]
            ways = [bool(condition.all())] if isinstance(condition, np.ndarray) else [True, False]
            by_branch = ([self.outline(name) for name in branch_outputs(node, way)] for way in ways)
            return [inference.either(*outlines) for outlines in zip(*by_branch, strict=True)]
        inputs = [self._outlines.get(name) for name in node.inputs]
        if node.op == "Reshape" and inputs[0] is None and node.inputs[0] in self.graph.declared:
            dtype = inference.dtype_of(self.graph.declared[node.inputs[0]].tensor_type.elem_type)
            target = self.contents(node.inputs[1])
            if dtype is not None and target is not None:  # the input's rank is open, so none of its sizes is known
                inputs[0] = Outline(tuple(unknown() for _ in range(target.size + 1)), dtype)
        return inference.infer(node, inputs, lambda position: self.contents(node.inputs[position]), self.graph.opset)

    def _completed(self, name: str, inferred: Any) -> Any:
        """Declared sizes may be left over from tracing, so they count only where inference has nothing."""
        if inferred is None:
            return self._declared(name)
        if isinstance(inferred, Outline) and name in self.graph.declared:
            dims = self.graph.declared[name].tensor_type.shape.dim
            for dim, size in zip(dims, inferred.shape, strict=True) if len(dims) == len(inferred.shape) else ():
                if dim.dim_param:
                    self._named_sizes.setdefault(dim.dim_param, size)
        return inferred

    def _declared(self, name: str, trust_numbers: bool = False) -> Outline | None:
        declared = self.graph.declared.get(name, onnx.TypeProto()).tensor_type
        dtype = inference.dtype_of(declared.elem_type)
        if dtype is None or not declared.HasField("shape"):
            return None
        labels = [dim.dim_param for dim in declared.shape.dim]
        shape: list[Size] = []
        for axis, dim in enumerate(declared.shape.dim):
            is_number = dim.HasField("dim_value") and dim.dim_value >= 0
            if is_number and (trust_numbers or self._is_static or axis == len(labels) - 1):
                shape.append(dim.dim_value)
            elif dim.dim_param and labels.count(dim.dim_param) == 1:  # some tools give every open axis one name
                shape.append(self._named_sizes.setdefault(dim.dim_param, self._open_size(name, axis)))
            else:
                shape.append(self._open_size(name, axis))
        return Outline(tuple(shape), dtype)

    def _carried_outline(self, name: str) -> Outline | None:
        """A Loop's state has the rank and the type that it starts with."""
        start = self.outline(self._carried[name]) if name in self._carried else None
        return start and start.reshape(tuple(self._open_size(name, axis) for axis in range(len(start.shape))))

    def _open_size(self, name: str, axis: int) -> Size:
        return self._widths.get((name, axis)) or self._declared_sizes.setdefault((name, axis), unknown())

    def _learn_width(self, node: Node) -> None:
        """An open size that a product with weights contracts can only be that of the weights."""
        if node.op not in ("MatMul", "Gemm") or node.attributes.get("transA") or len(node.inputs) < 2:
            return
        rows, matrix = (self.outline(name) for name in node.inputs[:2])
        if rows and matrix and rows.shape and len(matrix.shape) > 1 and isinstance(rows.shape[-1], Polynomial):
            width = matrix.shape[-1 if node.attributes.get("transB") else -2]
            if isinstance(width, int):
                keys = (key for key, size in self._declared_sizes.items() if size == rows.shape[-1])
                self._widths |= {key: width for key in keys if self.graph.scope_of[key[0]] == node.scope}

    def _refuse_huge_expansion(self, node: Node) -> None:
        outline = self.outline(node.outputs[0])
        if outline and self.graph.source(node.outputs[0]) is Source.CONSTANTS:
            count = math.prod(size for size in outline.shape if isinstance(size, int))
            if count > EXPANSION_LIMIT:
                raise MoeFuseError(
                    f"the constant at node {node.label!r} would expand to {count:,} elements, "
                    f"past the limit of {EXPANSION_LIMIT:,}; export again"
                )


def read_shape(node: Node, shape: Sizes) -> Array:
    """The output of a Shape or a Size node."""
    if node.op == "Size":
        return folding.size_array(product_of(shape))
    return folding.size_array(list(shape[node.attributes.get("start") : node.attributes.get("end")]))


_DATA = Unknown(Declined("takes an index, a size or a bound from data"))
