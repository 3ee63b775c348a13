import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

from moe_fuse.checking.excerpt import Excerpt
from moe_fuse.checking.subject import Place, Step, Veto
from tests.soundness.net import BOOL, INT64, Net

X = np.array([[-2.0, 4.0]], np.float32)


def run(model, start, *ends):
    """The values at `ends` when the one at `start` is X."""
    excerpt = Excerpt(model, {"start": (start, X.dtype)}, dict(enumerate(ends)))
    session = ort.InferenceSession(excerpt.model.SerializeToString())
    return [result.tolist() for result in session.run(list(excerpt.outputs.values()), {excerpt.inputs["start"]: X})]


def leaky(net, x):
    return net.refer(net.LeakyRelu(x), "alpha", "slope")


@pytest.mark.parametrize(("given", "expected"), [({}, -1), ({"slope": 0.25}, -0.5)])
def test_onnxruntime_binds_the_attributes_of_a_call_that_is_cut_inside(given, expected):
    net, inner = Net(width=2, experts=2), []

    def body():
        inner.append(net.Exp(net.x))
        inner.append(leaky(net, inner[0]))
        return net.Sin(inner[1])

    model = net.model(net.call(body, given, slope=0.5))
    assert run(model, Place((Step(2),), inner[0]), Place((Step(2),), inner[1])) == [[[expected, 4]]]


def test_a_cut_at_the_result_of_a_call_also_holds_inside_it():
    net, inner = Net(width=2, experts=2), []

    def body():
        inner.append(net.Exp(net.x))
        inner.append(net.Neg(inner[0]))
        return inner[0]

    result = net.call(body)
    assert run(net.model(result), Place((), result), Place((Step(2),), inner[1])) == [[[2, -4]]]


def test_values_pass_into_and_out_of_nested_calls_and_each_call_is_cut_alone():
    net, inner = Net(width=2, experts=2), []

    def innermost():
        inner.append(net.Exp(net.x))
        return net.Add(inner[0], 1.0)

    first = net.call(lambda: net.Mul(net.call(innermost), 3.0))
    again = net.node(net.functions[-1].name, first, *net.nodes[-1].input[1:], domain="local")
    [once], [twice] = run(net.model(again), Place((Step(2), Step(0)), inner[0]), Place((), first), Place((), again))
    assert once == [-3, 15]
    assert twice == pytest.approx(3 * (np.exp(once) + 1))


def test_a_branch_runs_without_its_condition():
    net = Net(width=2, experts=2)
    wanted = net.branch(lambda: net.Mul(net.x, 2.0))
    result = net.If(net.input("flag", [], bool), then_branch=net.branch(lambda: net.x), else_branch=wanted)
    path = (Step(2, "else_branch"),)
    assert run(net.model(result), Place(path, net.x), Place(path, wanted.output[0].name)) == [[[-4, 8]]]


def test_the_body_of_a_loop_runs_once():
    net = Net(width=2, experts=2)
    body = net.branch(lambda: net.Neg("carried"))
    body.input.extend(helper.make_tensor_value_info(*value, []) for value in (("turn", INT64), ("going", BOOL)))
    body.input.append(net.declare("carried", None))
    body.output.insert(0, body.input[1])
    model, path = net.model(net.Loop(4, "", net.x, body=body)), (Step(2, "body"),)
    assert run(model, Place(path, "carried"), Place(path, body.output[1].name)) == [[[2, -4]]]


def test_an_input_behind_no_cut_is_named():
    net = Net(width=2, experts=2)
    result = net.Add(net.x, net.input("other", [2]))
    with pytest.raises(Veto, match="'other'"):
        run(net.model(result), Place((), net.x), Place((), result))
