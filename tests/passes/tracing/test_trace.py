"""What a trace follows, and what it leaves as a leaf."""

import numpy as np
import pytest
from onnx import TensorProto

from moe_fuse.passes.tracing.traced import Kind
from tests.passes.sketch import HIDDEN, K, Sketch
from tests.passes.symbols import trace_of


def _kinds(value):
    return [[factor.kind for factor in axis] for axis in value.axes]


def _tokens_of(s, expert):
    return s.op("Gather", s.op("NonZero", s.op("Equal", s.ids, expert)), 0)


def _sort(s):
    flat = s.op("Reshape", s.ids, [-1])
    return s.node("TopK", [flat, s.op("Shape", flat)], [s.name("sorted"), s.name("order")], largest=0)[1]


def _traced(build):
    s = Sketch()
    s.route("x")
    name = build(s)
    trace = trace_of(s.model(name))
    return trace, trace[name], name


def test_rows_picked_by_non_zero_are_their_tokens_own():
    trace, value, _ = _traced(lambda s: s.op("Gather", "x", _tokens_of(s, 1)))
    assert _kinds(value) == [[Kind.SELECTION], [Kind.FEATURES]]
    assert set(value.cells.flat) == {trace["x"].first}


def test_sorting_and_unsorting_gives_the_slots_back():
    def there_and_back(s):
        order = _sort(s)
        inverse = s.node("TopK", [order, s.op("Shape", order)], [s.name("_"), s.name("inverse")], largest=0)[1]
        return s.op("Reshape", s.op("Gather", s.op("Gather", s.op("Reshape", s.ids, [-1]), order), inverse), [-1, K])

    _, value, _ = _traced(there_and_back)
    assert _kinds(value) == [[Kind.TOKENS], [Kind.LANES]]
    assert [cell.data[1] for cell in value.cells.flat] == [0, 1]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda s: s.op("CumSum", s.mix, 0), "different tokens"),
        (lambda s: s.op("Softmax", s.mix, axis=0), "different tokens"),
        (lambda s: s.op("Slice", s.mix, [0], [512]), "by their position"),
        (lambda s: s.op("Slice", _tokens_of(s, 0), [0], [512]), "capacity"),
        (lambda s: s.op("Slice", _sort(s), [0], [3]), "frozen"),
        (lambda s: s.op("Gather", "x", s.op("Add", _tokens_of(s, 0), 1)), "own position"),
        (lambda s: s.op("Gather", "x", s.op("Div", _sort(s), K + 1)), "own position"),
        (lambda s: s.op("Add", s.op("Gather", "x", _tokens_of(s, 0)), s.op("Gather", "x", _tokens_of(s, 1))), "sizes"),
        (lambda s: s.op("Cast", s.mix, to=TensorProto.FLOAT8E4M3FN), "rounds to"),
    ],
)
def test_a_node_that_mixes_or_drops_tokens_is_not_looked_into(build, words):
    trace, _, name = _traced(build)
    assert name in trace.leaves
    assert words in trace.faults[trace.graph.producers[name]].cause.reason


def test_a_slice_to_a_billion_is_open():
    trace, _, name = _traced(lambda s: s.op("Slice", s.mix, [0], [10**9]))
    assert name not in trace.leaves


def test_a_reshape_keeps_track_of_tokens_and_slots():
    def repeated(s):
        rows = s.op("Mul", s.op("Unsqueeze", "x", [1]), s.op("Unsqueeze", s.mix, [2]))
        return s.op("Reshape", s.op("Transpose", rows, perm=[1, 0, 2]), np.array([-1, HIDDEN]))

    assert _kinds(_traced(repeated)[1]) == [[Kind.LANES, Kind.TOKENS], [Kind.FEATURES]]
