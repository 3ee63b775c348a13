"""Edits the two graphs in memory, so that each block can be watched, fed the original's input and steered.

After each fused block comes a switch: a token that goes to an expert marked in a fed [T,E] table gets the original's
result for that block. An empty table leaves the model as it is. A table of the experts that the original did not
choose takes routing flips out of the outputs. Other switches replace a whole tensor while a flag is set.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.compare.taps import PREFIX, PRODUCTS, Tap
from moe_fuse.graph import facts
from moe_fuse.operators.builder import Builder

Values = Mapping[str, Array]

_STEERED, _ISOLATED = f"{PREFIX}steered", f"{PREFIX}isolated"
_FIRST_CAST_LIKE = 15


def expose(graph: onnx.GraphProto, names: Iterable[str]) -> None:
    present = {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in present)


def _given(name: str) -> str:
    return f"{PREFIX}given/{name}"


def _marked(tap: Tap) -> str:
    return f"{PREFIX}marked/{tap.output}"


def _intercept(
    model: onnx.ModelProto, names: Collection[str], stage: str, step: Callable[[Builder, str, str], str]
) -> None:
    """Puts nodes after each value's producer. `step` takes the value's name and its new one, and returns a result."""
    nodes, opset = model.graph.node, facts.opset_of(model)
    for position in reversed(range(len(nodes))):
        outputs = nodes[position].output
        for slot in [slot for slot, name in enumerate(outputs) if name in names]:
            name, builder = outputs[slot], Builder(opset, f"{PREFIX}{stage}/{position}.{slot}/")
            outputs[slot] = f"{PREFIX}{stage}/{name}"
            builder.node("Identity", [step(builder, name, outputs[slot])], [name])
            for node in reversed(builder.nodes):
                nodes.insert(position + 1, node)


def _declare(model: onnx.ModelProto, name: str, kind: int, rank: int) -> str:
    if all(value.name != name for value in model.graph.input):
        model.graph.input.append(helper.make_tensor_value_info(name, kind, [None] * rank))
    return name


class Steering:
    """Lets the original's gates give fed logits, repeated to any size."""

    def __init__(self, model: onnx.ModelProto, taps: Iterable[Tap]) -> None:
        self.experts = {tap.gate: tap.experts for tap in taps if tap.gate}
        types = facts.infer_types(model) if facts.opset_of(model) < _FIRST_CAST_LIKE and self.experts else None
        if types is not None:
            self.experts = {gate: count for gate, count in self.experts.items() if facts.dtype_of(types, gate)}

        def steer(builder: Builder, name: str, own: str) -> str:
            op, pattern = builder.op, _declare(model, _given(name), TensorProto.FLOAT, 1)
            places = op("Mod", op("Range", 0, op("Size", own), 1), op("Size", pattern))
            logits = op("Reshape", op("Gather", pattern, places), op("Shape", own))
            logits = op("Cast", logits, to=types[name].tensor_type.elem_type) if types else op("CastLike", logits, own)
            return op("Where", _declare(model, _STEERED, TensorProto.BOOL, 0), logits, own)

        _intercept(model, self.experts, "gate", steer)

    def feed(self, pattern: Callable[[int], Array] | None) -> dict[str, Array]:
        """`pattern` gives rows of logits for a number of experts. Without it the gates work as they do."""
        feed = {_given(gate): pattern(count) if pattern else np.zeros(1) for gate, count in self.experts.items()}
        flag = {_STEERED: np.array(pattern is not None)} if feed else {}
        return {name: logits.astype(FLOAT32).ravel() for name, logits in feed.items()} | flag


def round_around_products(original: onnx.ModelProto, fused: onnx.GraphProto) -> None:
    """onnxruntime keeps float16 values in float32 between nodes, and so hides overflows that the model does have.

    Two Identity nodes in a row make it round. Only the products that the fusion removed get them.
    """
    kept = {name for node in fused.node for name in node.output}
    removed = [node for node in original.graph.node if node.op_type in PRODUCTS and node.output[0] not in kept]
    names = {name for node in removed for name in (*node.input[:2], *node.output)} - kept
    _intercept(original, names, "wide", lambda builder, _, own: builder.op("Identity", own))


class Switches:
    """Those of the fused model. `sample` holds the original's values, for their types."""

    def __init__(self, taps: Iterable[Tap], gates: Collection[str], sample: Values) -> None:
        self._taps, self._sample = {tap.output: tap for tap in taps}, sample
        entries = (name for tap in self._taps.values() for name in tap.entries)
        self._flags = {name: _ISOLATED for name in entries if sample[name].dtype.kind == "f"}
        self._flags |= dict.fromkeys(gates, _STEERED)

    def add_to(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        declared = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}

        def given(name: str) -> str:
            kind = declared.get(name) or helper.np_dtype_to_tensor_dtype(self._sample[name].dtype)
            return _declare(model, _given(name), kind, self._sample[name].ndim)

        def by_token(builder: Builder, name: str, own: str) -> str:
            op, tap = builder.op, self._taps[name]
            count, table = op("Gather", op("Shape", tap.ids), [0]), _declare(model, _marked(tap), TensorProto.FLOAT, 2)
            marks = op("GatherElements", op("Expand", table, op("Concat", count, [1], axis=0)), tap.ids, axis=1)
            shape = op("Concat", count, [-1], axis=0)
            rows = (op("Reshape", value, shape) for value in (given(name), own))
            return op("Reshape", op("Where", op("Greater", op("ReduceSum", marks, [1]), 0.0), *rows), op("Shape", own))

        def whole(builder: Builder, name: str, own: str) -> str:
            return builder.op("Where", _declare(model, self._flags[name], TensorProto.BOOL, 0), given(name), own)

        _intercept(model, self._taps, "own", by_token)
        _intercept(model, self._flags, "entry", whole)
        expose(graph, (name for tap in self._taps.values() for name in tap.in_fused))

    def feed(self, expected: Values, marked: Mapping[Tap, Array], isolated: bool, steered: bool) -> dict[str, Array]:
        """A table in `marked` may have one row for all tokens."""
        flags = {_ISOLATED: isolated, _STEERED: steered}
        feed = {_given(name): expected[name] for name in (*self._taps, *self._flags)}
        feed |= {flag: np.array(flags[flag]) for flag in self._flags.values()}
        return feed | {_marked(tap): table.astype(FLOAT32) for tap, table in marked.items()}
