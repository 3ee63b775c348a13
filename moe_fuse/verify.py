"""Runs an original block on onnxruntime CPU beside its replacement. Structure decides; these numbers can veto."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from moe_fuse import runtime
from moe_fuse.arrays import Array
from moe_fuse.errors import MoeFuseError
from moe_fuse.excerpt import Excerpt, fed_type
from moe_fuse.operators import bodies, reference
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.description import Block, KnownRouter
from moe_fuse.passes.reading.probes import favouring, shuffled
from moe_fuse.passes.rewrite import Replacement
from moe_fuse.passes.tracing.evaluation import Constants, is_float
from moe_fuse.passes.tracing.shapes import Outline
from moe_fuse.row_by_row import multiply_row_by_row

_ORT_ERRORS = (
    ort_state.Fail,
    ort_state.InvalidArgument,
    ort_state.InvalidGraph,
    ort_state.NotImplemented,
    ort_state.RuntimeException,
)
_EXACT, _HALF = 1e-4, 1e-2  # for the worst token, by the coarsest type in the block
_LOSSY = {"float16": 1e-2, "bfloat16": 3e-2, 8: 6e-2, 4: 0.5}  # for the mean token, by the stored weights
_HEADROOM = 1.5  # a user's tokens outnumber the probes', so their worst is worse
_GATHER_BUDGET = 128 << 20  # bytes of weights that the original may copy in one run
_LARGE_INPUT = 16.0  # enough to reach clamps, and little enough for float16

Feed = dict[str, Array]


@dataclass(frozen=True)
class Verdict:
    error: float
    tolerance: float
    notes: tuple[str, ...]


def verify(constants: Constants, exact: Replacement, lossy: Replacement | None, folder: Path) -> Verdict:
    """Raises `Declined` if the original disagrees. `folder` holds the replacements' weights.

    Rounding would hide a misreading, so a lossy replacement is only measured once its exact twin has passed.
    """
    block = exact.block
    expected, failures = _original_results(constants, block, folder)
    if not expected:
        raise Declined(f"onnxruntime cannot run the original block, so a fusion cannot be checked: {failures[0]}")
    expected.append(_repeated(block, *expected[0]))
    notes = () if block.notes or not failures else (f"the original fails on some inputs: {failures[0]}",)
    error, tolerance = _errors(constants, exact, folder, expected).max(), _HALF if block.has_16_bit_steps else _EXACT
    if not error <= tolerance:
        raise Declined(f"the fused block differs from the original by {error:.2g}, past the tolerance of {tolerance:g}")
    if lossy:
        errors = _errors(constants, lossy, folder, expected)
        usual = max(_LOSSY[8 if s.keeps_codes else s.op.bits or s.dtype.name] for s in lossy.storages if s.lossy)
        if not errors.mean() <= max(usual, tolerance):
            raise Declined(f"at this precision the block is off by {errors.mean():.2g} on average; choose a higher one")
        error, tolerance = errors.max(), max(usual, tolerance, _HEADROOM * errors.max())
    return Verdict(float(error), float(tolerance), notes)


def _errors(constants: Constants, replacement: Replacement, folder: Path, expected: list[tuple[Feed, Array]]) -> Array:
    """The relative L2 error of each token."""
    block = replacement.block
    fused = Excerpt(constants, block, folder, replacement.builder.nodes)
    fused.model.graph.initializer.extend(replacement.tensors)
    bodies.attach(fused.model, replacement.builder.functions.values())
    try:
        session = _session(fused, folder, kernels=True)
        errors = np.concatenate([_token_errors(block, f, result, _run(session, fused, f)) for f, result in expected])
    except _ORT_ERRORS as failure:
        raise Declined(f"the fused block fails where the original runs: {_one_line(failure)}") from failure
    if not errors.size:
        raise Declined("the original gives no finite result on any probe, so a fusion cannot be checked")
    return errors


def _original_results(constants: Constants, block: Block, folder: Path) -> tuple[list[tuple[Feed, Array]], list[str]]:
    original = Excerpt(constants, block, folder)
    if _bytes_gathered(block, block.samples[0]) > _GATHER_BUDGET:
        multiply_row_by_row(original.model.graph, constants.graph.opset, original.stacks())
    try:
        session = _session(original, folder, kernels=False)
    except (*_ORT_ERRORS, MoeFuseError) as failure:
        return [], [_one_line(failure)]
    results, failures = [], []
    for feed in _feeds(block):
        try:
            results.append((feed, _run(session, original, feed)))
        except _ORT_ERRORS as failure:
            failures.append(f"with {math.prod(feed[block.tokens].shape[:-1])} tokens, {_one_line(failure)}")
    return results, failures


def _repeated(block: Block, feed: Feed, result: Array) -> tuple[Feed, Array]:
    """The same tokens over and over, so that the kernels' path for many rows runs at no cost to the original."""
    sample = block.samples[-1]
    repeated = {name: np.resize(value, sample[name].shape) for name, value in feed.items()}
    return repeated, np.resize(result, block.output_shape.shape(sample[block.tokens].shape))


def _session(excerpt: Excerpt, folder: Path, kernels: bool) -> ort.InferenceSession:
    options = runtime.session_options(kernels=kernels)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return ort.InferenceSession(excerpt.runnable(), options, providers=["CPUExecutionProvider"])


def _run(session: ort.InferenceSession, excerpt: Excerpt, feed: Feed) -> Array:
    values = feed | excerpt.weights
    return np.asarray(session.run(None, {given.name: values[given.name] for given in session.get_inputs()})[0])


def _one_line(failure: Exception) -> str:
    return " ".join(str(failure).split())[:300]


def _bytes_gathered(block: Block, sample: dict[str, Outline]) -> int:
    matrix = max(layer.matrix.size * layer.matrix.dtype.itemsize for layer in block.experts[0])
    return block.copies_weights * math.prod(sample[block.tokens].shape[:-1]) * block.router.k * matrix


def _feeds(block: Block) -> Iterator[Feed]:
    """All tokens on the same experts, every expert, one token, and inputs large enough to reach clamps."""
    experts, k = len(block.experts), block.router.k
    rng = np.random.default_rng(0)

    def count(sample: dict[str, Outline]) -> int:
        return math.prod(sample[block.tokens].shape[:-1])

    def feed(sample: dict[str, Outline], logits: Array, gain: float = 1.0) -> Feed:
        values = {}
        for name, (shape, dtype) in ((name, (outline.shape, outline.dtype)) for name, outline in sample.items()):
            # Other inputs are faint, so that a residual cannot hide an expert's error.
            size = gain if name == block.tokens else 0.01
            array = rng.standard_normal(shape, np.float32) * size if is_float(dtype) else np.ones(shape)
            values[name] = (
                (logits.reshape(shape) if name == block.logits else array).astype(dtype).astype(fed_type(dtype))
            )
        return values

    affordable = [block.samples[0], *(s for s in block.samples[1:] if _bytes_gathered(block, s) <= _GATHER_BUDGET)]
    small, large = affordable[:2][-1], affordable[:3][-1]
    yield feed(small, favouring(np.zeros(count(small), int), experts, k))
    firsts = np.arange(0, experts, k)
    for start in range(0, len(firsts), count(large)):
        yield feed(large, favouring(np.resize(np.roll(firsts, -start), count(large)), experts, k))
    if count(affordable[0]) < count(large):
        yield feed(affordable[0], shuffled(count(affordable[0]), experts))
    yield feed(large, shuffled(count(large), experts), _LARGE_INPUT)


def _token_errors(block: Block, feed: Feed, expected: Array, actual: Array) -> Array:
    if expected.shape != actual.shape:
        return np.array([math.inf])
    logits = feed[block.logits].reshape(-1, len(block.experts))
    wanted, got = (result.reshape(len(logits), -1).astype(np.float64) for result in (expected, actual))
    comparable = np.isfinite(wanted).all(1)
    if isinstance(block.router, KnownRouter):
        rounding = 4 * float(np.finfo(logits.dtype).eps)
        comparable &= ~reference.near_ties(block.router.op, logits, block.router.selection_bias, rounding)
    sizes = np.linalg.norm(wanted[comparable], axis=1)
    errors = np.linalg.norm((got - wanted)[comparable], axis=1) / np.maximum(sizes, 0.01 * sizes.max(initial=1e-30))
    return np.where(np.isnan(errors), math.inf, errors)
