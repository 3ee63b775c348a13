"""Traces one layer of each kind, and copies its nodes for the others: tracing takes seconds a layer."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from moe_fuse.generating import interface
from moe_fuse.models.export.layers import Repeat, around_layers, hidden_of, output_name
from moe_fuse.models.export.placeholders import placeholder, placeholders_in

_MARK = "Mark"


def marked_layers(model: torch.nn.Module, repeats: Mapping[int, Repeat]) -> AbstractContextManager[None]:
    """Marks where each layer begins and ends in the trace. A repeat leaves nothing between its marks."""

    def mark(hidden: Tensor, label: str) -> Tensor:
        return placeholder(_MARK, [hidden], [hidden], label)[0]

    def around(number: int, _: torch.nn.Module, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
        hidden = mark(hidden, _input_name(number))
        result = hidden if number in repeats else forward(hidden)
        output = mark(hidden_of(result), output_name(number))
        return output if isinstance(result, Tensor) else type(result)((output, *result[1:]))

    return around_layers(model, around)


def stamp_layers(graph: ir.Graph, repeats: Mapping[int, Repeat]) -> None:
    """Fills in the repeats, and takes the marks out. Every weight must be an input of the graph."""
    marks = {node.attributes.get_string("label"): node for node in placeholders_in(graph, _MARK)}
    inputs, outputs = ({str(value.name): value for value in values} for values in (graph.inputs, graph.outputs))
    for number, repeat in repeats.items():
        start, end = marks[_input_name(repeat.template)].outputs[0], marks[output_name(repeat.template)].inputs[0]
        copies = {inputs[old]: inputs[new] for old, new in repeat.names.items() if old in inputs}
        copies[start] = marks[_input_name(number)].outputs[0]
        caches = {
            outputs[interface.present_of(old)]: outputs[interface.present_of(new)]
            for old, new in repeat.names.items()
            if old.startswith(interface.PAST)
        }
        own_end = marks[output_name(number)]
        assert end is not None
        graph.insert_before(own_end, _copied(graph, [end, *caches], copies, f"layers.{number}/"))
        own_end.replace_input_with(0, copies[end])
        for old, passed_through in caches.items():
            copies[old].name, passed_through.name = passed_through.name, f"{passed_through.name}/unused"
            graph.outputs[graph.outputs.index(passed_through)] = copies[old]
    for label, node in marks.items():
        marked = node.inputs[0]
        assert marked is not None
        node.outputs[0].replace_all_uses_with(marked)
        graph.remove(node, safe=True)
        if label and label.endswith(".output") and marked.producer() and not marked.is_graph_output():
            marked.name = label


def _input_name(layer: int) -> str:
    return f"layers.{layer}.input"


def _copied(graph: ir.Graph, ends: list[ir.Value], copies: dict[ir.Value, ir.Value], prefix: str) -> list[ir.Node]:
    """Copies of the nodes that lead from the keys of `copies` to `ends`. Their outputs are added to `copies`."""
    needed: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(ends)
    while pending:
        value = pending.pop()
        node = None if value is None or value in copies else value.producer()
        if node is not None and node not in needed and node.op_type != _MARK:
            needed.add(node)
            pending += node.inputs
    nodes = []
    for node in filter(needed.__contains__, graph):
        # The mask may take its length from the template's cache. All caches have that length, so it is made only once.
        measures_input = node.op_type == "Shape" and node.inputs[0] in graph.inputs
        if measures_input or not any(value in copies for value in node.inputs):
            continue
        inputs = [value and copies.get(value, value) for value in node.inputs]
        outputs = [ir.Value(name=f"{prefix}{old.name}", shape=old.shape, type=old.type) for old in node.outputs]
        copies.update(zip(node.outputs, outputs, strict=True))
        attributes, name = list(node.attributes.values()), f"{prefix}{node.name}"
        nodes.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name))
    return nodes
