"""Runs the written model on a stock onnxruntime beside the fused model that it was lowered from."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import numpy as np
import onnx
from onnx import TensorProto

from moe_fuse.arrays import Array
from moe_fuse.ascend import graphs, rounding
from moe_fuse.ascend.draft import ATC_DOMAIN
from moe_fuse.compare.inputs import InputMaker
from moe_fuse.compare.measures import token_errors
from moe_fuse.compare.runners import OnnxRuntime
from moe_fuse.errors import CheckError
from moe_fuse.files import ModelFile
from moe_fuse.operators.definitions import MoEDispatch, MoERouter, operator_of
from moe_fuse.passes.functions import all_nodes

_TOKENS = 32
_ATTEMPTS = 3
# bfloat16 has three bits fewer than float16.
_TOLERANCES: dict[int, float] = {TensorProto.FLOAT: 1e-4, TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 8e-2}


class Agreement(TypedDict):
    """Errors are relative L2, by token, over all outputs."""

    worst_error: float
    median_error: float
    rerouted: float  # the share of tokens, over all blocks, whose set of experts differs
    tolerance: float  # of the worst token in float32; in 16 bits of the median, since rounding reroutes some tokens
    exact: bool  # no 16-bit arithmetic takes part


def check(fused: ModelFile, written: Path) -> Agreement:
    """Raises CheckError if they disagree, and another MoeFuseError if the fused model itself cannot be run."""
    outputs = [value.name for value in fused.proto.graph.output]
    lowered = graphs.with_domain_renamed(onnx.load(written, load_external_data=False), ATC_DOMAIN, "")
    choices = [name for name in _expert_choices(fused.proto, lowered) if name not in outputs]
    # The CPU kernels are the independent reference, unless --compute lets them round.
    rounds = any(attribute.name == "compute" for node in all_nodes(fused.proto.graph) for attribute in node.attribute)
    reference = OnnxRuntime(replace(fused, proto=_with_outputs(fused.proto, choices)), kernels=not rounds)
    probe = _with_outputs(lowered, choices)
    kinds = {kind.tensor_type.elem_type for kind in rounding.round_explicitly(probe).values()}
    tolerance = max(_TOLERANCES[kind] for kind in {TensorProto.FLOAT, *kinds} & _TOLERANCES.keys())

    for seed in range(_ATTEMPTS):
        feed = InputMaker(fused.proto).make(_TOKENS, seed)
        expected = reference.run(feed, outputs + choices)
        found = rounding.run(probe, [feed[value.name] for value in probe.graph.input], written.parent)
        agreement = _compare(expected, found, len(outputs), tolerance)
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
    fault = f"an error of {error:.1e}, over {tolerance:.0e}" if np.isfinite(agreement["worst_error"]) else "an overflow"
    raise CheckError(f"16-bit arithmetic gives this model {fault}; try another --dtype, or float32")


def _expert_choices(fused: onnx.ModelProto, lowered: onnx.ModelProto) -> list[str]:
    ids = [node.output[1] for node in fused.graph.node if operator_of(node) is MoERouter]
    ids += [node.input[0] for node in fused.graph.node if operator_of(node) is MoEDispatch]
    computed = {name for node in lowered.graph.node for name in node.output}
    return [name for name in dict.fromkeys(ids) if name in computed]


def _with_outputs(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    extended = copy.deepcopy(model)
    extended.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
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
        exact=tolerance == _TOLERANCES[TensorProto.FLOAT],
    )
