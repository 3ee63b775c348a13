"""Writes the graph that `generate` runs: the model's own, with each run of nodes that the kernels know as one Chain.

kernels/cpu/core/chain.h says why, and describes the node.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from moe_fuse.files import open_model
from moe_fuse.generating import interface
from moe_fuse.graph import edit, walk
from moe_fuse.graph.facts import attributes_of
from moe_fuse.graph.index import Index, is_standard
from moe_fuse.graph.names import free_prefixes
from moe_fuse.operators.definitions import DOMAIN, CachedAttention, DenseGather, MoERouter, operator_of

_NORM = "RmsNorm"


def write_chained(model_path: Path) -> None:
    """The file lies beside the model, and reads the same weights."""
    model = onnx.load(model_path, load_external_data=False)
    graph, index = model.graph, Index(model.graph, open_model(model_path).array)
    prefix = next(free_prefixes(model, f"{DOMAIN}.chain"))
    for position, node in enumerate(graph.node):
        _read_norm(index, node)
        _read_gate(index, node, f"{prefix}{position}")
    caches = {name for node in graph.node if operator_of(node) is CachedAttention for name in node.output[1:]}
    edit.remove_where(graph.output, lambda value: value.name in caches)
    edit.prune(graph)
    edit.set_nodes(graph, _chained(graph))
    live = {name for node in graph.node for name in node.output}
    edit.remove_where(graph.value_info, lambda value: value.name not in live)
    edit.drop_uncalled_functions(model, DOMAIN)
    interface.chained_path(model_path).write_bytes(model.SerializeToString())


def _read_norm(index: Index, node: NodeProto) -> None:
    """Rewrites the Div of x / sqrt(mean(x ** 2) + epsilon)."""
    root = is_standard(node, "Div") and index.made_by(node.input[1], "Sqrt")
    add = root and index.made_by(root.input[0], "Add")
    mean = add and index.made_by(add.input[0], "ReduceMean")
    power = mean and len(mean.input) == 2 and index.made_by(mean.input[0], "Pow")
    if not (add and mean and power):
        return
    epsilon, axes, exponent = (index.constant(step.input[1]) for step in (add, mean, power))
    if epsilon is None or axes is None or exponent is None or power.input[0] != node.input[0]:
        return
    is_over_rows = axes.tolist() == [-1] and attributes_of(mean).get("keepdims", 1)
    if is_over_rows and exponent.tolist() in (2, [2]) and epsilon.shape in ((), (1,)) and epsilon.dtype == np.float32:
        node.CopyFrom(helper.make_node(_NORM, node.input[:1], node.output, domain=DOMAIN, epsilon=epsilon.item()))


def _read_gate(index: Index, node: NodeProto, name: str) -> None:
    """Rewrites a plain product with a float32 [N,K], which `name` then stands for as [1,N,K]."""
    if not is_standard(node, "Gemm") or any(node.input[2:]) or (matrix := index.constants.get(node.input[1])) is None:
        return
    options = {"alpha": 1.0, "transA": 0, "transB": 0} | attributes_of(node)
    if matrix.data_type == TensorProto.FLOAT and (options["alpha"], options["transA"], options["transB"]) == (1, 0, 1):
        stack = index.graph.initializer.add()
        stack.CopyFrom(matrix)
        stack.name = name
        stack.dims.insert(0, 1)
        outputs, inputs = matrix.dims
        layout: dict[str, Any] = {"out_features": outputs, "in_features": inputs, "weight_layout": "plain"}
        node.CopyFrom(helper.make_node("DenseMatmul", [node.input[0], name], node.output, domain=DOMAIN, **layout))


def _chained(graph: GraphProto) -> list[NodeProto]:
    floats = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    declared = (*graph.input, *graph.value_info)
    floats |= {value.name for value in declared if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    steps = set()  # by their first output
    for node in graph.node:
        if _is_step(node, floats):
            steps.add(node.output[0])
            floats.add(node.output[0])
    while True:
        runs = _runs(graph, steps)
        leaving = _leaving(graph, runs)
        # A chain's outputs are float32, so a router stays outside if its plan is read there.
        unfit = {node.output[0] for node in graph.node if leaving.intersection(node.output) - floats} & steps
        if not unfit:
            return [_chain(run, leaving) if run[0].output[0] in steps else run[0] for run in runs]
        steps -= unfit


def _is_step(node: NodeProto, floats: set[str]) -> bool:
    """Whether a chain can run it, and its first output is float32."""
    operator = operator_of(node)
    if is_standard(node, "Add", "Mul", "Reshape"):
        return not floats.isdisjoint(node.input)
    if operator in (CachedAttention, DenseGather, MoERouter) or (node.domain, node.op_type) == (DOMAIN, _NORM):
        return True
    return operator is not None and node.input[0] in floats


def _runs(graph: GraphProto, steps: set[str]) -> list[list[NodeProto]]:
    """In an order that can run. Any other node goes ahead of the open run, unless it reads from that."""
    runs: list[list[NodeProto]] = []
    run: list[NodeProto] = []
    made: set[str] = set()
    for node in graph.node:
        if node.output[0] in steps:
            run.append(node)
            made.update(node.output)
            continue
        if not made.isdisjoint(walk.reads(node)):
            runs.append(run)
            run, made = [], set()
        runs.append([node])
    return [*runs, run] if run else runs


def _leaving(graph: GraphProto, runs: list[list[NodeProto]]) -> set[str]:
    """The values that are read outside the run that makes them."""
    names = {value.name for value in graph.output}
    for run in runs:
        names |= {name for node in run for name in walk.reads(node)} - {name for node in run for name in node.output}
    return names


def _chain(run: list[NodeProto], leaving: set[str]) -> NodeProto:
    made = dict.fromkeys(name for node in run for name in node.output)
    inputs = list(dict.fromkeys(name for node in run for name in node.input if name and name not in made))
    outputs = [name for name in made if name in leaving]
    numbers = {"": -1} | {name: number for number, name in enumerate([*inputs, *outputs])}
    last_use = {name: step for step, node in enumerate(run) for name in (*node.input, *node.output)}
    slots: dict[int, str] = {}
    chain = helper.make_node("Chain", inputs, outputs, domain=DOMAIN)
    attributes: dict[str, object] = {"input_count": len(inputs), "output_count": len(outputs), "steps": len(run)}
    for step, node in enumerate(run):
        operator = operator_of(node)
        written = [node.output[0], *node.input[3:5]] if operator is CachedAttention else node.output
        slots = {slot: name for slot, name in slots.items() if last_use[name] > step}
        for name in (name for name in written if name not in numbers):
            numbers[name] = next(slot for slot in itertools.count(len(inputs) + len(outputs)) if slot not in slots)
            slots[numbers[name]] = name
        own = attributes_of(node) | {"op": operator.__name__ if operator else node.op_type}
        for role, values in (("inputs", node.input), ("outputs", written)):
            own[role] = " ".join(str(numbers[name]) for name in values)
        attributes |= {f"{step}.{name}": value for name, value in own.items()}
    chain.attribute.extend(itertools.starmap(helper.make_attribute, attributes.items()))
    return chain
