"""Runs the fused model on the recorded batches, and judges each output and block."""

from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

import numpy as np
from onnx import TensorProto

from moe_fuse.arrays import FLOAT16, Array
from moe_fuse.checking import tolerances
from moe_fuse.checking.attention import written_part
from moe_fuse.checking.sessions import RunError, Runner
from moe_fuse.checking.signature import defaults_of, required_inputs
from moe_fuse.choices import ChipType
from moe_fuse.compare.blocks import BlockTally, Standard, Values, chosen
from moe_fuse.compare.language import TextTally, scored
from moe_fuse.compare.outputs import OutputTally
from moe_fuse.compare.recording import Batch, Recording
from moe_fuse.compare.results import BlockDiff, BlockErrors, OutputDiff, TextFigures
from moe_fuse.compare.switches import Switches
from moe_fuse.compare.trials import ALONE
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.generating.interface import IDS, LOGITS
from moe_fuse.graph import facts, walk
from moe_fuse.report import Progress

_Judged = TypeVar("_Judged", BlockErrors, OutputDiff)


class Comparison:
    def __init__(self, recording: Recording, tolerance: float | None, dtype: ChipType | None = None) -> None:
        """`tolerance` replaces every default bound. `dtype` is the type that the back end converts the model to."""
        self._recording = recording
        self.switches = Switches(recording.taps.values(), recording.gates, recording.batches[0].expected)
        is_half = bool(dtype) or _is_half(recording)
        exact = tolerances.HALF if is_half else tolerances.FLOAT32
        recorded = [block.get("tolerance", 0.0) for block in recording.blocks]
        if dtype == "bf16":  # as lossy as `--weights bf16`, and held to the same bound
            recorded = [max(bound, tolerances.LOSSY["bfloat16"]) for bound in recorded or [0.0]]
        recorded = [min(bound, tolerances.LOOSEST) for bound in recorded]
        lossy = [bound for bound, block in zip(recorded, recording.blocks, strict=False) if block.get("lossy")]
        default = max([exact, tolerances.in_series([*lossy, *_dense_bounds(recording)]), *recorded])
        self._tolerance = default if tolerance is None else tolerance
        rounding = (tolerances.HALF_KEYS if is_half else tolerances.FLOAT32_KEYS) if recording.on_cpu else exact
        self._standards = {
            position: Standard(
                max(exact, recorded[position]) if tolerance is None else tolerance,
                rounding,
                excuses_exact_ties=recording.consent.lower_ties or not recording.on_cpu,
                is_lossy=bool(recording.blocks[position].get("lossy")),
            )
            for position in recording.taps
        }
        self._blocks, self._outputs = self._new_tallies()
        self._trials = {name: self._new_tallies() for name in recording.trial_runs}
        self._outputs_with_flips = self._new_tallies()[1]
        self._flips_left_aside = 0
        fed = required_inputs(recording.fused.proto.graph) if recording.fused else []
        self._narrowed = [slot.name for slot in fed if slot.dtype == FLOAT16]  # a lossy model may halve its cache

    def _new_tallies(self) -> tuple[dict[int, BlockTally], list[OutputTally]]:
        recording = self._recording
        blocks = {position: BlockTally(tap, self._standards[position]) for position, tap in recording.taps.items()}
        return blocks, [OutputTally(name, recording.is_lossy) for name in recording.outputs]

    def run(self, runner: Runner, progress: Progress) -> None:
        batches = [*self._recording.batches, *self._recording.trial_batches]
        for done, batch in enumerate(batches):
            progress("Running the fused model", done, len(batches))
            if batch.trial:
                self._add_trial(runner, batch, *self._trials[batch.trial.name])
            else:
                self._add(runner, batch)

    def measure_text(self, runner: Runner, progress: Progress) -> TextFigures:
        recording = self._recording
        tally = TextTally(len(recording.blocks))
        for done, batch in enumerate(recording.text_batches):
            progress("Scoring the text", done, len(recording.text_batches))
            # No switch is set, so any window's values will do for them.
            actual = self._run(
                runner, Batch(batch.feed, recording.batches[0].expected), dict.fromkeys(self._blocks, False)
            )
            seen = ((position, tap.original_ids, tap.ids) for position, tap in recording.taps.items())
            choices = {position: (batch.expected[theirs], actual[ours]) for position, theirs, ours in seen if theirs}
            tally.add(batch.feed[IDS], batch.expected[LOGITS], scored(actual[LOGITS]), choices)
        return tally.figures()

    def passed(self) -> bool:
        measured = (block["measured"] for block in self.blocks() if block["measured"])
        return all(block["passed"] for block in measured) and all(output["passed"] for output in self.outputs())

    def _add(self, runner: Runner, batch: Batch) -> None:
        """Up to three runs: as the model is, each block alone, and without routing flips. See `switches`."""
        as_it_is = settled = self._run(runner, batch, dict.fromkeys(self._blocks, False))
        is_alone = len(self._blocks) < 2 and not self._has_entries()
        alone = as_it_is if is_alone else self._run(runner, batch, dict.fromkeys(self._blocks, True), isolated=True)
        foreign = {position: ~tally.add_isolated(batch.expected, alone) for position, tally in self._blocks.items()}
        routers_are_sound = not any(tally.misrouted for tally in self._blocks.values())
        if routers_are_sound and any(flipped.any() for flipped in self._flipped(as_it_is, foreign).values()):
            settled = self._run(runner, batch, foreign)
        for position, flipped in self._flipped(settled, foreign).items():
            left_aside = flipped & routers_are_sound
            self._blocks[position].add_accumulated(batch.expected, settled, left_aside)
            self._flips_left_aside += int(left_aside.sum())
        for tallies, actual in ((self._outputs, settled), (self._outputs_with_flips, as_it_is)):
            for tally in tallies:
                tally.add(*self._defined_parts(tally.name, batch.expected, actual))

    def _add_trial(
        self, runner: Runner, batch: Batch, blocks: dict[int, BlockTally], outputs: list[OutputTally]
    ) -> None:
        """Hostile inputs magnify rounding from layer to layer, so every watched block passes on the original's result.

        The outputs then show only the faults that lie elsewhere.
        """
        everything = dict.fromkeys(blocks, True)
        rest = self._run(runner, batch, everything)
        alone = self._run(runner, batch, everything, isolated=True) if self._has_entries() else rest
        expected = dict(batch.expected)
        if batch.trial and batch.trial.may_overflow:
            floats = (name for name, values in batch.expected.items() if values.dtype.kind == "f")
            expected |= {name: np.where(np.isfinite(expected[name]), expected[name], np.nan) for name in floats}
            for block in blocks.values():
                block.excused_overflows = 1  # at the very edge of a type's range, rounding decides
        for block in blocks.values():
            block.add_isolated(expected, alone)
        for tally in outputs:
            tally.add(*self._defined_parts(tally.name, expected, rest))

    def _has_entries(self) -> bool:
        return any(tap.entries for tap in self._recording.taps.values())

    def outputs(self) -> list[OutputDiff]:
        results = []
        for number, (tally, with_flips) in enumerate(zip(self._outputs, self._outputs_with_flips, strict=True)):
            hostile = {name: outputs[number].judge(self._tolerance) for name, (_, outputs) in self._trials.items()}
            results.append(_with_trials(tally.judge(self._tolerance), hostile))
            if results[-1]["passed"] and tally.undefined and not tally.rows:
                raise MoeFuseError(
                    f"the original's output {tally.name!r} is NaN for every token, so nothing can be compared; "
                    "give other inputs with --inputs"
                )
            if self._flips_left_aside:
                results[-1]["with_flips"] = with_flips.errors()
        for result in results[:1] if (lost := _lost_input(self._recording)) else ():
            result["passed"] = False
            result["problem"] = f"the original lets a caller set {lost!r}, and the fused model does not"
        return results

    def blocks(self) -> list[BlockDiff]:
        measured, ran = {}, self._ran()
        for position, tally in self._blocks.items():
            # An expert's own tokens may all be odd ones, so it is judged on those only if it could not be given others.
            was_alone = ALONE in ran and tally.tap.gate in self._recording.gates
            hostile = {
                name: blocks[position].judge(by_expert=name == ALONE and was_alone) for name, blocks in ran.items()
            }
            measured[position] = _with_trials(tally.judge(by_expert=not was_alone), hostile)
        return [
            BlockDiff(report=block, measured=measured.get(position))
            for position, block in enumerate(self._recording.blocks)
        ]

    def _ran(self) -> dict[str, dict[int, BlockTally]]:
        return {
            name: blocks for name, (blocks, _) in self._trials.items() if self._recording.trial_runs[name]["tokens"]
        }

    def notes(self) -> list[str]:
        notes = [
            f"The original's output {tally.name!r} holds NaN in {tally.undefined} rows, which are left out."
            for tally in self._outputs
            if tally.undefined
        ]
        if self._flips_left_aside:
            worst = max(tally.errors()["error"] for tally in self._outputs_with_flips)
            notes.append(
                f"Rounding sent a token to another expert {self._flips_left_aside} time(s). The outputs' figures leave "
                f"those flips aside; with them, the error is {worst:.1e}."
            )
        every = [self._blocks, *self._ran().values()]
        counts = [n for position in self._blocks for n in np.sum([b[position].tokens_per_expert for b in every], 0)]
        if 0 in counts:
            notes.append(
                f"{counts.count(0)} of {len(counts)} experts got no token and were not compared; "
                "raise --tokens, or give other --inputs."
            )
        return notes

    def _run(self, runner: Runner, batch: Batch, marked: Mapping[int, Array | bool], isolated: bool = False) -> Values:
        taps, expected = self._recording.taps, batch.expected
        tables = {taps[at]: np.ones((1, taps[at].experts)) * mark for at, mark in marked.items()}
        steered = batch.trial is not None and batch.trial.logits is not None
        feed = batch.feed | {name: batch.feed[name].astype(FLOAT16) for name in self._narrowed}
        feed |= self.switches.feed(expected, tables, isolated, steered)
        names = list(dict.fromkeys([*self._recording.outputs, *(n for tap in taps.values() for n in tap.in_fused)]))
        try:
            return dict(zip(names, runner.run(feed, names), strict=True))
        except RunError as error:
            inputs = batch.trial.name if batch.trial else "these inputs"
            raise CheckError(f"{error}; the original accepts {inputs}, so fuse it again") from error

    def _flipped(self, actual: Values, foreign: Mapping[int, Array]) -> dict[int, Array]:
        """For each block, the tokens that went to an expert which the original did not choose."""
        return {
            position: np.asarray((chosen(tap, actual[tap.ids]) & foreign[position]).any(1))
            for position, tap in self._recording.taps.items()
        }

    def _defined_parts(self, name: str, expected: Values, actual: Values) -> tuple[Array, Array]:
        last = self._recording.last_positions.get(name)
        if last is None or expected[name].shape != actual[name].shape:
            return expected[name], actual[name]
        return written_part(expected[name], expected[last]), written_part(actual[name], expected[last])


def _with_trials(ordinary: _Judged, hostile: Mapping[str, _Judged]) -> _Judged:
    """The ordinary batches' figures, with the largest error of all and the first fault."""
    result = {**ordinary, "error": max([ordinary["error"], *(judged["error"] for judged in hostile.values())])}
    for name, judged in hostile.items():
        if result["passed"] and not judged["passed"]:
            result |= {key: value for key, value in judged.items() if key in ("passed", "problem", "suspect_expert")}
            result["trial"] = name
    return cast(_Judged, result)


def _lost_input(recording: Recording) -> str | None:
    if recording.fused is None or recording.consent.freeze_inputs:
        return None
    return min(defaults_of(recording.original.proto).keys() - defaults_of(recording.fused.proto).keys(), default=None)


def _dense_bounds(recording: Recording) -> Iterable[float]:
    nodes = walk.nodes(recording.fused.proto) if recording.fused and recording.has_lossy_dense else ()
    bits = (facts.attributes_of(node).get("bits") for node in nodes if node.op_type.startswith("Dense"))
    return [tolerances.LOSSY[f"int{count}" if count else "bfloat16"] for count in bits]


def _is_half(recording: Recording) -> bool:
    graph = recording.original.proto.graph
    declared = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    observed = {array.dtype for array in recording.batches[0].expected.values()}
    return FLOAT16 in observed or not declared.isdisjoint({TensorProto.FLOAT16, TensorProto.BFLOAT16})
