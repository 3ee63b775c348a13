"""The function bodies of the operators outside the experts, on the kernels' cases."""

import numpy as np
import onnxruntime as ort
import pytest

from moe_fuse import runtime
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from tests.kernels import model_cases
from tests.kernels.chain_cases import Chain
from tests.kernels.sessions import model_of, run_case


def open_body(case):
    model, builder = model_of(case), Builder(18, "")
    bodies.call(builder, case.kind(**case.attributes), **{name: (name, a.dtype) for name, a in case.inputs.items()})
    node = next(node for node in model.graph.node if node.domain)
    node.input[:], node.overload = builder.nodes[-1].input, builder.nodes[-1].overload
    bodies.attach(model, builder.functions.values())
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return runtime.session(model.SerializeToString(), kernels=False, threads=1, options=options)


def test_bodies_agree_with_the_reference():
    for case in model_cases.random_cases(np.random.default_rng(3), repeats=2):
        if case.kind is not Chain:  # it is never in a model.onnx, and has no body
            case.verify(run_case(case, open_body(case)))


@pytest.mark.parametrize("kernels", [True, False])
def test_an_id_in_the_padding_of_a_table_is_an_error(kernels):
    case = model_cases.dense_gather_case(np.random.default_rng(0), ("int8", "fp32", False))
    case.inputs["ids"].flat[0] = case.attributes["rows"]
    with pytest.raises(Exception, match=r"outside the table|out of data bounds"):
        run_case(case, None if kernels else open_body(case))
