"""Every form of a standard operator that ATC is given. Anything else is rewritten into these, or refused.

A release misreads some forms without an error, and releases differ, so the set lists what is known to arrive. Each
entry was read in the plugin that it names, in ops-math or ops-nn of every release in `RELEASES`.
"""

from collections.abc import Callable, Collection, Container, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from onnx import NodeProto

from moe_fuse.graph.facts import attributes_of

# At 18 every release drops the axes of ReduceMean. Before 14, most operators lack bfloat16.
OPSET = 17
RELEASES = ("8.5.0", "9.0.0", "9.0.1", "9.1.0")

_Test = Callable[[Any], object]
_MANY = range(1, 1 << 31)


class Form(NamedTuple):
    source: str  # the plugin: its repository in 8.5, and its file's name without `_onnx_plugin.cpp`
    becomes: str  # the operator in ATC's graph
    inputs: Container[int] = (1,)  # how many there may be; none may be empty
    attributes: Mapping[str, _Test] = MappingProxyType({})  # all that it may have, and the values that arrive
    required: Collection[str] = ()
    axes_input: int | None = None  # must be a constant that names an axis: an empty list has no agreed meaning


def _any(_: object) -> bool:
    return True


def _one_of(*values: object) -> _Test:
    return lambda value: value in values


_FLAG, _ZERO = _one_of(0, 1), _one_of(0)
_AXIS = {"axis": _any}
_ARG = {"axis": _any, "keepdims": _FLAG, "select_last_index": _ZERO}
_OVERWRITES = {"reduction": _one_of(b"none")}


def _plain(inputs: int, names: str = "", **renamed: str) -> dict[str, Form]:
    """Operators whose plugin only wires the inputs by position, and reads no attribute."""
    kinds = {name: name for name in names.split()} | renamed
    return {kind: Form("ops-math/similar_opp", becomes, (inputs,)) for kind, becomes in kinds.items()}


VOCABULARY: dict[str, Form] = {
    **_plain(1, "Abs Ceil Erf Exp Floor Identity Log Neg Reciprocal Relu Round Sigmoid Sign Softplus Softsign Sqrt"),
    **_plain(1, "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh", IsNaN="IsNan", Not="LogicalNot"),
    **_plain(2, "Add Equal Expand Greater Less Mul Pow Sub Tile", And="LogicalAnd", Div="RealDiv", Or="LogicalOr"),
    **_plain(2, GreaterOrEqual="GreaterEqual", LessOrEqual="LessEqual"),
    **_plain(3, "Range", Where="SelectV2"),
    "ArgMax": Form("ops-math/argmax", "ArgMaxV2", (1,), _ARG),
    "ArgMin": Form("ops-math/argmin", "ArgMin", (1,), _ARG),
    "Cast": Form("ops-math/cast", "Cast", (1,), {"to": _any}, ["to"]),
    "Clip": Form("ops-math/clip", "ClipByValue", (3,)),
    "Concat": Form("ops-math/concat", "ConcatD", _MANY, _AXIS, ["axis"]),
    "ConstantOfShape": Form("ops-nn/constantofshape", "Fill", (1,), {"value": lambda tensor: tensor.raw_data}),
    "CumSum": Form("ops-math/cumsum", "Cumsum", (2,), {"exclusive": _FLAG, "reverse": _FLAG}),
    "Flatten": Form("ops-math/flatten", "Flatten", (1,), _AXIS),
    "Gather": Form("ops-nn/gather", "GatherV2", (2,), _AXIS),
    "GatherElements": Form("ops-nn/gather_elements", "GatherElements", (2,), _AXIS),
    "GatherND": Form("ops-nn/gather_nd", "GatherNd", (2,), {"batch_dims": _ZERO}),
    "If": Form("ops-nn/if", "If", (1,), {"then_branch": _any, "else_branch": _any}),
    "LeakyRelu": Form("ops-nn/leaky_relu", "LeakyRelu", (1,), {"alpha": _any}),
    "LogSoftmax": Form("ops-nn/logsoftmax", "LogSoftmaxV2", (1,), _AXIS),
    "MatMul": Form("ops-nn/matmul", "BatchMatMulV2", (2,)),
    "Max": Form("ops-math/max", "Maximum", (2,)),
    "Min": Form("ops-math/min", "Minimum", (2,)),
    "Mod": Form("ops-math/mod", "Mod", (2,), {"fmod": _one_of(1)}, ["fmod"]),
    "NonZero": Form("ops-nn/non_zero", "NonZero"),
    "Pad": Form("ops-math/pad", "PadV3", (2, 3), {"mode": _one_of(b"constant", b"reflect", b"edge")}),
    "ReduceMean": Form("ops-math/reduce_mean", "ReduceMean", (1,), {"axes": len, "keepdims": _FLAG}, ["axes"]),
    "ReduceSum": Form("ops-math/reduce_sum", "ReduceSum", (2,), {"keepdims": _FLAG}, axes_input=1),
    "Reshape": Form("ops-math/reshape", "Reshape", (2,), {"allowzero": _FLAG}),
    "ScatterElements": Form("ops-nn/scatter_elements", "ScatterElements", (3,), _AXIS | _OVERWRITES),
    "ScatterND": Form("ops-math/similar_opp", "TensorScatterUpdate", (3,), _OVERWRITES),
    "Shape": Form("ops-nn/shape", "Shape"),
    "Size": Form("ops-nn/size", "Size"),
    "Slice": Form("ops-math/slice", "StridedSliceV2", (3, 4, 5)),
    "Softmax": Form("ops-nn/softmax", "SoftmaxV2", (1,), _AXIS),
    "Split": Form("ops-math/split", "SplitV", (2,), _AXIS),
    "Squeeze": Form("ops-math/squeeze", "SqueezeV3", (1, 2)),
    "TopK": Form("ops-nn/topk", "TopK", (2,), {"axis": _any, "largest": _FLAG, "sorted": _FLAG}),
    "Transpose": Form("ops-math/transpose", "Transpose", (1,), {"perm": len}, ["perm"]),
    "Trilu": Form("ops-math/trilu", "Trilu", (1, 2), {"upper": _FLAG}),
    "Unsqueeze": Form("ops-math/unsequeeze", "UnsqueezeV3", (2,)),
}


def outside(node: NodeProto, filled_constants: Container[str]) -> str | None:
    """What keeps a node of an operator in the set from its form, as the end of "X with ...", or None."""
    form, given = VOCABULARY[node.op_type], attributes_of(node)
    for name, value in given.items():
        if name not in form.attributes or not form.attributes[name](value):
            shown = value.decode(errors="replace") if isinstance(value, bytes) else value
            return f"{name}={shown}" if isinstance(shown, int | str | list) else f"this {name}"
    if missing := [name for name in form.required if name not in given]:
        return f"no attribute {missing[0]}"
    if len(node.input) not in form.inputs:
        return f"{len(node.input)} input{'s' * (len(node.input) != 1)}"
    if not all(node.input):
        return "an empty input"
    if form.axes_input is not None and node.input[form.axes_input] not in filled_constants:
        return "axes that are empty or not constant"
    return None
