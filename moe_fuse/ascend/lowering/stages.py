"""Cuts a lowered model between its layers, into stages whose weights are as even as can be."""

import copy
import functools
import itertools
from collections.abc import Sequence

import numpy as np
import onnx

from moe_fuse.ascend import operators
from moe_fuse.ascend.lowering.draft import Draft, name_nodes
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import tensors
from moe_fuse.graph import edit, facts, walk

_MEASURES = ("Shape", "Size")


class Layers:
    """A layer ends after a block's experts, at the first point where the fewest values are still to be read.

    What follows from constants and shapes alone never passes between stages: ATC must be able to work it out. Each
    stage computes it again.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft, graph = draft, draft.proto.graph
        self._bytes = {tensor.name: tensors.byte_size(tensor) for tensor in graph.initializer}
        visible = {*self._bytes, *(value.name for value in graph.input), *(o for n in graph.node for o in n.output)}
        repeated: dict[str, set[str]] = {name: {name} for name in self._bytes}  # each value, and what it is made of
        self._nodes, self._needs = [], []
        for node in graph.node:
            reads = visible.intersection(walk.reads(node))
            needs = set().union(*(repeated.get(name, {name}) for name in reads))
            if not node.domain and (node.op_type in _MEASURES or reads <= repeated.keys()):
                repeated |= dict.fromkeys(node.output, needs)
            else:
                self._nodes.append(node)
                self._needs.append(needs)
        self._hoist_side_branches()
        self._made_at = {name: position for position, node in enumerate(self._nodes) for name in node.output}
        self._late = [value.name for value in graph.output if value.name not in self._made_at]
        self._needs[-1] = self._needs[-1].union(*(repeated.get(name, {name}) for name in self._late))
        self._last_read = {name: position for position, needs in enumerate(self._needs) for name in needs}
        self._edges = [0, *self._layer_ends(), len(self._nodes)]

    def __len__(self) -> int:
        return len(self._edges) - 1

    def _hoist_side_branches(self) -> None:
        """What only leads to an output, as a layer's new cache does, follows its inputs at once."""
        nodes, end = self._nodes, len(self._nodes)
        last = max((position for position, node in enumerate(nodes) if operators.plan_of(node)), default=0)
        wanted, place, made = set(nodes[last].output), {}, dict[str, int]()
        for position in reversed(range(last + 1)):
            if wanted.intersection(nodes[position].output):
                wanted |= self._needs[position]
                place[position] = position
        for position, (node, needs) in enumerate(zip(nodes, self._needs, strict=True)):
            place.setdefault(position, max((made[name] for name in needs if name in made), default=end))
            made |= dict.fromkeys(node.output, place[position])
        order = sorted(range(end), key=place.__getitem__)
        self._nodes, self._needs = (
            [nodes[position] for position in order],
            [self._needs[position] for position in order],
        )

    def _layer_ends(self) -> list[int]:
        waiting = np.zeros(len(self._nodes) + 1)  # at each position, the earlier values that are read from there on
        for name, made in self._made_at.items():
            has_rank = facts.shape_of(self._draft.types, name) is not None  # ATC needs that of an input
            waiting[made + 1 : self._last_read.get(name, made) + 1] += 1 if has_rank else np.inf
        blocks: dict[str, list[int]] = {}
        for position, node in enumerate(self._nodes):
            if offsets := operators.plan_of(node):
                blocks.setdefault(offsets, []).append(position)
        gaps = [range(one[-1] + 1, other[0] + 1) for one, other in itertools.pairwise(blocks.values())]
        ends = (min(gap, key=waiting.item) for gap in gaps if gap)
        return sorted({end for end in ends if np.isfinite(waiting[end])})

    @functools.cached_property
    def _weights(self) -> list[set[str]]:
        return [self._bytes.keys() & set().union(*self._needs[a:b]) for a, b in itertools.pairwise(self._edges)]

    def _size(self, first: int, end: int) -> int:
        return sum(map(self._bytes.__getitem__, set().union(*self._weights[first:end])))

    def balance(self, count: int) -> tuple[int, list[int]]:
        """The bytes of the largest stage, and the first layer of each with the end of the last."""
        size = functools.cache(self._size)
        best = {end: (size(0, end), [0, end]) for end in range(1, len(self) + 1)}
        for stage in range(1, count):
            best = {
                end: min((max(best[cut][0], size(cut, end)), [*best[cut][1], end]) for cut in range(stage, end))
                for end in range(stage + 1, len(self) + 1)
            }
        return best[len(self)]

    def devices_for(self, capacity: float) -> int | None:
        """The fewest stages of which none has more bytes, or None if one layer has."""
        count, first = 1, 0
        for layer in range(len(self)):
            if self._size(layer, layer + 1) > capacity:
                return None
            if self._size(first, layer + 1) > capacity:
                count, first = count + 1, layer
        return count

    def cut(self, count: int) -> list[onnx.ModelProto]:
        if not 1 <= count <= len(self):
            raise MoeFuseError(f"--devices takes 1 to {len(self)} here: a stage needs an MoE layer of its own")
        _, layers = self.balance(count)
        return [self._stage(self._edges[first], self._edges[end]) for first, end in itertools.pairwise(layers)]

    def _stage(self, begin: int, end: int) -> onnx.ModelProto:
        whole, needed = self._draft.proto.graph, set().union(*self._needs[begin:end])
        results = [value.name for value in whole.output]
        own = [name for name, made in self._made_at.items() if begin <= made < end]
        inputs = [name for name, made in self._made_at.items() if made < begin and name in needed]
        outputs = [name for name in own if name in results or self._last_read.get(name, 0) >= end]
        model = copy.deepcopy(self._draft.proto)
        edit.remove_where(model.graph.node, lambda node: self._made_at.get(node.output[0], begin) < begin)
        edit.remove_where(model.graph.input, lambda value: value.name not in needed)
        model.graph.input.extend(self._declared(inputs))
        model.graph.ClearField("output")
        model.graph.output.extend(self._declared([*outputs, *(self._late if end == len(self._nodes) else ())]))
        edit.prune(model.graph)
        edit.drop_uncalled_functions(model)
        name_nodes(model.graph)
        return model

    def _declared(self, names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        """With no names for the axes: those that inference makes up differ from node to node."""
        types, helper = self._draft.types, onnx.helper
        return [
            helper.make_tensor_value_info(name, types[name].tensor_type.elem_type, facts.shape_of(types, name))
            for name in names
        ]
