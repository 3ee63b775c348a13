"""Terms and traces for the unit tests."""

import numpy as np
from onnx import numpy_helper

from moe_fuse.arrays import FLOAT32
from moe_fuse.passes import find
from moe_fuse.passes.graph import Graph
from moe_fuse.passes.tracing import algebra, rows
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.statics import Statics
from moe_fuse.passes.tracing.terms import Choice, chosen_id, const, term
from moe_fuse.passes.tracing.trace import Trace
from moe_fuse.passes.weights import lazy


def leaf(name, width=1, dtype=FLOAT32):
    return term("input", (), (name, (), 0), np.dtype(dtype), width)


def number(value, dtype=FLOAT32):
    return const(value, np.dtype(dtype))


def top_k(keys, count=2, **settings):
    choice = Choice(keys, count, None, **settings)
    return tuple(chosen_id(choice, rank) for rank in range(count))


def product(row, seed, index=None, outputs=4, dtype=FLOAT32):
    shape = (index.domain if index else 1, outputs, row.width)
    bank = lazy(np.random.default_rng(seed).standard_normal(shape).astype(dtype))
    return rows.product(row, algebra.weights(bank, index))


def statics_of(model):
    return Statics(Graph(model), numpy_helper.to_array)


def trace_of(model):
    """From the model's one choice, with the gate as a leaf."""
    statics = statics_of(model)
    [seed] = find.find_seeds(statics)
    context = Context(seed.readings[0].tokens, seed.readings[0].slots, statics.graph.opset)
    gate = find.gate_of(statics.graph, seed)
    trace = Trace(statics, context, seed.node.index, lambda node: node is gate, ())
    trace.follow_choice(seed.node)
    return trace
