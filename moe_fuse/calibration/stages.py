"""Runs a graph a part at a time on all the samples, so that only the values that cross one cut are held."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence

import onnx
from onnx import helper

from moe_fuse.arrays import Array
from moe_fuse.checking.sessions import Feed, OnnxRuntime
from moe_fuse.files import ModelFile
from moe_fuse.graph import walk
from moe_fuse.graph.index import Index


class Stages:
    def __init__(self, source: ModelFile, samples: Sequence[Feed], wanted: Collection[str]) -> None:
        """`wanted` lists each value as often as it will be taken. Nothing else is computed."""
        self._source, self._samples = source, [dict(sample) for sample in samples]
        self._index = Index(source.proto.graph, source.array)
        self._wanted = Counter(wanted)
        self._pending = self._needed_for(wanted)

    def take(self, names: Collection[str]) -> list[dict[str, Array]]:
        """These values, for each sample."""
        nodes = self._needed_for(names)
        self._pending = {key: node for key, node in self._pending.items() if key not in nodes}
        self._wanted -= Counter(names)
        later = self._wanted.keys() | {name for node in self._pending.values() for name in walk.reads(node)}
        outputs = [name for node in nodes.values() for name in node.output if name in later or name in names]
        if outputs:
            fed = sorted({name for node in nodes.values() for name in walk.reads(node)} & self._samples[0].keys())
            session = self._open(nodes, fed, outputs)
            for sample in self._samples:
                sample.update(zip(outputs, session.run({name: sample[name] for name in fed}, outputs), strict=True))
        taken = [{name: sample[name] for name in names} for sample in self._samples]
        self._samples = [{name: sample[name] for name in later & sample.keys()} for sample in self._samples]
        return taken

    def _needed_for(self, names: Collection[str]) -> dict[tuple[str, ...], onnx.NodeProto]:
        """By their outputs."""
        nodes, pending = {}, list(names)
        while pending:
            name = pending.pop()
            node = self._index.producers.get(name)
            if node is not None and name not in self._samples[0] and tuple(node.output) not in nodes:
                nodes[tuple(node.output)] = node
                pending += walk.reads(node)
        return nodes

    def _open(self, nodes: Collection[tuple[str, ...]], fed: list[str], outputs: list[str]) -> OnnxRuntime:
        whole, sample = self._source.proto, self._samples[0]
        ordered = [node for node in whole.graph.node if tuple(node.output) in nodes]
        read = {name for node in ordered for name in walk.reads(node)}
        inner = {name for node in ordered for name in node.output} - set(outputs)
        # Ranks and declared shapes go along, since onnxruntime cannot run a Scan without them.
        graph = helper.make_graph(
            ordered,
            "stage",
            [_of_any_size(name, sample[name]) for name in fed],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [tensor for tensor in whole.graph.initializer if tensor.name in read],
            value_info=[value for value in whole.graph.value_info if value.name in inner],
        )
        stage = helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
        stage.functions.extend(walk.called_functions(whole, graph))
        return OnnxRuntime(dataclasses.replace(self._source, proto=stage), kernels=True)


def _of_any_size(name: str, like: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), [None] * like.ndim)
