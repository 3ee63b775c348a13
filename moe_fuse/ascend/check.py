"""Runs the written model on a stock onnxruntime: beside the fused model, and for the self-test's answers."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import numpy as np
import onnx

from moe_fuse.arrays import BFLOAT16, FLOAT16, Array
from moe_fuse.ascend.emulation.rounding import Reference
from moe_fuse.ascend.lowering import from_atc
from moe_fuse.ascend.toolchain import answers, examples
from moe_fuse.ascend.toolchain.shapes import Shapes
from moe_fuse.checking import attention, tolerances
from moe_fuse.checking.inputs import InputMaker
from moe_fuse.checking.measures import token_errors
from moe_fuse.checking.sessions import OnnxRuntime
from moe_fuse.errors import CheckError
from moe_fuse.files import ModelFile
from moe_fuse.graph import walk
from moe_fuse.operators.definitions import MoEDispatch, MoERouter, operator_of

_TOKENS = 32
_ATTEMPTS = 3
_EXAMPLE_TOKENS = 16
_LISTED_EXAMPLES = 2
_TOLERANCES = {FLOAT16: tolerances.HALF, BFLOAT16: tolerances.BFLOAT16_ARITHMETIC}


class Agreement(TypedDict):
    """Errors are relative L2, by token, over all outputs."""

    worst_error: float
    median_error: float
    rerouted: float  # the share of tokens, over all blocks, whose set of experts differs
    tolerance: float  # of the worst token in float32; in 16 bits of the median, since rounding reroutes some tokens
    exact: bool  # no 16-bit arithmetic takes part


class Written:
    """The lowered model in its folder."""

    def __init__(self, fused: ModelFile, paths: Sequence[Path]) -> None:
        """`paths` are those of its stages."""
        self._fused = fused
        self._outputs = [value.name for value in fused.proto.graph.output]
        self._choices: list[str] = []
        self._stages = []
        for path in paths:
            lowered = from_atc(onnx.load(path, load_external_data=False))
            choices = [name for name in _expert_choices(fused.proto, lowered) if name not in self._outputs]
            self._choices += choices
            self._stages.append(Reference(_with_outputs(lowered, choices), path.parent))
        dtypes = {dtype for stage in self._stages for dtype in stage.dtypes}
        self._tolerance = max(_TOLERANCES.get(dtype, tolerances.FLOAT32) for dtype in dtypes)

    def _run(self, feed: Mapping[str, Array]) -> list[Array]:
        values = dict(feed)
        for stage in self._stages:
            values.update(zip(stage.outputs, stage.run(values), strict=True))
        return [values[name] for name in self._outputs + self._choices]

    def check(self) -> Agreement:
        """Raises CheckError if the models disagree, and another MoeFuseError if the fused one cannot be run."""
        fused, tolerance = self._fused, self._tolerance
        # The CPU kernels are the independent reference, unless --compute lets them round.
        rounds = any(each.name == "compute" for node in walk.nodes(fused.proto.graph) for each in node.attribute)
        last_positions = attention.last_positions(fused.proto.graph)
        names = list(dict.fromkeys([*self._outputs, *self._choices, *last_positions.values()]))
        reference = OnnxRuntime(replace(fused, proto=_with_outputs(fused.proto, names)), kernels=not rounds)
        for seed in range(_ATTEMPTS):
            feed = InputMaker(fused.proto).make(_TOKENS, seed)
            values = dict(zip(names, reference.run(feed, names), strict=True))
            expected, found = [values[name] for name in self._outputs + self._choices], self._run(feed)
            for position, name in enumerate(self._outputs):
                for side in (expected, found) if name in last_positions else ():
                    side[position] = attention.written_part(side[position], values[last_positions[name]])
            agreement = _compare(expected, found, len(self._outputs), tolerance)
            error = agreement["worst_error" if agreement["exact"] else "median_error"]
            if np.isfinite(agreement["worst_error"]) and error <= tolerance:
                return agreement
            # A near tie between two experts may fall either way, but not on every input.
            if not (agreement["exact"] and agreement["rerouted"]):
                break
        if agreement["exact"]:
            raise CheckError(
                f"the lowered model differs from the fused one by {error:.1e}, over {tolerance:.0e}; please report this"
            )
        fault = f"an error of {error:.1e}, over {tolerance:.0e}"
        raise CheckError(
            f"16-bit arithmetic gives this model {fault if np.isfinite(agreement['worst_error']) else 'an overflow'}; "
            "try another --dtype, or float32"
        )

    def examples(self, shapes: Shapes) -> Iterator[answers.Example]:
        """At shapes that the .om accepts: of a list, its smallest entries. One at a time, since each holds a cache."""
        entries = sorted(range(len(shapes.listed)), key=lambda entry: sum(shapes.listed[entry]))
        return (self._example(shapes, entry) for entry in entries[:_LISTED_EXAMPLES] or [0])

    def _example(self, shapes: Shapes, entry: int) -> answers.Example:
        feed = examples.feed_within(self._fused.proto, shapes, _EXAMPLE_TOKENS, entry)
        feed = {name: answers.compressible(values) for name, values in feed.items()}
        results = dict(zip(self._outputs, self._run(feed), strict=False))
        return answers.Example(feed, results, self._tolerance, self._tolerance != tolerances.FLOAT32)


def _expert_choices(fused: onnx.ModelProto, lowered: onnx.ModelProto) -> list[str]:
    ids = [node.output[1] for node in fused.graph.node if operator_of(node) is MoERouter]
    ids += [node.input[0] for node in fused.graph.node if operator_of(node) is MoEDispatch]
    computed = {name for node in lowered.graph.node for name in node.output}
    return [name for name in dict.fromkeys(ids) if name in computed]


def _with_outputs(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    extended = copy.deepcopy(model)
    present = {value.name for value in model.graph.output}
    extended.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return extended


def _compare(expected: Sequence[Array], found: Sequence[Array], outputs: int, tolerance: float) -> Agreement:
    """The arrays are the model's outputs and then each block's expert ids."""
    pairs = list(zip(expected, found, strict=True))
    by_output = (token_errors(*pair) for pair in pairs[:outputs])
    errors = [known for tokens in by_output if (known := tokens[~np.isnan(tokens)]).size]  # NaN: no reference value
    rerouted = [(np.sort(ours) != np.sort(theirs)).any(-1).mean() for ours, theirs in pairs[outputs:]]
    return Agreement(
        worst_error=float(np.max([np.max(output) for output in errors], initial=0)),
        median_error=float(np.max([np.median(output) for output in errors], initial=0)),
        rerouted=float(np.mean(rerouted or 0)),
        tolerance=tolerance,
        exact=tolerance == tolerances.FLOAT32,
    )
