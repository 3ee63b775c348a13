"""Runs a whole lowered model without an NPU: our nodes on the emulator, all others on onnxruntime."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.ascend import operators
from moe_fuse.ascend.emulation import emulator, rounding
from moe_fuse.ascend.lowering.draft import Constant
from moe_fuse.errors import CheckError
from moe_fuse.graph import facts, walk

Values = dict[str, Any]  # by name: an array, or a list of them for a sequence


class Launch(NamedTuple):
    node: str
    kernel: str
    cores: Sequence[emulator.CoreCounts]


class Simulation:
    """Takes over `model`. Weights are fed to one node at a time, so memory does not grow with the layers."""

    def __init__(self, model: onnx.ModelProto, constants: Mapping[str, Constant], soc: str) -> None:
        self._model, self._constants, self._soc = model, constants, soc
        self._types = rounding.round_explicitly(self._model)
        self.launches: list[Launch] = []  # of the last run

    def run(self, feeds: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        """`names` may be any values of the main graph."""
        self.launches = []
        inputs = self._model.graph.input
        values = {value.name: self._as_declared(value.name, feeds[value.name]) for value in inputs}
        return self._run_graph(self._model.graph, values, names)

    def _run_graph(self, graph: GraphProto, values: Values, results: Sequence[str]) -> list[Array]:
        last_read = {name: position for position, node in enumerate(graph.node) for name in walk.reads(node)}
        last_read |= dict.fromkeys(results, len(graph.node))
        end = 0
        for ours, run in itertools.groupby(graph.node, _holds_our_nodes):
            nodes = list(run)
            end += len(nodes)
            if ours:
                for node in nodes:
                    values.update(zip(node.output, self._run_ours(node, values), strict=False))
            else:
                needed = [name for node in nodes for name in node.output if last_read.get(name, -1) >= end]
                values.update(zip(needed, self._run_standard(nodes, values, needed), strict=True))
            values = {name: value for name, value in values.items() if last_read.get(name, -1) >= end}
        return [self._value(name, values) for name in results]

    def _run_ours(self, node: NodeProto, values: Values) -> list[Array]:
        if node.op_type == "If":
            taken = "then_branch" if self._value(node.input[0], values) else "else_branch"
            branch = next(attribute.g for attribute in node.attribute if attribute.name == taken)
            return self._run_graph(branch, dict(values), [value.name for value in branch.output])
        try:
            launch = emulator.run(
                operators.kernel_of(node), [self._value(name, values) for name in node.input], self._soc
            )
        except emulator.EmulatorError as error:
            raise CheckError(f"at node {node.name!r}, {error}") from error
        self.launches.append(Launch(node.name, node.op_type, launch.cores))
        return launch.outputs

    def _run_standard(self, nodes: list[NodeProto], values: Values, needed: list[str]) -> list[Any]:
        if not needed:
            return []
        read = dict.fromkeys(name for node in nodes for name in walk.reads(node))
        inner = {t.name for node in nodes for g in walk.subgraphs(node) for s in walk.graphs(g) for t in s.initializer}
        known = (name for name in read if name in values or (name in self._constants and name not in inner))
        feeds = {name: self._value(name, values) for name in known}
        graph = helper.make_graph(nodes, "part", list(itertools.starmap(_describe, feeds.items())), [])
        for name in needed:
            graph.output.add(name=name)
            if kind := self._types.get(name, onnx.TypeProto()).tensor_type.elem_type:
                graph.output[-1].type.tensor_type.elem_type = kind
        part = helper.make_model(graph, ir_version=self._model.ir_version, opset_imports=self._model.opset_import)
        part.functions.extend(walk.called_functions(self._model, graph))
        return list(map(self._as_declared, needed, rounding.run(part, list(feeds.values()))))

    def _value(self, name: str, values: Values) -> Any:
        return values[name] if name in values else self._constants[name].array()

    def _as_declared(self, name: str, value: Any) -> Any:
        dtype = facts.dtype_of(self._types, name)
        return value if dtype is None else np.asarray(value, dtype)


def _holds_our_nodes(node: NodeProto) -> bool:
    inner = (child for graph in walk.subgraphs(node) for child in walk.nodes(graph))
    return any(each.domain == operators.DOMAIN and each.op_type in operators.KERNELS for each in (node, *inner))


def _describe(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = value[0].dtype if value else FLOAT32
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
