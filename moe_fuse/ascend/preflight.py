"""Applies the rules of ATC's ONNX parser, and the limits of our kernels, before anything is built or written."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx
from onnx import NodeProto, TensorProto

from moe_fuse.ascend import graphs, limits, operators
from moe_fuse.ascend.draft import ATC_DOMAIN
from moe_fuse.ascend.opset import ATC_OPERATORS, NEWEST_OPSET
from moe_fuse.ascend.plugins import trap_for
from moe_fuse.errors import CheckError, MoeFuseError
from moe_fuse.passes.functions import all_nodes

_OLDEST_OPSET = 11
_NEWEST_TYPE = TensorProto.BFLOAT16  # later element types are 8-bit floats and narrower, which A2 lacks
_SHAPED_BY_DATA = {"NonZero", "Unique", "Compress"}

_EXPORT_AGAIN = "export the checkpoint with `moe-fuse export`, or with PyTorch's exporter and no optimiser"
_INFER_SHAPES = "run ONNX's shape inference on the model, so that moe-fuse can rewrite the node"
_ADVICE = {
    kind: advice
    for kinds, advice in (
        (
            "GroupQueryAttention MultiHeadAttention Attention PagedAttention SparseAttention RotaryEmbedding",
            f"attention must be in standard operators: {_EXPORT_AGAIN}",
        ),
        ("MoE QMoE", "this block was not fused: `moe-fuse inspect` says why"),
        ("Loop Scan SequenceMap", "ATC reads no loop: export with the loop unrolled, or run it outside the model"),
        (
            "QuantizeLinear DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearMatMul MatMulNBits "
            "GatherBlockQuantized DynamicQuantizeMatMul MatMulIntegerToFloat",
            "start from the model as it was before quantisation",
        ),
    )
    for kind in kinds.split()
}


class Problem(NamedTuple):
    culprit: str  # the node or the tensor at fault, as a phrase
    reason: str
    advice: str

    def __str__(self) -> str:
        return f"{self.culprit}: {self.reason}; {self.advice}"


class PreflightError(CheckError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
        super().__init__(f"the preflight refused {problems[0]._replace(culprit=problems[0].culprit + more)}")
        self.problems = problems


def check_chip(soc: str) -> None:
    if soc in limits.CHIPS:
        return
    if soc == "Ascend910B":
        fault = "Ascend910B without a digit is the first-generation chip, for which moe-fuse has no kernels"
    else:
        fault = f"moe-fuse has no kernels for {soc!r}"
    raise MoeFuseError(
        f"{fault}; use Ascend plus the name that `npu-smi info` prints, one of {', '.join(limits.CHIPS)}"
    )


def find_problems(
    model: onnx.ModelProto, *, listed_shapes: bool = False, allowed: Collection[str] = ()
) -> list[Problem]:
    """`model` is as ATC will read it. `allowed` names the operators for which the user's CANN has a plugin."""
    standard = graphs.with_domain_renamed(model, ATC_DOMAIN, "")
    types = graphs.infer_types(standard)
    imports = {entry.domain: entry.version for entry in model.opset_import}
    nodes = list(all_nodes(model.graph))
    names = Counter([value.name for value in model.graph.input] + [node.name for node in nodes if node.name])

    problems = list(_model_problems(model, graphs.opset_of(standard)))
    for node in nodes:
        faults = [*_wiring_faults(node, imports, names), *_type_faults(node, types)]
        if node.domain == operators.DOMAIN:
            faults += _kernel_faults(node, types)
        elif node.op_type not in allowed:
            faults += _operator_faults(node, graphs.opset_of(standard))
        if listed_shapes and node.op_type in _SHAPED_BY_DATA:
            faults.append(("its output's shape depends on data", "replace --dynamic-dims by a range in --input-shape"))
        problems += (Problem(f"node {node.name!r} ({node.op_type})", *fault) for fault in faults)
    return problems


def _model_problems(model: onnx.ModelProto, opset: int) -> Iterator[Problem]:
    graph = model.graph
    if not _OLDEST_OPSET <= opset <= NEWEST_OPSET:
        yield Problem("the model", f"ATC does not parse opset {opset}", f"export at opset {NEWEST_OPSET}")
    if not graph.input:
        yield Problem("the model", "it has no input", "give it one")
    for value in (*graph.input, *graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            yield Problem(f"value {value.name!r}", "an .om takes and returns only tensors", "flatten it in the export")
    for sparse in graph.sparse_initializer:
        yield Problem(f"tensor {sparse.values.name!r}", "ATC reads no sparse tensor", "store it dense")


def _wiring_faults(node: NodeProto, imports: dict[str, int], names: Counter[str]) -> Iterator[tuple[str, str]]:
    if not node.domain and len(imports) > 1 and node.op_type != "Constant":
        yield "ATC refuses an empty domain beside a second import (E16005)", f"name the domain {ATC_DOMAIN}"
    if node.domain and node.domain not in imports:
        yield f"the model does not import its domain {node.domain!r}", "add the import"
    if names[node.name] > 1:
        yield "another node or an input has the same name", "rename it"
    if not all(node.output):
        yield "ATC would wire its empty output to every empty input", "name the output"


def _type_faults(node: NodeProto, types: graphs.Types) -> Iterator[tuple[str, str]]:
    kinds = {types[name].tensor_type.elem_type for name in (*node.input, *node.output) if name in types}
    if (kind := max(kinds, default=0)) > _NEWEST_TYPE:
        yield f"Atlas A2 has no {TensorProto.DataType.Name(kind).lower()}", "export in float32, float16 or bfloat16"


def _operator_faults(node: NodeProto, opset: int) -> Iterator[tuple[str, str]]:
    is_standard = node.domain in ("", ATC_DOMAIN)
    if not is_standard or (node.op_type != "Constant" and opset not in ATC_OPERATORS.get(node.op_type, ())):
        missing = f"{node.op_type} at opset {opset}" if is_standard else f"{node.domain}::{node.op_type}"
        otherwise = f"export without it, or pass --allow-op {node.op_type} if your CANN has a plugin for it"
        yield f"ATC has no {missing}", _ADVICE.get(node.op_type, otherwise)
    elif trap := trap_for(node):
        yield trap.reason, _INFER_SHAPES if callable(trap.way_out) else trap.way_out


def _kernel_faults(node: NodeProto, types: graphs.Types) -> Iterator[tuple[str, str]]:
    op = operators.kernel_of(node)
    if reason := limits.exceeded(op, [graphs.shape_of(types, name) for name in node.input]):
        yield reason, "this block can run only on the CPU"
    found = [graphs.dtype_of(types, name) for name in node.input]
    known = [(position, dtype) for position, dtype in enumerate(found) if dtype is not None]
    if not any(all(signature[position] == dtype for position, dtype in known) for signature in op.signatures):
        yield f"no kernel takes the types {', '.join(map(str, found))}", "export in float32, float16 or bfloat16"
