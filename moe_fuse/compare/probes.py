"""Edits the two graphs in memory, so that each block can be watched and its result replaced.

After each fused block comes a switch: a token that goes to an expert marked in a fed [T,E] table gets the original's
result for that block. An empty table leaves the model as it is. A full one gives every block the original's input, and
so shows its own error. A table of the experts that the original did not choose takes routing flips out of the outputs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx
from onnx import helper

from moe_fuse.arrays import Array, DType
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, GroupedMatmul, MoECombine, MoERouter, operator_of
from moe_fuse.report import BlockReport

_PREFIX = "moe_fuse.diff/"


@dataclass(frozen=True)
class Probe:
    """The names of one block's values."""

    output: str
    original_ids: str | None
    ids: str
    experts: int
    top_k: int
    width: int  # of one token's output
    router: MoERouter | None  # None for a router that stayed in the graph
    router_inputs: tuple[str, ...]

    @property
    def own_output(self) -> str:
        """The fused block's result, ahead of the switch."""
        return f"{_PREFIX}own/{self.output}"

    @property
    def watched(self) -> list[str]:
        return [self.own_output, self.ids, *self.router_inputs]

    def switch_feed(self, original_rows: Array, marked: Array) -> dict[str, Array]:
        """`original_rows` is [T,width] and `marked` is float32 [T,E]."""
        return dict(zip(self.switch_inputs, (original_rows, marked), strict=True))

    @property
    def switch_inputs(self) -> tuple[str, str]:
        return f"{_PREFIX}original/{self.output}", f"{_PREFIX}marked/{self.output}"


def find_probes(original: onnx.GraphProto, fused: onnx.GraphProto, blocks: list[BlockReport]) -> dict[int, Probe]:
    """By position in `blocks`, those whose recorded values are still in both main graphs."""
    in_original = {name for node in original.node for name in node.output}
    producers = {name: node for node in fused.node for name in node.output}
    ours = {node.name: node for node in fused.node if node.domain == DOMAIN}
    combined_rows = {node.input[1]: node.input[0] for node in ours.values() if operator_of(node) is MoECombine}
    probes = {}
    for position, block in enumerate(blocks):
        names, experts, top_k = block.get("tensors"), block["experts"], block["top_k"]
        if not (names and experts and top_k and names["output"] in in_original and names["output"] in producers):
            continue
        node = ours.get(names["router"])
        last = producers.get(combined_rows.get(node.output[-2], "")) if node else None
        if node is None or last is None or operator_of(last) is not GroupedMatmul:
            continue
        router = MoERouter.from_node(node) if operator_of(node) is MoERouter else None
        probes[position] = Probe(
            output=names["output"],
            original_ids=names["original_ids"] if names["original_ids"] in in_original else None,
            ids=node.output[1] if router else node.input[0],
            experts=experts,
            top_k=top_k,
            width=GroupedMatmul.from_node(last).out_features,
            router=router,
            router_inputs=tuple(filter(None, node.input)) if router else (),
        )
    return probes


def expose(graph: onnx.GraphProto, names: Iterable[str]) -> None:
    present = {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in present)


def add_switches(model: onnx.ModelProto, probes: Mapping[Probe, DType]) -> None:
    """`probes` gives the type in which onnxruntime returned each block's output."""
    graph = model.graph
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    declared = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    by_output = {probe.output: probe for probe in probes}
    for position in reversed(range(len(graph.node))):
        outputs = graph.node[position].output
        if probe := by_output.get(next(iter(outputs), "")):
            outputs[0] = probe.own_output
            for node in reversed(_switch(probe, Builder(opset, f"{_PREFIX}{position}/"))):
                graph.node.insert(position + 1, node)
    for probe, dtype in probes.items():
        rows, marked = probe.switch_inputs
        kind = declared.get(probe.output) or helper.np_dtype_to_tensor_dtype(dtype)
        graph.input.append(helper.make_tensor_value_info(rows, kind, [None, probe.width]))
        graph.input.append(helper.make_tensor_value_info(marked, onnx.TensorProto.FLOAT, [None, probe.experts]))
    expose(graph, (name for probe in probes for name in probe.watched))


def _switch(probe: Probe, builder: Builder) -> list[onnx.NodeProto]:
    original_rows, marked = probe.switch_inputs
    marks = builder.op("ReduceSum", builder.op("GatherElements", marked, probe.ids, axis=1), [1])
    own_rows = builder.op("Reshape", probe.own_output, [-1, probe.width])
    rows = builder.op("Where", builder.op("Greater", marks, 0.0), original_rows, own_rows)
    builder.node("Reshape", [rows, builder.op("Shape", probe.own_output)], [probe.output])
    return builder.nodes
