"""Adapts a copy of a model to the installed onnxruntime, so that it can be run for a check."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
import onnxruntime as ort
from onnx import TensorProto, defs, helper

from moe_fuse.errors import MoeFuseError
from moe_fuse.files import tensors
from moe_fuse.files.widening import widen_bfloat16
from moe_fuse.graph import walk
from moe_fuse.operators import bodies
from moe_fuse.operators.definitions import DOMAIN

_BASE_IR, _BASE_OPSET = 7, 13
_FIRST_WITH_DATA_FOLDER = (1, 21)  # older releases of onnxruntime look in the working directory
_FIRST_WITH_OVERLOADS = (1, 27)


def runnable(proto: onnx.ModelProto, widen: bool = True) -> onnx.ModelProto:
    """A copy for onnxruntime's CPU provider, with IR version and opset lowered to what it knows and bfloat16 widened.

    External data is neither read nor moved. bfloat16 inputs and outputs become float32.
    """
    model = onnx.ModelProto()
    model.CopyFrom(proto)
    model.ir_version = min(model.ir_version, newest_ir_version())
    imports = [*model.opset_import, *(entry for function in model.functions for entry in function.opset_import)]
    too_new = [entry for entry in imports if entry.domain in walk.STANDARD_DOMAINS and entry.version > newest_opset()]
    if too_new:
        _check_same_meaning(model, max(entry.version for entry in too_new))
    for entry in too_new:
        entry.version = newest_opset()
    if widen:
        widen_bfloat16(model)
    separate_overloads(model)
    return model


def separate_overloads(model: onnx.ModelProto) -> None:
    """Gives each overload a name of its own where onnxruntime would take one body for them all. Edits `model`."""
    if _release() >= _FIRST_WITH_OVERLOADS:
        return
    if any(function.domain == DOMAIN and function.overload for function in model.functions):
        bodies.attach(model, [])
    for function in model.functions:
        if function.overload:
            function.name, function.overload = f"{function.name}.{function.overload}", ""
    for node in walk.nodes(model):
        if node.overload:
            node.op_type, node.overload = f"{node.op_type}.{node.overload}", ""


def _release() -> tuple[int, ...]:
    return tuple(map(int, ort.__version__.split(".")[:2]))


def locate_data(options: ort.SessionOptions, proto: onnx.ModelProto, folder: Path) -> None:
    """For a model that is opened from memory, whose data locations are relative to `folder`. May edit `proto`."""
    if _release() >= _FIRST_WITH_DATA_FOLDER:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.fsencode(folder))
        return
    for tensor, _ in walk.tensors(proto):
        if tensors.is_external(tensor):
            extent = tensors.extent_of(tensor)
            tensors.set_extent(tensor, extent._replace(location=os.path.relpath(folder.resolve() / extent.location)))


def use_exact_arithmetic(model: onnx.ModelProto) -> None:
    """`accuracy_level` lets onnxruntime round activations to 8 bits, which would drown the differences that matter."""
    nodes = (node for scope in walk.scopes(model) for node in scope.node if node.domain == "com.microsoft")
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0


@functools.cache
def newest_ir_version() -> int:
    return _newest(range(_BASE_IR, onnx.IR_VERSION + 1), lambda version: _loads(version, _BASE_OPSET))


@functools.cache
def newest_opset() -> int:
    """The newest opset that both onnx and onnxruntime know. onnxruntime has no call that tells."""
    return _newest(range(_BASE_OPSET, defs.onnx_opset_version() + 1), lambda opset: _loads(_BASE_IR, opset))


def _newest(versions: range, loads: Callable[[int], bool]) -> int:
    return next(filter(loads, reversed(versions)))


def _loads(ir_version: int, opset: int) -> bool:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception:  # onnxruntime's errors share no narrower base
        return False
    return True


def _check_same_meaning(model: onnx.ModelProto, opset: int) -> None:
    nodes = (node for scope in walk.scopes(model) for node in scope.node if node.domain in walk.STANDARD_DOMAINS)
    for node in nodes:
        if not _means_the_same(node.op_type, frozenset(attribute.name for attribute in node.attribute), opset):
            raise MoeFuseError(
                f"node {node.name!r} uses {node.op_type!r} as of opset {opset}, and onnxruntime {ort.__version__} "
                f"stops at {newest_opset()}; upgrade onnx and onnxruntime, or export for opset {newest_opset()}"
            )


@functools.cache
def _means_the_same(operator: str, attributes: frozenset[str], opset: int) -> bool:
    """Whether the newer definition only adds types, or attributes that the node leaves alone."""
    if not defs.has(operator, newest_opset()):
        return False
    old, new = (
        defs.get_schema(operator, min(version, defs.onnx_opset_version())) for version in (newest_opset(), opset)
    )
    return (
        attributes <= old.attributes.keys()
        and all(
            name in new.attributes and new.attributes[name].default_value == attribute.default_value
            for name, attribute in old.attributes.items()
        )
        and _names(new.inputs)[: len(old.inputs)] == _names(old.inputs)
    )


def _names(parameters: Iterable[defs.OpSchema.FormalParameter]) -> list[str]:
    return [parameter.name for parameter in parameters]
