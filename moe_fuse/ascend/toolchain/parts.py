"""A tiny model for each kernel, and for each form of a standard operator, that a lowered model uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from moe_fuse.arrays import Array, DType
from moe_fuse.ascend import operators
from moe_fuse.ascend.lowering import IR_VERSION, experts
from moe_fuse.ascend.lowering.vocabulary import OPSET, VOCABULARY
from moe_fuse.ascend.toolchain import samples
from moe_fuse.graph import facts, walk

_OPERANDS_SHOWN = 2  # of a Concat, and as many results of a Split


@dataclass
class Part:
    title: str
    node: NodeProto  # the first of its form
    dtypes: list[DType]  # of the inputs
    count: int = 0

    def model(self) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """With the standard domain left empty and its outputs without types, and its inputs."""
        node, functions = NodeProto(), []
        node.CopyFrom(self.node)
        if node.domain:
            op = operators.kernel_of(node)
            inputs = samples.kernel_inputs(op, self.dtypes)
            shapes = [(given.values if isinstance(given, samples.Fixed) else given).shape for given in inputs]
            functions = [experts.function_of(op, self.dtypes, shapes)]
            node.overload = functions[0].overload
        else:
            inputs = samples.standard_inputs(node.op_type, _attributes(node), self.dtypes)
        names = [f"x{position}" for position in range(len(inputs))]
        outputs = _OPERANDS_SHOWN if node.op_type == "Split" else len(node.output)
        node.name, node.input[:], node.output[:] = "node", names, [f"y{position}" for position in range(outputs)]
        if node.op_type == "If":
            node = helper.make_node(
                "If", ["x0"], ["y0"], "node", then_branch=_branch("Neg"), else_branch=_branch("Abs")
            )
        graph = helper.make_graph([node], "part", [], [onnx.ValueInfoProto(name=name) for name in node.output])
        feeds = {}
        for name, given in zip(names, inputs, strict=True):
            if isinstance(given, samples.Fixed):
                graph.initializer.append(numpy_helper.from_array(given.values, name))
            else:
                feeds[name] = given
                kind = helper.np_dtype_to_tensor_dtype(given.dtype)
                graph.input.append(helper.make_tensor_value_info(name, kind, given.shape))
        imports = [
            helper.make_opsetid("", OPSET),
            *([helper.make_opsetid(node.domain, operators.VERSION)] * bool(functions)),
        ]
        return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=imports, functions=functions), feeds


def parts_of(model: onnx.ModelProto, types: facts.Types) -> tuple[list[Part], list[str]]:
    """Our kernels come first. The second list names the operators for which no tiny model can be made."""
    parts: dict[str, Part] = {}
    untested = set()
    for node in sorted(walk.nodes(model.graph), key=lambda node: not node.domain):
        found = [
            facts.dtype_of(types, name) for name in node.input[: _OPERANDS_SHOWN if node.op_type == "Concat" else None]
        ]
        dtypes = [dtype for dtype in found if dtype is not None]
        if len(dtypes) < len(found) or not (
            node.domain == operators.DOMAIN if node.domain else node.op_type in VOCABULARY
        ):
            untested.add(node.op_type)
            continue
        title = _title(node, dtypes)
        parts.setdefault(title, Part(title, node, dtypes)).count += 1
    return list(parts.values()), sorted(untested - {part.node.op_type for part in parts.values()})


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {} if node.op_type == "If" else facts.attributes_of(node)


def _title(node: NodeProto, dtypes: Sequence[DType]) -> str:
    settings = vars(operators.kernel_of(node)) if node.domain else _attributes(node)
    shown = [f"{name}={_shown(name, value)}" for name, value in settings.items()]
    return f"{node.op_type}({', '.join([*(dtype.name for dtype in dtypes), *shown])})"


def _shown(name: str, value: Any) -> object:
    if isinstance(value, TensorProto):
        return f"{helper.tensor_dtype_to_np_dtype(value.data_type)} {numpy_helper.to_array(value).reshape(-1)[0]}"
    if name == "to":
        return helper.tensor_dtype_to_np_dtype(value)
    return value.decode() if isinstance(value, bytes) else f"{value:g}" if isinstance(value, float) else value


def _branch(kind: str) -> onnx.GraphProto:
    result = helper.make_tensor_value_info(f"{kind}_result", TensorProto.FLOAT, None)
    return helper.make_graph([helper.make_node(kind, ["x1"], [result.name], kind)], kind, [], [result])
