"""Makes names unique. ATC wires a graph by them, and would take an empty output name for a value."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from onnx import GraphProto, TensorProto, ValueInfoProto

from moe_fuse.passes.functions import all_nodes, subgraphs


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, and otherwise a numbered variant."""
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers[wanted])}"
        self._taken.add(name)
        return name


def name_nodes(graph: GraphProto) -> None:
    """Graph inputs become nodes in ATC, so their names are taken too."""
    names = _Names(value.name for value in graph.input)
    nodes = list(all_nodes(graph))
    for node in sorted(nodes, key=lambda node: not node.name):  # a name that the user knows has priority
        node.name = names.claim(node.name or node.op_type)


def name_values(graph: GraphProto) -> None:
    """Gives every value of every subgraph a name of its own. Those of the main graph stay."""
    _name_values(graph, {}, _Names(()))


def _name_values(graph: GraphProto, outer: dict[str, str], names: _Names) -> None:
    declarations: list[ValueInfoProto | TensorProto] = [*graph.input, *graph.initializer]
    own = dict.fromkeys([value.name for value in declarations] + [name for node in graph.node for name in node.output])
    claims = ((name, names.claim(name)) for name in own if name)
    renamed = outer | {name: claimed for name, claimed in claims if claimed != name}
    declarations += [*graph.output, *graph.value_info]
    for value in declarations:
        value.name = renamed.get(value.name, value.name)
    for node in graph.node:
        for slots in (node.input, node.output):
            slots[:] = [renamed.get(name, name) for name in slots]
            while slots and not slots[-1]:
                slots.pop()
        for subgraph in subgraphs(node):
            _name_values(subgraph, renamed, names)


def name_unused_outputs(graph: GraphProto) -> None:
    names = _Names(name for node in all_nodes(graph) for name in (*node.input, *node.output))
    for node in all_nodes(graph):
        node.output[:] = [name or names.claim(f"{node.name}/unused") for name in node.output]
