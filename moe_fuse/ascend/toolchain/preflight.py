"""Holds a model to the vocabulary, the rules of ATC's parser and our kernels' limits, before anything is written."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import NodeProto, TensorProto, defs

from moe_fuse.arrays import FLOAT16
from moe_fuse.ascend import limits, operators, vendor
from moe_fuse.ascend.lowering import ATC_DOMAIN, from_atc
from moe_fuse.ascend.lowering.vocabulary import OPSET, VOCABULARY, outside
from moe_fuse.choices import DEFAULT_SOC
from moe_fuse.errors import CheckError
from moe_fuse.graph import facts, walk

_NEWEST_TYPE = TensorProto.BFLOAT16  # later element types are 8-bit floats and narrower, which A2 lacks
_NOT_NUMBERS = (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)
SHAPED_BY_DATA = {"NonZero", "Unique", "Compress"}

_EXPORT_AGAIN = "export the checkpoint with `moe-fuse export`, or with PyTorch's exporter and no optimiser"
_ADVICE = {
    kind: advice
    for kinds, advice in (
        (
            "GroupQueryAttention MultiHeadAttention Attention PagedAttention SparseAttention RotaryEmbedding",
            f"attention must be in standard operators: {_EXPORT_AGAIN}",
        ),
        ("CachedAttention", "this file was made with --for cpu; convert the export that it was made from"),
        ("MoE QMoE", "this block was not fused: `moe-fuse inspect` says why"),
        ("Loop SequenceMap", "ATC reads no loop: export with the loop unrolled, or run it outside the model"),
        ("Scan", "ATC reads no loop, so linear-attention and state-space layers can run only on the CPU, or unrolled"),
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


def find_problems(
    model: onnx.ModelProto,
    *,
    listed_shapes: bool = False,
    allowed: Collection[str] = (),
    obstacles: Mapping[str, str] | None = None,
    soc: str = DEFAULT_SOC,
) -> list[Problem]:
    """`model` is as ATC will read it. `allowed` names the operators that the user vouches for.

    `obstacles` says, by node, why the lowering could not rewrite it.
    """
    types = facts.infer_types(from_atc(model))
    imports = {entry.domain: entry.version for entry in model.opset_import}
    nodes = list(walk.nodes(model.graph))
    names = Counter([value.name for value in model.graph.input] + [node.name for node in nodes if node.name])
    filled = {tensor.name for graph in walk.graphs(model.graph) for tensor in graph.initializer if all(tensor.dims)}

    problems = list(_model_problems(model))
    for node in nodes:
        faults = [*_wiring_faults(node, imports, names), *_type_faults(node, types, soc)]
        if node.domain == operators.DOMAIN:
            faults += _kernel_faults(node, types, soc)
        elif node.op_type in allowed:
            faults += _allowed_faults(node)
        else:
            faults += _operator_faults(node, filled, (obstacles or {}).get(node.name))
        if listed_shapes and node.op_type in SHAPED_BY_DATA:
            faults.append(("its output's shape depends on data", "replace --dynamic-dims by a range in --input-shape"))
        problems += (Problem(f"node {node.name!r} ({node.op_type})", *fault) for fault in faults)
    return problems


def _model_problems(model: onnx.ModelProto) -> Iterator[Problem]:
    graph = model.graph
    if (opset := facts.opset_of(model)) != OPSET:
        yield Problem("the model", f"its opset is {opset}", f"only the forms of opset {OPSET} are known to be read")
    if not graph.input:
        yield Problem("the model", "it has no input", "give it one")
    for value in (*graph.input, *graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            yield Problem(f"value {value.name!r}", "an .om takes and returns only tensors", "flatten it in the export")


def _wiring_faults(node: NodeProto, imports: dict[str, int], names: Counter[str]) -> Iterator[tuple[str, str]]:
    if not node.domain and len(imports) > 1:
        yield "ATC refuses an empty domain beside a second import (E16005)", f"name the domain {ATC_DOMAIN}"
    if node.domain and node.domain not in imports:
        yield f"the model does not import its domain {node.domain!r}", "add the import"
    if names[node.name] > 1:
        yield "another node or an input has the same name", "rename it"
    if not all(node.output):
        yield "ATC would wire its empty output to every empty input", "name the output"


def _type_faults(node: NodeProto, types: facts.Types, soc: str) -> Iterator[tuple[str, str]]:
    kinds = {types[name].tensor_type.elem_type for name in (*node.input, *node.output) if name in types}
    if kind := max((kind for kind in kinds if kind > _NEWEST_TYPE or kind in _NOT_NUMBERS), default=0):
        yield f"Atlas A2 has no {TensorProto.DataType.Name(kind).lower()}", "export in float32, float16 or bfloat16"
    if soc in limits.CHIPS_310P and TensorProto.BFLOAT16 in kinds:
        yield "the 310P has no bfloat16", "start from a float32 model, with --dtype fp16"


def _operator_faults(node: NodeProto, filled: set[str], obstacle: str | None) -> Iterator[tuple[str, str]]:
    is_standard = node.domain in walk.STANDARD_DOMAINS
    subject = node.op_type if is_standard else f"{node.domain}::{node.op_type}"
    if is_standard and node.op_type in VOCABULARY:
        if not (form := outside(node, filled)):
            return
        subject += f" with {form}"
    because = f", and the node cannot be rewritten, since {obstacle}" if obstacle else ""
    otherwise = f"export without it, or pass --allow-op {node.op_type} if you know that your CANN reads it"
    yield (
        f"{subject} is not among the forms that every CANN release reads{because}",
        _ADVICE.get(node.op_type, otherwise),
    )


def _allowed_faults(node: NodeProto) -> Iterator[tuple[str, str]]:
    """A plugin for OPSET would take no notice of what a later opset added."""
    if node.domain in walk.STANDARD_DOMAINS and defs.has(node.op_type, OPSET):
        schema = defs.get_schema(node.op_type, OPSET)
        newer = [f"the attribute {each.name}" for each in node.attribute if each.name not in schema.attributes]
        if newer := newer or [f"{len(node.input)} inputs"] * (len(node.input) > schema.max_input):
            yield f"it has {newer[0]}, which opset {OPSET} lacks", f"export at opset {OPSET}"


def _kernel_faults(node: NodeProto, types: facts.Types, soc: str) -> Iterator[tuple[str, str]]:
    op, shapes = operators.kernel_of(node), [facts.shape_of(types, name) for name in node.input]
    if reason := limits.exceeded(op, shapes):
        yield reason, "this block can run only on the CPU"
    found = [facts.dtype_of(types, name) for name in node.input]
    if isinstance(op, vendor.MoeFuseCannGroupedMatmul) and found[1] is not None:  # any other has a way round
        _, depth, _ = shapes[1] or (None, None, None)
        if reason := limits.unfit(op, found[1], [[depth], shapes[1]], soc):
            yield reason, "use an Atlas A2 or A3" if found[1] == FLOAT16 else "use --dtype fp16"
    known = [(position, dtype) for position, dtype in enumerate(found) if dtype is not None]
    if not any(all(signature[position] == dtype for position, dtype in known) for signature in op.signatures):
        yield f"no kernel takes the types {', '.join(map(str, found))}", "export in float32, float16 or bfloat16"
