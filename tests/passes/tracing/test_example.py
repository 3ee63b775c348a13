"""The worked example of docs/architecture.md."""

from moe_fuse.passes.description import Fused, operands_of
from moe_fuse.passes.read import read_blocks
from moe_fuse.passes.reading.sums import read_mixture
from tests.passes.sketch import HIDDEN, Sketch
from tests.passes.symbols import statics_of, trace_of


def _example(step="Identity"):
    s = Sketch()
    s.node("MatMul", ["x", s.weights(HIDDEN, 2)], ["logits"])
    s.node("TopK", ["logits", [1]], ["best", "ids"])
    s.node("ScatterElements", [s.op("Expand", 0.0, s.op("Shape", "logits")), "ids", "best"], ["table"], axis=1)
    s.node("Relu", [s.op("MatMul", "x", s.weights(2, HIDDEN, HIDDEN))], ["h"])
    weighted = s.op("Mul", "h", s.op("Unsqueeze", s.op("Transpose", s.op(step, "table")), [2]))
    return s.model(*s.node("ReduceSum", [weighted, [0]], ["y"], keepdims=0))


def _read(model):
    [found] = read_blocks(statics_of(model), False, lambda *_: None)
    return found


def test_from_nodes_to_terms():
    trace = trace_of(_example())
    assert repr(trace["best"].first) == "pick(input(logits), id(0))"
    assert [(cell.op, cell.data[0], cell.args[1]) for cell in trace["table"].cells.flat] == [
        ("case", expert, trace["best"].first) for expert in (0, 1)
    ]
    assert repr(trace["h"].as_lanes(0).first) == "Relu(product(input(x), weights((1, 16, 16))))"
    mixture = read_mixture(trace["y"])
    assert repr(mixture.rows) == "(Relu(product(input(x), weights(id(0), (2, 16, 16)))),)"
    assert mixture.mix == (trace["best"].first,)


def test_from_terms_to_description():
    nodes = [node for node in operands_of(_read(_example()).parts[0].value) if isinstance(node, Fused)]
    assert [type(node.op).__name__ for node in nodes] == ["MoERouter", "GroupedMatmul", "MoECombine"]
    assert nodes[1].op.activation == "relu"


def test_a_node_without_a_rule_declines_it():
    refusal = _read(_example("Hardmax"))
    assert (refusal.node.op, refusal.reason) == ("Hardmax", "Hardmax is not understood")
