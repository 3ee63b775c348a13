"""Function bodies: the operators in standard ONNX, so that a fused model runs without our kernels.

A body is generated for one opset, one set of attributes and one set of input types. While nodes are being built,
`overload` ties each to its body. `attach` turns that into numbered names, since most tools lose overloads.
"""

import copy
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import onnx
from onnx import helper

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.graph import walk
from moe_fuse.graph.edit import remove_where
from moe_fuse.graph.facts import fed_inputs
from moe_fuse.operators.bodies import attention, dense, experts, routing
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import (
    DOMAIN,
    VERSION,
    CachedAttention,
    DenseGather,
    DenseMatmul,
    GroupedMatmul,
    MoECombine,
    MoEDispatch,
    MoERouter,
    Operator,
    split_name,
)

__all__ = ["OLDEST_OPSET", "attach", "call", "define"]

OLDEST_OPSET = 11
_IR_WITH_FUNCTIONS = 8
_IR_WITH_OVERRIDABLE_INITIALIZERS = 4

# Each reads the inputs by their names in `Operator.inputs`, given the types of those present, and returns the outputs.
_BODIES: dict[type[Operator], Callable[[Builder, Any, dict[str, DType]], list[str]]] = {
    MoERouter: routing.router,
    MoEDispatch: routing.dispatch,
    GroupedMatmul: experts.grouped_matmul,
    MoECombine: experts.combine,
    DenseMatmul: dense.matmul,
    DenseGather: dense.gather,
    CachedAttention: attention.attention,
}


def call(builder: Builder, op: Operator, **inputs: tuple[str, DType]) -> list[str]:
    """Adds a node for `op` to `builder`, with its function, and returns the names of all its outputs.

    The keys are names from `op.inputs`; absent optional inputs are left out.
    """
    types = {name: dtype for name, (_, dtype) in inputs.items()}
    function = define(DOMAIN, op, builder.opset, types, lambda body: _body(body, op, types))
    builder.functions[function.name, function.overload] = function
    operands = [inputs[name][0] if name in inputs else "" for name in function.input]
    outputs = [builder.name(name) for name in op.outputs]
    return builder.node(function.name, operands, outputs, domain=DOMAIN, overload=function.overload, **_attributes(op))


def _body(body: Builder, op: Operator, types: dict[str, DType]) -> list[str]:
    """onnxslim deletes a function's unread inputs, which shifts the later ones. So those that are left out are read.

    Each is the optional `axes` of a Slice of a constant 1, by which the result is multiplied. Optimisers remove it.
    """
    first, *others = _BODIES[type(op)](body, op, types)
    if gaps := [name for name in op.inputs[: max(map(op.inputs.index, types))] if name not in types]:
        one = body.constant([1.0])
        for name in gaps:
            one = body.op("Slice", one, [0], [1], name)
        first = body.cast(body.op("Mul", body.cast(first, FLOAT32), one), types[op.inputs[0]])
    return [first, *others]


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
    function.overload = _digest(function)
    return function


def attach(model: onnx.ModelProto, functions: Iterable[onnx.FunctionProto]) -> None:
    """Adds the functions that `model` lacks, and their domain, and gives the nodes that call them their final names.

    The nodes must be in the model already. Overloads of version 1 are renamed too. May raise the IR version.
    """
    pending = [*(f for f in model.functions if f.domain == DOMAIN and f.overload), *functions]
    remove_where(model.functions, lambda function: function.domain == DOMAIN and bool(function.overload))
    settled = [function for function in model.functions if function.domain == DOMAIN]
    # Equal bodies share a name. A name is taken by a node, too, if a tool has dropped its body.
    by_content = {_digest(function): function.name for function in settled}
    calls = [node for node in walk.nodes(model) if node.domain == DOMAIN]
    taken = {*by_content.values(), *(node.op_type for node in calls if not node.overload)}
    names = {}
    for function in pending:
        digest = _digest(function)
        if digest not in by_content:
            numbered = (f"{function.name}_{number}" for number in itertools.count(2))
            by_content[digest] = next(name for name in itertools.chain([function.name], numbered) if name not in taken)
            taken.add(by_content[digest])
            model.functions.append(_renamed(function, by_content[digest]))
        names[walk.function_key(function)] = by_content[digest]
    for node in calls:
        if name := names.get(walk.function_key(node)):
            node.op_type = name
            node.ClearField("overload")

    imports = [*model.opset_import, *(entry for function in model.functions for entry in function.opset_import)]
    for entry in imports:
        if entry.domain == DOMAIN:
            entry.version = VERSION
    if all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=VERSION)
    if model.ir_version < _IR_WITH_OVERRIDABLE_INITIALIZERS:
        _keep_initializers_constant(model)
    model.ir_version = max(model.ir_version, _IR_WITH_FUNCTIONS)


def _renamed(function: onnx.FunctionProto, name: str) -> onnx.FunctionProto:
    renamed = copy.deepcopy(function)
    renamed.name = name
    renamed.ClearField("overload")
    return renamed


def _digest(function: onnx.FunctionProto) -> str:
    return hashlib.sha256(_renamed(function, split_name(function.name)[0]).SerializeToString()).hexdigest()[:12]


def _keep_initializers_constant(model: onnx.ModelProto) -> None:
    """IR 3 lists every initializer as an input. In a later IR that would make it a default that callers may replace."""
    for graph in walk.graphs(model):
        inputs = fed_inputs(graph)
        del graph.input[:]
        graph.input.extend(inputs)


def _attributes(op: Operator) -> dict[str, Any]:
    """A float field that holds a Python int must still become a FLOAT attribute, or the kernels would not read it."""
    floats = {field.name for field in dataclasses.fields(op) if field.type is float}
    return {name: float(value) if name in floats else value for name, value in op.attributes().items()}
