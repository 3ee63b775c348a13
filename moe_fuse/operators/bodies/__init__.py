"""Function bodies: the operators in standard ONNX, so that a fused model runs without our kernels.

A body is generated for one opset, one set of attributes and one set of input types. The node names it by `overload`.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import onnx
from onnx import helper

from moe_fuse.arrays import DType
from moe_fuse.graph.walk import graphs
from moe_fuse.operators.bodies import experts, routing
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN, VERSION, GroupedMatmul, MoECombine, MoEDispatch, MoERouter, Operator

__all__ = ["OLDEST_OPSET", "attach", "call", "define"]

OLDEST_OPSET = 13
_IR_WITH_OVERLOADS = 10
_IR_WITH_OVERRIDABLE_INITIALIZERS = 4

# Each reads the inputs by their names in `Operator.inputs`, given the types of those present, and returns the outputs.
_BODIES: dict[type[Operator], Callable[[Builder, Any, dict[str, DType]], list[str]]] = {
    MoERouter: routing.router,
    MoEDispatch: routing.dispatch,
    GroupedMatmul: experts.grouped_matmul,
    MoECombine: experts.combine,
}


def call(builder: Builder, op: Operator, **inputs: tuple[str, DType]) -> list[str]:
    """Adds a node for `op` to `builder`, with its function, and returns the names of all its outputs.

    The keys are names from `op.inputs`; absent optional inputs are left out.
    """
    types = {name: dtype for name, (_, dtype) in inputs.items()}
    function = define(DOMAIN, op, builder.opset, types, lambda body: _BODIES[type(op)](body, op, types))
    builder.functions[function.name, function.overload] = function
    operands = [inputs[name][0] if name in inputs else "" for name in function.input]
    outputs = [builder.name(name) for name in op.outputs]
    return builder.node(function.name, operands, outputs, domain=DOMAIN, overload=function.overload, **_attributes(op))


def define(
    domain: str, op: Operator, opset: int, types: dict[str, DType], generate: Callable[[Builder], list[str]]
) -> onnx.FunctionProto:
    """The function for `op` with the inputs in `types`. `generate` adds its nodes and returns its results."""
    body = Builder(opset, "")
    for result, output in zip(generate(body), op.outputs, strict=True):
        body.node("Identity", [result], [output])
    inputs = op.inputs[: max(map(op.inputs.index, types)) + 1]
    imports = [helper.make_opsetid("", opset)]
    function = helper.make_function(
        domain, type(op).__name__, inputs, op.outputs, body.nodes, imports, attributes=list(op.attributes())
    )
    # Named by content: equal blocks share a body, and one that an earlier release left in the model is never reused.
    function.overload = hashlib.sha256(function.SerializeToString()).hexdigest()[:12]
    return function


def attach(model: onnx.ModelProto, functions: Iterable[onnx.FunctionProto]) -> None:
    """Adds the functions that `model` lacks, and their domain. May raise the IR version, never the opset."""
    known = {(function.domain, function.name, function.overload) for function in model.functions}
    for function in sorted(functions, key=_reads_order):
        key = (function.domain, function.name, function.overload)
        if key not in known:
            known.add(key)
            model.functions.append(function)
    if all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=VERSION)
    if model.ir_version < _IR_WITH_OVERRIDABLE_INITIALIZERS:
        _keep_initializers_constant(model)
    model.ir_version = max(model.ir_version, _IR_WITH_OVERLOADS)


def _reads_order(function: onnx.FunctionProto) -> bool:
    """These go last. Before 1.27, onnxruntime inlines an operator's last overload for all its nodes.

    A block's second product has no `order`, so the model then fails to load instead of computing something else.
    """
    return any("order" in node.input for node in function.node)


def _keep_initializers_constant(model: onnx.ModelProto) -> None:
    """IR 3 lists every initializer as an input. In a later IR that would make it a default that callers may replace."""
    for graph in graphs(model):
        constants = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in constants]
        del graph.input[:]
        graph.input.extend(inputs)


def _attributes(op: Operator) -> dict[str, Any]:
    """A float field that holds a Python int must still become a FLOAT attribute, or the kernels would not read it."""
    floats = {field.name for field in dataclasses.fields(op) if field.type is float}
    return {name: float(value) if name in floats else value for name, value in op.attributes().items()}
