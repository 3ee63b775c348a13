"""Runs the original and keeps its answers, so that its session is closed before the fused model's opens."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike

import numpy as np
import onnx

from moe_fuse.arrays import Array
from moe_fuse.checking import attention, lookups
from moe_fuse.checking.inputs import InputMaker
from moe_fuse.checking.sessions import OnnxRuntime, RunError
from moe_fuse.checking.signature import checked_feed
from moe_fuse.compare.blocks import chosen
from moe_fuse.compare.probes import expose, find_probes
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.graph import walk
from moe_fuse.operators.definitions import DOMAIN, GroupedMatmul, operator_of
from moe_fuse.report import BlockReport, Progress, recorded_blocks

GivenInputs = str | PathLike[str] | Mapping[str, Array]

_SEQUENCES = 2
_BATCH_TOKENS = 64
_GATHER_BYTES = 1 << 30  # what a batch may spend on copies of weight matrices
_MOST_BATCHES = 16
_BLIND_BATCHES = 4  # when the original does not show which experts were reached
_ENOUGH_PER_EXPERT = 4  # so that each expert carries real weight in some token


@dataclass
class Batch:
    feed: dict[str, Array]
    expected: dict[str, Array]


class Recording:
    """The original's outputs and its blocks' results, on the user's feed or on made-up ones."""

    def __init__(self, original: ModelFile, fused: ModelFile | None) -> None:
        """`fused` tells which blocks to watch."""
        graph = original.proto.graph
        self.original = original
        self.outputs = [value.name for value in graph.output if value.type.WhichOneof("value") != "sequence_type"]
        self.blocks: list[BlockReport] = recorded_blocks(fused.proto) if fused else []
        self.probes = find_probes(graph, fused.proto.graph, self.blocks) if fused else {}
        self.maker = InputMaker(original.proto, _hidden_size(fused.proto) if fused else 1)
        self.last_positions = attention.last_positions(graph)
        self.batches: list[Batch] = []
        self.notes: list[str] = []
        self.runner_name = ""
        self.made_up = True

    @property
    def tokens(self) -> int:
        return sum(self.maker.count_tokens(batch.feed) for batch in self.batches)

    @property
    def bytes_per_token(self) -> int:
        """What a gather-form original spends on copies of weight matrices."""
        top_k = max((block["top_k"] or 1 for block in self.blocks), default=1)
        return top_k * lookups.bytes_copied_per_choice(self.original.proto.graph)

    def record(self, inputs: GivenInputs | None, tokens: int | None, progress: Progress) -> None:
        feed = None if inputs is None else checked_feed(self.original.proto.graph, inputs)
        self.made_up = feed is None
        progress("Opening the original", 0, 0)
        inner = (name for probe in self.probes.values() for name in (probe.output, probe.original_ids) if name)
        names = list(dict.fromkeys([*self.outputs, *inner, *self.last_positions.values()]))
        watched = dataclasses.replace(self.original, proto=deepcopy(self.original.proto))
        expose(watched.proto.graph, names)
        runner = OnnxRuntime(watched, kernels=False)
        self.runner_name = runner.name

        failures = []
        for batch_feed in self._made_up_feeds(tokens, progress) if feed is None else [feed]:
            try:
                self.batches.append(Batch(batch_feed, dict(zip(names, runner.run(batch_feed, names), strict=True))))
            except RunError as error:
                failures.append(error)
        if not self.batches:
            advice = "give inputs that it accepts with --inputs" if feed is None else "check the values of --inputs"
            raise MoeFuseError(f"{failures[0]}; {advice}")
        if failures:
            self.notes.append(
                f"The original failed on {len(failures)} made-up batches, which are left out: {failures[0]}"
            )

    def _made_up_feeds(self, tokens: int | None, progress: Progress) -> Iterator[dict[str, Array]]:
        """Batches until there are `tokens` tokens, or by default until every expert has had a few."""
        size = min(_BATCH_TOKENS, max(1, _GATHER_BYTES // max(self.bytes_per_token, 1)))
        made = 0
        for seed in itertools.count():
            progress("Running the original", made, tokens or _MOST_BATCHES * size)
            feed = self.maker.make(min(size, tokens - made) if tokens else size, seed, _SEQUENCES)
            yield feed
            made += max(self.maker.count_tokens(feed), 1)
            if made >= tokens if tokens else seed + 1 == _MOST_BATCHES or self._reached_every_expert():
                return

    def _reached_every_expert(self) -> bool:
        visible = [(probe, probe.original_ids) for probe in self.probes.values() if probe.original_ids]
        fused = [block for block in self.blocks if block["status"] != "declined"]
        if not self.batches or (len(visible) < max(len(fused), 1) and len(self.batches) < _BLIND_BATCHES):
            return False
        counts = (
            np.vstack([chosen(probe, batch.expected[ids]) for batch in self.batches]).sum(0) for probe, ids in visible
        )
        return all(count.min() >= _ENOUGH_PER_EXPERT for count in counts)


def _hidden_size(fused: onnx.ModelProto) -> int:
    nodes = (node for scope in walk.scopes(fused) for node in scope.node if node.domain == DOMAIN)
    return next((GroupedMatmul.from_node(node).in_features for node in nodes if operator_of(node) is GroupedMatmul), 1)
