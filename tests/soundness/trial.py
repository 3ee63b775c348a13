"""One seeded case: a block, a mutation, the pass without its numeric check, and the oracle."""

import copy
import functools
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper

import moe_fuse
from moe_fuse.checking import block as numeric_check
from moe_fuse.checking.subject import Verdict
from tests.soundness import oracle
from tests.soundness.blocks import Block
from tests.soundness.feeds import hostile_feeds
from tests.soundness.mutations import Mutator, wrap_in_function

# So many seeds share a block. The first leaves it as it is, and the last changes it twice.
FAMILY = 12
OUTCOMES = ("fused", "experts-fused", "declined", "wrong")


class Trial(NamedTuple):
    outcome: str
    story: str  # the block, and what was done to it
    finding: str  # the fault of a wrong model, or else the pass's reason


def rules_alone():
    return mock.patch.object(numeric_check, "check", lambda *_: Verdict(0, 0, ()))


@functools.lru_cache(1)
def _family(number):
    block = Block(number)
    model, feeds = block.model(block.result), list(hostile_feeds(block, block.rng))
    watched = copy.deepcopy(model)
    names = [name for node in model.graph.node for name in node.output]
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name != "y")
    values = dict(zip(names, oracle.open_session(watched.SerializeToString()).run(names, feeds[0]), strict=True))
    values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | feeds[0]
    return block, model, feeds, values


def _runs(model, feeds):
    """A session, if the model loads and gives something finite."""
    try:
        session = oracle.open_session(model.SerializeToString())
    except oracle.RUNTIME_ERRORS:
        return None
    results = (oracle.answers(session, feed) for feed in feeds[:2])
    return session if any(result and np.isfinite(result[0]).any() for result in results) else None


def mutant(seed):
    """The model, its session, its feeds and its story. Mutations are drawn until one leaves a model that runs."""
    block, sound, feeds, values = _family(seed // FAMILY)
    rng = np.random.default_rng([seed, 1])
    while True:
        model, deeds, overrides = copy.deepcopy(sound), [], {}
        for turn in range({0: 0, FAMILY - 1: 2}.get(seed % FAMILY, 1)):
            mutator = Mutator(model, values, rng, f"new{turn}_")
            deeds.append(mutator.mutate())
            overrides |= mutator.overrides
        if rng.random() < 0.2:
            deeds.append(wrap_in_function(model, rng))
        if all(deeds) and (session := _runs(model, feeds)):
            traits = ", ".join(f"{trait} {value}" for trait, value in block.traits.items() if value)
            return model, session, feeds + [feeds[0] | overrides] * bool(overrides), "; ".join([traits, *deeds])


def judge(model, session, feeds, folder, backends, strict=False):
    """The outcome and the finding. `backends` says for each run whether it has the kernels."""
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    report = moe_fuse.fuse(folder / "model.onnx", folder / "fused.onnx")
    reasons = "; ".join(block["reason"] for block in report["blocks"] if block["status"] != "fused")
    if not report["output"]:
        return "declined", reasons or "no block was found"

    @functools.cache
    def rounded():
        return oracle.rounding_as_declared(model), oracle.rounding_as_declared(onnx.load(report["output"]), True)

    as_declared = None if strict else rounded
    for kernels in backends:
        backend = "the kernels" if kernels else "stock onnxruntime"
        try:
            fused = oracle.open_session(report["output"], kernels)
        except oracle.RUNTIME_ERRORS as failure:
            return "wrong", f"it does not load on {backend}: {' '.join(str(failure).split())[:200]}"
        for number, feed in enumerate(feeds):
            if fault := oracle.disagreement(session, fused, feed, strict, as_declared):
                return "wrong", f"on feed {number} and {backend}, {fault}"
    statuses = {block["status"] for block in report["blocks"]}
    return "experts-fused" if "experts-fused" in statuses else "fused", reasons


def run(seed, folder):
    """Whatever the pass raises is left to the caller. The slower function bodies get one case in five."""
    model, session, feeds, story = mutant(seed)
    with rules_alone():
        outcome, finding = judge(model, session, feeds, folder, [seed % 5 != 0])
    return Trial(outcome, story, finding)
