import numpy as np
import pytest
from onnx import helper

from moe_fuse.arrays import FLOAT16, FLOAT32
from moe_fuse.ascend import operators
from moe_fuse.ascend.lowering import for_atc
from moe_fuse.ascend.toolchain.preflight import find_problems
from moe_fuse.operators.builder import Builder
from tests.ascend.helpers import parse

LOOP = "Loop<body=b (int64 i, bool c, float[4,4] v) => (bool d, float[4,4] w) { d = Identity(c) w = Neg(v) }>"
BRANCH = "b () => (float[4,4] z) { [bad] z = com.microsoft.Inverse(x) }"


def model_of(nodes, opset=17):
    return parse(f"(float[4,4] x, int64[4,1] ids, bool c) => (y) {{ {nodes} }}", opset)


def only_problem(model, **options):
    (problem,) = find_problems(model, **options)
    return str(problem)


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ("[bad] y = GatherND<batch_dims=1>(x, ids)", "batch_dims"),
        ('[bad] y = ScatterND<reduction="mul">(x, ids, x)', "with reduction=mul"),
        ("[bad] y = ReduceMax<axes=[1]>(x)", "ReduceMax is not among the forms"),
        ("[bad] y = ReduceMean(x)", "no attribute axes"),
        ("[bad] y = ReduceSum(x)", "with 1 input"),
        ("[bad] y = ReduceSum(x, ids)", "axes that are empty or not constant"),
        ('[bad] y = Clip(x, "", x)', "an empty input"),
        ("[bad] y = Shape<start=1>(x)", "start=1"),
        ("[bad] y = Neg<added_later=1>(x)", "added_later=1"),
        (f'[bad] y = {LOOP}("", c, x)', "unrolled"),
        ("[bad] y = com.microsoft.MultiHeadAttention(x)", "attention must be in standard operators"),
        ("[bad] y = com.microsoft.Inverse(x)", "--allow-op Inverse"),
        (f"y = If<then_branch={BRANCH}, else_branch=e () => (float[4,4] n) {{ n = Neg(x) }}>(c)", "Inverse"),
        ("[bad] y = ArgMax<select_last_index=1>(x)", "select_last_index"),
        ("[bad] y = Unique<axis=0>(x)", "--allow-op Unique"),
        ("[bad] y = Cast<to=17>(x)", "has no float8e4m3fn"),
        ('[bad] y, "" = TopK(x, ids)', "empty output"),
    ],
)
def test_names_the_node_at_fault(nodes, complaint):
    problem = only_problem(for_atc(model_of(nodes)))
    assert problem.startswith("node 'bad'") and complaint in problem


def test_an_empty_domain_is_refused_only_beside_a_second_import():
    model = model_of("y = Neg(x)")
    assert find_problems(model) == []
    model.opset_import.add(domain=operators.DOMAIN, version=1)
    assert "E16005" in only_problem(model)
    assert find_problems(for_atc(model)) == []


def test_a_node_may_not_be_named_as_an_input():
    assert "same name" in only_problem(model_of("[x] y = Neg(x)"))


def test_other_opsets_are_refused():
    assert "its opset is 18" in only_problem(model_of("y = Neg(x)", 18))


def test_an_allowed_operator_passes_unless_a_later_opset_added_to_it():
    assert find_problems(model_of("y = Unique<axis=0>(x)"), allowed=["Unique"]) == []
    assert "antialias" in only_problem(model_of("y = Resize<antialias=1>(x)"), allowed=["Resize"])


def test_listed_shapes_rule_out_shapes_that_depend_on_data():
    model = model_of("y = NonZero(x)")
    assert find_problems(model) == []
    assert "a range in --input-shape" in only_problem(model, listed_shapes=True)


def test_an_om_has_no_sequence_output():
    model = parse("(float[4,4] x) => (seq(float[1,4]) y) { y = SplitToSequence(x) }", 17)
    assert "only tensors" in only_problem(model, allowed=["SplitToSequence"])


@pytest.mark.parametrize(
    ("experts", "dtype", "complaint"), [(513, FLOAT32, "it has 513 experts"), (4, FLOAT16, "no kernel takes the types")]
)
def test_the_kernels_limits(experts, dtype, complaint):
    model = parse("(float[R,4] x, int32[E] offsets) => (y) { }", 17, weights=np.zeros((experts, 4, 4), dtype))
    builder = Builder(18, "")
    operators.MoeFuseGroupedMatmul(FLOAT32).add_to(builder, ["x", "weights", "offsets"], ["y"])
    model.graph.node.extend(builder.nodes)
    model.opset_import.append(helper.make_opsetid(operators.DOMAIN, operators.VERSION))
    assert complaint in only_problem(for_atc(model))
