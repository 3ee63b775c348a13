"""Description in, ONNX nodes out. Nothing here knows how an exporter spells a block."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx

from moe_fuse.arrays import Array, DType, Shape
from moe_fuse.checking.subject import Candidate
from moe_fuse.choices import FIRST_OPSET_WITH_BFLOAT16
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import Compute, GroupedMatmul, WeightChoice
from moe_fuse.operators.storage import Packed, Storage, choose_storage
from moe_fuse.passes.codes import MatrixReader
from moe_fuse.passes.description import Existing, Fused, Operand, Output, Part, Standard, operands_of

_PACKERS = 2  # each holds an expert in memory
Typed = tuple[str, DType]


class Sink(Protocol):
    """Takes the new weights, an expert at a time. `fill` is called from several threads."""

    def reserve(self, name: str, dtype: DType, shape: Shape) -> onnx.TensorProto: ...

    def fill(self, tensor: onnx.TensorProto, index: int, part: Array) -> None: ...


@dataclass(frozen=True)
class Precision:
    weights: WeightChoice = "auto"
    compute: Compute = "fp32"
    portable: bool = False


class Replacement:
    """The nodes and weights that compute `part.output`, and the shapes that others read inside the block."""

    def __init__(self, part: Part, builder: Builder, sink: Sink, precision: Precision) -> None:
        self.part, self.builder = part, builder
        self.tensors: list[onnx.TensorProto] = []
        self.storages: list[Storage] = []
        self._sink, self._precision = sink, precision
        self._names: dict[int, str] = {}
        self._outputs: dict[Fused, dict[str, str]] = {}
        self._wanted = {id(value): name for name, value in {part.output: part.value, **part.shapes}.items()}
        for value in operands_of(part.value, *part.shapes.values()):
            if isinstance(value, Fused):
                self._add_fused(value)
            elif isinstance(value, Standard):
                self._add_standard(value)
        if isinstance(part.value, Output):
            last = next(node for node in builder.nodes if self._name(part.value) in node.output)
            last.output[0] = part.output

    @property
    def lossy(self) -> bool:
        return any(storage.lossy for storage in self.storages)

    def candidate(self) -> Candidate:
        """For the check."""
        losses = (loss for storage in self.storages for loss in storage.losses)
        builder, offsets = self.builder, self._outputs[self.part.plan]["offsets"]
        return Candidate(builder.nodes, [*builder.functions.values()], self.tensors, builder.opset, offsets, (*losses,))

    def _name(self, value: Operand) -> str:
        if isinstance(value, Existing):
            return value.name
        if isinstance(value, Output):
            return self._outputs[value.node][value.name]
        if id(value) not in self._names:
            self._names[id(value)] = self.builder.constant(value)
        return self._names[id(value)]

    def _add_standard(self, value: Standard) -> None:
        name = self._names[id(value)] = self._wanted.get(id(value)) or self.builder.name(value.op.lower())
        target = {"to": onnx.helper.np_dtype_to_tensor_dtype(value.dtype)} if value.op == "Cast" else {}
        self.builder.node(value.op, [*map(self._name, value.inputs)], [name], **value.attributes, **target)

    def _add_fused(self, node: Fused) -> None:
        op, inputs = node.op, {role: (self._name(value), value.dtype) for role, value in node.inputs.items()}
        if isinstance(op, GroupedMatmul):
            op = self._store_weights(op, node, inputs)
        self._outputs[node] = dict(zip(op.outputs, bodies.call(self.builder, op, **inputs), strict=True))
        if node is self.part.plan:
            self.router_node = self.builder.nodes[-1].name

    def _store_weights(self, op: GroupedMatmul, node: Fused, inputs: dict[str, Typed]) -> GroupedMatmul:
        """Adds the stored tensors to `inputs`, and returns the operator that reads them."""
        precision, read, experts = self._precision, MatrixReader(list(node.matrices)), len(node.matrices)
        storage = choose_storage(
            op,
            map(read, range(experts)),
            precision.weights,
            precision.compute,
            precision.portable,
            bfloat16=self.builder.opset >= FIRST_OPSET_WITH_BFLOAT16,
        )
        self.storages.append(storage)

        def pack(expert: int) -> dict[str, Array]:
            parts = dict(zip(Packed._fields, storage.pack(read(expert)), strict=True))
            parts["bias"] = None if node.bias is None else np.ascontiguousarray(node.bias[expert])
            return {role: part for role, part in parts.items() if part is not None}

        def store(expert: int) -> None:
            for role, part in pack(expert).items():
                self._sink.fill(tensors[role], expert, part)

        tensors = {}
        for role, part in pack(0).items():
            tensors[role] = self._sink.reserve(self.builder.name(role), part.dtype, (experts, *part.shape))
            self._sink.fill(tensors[role], 0, part)
            inputs[role] = tensors[role].name, part.dtype
        with ThreadPoolExecutor(_PACKERS) as pool:
            list(pool.map(store, range(1, experts)))
        self.tensors += tensors.values()
        return storage.op
