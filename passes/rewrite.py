"""Description in, fused nodes out. Nothing here knows how an exporter spells a block."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import onnx

from moe_fuse.arrays import FLOAT32, Array, DType, Shape
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import Compute, MoECombine, MoEDispatch, WeightChoice
from moe_fuse.operators.storage import Packed, Storage, choose_storage
from moe_fuse.passes.description import Block, KeptRouter, KnownRouter, Projection
from moe_fuse.passes.quantised import MatrixReader
from moe_fuse.passes.tracing.shapes import ShapeRule

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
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
    """The nodes and weights that compute `block.output`, and the shapes that others read inside the block."""

    def __init__(self, block: Block, builder: Builder, sink: Sink, precision: Precision) -> None:
        self.block, self.builder = block, builder
        self.tensors: list[onnx.TensorProto] = []
        self.storages: list[Storage] = []
        self._sink, self._precision = sink, precision

        router = block.router
        mix, order, inverse, offsets = (
            self._route(router) if isinstance(router, KnownRouter) else self._dispatch(router)
        )
        self.router_node = builder.nodes[-1].name
        rows = self._matrix(block.tokens, block.experts[0][0].op.in_features, block.dtype)
        plan = {"order": order} | ({"mix": mix} if block.weighs_input else {})
        for layers in zip(*block.experts, strict=True):
            rows = self._project(layers, x=rows, offsets=offsets, **plan)
            plan = {}
        weights = {} if block.weighs_input else {"mix": mix}
        self._finish(bodies.call(builder, MoECombine(), rows=rows, inverse=inverse, **weights)[0])

    @property
    def lossy(self) -> bool:
        return any(storage.lossy for storage in self.storages)

    def _matrix(self, name: str, width: int, dtype: DType) -> Typed:
        """The value as [T,width] of `dtype`."""
        known = self.block.samples[0].get(name)
        flat = name if known and known.shape[1:] == (width,) else self.builder.op("Reshape", name, [-1, width])
        return flat if known and known.dtype == dtype else self.builder.cast(flat, dtype), dtype

    def _route(self, router: KnownRouter) -> list[Typed]:
        inputs = {"logits": self._matrix(self.block.logits, router.op.experts, FLOAT32)}
        if router.selection_bias is not None:
            inputs["selection_bias"] = self.builder.constant(router.selection_bias), FLOAT32
        mix, _, *plan = bodies.call(self.builder, router.op, **inputs)
        return [(mix, FLOAT32), *((name, _INT32) for name in plan)]

    def _dispatch(self, router: KeptRouter) -> list[Typed]:
        builder, experts = self.builder, len(self.block.experts)

        def joined(names: Sequence[str], width: int, dtype: DType) -> str:
            parts = [self._matrix(name, width // len(names), dtype)[0] for name in names]
            return parts[0] if len(parts) == 1 else builder.op("Concat", *parts, axis=1)

        ids = joined(router.ids, router.k, _INT32)
        mix = joined(router.mix, experts if router.dense else router.k, FLOAT32)
        if router.dense:
            mix = builder.op("GatherElements", mix, ids, axis=1)
        if router.scale != 1:
            mix = builder.op("Mul", mix, router.scale)
        plan = bodies.call(builder, MoEDispatch(experts), ids=(ids, _INT32))
        return [(mix, FLOAT32), *((name, _INT32) for name in plan)]

    def _project(self, layers: Sequence[Projection], **inputs: Typed) -> Typed:
        precision, read = self._precision, MatrixReader([layer.matrix for layer in layers])
        op = replace(layers[0].op, k=self.block.router.k if "order" in inputs else 1)
        storage = choose_storage(
            op, map(read, range(len(layers))), precision.weights, precision.compute, precision.portable
        )
        self.storages.append(storage)
        biased = any(layer.bias for layer in layers)

        def pack(expert: int) -> dict[str, Array]:
            parts = dict(zip(Packed._fields, storage.pack(read(expert)), strict=True))
            if biased:
                bias = layers[expert].bias
                parts["bias"] = bias.read().astype(FLOAT32) if bias else np.zeros(op.weight_rows, FLOAT32)
            return {role: part for role, part in parts.items() if part is not None}

        def store(expert: int) -> None:
            for role, part in pack(expert).items():
                self._sink.fill(tensors[role], expert, part)

        tensors = {}
        for role, part in pack(0).items():
            tensors[role] = self._sink.reserve(self.builder.name(role), part.dtype, (len(layers), *part.shape))
            self._sink.fill(tensors[role], 0, part)
            inputs[role] = tensors[role].name, part.dtype
        with ThreadPoolExecutor(_PACKERS) as pool:
            list(pool.map(store, range(1, len(layers))))
        self.tensors += tensors.values()
        return bodies.call(self.builder, storage.op, **inputs)[0], self.block.dtype

    def _finish(self, result: str) -> None:
        block, builder = self.block, self.builder
        if block.output_type != block.dtype:
            result = builder.cast(result, block.output_type)
        for name in block.addends:
            addend, _ = self._matrix(name, block.experts[0][-1].op.out_features, block.output_type)
            result = builder.op("Add", result, addend)
        if block.output_shape.entries == (None, block.experts[0][-1].op.out_features):
            builder.nodes[-1].output[0] = block.output
        else:
            zero_is_a_size = {"allowzero": 1} if builder.opset >= 14 else {}
            builder.node("Reshape", [result, self._shape(block.output_shape)], [block.output], **zero_is_a_size)
        for name, rule in block.shapes_read.items():
            builder.node("Identity", [self._shape(rule)], [name])

    def _shape(self, rule: ShapeRule) -> str:
        builder = self.builder
        if rule.entries is not None and all(entry is not None and entry >= 0 for entry in rule.entries):
            return builder.constant(np.array(rule.entries, _INT64))
        given = builder.op("Shape", self.block.tokens)

        def size(entry: int | None) -> str:
            if entry is None:
                return builder.op("ReduceProd", builder.op("Slice", given, [0], [-1]))
            return builder.op("Gather", given, [-1 - entry]) if entry < 0 else builder.constant([entry])

        return given if rule.entries is None else builder.op("Concat", *map(size, rule.entries), axis=0)
