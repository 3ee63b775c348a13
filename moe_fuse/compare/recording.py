"""Runs the original and keeps its answers, so that its session is closed before the fused model's opens."""

import dataclasses
import functools
import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike

import numpy as np
import onnx

from moe_fuse import dense
from moe_fuse.arrays import FLOAT16, Array
from moe_fuse.checking import attention, lookups
from moe_fuse.checking.inputs import InputMaker
from moe_fuse.checking.sessions import OnnxRuntime, RunError
from moe_fuse.checking.signature import checked_feed, defaults_of
from moe_fuse.checking.stepwise import Stepwise
from moe_fuse.compare import language, switches, trials
from moe_fuse.compare.blocks import chosen
from moe_fuse.compare.results import TrialRun
from moe_fuse.compare.taps import find_taps
from moe_fuse.compare.trials import Trial
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile
from moe_fuse.generating.interface import LOGITS
from moe_fuse.graph import walk
from moe_fuse.operators.definitions import GroupedMatmul, operator_of
from moe_fuse.report import BlockReport, Progress, recorded_blocks, recorded_consent

GivenInputs = str | PathLike[str] | Mapping[str, Array]

_SEQUENCES = 2
_BATCH_TOKENS = 64
_GATHER_BYTES = 1 << 30  # what a batch may spend on copies of weight matrices
_MOST_BATCHES = 16
_BLIND_BATCHES = 4  # when the original does not show which experts were reached
_WATCHED_WINDOWS = 2  # of a text, in which blocks and outputs are judged
_FEWEST_TRIAL_TOKENS = 8  # a static export for fewer gets several batches
# A crowd's tokens, by the bytes that the model stays under. Attention takes memory by their square.
_CROWDS = {16 << 20: 4200, 256 << 20: 600, math.inf: 160}
_CROWD_WITH_ATTENTION = 600


@dataclass
class Batch:
    feed: dict[str, Array]
    expected: dict[str, Array]
    trial: Trial | None = None


class Recording:
    """The original's outputs and its blocks' results, on the user's feed or on made-up ones."""

    def __init__(self, original: ModelFile, fused: ModelFile | None, on_cpu: bool = True) -> None:
        """`fused` tells which blocks to watch. Only on the CPU do both models round alike up to a block."""
        graph = original.proto.graph
        self.original, self.fused, self.on_cpu = original, fused, on_cpu
        self.outputs = [value.name for value in graph.output if value.type.WhichOneof("value") != "sequence_type"]
        self.blocks: list[BlockReport] = recorded_blocks(fused.proto) if fused else []
        self.consent = recorded_consent(fused.proto if fused else onnx.ModelProto())
        self.has_lossy_dense = fused is not None and dense.is_lossy(fused.proto)
        self.taps = find_taps(graph, fused.proto.graph, self.blocks) if fused else {}
        # An original that is itself fused shows its choices in its plans.
        plans = {tap.output: tap.ids for tap in find_taps(graph, graph, recorded_blocks(original.proto)).values()}
        for position, tap in self.taps.items():
            self.taps[position] = dataclasses.replace(tap, original_ids=plans.get(tap.output, tap.original_ids))
        if not on_cpu:
            for position, tap in self.taps.items():
                # Without the original's input, a block would be blamed for the rounded matrices before it.
                entries = tap.entries if self.has_lossy_dense else ()
                self.taps[position] = dataclasses.replace(tap, entries=entries, gate=None)
        given_ids = [tap.experts for tap in self.taps.values() if not (tap.router or tap.gate)]
        self.maker = InputMaker(original.proto, _hidden_size(fused.proto) if fused else 1, min(given_ids, default=2))
        self.last_positions = attention.last_positions(graph)
        self.batches: list[Batch] = []
        self.trial_batches: list[Batch] = []
        self.text_batches: list[Batch] = []  # with only the scored logits and the choices of experts
        self.trial_runs: dict[str, TrialRun] = {}
        self.gates: list[str] = []  # those that can be steered
        self.notes: list[str] = []
        self.runner_name = ""
        self.source = "made-up"

    @property
    def tokens(self) -> int:
        return sum(self.maker.count_tokens(batch.feed) for batch in self.batches)

    @property
    def is_lossy(self) -> bool:
        return self.has_lossy_dense or any(block.get("lossy") for block in self.blocks)

    @functools.cached_property
    def bytes_per_token(self) -> int:
        """What a gather-form original spends on copies of weight matrices."""
        top_k = max((block["top_k"] or 1 for block in self.blocks), default=1)
        return top_k * lookups.bytes_copied_per_choice(self.original.proto.graph)

    def record(self, inputs: GivenInputs | None, tokens: int | None, progress: Progress) -> None:
        feed = None if inputs is None else checked_feed(self.original.proto.graph, inputs)
        self.source = "made-up" if feed is None else "given"
        # Where rounding is judged, an original that is fused itself need not take the slow way of its function bodies.
        reference = self._open(progress, kernels=self.is_lossy)
        if feed is None:
            self.maker.settle(reference.accepts)
        failures = []
        for batch_feed in self._made_up_feeds(tokens, progress) if feed is None else [feed]:
            try:
                self.batches.append(reference.run(batch_feed))
            except RunError as error:
                failures.append(error)
        if not self.batches:
            advice = "give inputs that it accepts with --inputs" if feed is None else "check the values of --inputs"
            raise MoeFuseError(f"{failures[0]}; {advice}")
        if failures:
            self.notes.append(
                f"The original failed on {len(failures)} made-up batches, which are left out: {failures[0]}"
            )
        if self.on_cpu and tokens is None:
            self._record_trials(reference, feed, progress)

    def record_text(self, feeds: Sequence[dict[str, Array]], progress: Progress) -> None:
        """The original may be a fused model itself, which then runs on the kernels."""
        self.source, reference = "text", self._open(progress, kernels=True)
        for done, feed in enumerate(feeds):
            progress("Running the original", done, len(feeds))
            batch = reference.run(feed)
            self.batches += [batch] if done < _WATCHED_WINDOWS else []
            choices = {name: batch.expected[name] for tap in self.taps.values() if (name := tap.original_ids)}
            self.text_batches.append(Batch(feed, choices | {LOGITS: _on_disk(language.scored(batch.expected[LOGITS]))}))
        if self.on_cpu:
            self._record_trials(reference, feeds[0], progress)

    def _open(self, progress: Progress, kernels: bool = False) -> "_Reference":
        progress("Opening the original", 0, 0)
        reference = _Reference(self, kernels)
        self.runner_name, self.gates = reference.session.name, list(reference.steering.experts)
        self.notes += (f"{note}." for note in reference.session.notes)
        return reference

    def _affordable(self, tokens: int) -> int:
        return min(tokens, max(1, _GATHER_BYTES // max(self.bytes_per_token, 1)))

    def _made_up_feeds(self, tokens: int | None, progress: Progress) -> Iterator[dict[str, Array]]:
        """Batches until there are `tokens` tokens, or by default until every expert has had a few."""
        size, made = self._affordable(_BATCH_TOKENS), 0
        for seed in itertools.count():
            progress("Running the original", made, tokens or _MOST_BATCHES * size)
            feed = self.maker.make(min(size, tokens - made) if tokens else size, seed, _SEQUENCES)
            yield feed
            made += max(self.maker.count_tokens(feed), 1)
            if made >= tokens if tokens else seed + 1 == _MOST_BATCHES or self._reached_every_expert():
                return

    def _reached_every_expert(self) -> bool:
        visible = [(tap, tap.original_ids) for tap in self.taps.values() if tap.original_ids]
        fused = [block for block in self.blocks if block["status"] != "declined"]
        if not self.batches or (len(visible) < max(len(fused), 1) and len(self.batches) < _BLIND_BATCHES):
            return False
        counts = (
            sum(chosen(tap, batch.expected[ids].reshape(-1, 1)).sum(0) for batch in self.batches)
            for tap, ids in visible
        )
        return all(np.min(count) >= trials.TOKENS_PER_EXPERT for count in counts)

    def _record_trials(self, reference: "_Reference", given: dict[str, Array] | None, progress: Progress) -> None:
        """A trial that the original cannot run, as when it has too few positions, is listed as such."""
        planned = list(self._trials(given))
        for seed, trial in enumerate(planned):
            progress("Running the original on hostile inputs", seed, len(planned))
            random = np.random.default_rng(seed)
            feed = given or self._feed_for(trial, seed, random)
            run = self.trial_runs.setdefault(trial.name, TrialRun(name=trial.name, tokens=0))
            try:
                self.trial_batches.append(reference.run(feed, trial, random))
                run["tokens"] += self.maker.count_tokens(feed)
            except RunError as error:
                run["refused"] = error.cause

    def _trials(self, given: dict[str, Array] | None) -> Iterator[Trial]:
        size = max(self.maker.count_tokens(self.batches[0].feed), 1)
        is_covered = self._reached_every_expert() and all(tap.original_ids for tap in self.taps.values())
        if self.gates and (self.is_lossy or not (given or is_covered)):
            wanted = trials.TOKENS_PER_EXPERT * max(tap.experts for tap in self.taps.values())
            firsts = range(0, wanted, size)[: _MOST_BATCHES * trials.TOKENS_PER_EXPERT]
            yield from (trials.each_expert_alone(size, first) for first in firsts)
        if given:
            return
        crowd = next(tokens for limit, tokens in _CROWDS.items() if self.original.size < limit)
        crowd = min(crowd, _CROWD_WITH_ATTENTION) if self.maker.takes_words else crowd
        ties_count = not self.consent.lower_ties
        for trial in trials.hostile(crowd, ties_count, self.is_lossy, self.maker.takes_words, bool(self._defaults)):
            yield from [trial] * (math.ceil(_FEWEST_TRIAL_TOKENS / size) if trial.logits else 1)

    @functools.cached_property
    def _defaults(self) -> dict[str, Array]:
        """The floats that a caller may set in both models."""
        ours = defaults_of(self.fused.proto) if self.fused else {}
        stored = (tensor for name, tensor in defaults_of(self.original.proto).items() if name in ours)
        arrays = {tensor.name: self.original.array(tensor) for tensor in stored}
        return {name: array for name, array in arrays.items() if array.dtype.kind == "f"}

    def _feed_for(self, trial: Trial, seed: int, random: np.random.Generator) -> dict[str, Array]:
        feed = self.maker.make(self._affordable(trial.tokens), seed, trial.sequences, trial.repeats_one_token)
        if trial.activations:
            feed |= {n: trial.activations(feed[n], random).astype(feed[n].dtype) for n in self.maker.activations}
        return feed | (trials.other_values(self._defaults, random) if trial.overrides_defaults else {})


class _Reference:
    """The original, opened with its blocks' values among its outputs."""

    def __init__(self, recording: Recording, kernels: bool) -> None:
        self._recording, proto = recording, deepcopy(recording.original.proto)
        inner = (name for tap in recording.taps.values() for name in tap.in_original)
        self._names = list(dict.fromkeys([*recording.outputs, *inner, *recording.last_positions.values()]))
        stored = {onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type) for tensor, _ in walk.tensors(proto)}
        if recording.fused and recording.on_cpu and FLOAT16 in stored:
            switches.round_around_products(proto, recording.fused.proto.graph)
        self.steering = switches.Steering(proto, recording.taps.values())
        switches.expose(proto.graph, self._names)
        self._model = dataclasses.replace(recording.original, proto=proto)
        self.session = OnnxRuntime(self._model, kernels=kernels)

    @functools.cached_property
    def _stepwise(self) -> Stepwise:
        return Stepwise(self._model)

    def accepts(self, feed: dict[str, Array]) -> bool:
        try:
            self.run(feed)
        except RunError:
            return False
        return True

    def run(
        self, feed: dict[str, Array], trial: Trial | None = None, random: np.random.Generator | None = None
    ) -> Batch:
        pattern = functools.partial(trial.logits, random) if trial and trial.logits and random else None
        copied = self._recording.maker.count_tokens(feed) * self._recording.bytes_per_token
        runner = self._stepwise if copied > _GATHER_BYTES else self.session
        results = runner.run(feed | self.steering.feed(pattern), self._names)
        return Batch(feed, dict(zip(self._names, results, strict=True)), trial)


def _on_disk(array: Array) -> Array:
    with tempfile.TemporaryFile() as file:
        array.tofile(file)
        file.flush()
        return np.memmap(file, array.dtype, "r", shape=array.shape)


def _hidden_size(fused: onnx.ModelProto) -> int:
    products = (node for node in walk.nodes(fused) if operator_of(node) is GroupedMatmul)
    return next((GroupedMatmul.from_node(node).in_features for node in products), 1)
