"""Runs a block of the original beside its replacement. The pass's proof decides; these numbers can only veto."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from moe_fuse.arrays import Array
from moe_fuse.checking import tolerances
from moe_fuse.checking.excerpt import Excerpt, outer_reads
from moe_fuse.checking.measures import token_errors
from moe_fuse.checking.probes import Probe, Prober
from moe_fuse.checking.sessions import OnnxRuntime, RunError
from moe_fuse.checking.stepwise import Stepwise, bytes_copied
from moe_fuse.checking.subject import Candidate, Cut, Verdict, Veto
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelFile, tensors
from moe_fuse.graph import walk
from moe_fuse.operators import bodies

_TOKENS = 48  # enough to take a kernel's path for many rows
_COPIED_BYTES = 128 << 20  # of weights, by the original in one run
_HEAVY_BYTES = 32 << 20  # a block with more weights gets the fewest probes that will do
_NUDGES = 3
_NARROW_ROW = 8  # a row of fewer numbers often cancels to nearly nothing
_CAUSE_LETTERS = 300

Values = dict[str, Array]


def check(source: ModelFile, cut: Cut, exact: Candidate, lossy: Candidate | None, folder: Path) -> Verdict:
    """Raises `Veto` unless the candidates agree with the original. `folder` holds their external tensors.

    Rounding would hide a misreading, so a lossy candidate is only measured once its exact twin has passed.
    """
    original = _Original(source, cut, [name for candidate in (exact, lossy) if candidate for name in _reads(candidate)])
    trial = _Trial(cut, original, _Replacement(source, cut, exact, folder))
    trial.run()
    error, tolerance = max(errors.max(initial=0) for errors in trial.errors), trial.tolerance
    if lossy:
        replacement = _Replacement(source, cut, lossy, folder)
        errors = np.concatenate([_errors(cut, run, replacement.run(run)[0])[agreed] for run, agreed in trial.agreed])
        usual = max(tolerance, *(tolerances.LOSSY[loss] for loss in lossy.losses))
        if not errors.mean() <= usual:
            raise Veto(f"at this precision the block is off by {errors.mean():.2g} on average; choose a higher one")
        error, tolerance = errors.max(), max(usual, tolerances.HEADROOM * errors.max())
    return Verdict(float(error), float(tolerance), (*original.notes, *trial.notes()))


def _reads(candidate: Candidate) -> list[str]:
    own = {name for node in candidate.nodes for name in node.output} | {tensor.name for tensor in candidate.tensors}
    return list(dict.fromkeys(name for node in candidate.nodes for name in outer_reads(node) if name not in own))


def _cause(failure: MoeFuseError) -> str:
    return (failure.cause if isinstance(failure, RunError) else str(failure))[:_CAUSE_LETTERS]


def _unchecked(cause: str) -> Veto:
    return Veto(f"onnxruntime cannot run the original block, so a fusion cannot be checked: {cause}")


class _Original:
    """Gives the block's output, and all that the candidates read."""

    def __init__(self, source: ModelFile, cut: Cut, reads: Iterable[str]) -> None:
        self.smallest = cut.inputs(1)
        inputs = {name: (cut.place(name), slot.dtype) for name, slot in self.smallest.items()}
        self._excerpt = Excerpt(source.proto, inputs, {name: cut.place(name) for name in (cut.output, *reads)})
        model, prober = dataclasses.replace(source, proto=self._excerpt.model), Prober(cut)
        self.is_heavy = sum(tensors.byte_size(tensor) for tensor, _ in walk.tensors(model.proto)) > _HEAVY_BYTES
        affordable = _COPIED_BYTES // max(bytes_copied(model.proto, cut.experts, cut.top_k), 1)
        sizes = (cut.inputs(count) for count in dict.fromkeys([min(max(affordable, 1), _TOKENS), 1]))
        usual = next((slots for slots in sizes if prober.tokens_in(slots) <= affordable), None)
        self.usual = usual or cut.inputs(_TOKENS)
        try:
            self._runner = OnnxRuntime(model, kernels=False) if usual else Stepwise(model)
        except MoeFuseError as failure:
            raise _unchecked(_cause(failure)) from failure
        self.notes = self._runner.notes

    def run(self, feed: Values) -> Values:
        inputs, outputs = self._excerpt.inputs, self._excerpt.outputs
        results = self._runner.run({inputs[name]: feed[name] for name in inputs}, list(outputs.values()))
        return dict(zip(outputs, results, strict=True))


class _Replacement:
    """Opened on the first run, which shows the types of what it reads."""

    def __init__(self, source: ModelFile, cut: Cut, candidate: Candidate, folder: Path) -> None:
        self._source, self._candidate, self._folder = source, candidate, folder
        self._reads, self._outputs = _reads(candidate), [cut.output, candidate.offsets]
        self._session: OnnxRuntime | None = None

    def run(self, values: Values) -> list[Array]:
        """The output and the plan's offsets."""
        feed = {name: values[name] for name in self._reads}
        try:
            self._session = self._session or self._open(feed)
            return self._session.run(feed, self._outputs)
        except RunError as failure:
            raise Veto(f"the fused block fails where the original runs: {_cause(failure)}") from failure

    def _open(self, feed: Values) -> OnnxRuntime:
        candidate, original = self._candidate, self._source.proto
        kinds = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feed.items()}
        inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._outputs]
        graph = helper.make_graph(candidate.nodes, "replacement", inputs, outputs, candidate.tensors)
        imports = [
            *(entry for function in original.functions for entry in function.opset_import),
            *original.opset_import,
        ]
        versions = {e.domain: e.version for e in imports if e.domain not in walk.STANDARD_DOMAINS} | {
            "": candidate.opset
        }
        model = onnx.ModelProto(ir_version=max(original.ir_version, 4), graph=graph)
        model.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())
        model.functions.extend(walk.called_functions(original, graph))
        bodies.attach(model, candidate.functions)
        return OnnxRuntime(dataclasses.replace(self._source, proto=model), kernels=True, folder=self._folder)


class _Trial:
    """The exact candidate on all the probes."""

    def __init__(self, cut: Cut, original: _Original, replacement: _Replacement) -> None:
        self.tolerance = tolerances.HALF if cut.has_16_bit_steps else tolerances.FLOAT32
        self.errors: list[Array] = []
        self.agreed: list[tuple[Values, Array]] = []  # a run of the original, and the rows that were found equal
        self._cut, self._original, self._replacement = cut, original, replacement
        self._prober = Prober(cut)
        self._failures: list[str] = []
        self._reached: set[int] = set()
        self._compared: set[int] = set()  # those of them that had a wholly finite probe
        self._experts = cut.experts

    def run(self) -> None:
        for probe in self._probes():
            try:
                self._compare(probe)
            except RunError as failure:
                self._failures.append(f"with {self._prober.tokens_in(probe.slots)} tokens, {_cause(failure)}")
        if not self.errors:
            raise _unchecked(self._failures[0])
        if unsound := self._reached - self._compared:
            raise Veto(
                f"the original's result is not all finite on any probe that reaches {len(unsound)} of its "
                f"{self._experts} experts, so a fusion cannot be checked"
            )

    def notes(self) -> Iterator[str]:
        if self._failures:
            yield f"the original fails on some inputs: {self._failures[0]}"
        if missed := self._experts - len(self._reached):
            yield f"no probe could reach {missed} of the {self._experts} experts, so they were not run"

    def _probes(self) -> Iterator[Probe]:
        prober, original = self._prober, self._original
        yield from prober.survey(original.usual, extras=1 if original.is_heavy else 4)
        if not original.is_heavy:
            yield prober.crowd(original.usual)
        if prober.tokens_in(original.smallest) < prober.tokens_in(original.usual):
            yield prober.crowd(original.smallest)
        # A model may run at only some sizes, since a trace can freeze one.
        for slots in (original.usual, original.smallest):
            failures = len(self._failures)
            for probe in prober.pursuit(slots):
                if len(self._compared) == self._experts or len(self._failures) > failures + _NUDGES:
                    break
                yield probe
            if len(self._failures) == failures:
                return

    def _compare(self, probe: Probe) -> None:
        """Rounding may turn a near-tie either way, but not after each of several nudges to the logits."""
        least: Array | None = None
        for nudge in range(1 + _NUDGES * bool(probe.logits)):
            values = self._original.run(probe.feed(nudge))
            result, offsets = self._replacement.run(values)
            errors = _errors(self._cut, values, result)
            self._experts, reached = len(offsets) - 1, np.flatnonzero(np.diff(offsets)).tolist()
            self._reached.update(reached)
            self._compared.update(() if np.isnan(errors).any() else reached)
            self.agreed.append((values, errors <= self.tolerance))
            least = errors if least is None else np.fmin(least, errors)
            if not (least > self.tolerance).any():
                self.errors.append(least[~np.isnan(least)])
                return
        error = np.nanmax(np.asarray(least))
        raise Veto(
            f"the fused block differs from the original by {error:.2g}, past the tolerance of {self.tolerance:g}"
        )


def _errors(cut: Cut, original: Values, actual: Array) -> Array:
    """Row by row; NaN where the original is not finite."""
    expected = original[cut.output]
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        raise Veto(
            f"the fused block gives {actual.dtype}{list(actual.shape)} where the original gives "
            f"{expected.dtype}{list(expected.shape)}"
        )
    expected = np.where(np.isfinite(expected), expected, math.nan)
    is_narrow = np.atleast_1d(expected).shape[-1] < _NARROW_ROW
    return token_errors(expected, actual, smallest_row=1) if is_narrow else token_errors(expected, actual)
