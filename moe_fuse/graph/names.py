"""Fresh names, and renaming."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from onnx import GraphProto, TensorProto, ValueInfoProto

from moe_fuse.graph import walk


class Names:
    """Hands out names that differ from those taken and from each other."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, and otherwise a numbered variant."""
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers[wanted])}"
        self._taken.add(name)
        return name


def names_in(root: walk.Root) -> set[str]:
    """The name of every value and every node."""
    names: set[str] = set()
    for scope in walk.scopes(root):
        names.update(name for node in scope.node for name in (node.name, *node.input, *node.output))
        if isinstance(scope, GraphProto):
            names.update(value.name for value in _declarations(scope))
        else:
            names.update(scope.input)
    return names


def free_prefixes(root: walk.Root, stem: str) -> Iterator[str]:
    """`stem.0/`, `stem.1/` and so on, but for those with which a name in `root` starts."""
    taken = {name.partition("/")[0] for name in names_in(root)}
    return (f"{prefix}/" for number in itertools.count() if (prefix := f"{stem}.{number}") not in taken)


def rename_values(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Wherever they are written, read or declared, in subgraphs too."""
    for inner in walk.graphs(graph):
        _rename_here(inner, names)


def make_values_unique(graph: GraphProto) -> None:
    """Gives every value of every subgraph a name of its own. Those of `graph` itself stay."""
    _make_unique(graph, {}, Names())


def _make_unique(graph: GraphProto, outer: dict[str, str], names: Names) -> None:
    declared = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    own = dict.fromkeys(declared + [name for node in graph.node for name in node.output])
    claims = ((name, names.claim(name)) for name in own if name)
    renamed = outer | {name: claimed for name, claimed in claims if claimed != name}
    _rename_here(graph, renamed)
    for node in graph.node:
        for subgraph in walk.subgraphs(node):
            _make_unique(subgraph, renamed, names)


def _rename_here(graph: GraphProto, names: Mapping[str, str]) -> None:
    for value in _declarations(graph):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for slots in (node.input, node.output):
            slots[:] = [names.get(name, name) for name in slots]


def _declarations(graph: GraphProto) -> list[ValueInfoProto | TensorProto]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return [*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse]
