"""Cuts a block out of its model as a small model of its own, without copying large weights."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moe_fuse.arrays import BFLOAT16, FLOAT32, Array, DType
from moe_fuse.files.compatibility import runnable, use_exact_arithmetic
from moe_fuse.passes.description import Block
from moe_fuse.passes.functions import called_functions
from moe_fuse.passes.graph import Source
from moe_fuse.passes.tracing.evaluation import Constants
from moe_fuse.passes.weights import Lazy, Reshaped, Stored

# Up to this size onnxruntime works out the weights from the stored tensors, independently of the pass.
_EMBEDDED_ELEMENTS = 1 << 23
_SPILL_ELEMENTS = 1 << 22


def fed_type(dtype: DType) -> DType:
    """onnxruntime's CPU provider computes no bfloat16."""
    return FLOAT32 if dtype == BFLOAT16 else dtype


class Excerpt:
    """`model` computes the block's output from the inputs in `block.samples` and from `weights`."""

    def __init__(
        self, constants: Constants, block: Block, scratch: Path, replacement: Sequence[onnx.NodeProto] = ()
    ) -> None:
        self._constants, self._graph, self._block = constants, constants.graph, block
        self._large = sum(layer.matrix.size for expert in block.experts for layer in expert) > _EMBEDDED_ELEMENTS
        written = {name for node in replacement for name in node.output}
        wanted = [name for node in replacement for name in node.input if name and name not in written] or [block.output]
        nodes = self._graph.ancestors(self._computed(wanted), lambda node: self._computed(node.reads))
        # Nodes of a deeper scope come with their If.
        scope = self._graph.producers[block.output].scope
        protos = [node.proto for node in nodes if node.scope <= scope]
        graph = onnx.GraphProto(
            name="block", node=[*protos, *replacement], output=[onnx.ValueInfoProto(name=block.output)]
        )
        inner = {tensor.name for deeper in self._graph.scopes[scope + 1 :] for tensor in deeper.initializer}
        produced = {name for node in nodes for name in node.outputs} | inner

        self.weights: dict[str, Array] = {}
        for name in dict.fromkeys([*wanted, *(name for node in nodes for name in node.reads)]):
            if name in block.samples[0]:
                graph.input.append(_input(name, block.samples[0][name].dtype))
            elif name not in produced and self._graph.source(name) is Source.CONSTANTS:
                value = constants[name]
                if self._is_fed(name):
                    self.weights[name] = _mapped(value, scratch)
                    graph.input.append(_input(name, value.dtype))
                else:
                    graph.initializer.append(
                        numpy_helper.from_array(value.read() if isinstance(value, Lazy) else value, name)
                    )
        source = self._graph.model
        imports = {entry.domain: entry for function in source.functions for entry in function.opset_import}
        imports |= {entry.domain: entry for entry in source.opset_import}
        self.model = onnx.ModelProto(ir_version=max(source.ir_version, 4), graph=graph, opset_import=imports.values())
        self.model.functions.extend(called_functions(source, graph))

    def runnable(self) -> bytes:
        model = runnable(self.model)
        use_exact_arithmetic(model)
        return model.SerializeToString()

    def stacks(self) -> set[str]:
        """The constants with three axes that the nodes read."""
        names = {name for node in self.model.graph.node for name in node.input}
        constants = (name for name in names if self._graph.source(name) is Source.CONSTANTS)
        return {name for name in constants if getattr(self._constants[name], "ndim", 0) == 3}

    def _is_fed(self, name: str) -> bool:
        return self._large and self._graph.source(name) is Source.CONSTANTS and isinstance(self._constants[name], Lazy)

    def _computed(self, names: Iterable[str]) -> list[str]:
        def is_given(name: str) -> bool:
            node = self._graph.producers.get(name)
            # A Constant's tensor may be external, which an excerpt cannot refer to.
            is_literal = node is not None and node.op == "Constant" and "value" in node.attributes and node.scope == 0
            return name in self._block.samples[0] or is_literal or self._is_fed(name)

        return [name for name in names if not is_given(name)]


def _input(name: str, dtype: DType) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)


def _mapped(value: Lazy, scratch: Path) -> Array:
    """A contiguous array that is backed by a file: the model's own where possible."""
    base = value.base if isinstance(value, Reshaped) else value
    if isinstance(base, Stored) and base.read().flags.c_contiguous and value.dtype != BFLOAT16:
        return value.read()
    dtype, length = fed_type(value.dtype), value.shape[0]
    if value.size <= _SPILL_ELEMENTS // 64:
        return np.ascontiguousarray(value.read(), dtype)
    step = max(1, _SPILL_ELEMENTS * length // value.size)
    with tempfile.TemporaryFile(dir=scratch) as file:
        for start in range(0, length, step):
            file.write(np.ascontiguousarray(value.narrow(0, range(length)[start : start + step]).read(), dtype).data)
        file.flush()
        return np.memmap(file, dtype, "r", shape=value.shape)
