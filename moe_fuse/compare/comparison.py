"""Runs the fused model on the recorded batches, and judges each output and block."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from moe_fuse.arrays import FLOAT16, FLOAT32, Array
from moe_fuse.checking.attention import written_part
from moe_fuse.checking.sessions import RunError, Runner
from moe_fuse.choices import ChipType
from moe_fuse.compare.blocks import BlockTally, Values, chosen
from moe_fuse.compare.outputs import OutputTally
from moe_fuse.compare.recording import Batch, Recording
from moe_fuse.compare.results import BlockDiff, OutputDiff
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.report import Progress

FLOAT32_TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
BFLOAT16_CONVERSION_TOLERANCE = 3e-2  # as lossy as `--weights bf16`, and held to the same bound
_LOOSEST = 0.75  # an output of zeros has an error of 1, and must fail however deep the model


class Comparison:
    def __init__(self, recording: Recording, tolerance: float | None, dtype: ChipType | None = None) -> None:
        """`tolerance` replaces every default bound. `dtype` is the type that the back end converts the model to."""
        self._recording = recording
        rounding = HALF_TOLERANCE if dtype or _is_half(recording) else FLOAT32_TOLERANCE
        recorded = [block.get("tolerance", 0.0) for block in recording.blocks]
        if dtype == "bf16":
            recorded = [max(bound, BFLOAT16_CONVERSION_TOLERANCE) for bound in recorded or [0.0]]
        lossy = [bound for bound, block in zip(recorded, recording.blocks, strict=False) if block.get("lossy")]
        # The blocks' rounding errors are independent, so they add up in squares.
        default = max([rounding, min(math.hypot(*lossy), _LOOSEST), *recorded])
        self._tolerance = default if tolerance is None else tolerance
        self._blocks = {
            position: BlockTally(probe, max(rounding, recorded[position]) if tolerance is None else tolerance, rounding)
            for position, probe in recording.probes.items()
        }
        self._outputs = [OutputTally(name) for name in recording.outputs]
        self._outputs_with_flips = [OutputTally(name) for name in recording.outputs]
        self._flips_left_aside = 0

    def run(self, runner: Runner, progress: Progress) -> None:
        for done, batch in enumerate(self._recording.batches):
            progress("Running the fused model", done, len(self._recording.batches))
            self._add(runner, batch)

    def passed(self) -> bool:
        blocks_passed = all(tally.judge()["passed"] for tally in self._blocks.values())
        return blocks_passed and all(output["passed"] for output in self.outputs())

    def _add(self, runner: Runner, batch: Batch) -> None:
        """Up to three runs: as the model is, each block alone, and without routing flips. See `probes`."""
        as_it_is = settled = self._run(runner, batch, dict.fromkeys(self._blocks, 0))
        alone = self._run(runner, batch, dict.fromkeys(self._blocks, 1)) if len(self._blocks) > 1 else as_it_is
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

    def outputs(self) -> list[OutputDiff]:
        results = [tally.judge(self._tolerance) for tally in self._outputs]
        for result, tally, with_flips in zip(results, self._outputs, self._outputs_with_flips, strict=True):
            if result["passed"] and tally.undefined and not tally.rows:
                raise MoeFuseError(
                    f"the original's output {tally.name!r} is NaN for every token, so nothing can be compared; "
                    "give other inputs with --inputs"
                )
            if self._flips_left_aside:
                result["with_flips"] = with_flips.errors()
        return results

    def blocks(self) -> list[BlockDiff]:
        measured = {position: tally.judge() for position, tally in self._blocks.items()}
        return [
            BlockDiff(report=block, measured=measured.get(position))
            for position, block in enumerate(self._recording.blocks)
        ]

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
                f"those flips aside; with them, the worst token's error is {worst:.1e}."
            )
        return notes

    def _run(self, runner: Runner, batch: Batch, marked: Mapping[int, Array | int]) -> Values:
        feed, names = dict(batch.feed), list(self._recording.outputs)
        for position, tally in self._blocks.items():
            rows = tally.expected_rows(batch.expected)
            feed |= tally.probe.switch_feed(rows, np.full((len(rows), tally.probe.experts), marked[position], FLOAT32))
            names += tally.probe.watched
        names = list(dict.fromkeys(names))
        try:
            return dict(zip(names, runner.run(feed, names), strict=True))
        except RunError as error:
            raise CheckError(f"{error}; the original accepts these inputs, so fuse it again") from error

    def _flipped(self, actual: Values, foreign: Mapping[int, Array]) -> dict[int, Array]:
        """For each block, the tokens that went to an expert which the original did not choose."""
        probes = self._recording.probes
        return {
            position: np.asarray((chosen(probe, actual[probe.ids]) & foreign[position]).any(1))
            for position, probe in probes.items()
        }

    def _defined_parts(self, name: str, expected: Values, actual: Values) -> tuple[Array, Array]:
        last = self._recording.last_positions.get(name)
        if last is None or expected[name].shape != actual[name].shape:
            return expected[name], actual[name]
        return written_part(expected[name], expected[last]), written_part(actual[name], expected[last])


def _is_half(recording: Recording) -> bool:
    graph = recording.original.proto.graph
    declared = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    observed = {array.dtype for array in recording.batches[0].expected.values()}
    return FLOAT16 in observed or not declared.isdisjoint({TensorProto.FLOAT16, TensorProto.BFLOAT16})
