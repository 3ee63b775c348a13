"""Runs a model whose gathered weights would not fit in memory, such as a static export for thousands of tokens.

onnxruntime still runs the model's own nodes on its stored bytes, but one at a time, and it gathers each matrix once.
Only the moves and the product that follow are worked out here, on a `Gathered`.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper

from moe_fuse.arrays import BFLOAT16, FLOAT32, Array
from moe_fuse.checking.excerpt import outer_reads
from moe_fuse.checking.gathered import Gathered, Labels, with_rank
from moe_fuse.checking.sessions import Feed, OnnxRuntime, RunError, adapted
from moe_fuse.files import ModelFile
from moe_fuse.graph import edit, facts, walk

_GATHERS = ("Gather", "GatherND", "GatherBlockQuantized")
_ELEMENTWISE = ("Add", "Cast", "DequantizeLinear", "Div", "Identity", "Mul", "Neg", "Sub")
_LARGE_BYTES = 16 << 20  # a smaller tensor is simply computed
_MOST_BYTES = 1 << 30

Value = Any  # an array, a list of arrays, or a Gathered


def bytes_copied(model: onnx.ModelProto, experts: int, top_k: int) -> int:
    """Roughly what one token costs in copies of weights: nothing, unless they are gathered or broadcast for it."""
    graph = _flattened(model).graph if model.functions else model.graph
    elements = {tensor.name: math.prod(tensor.dims) for inner in walk.graphs(graph) for tensor in inner.initializer}
    copied = 0
    for node in walk.nodes(graph):
        sizes = [elements.get(name) for name in node.input if name]
        stored = max([size for size in sizes if size] + [math.prod(a.t.dims) for a in node.attribute], default=0)
        if None not in sizes:
            elements |= dict.fromkeys(node.output, stored)
        elif node.op_type in _GATHERS and sizes[0] is not None:
            copied += stored * top_k // experts
        elif node.op_type == "Mul":
            copied += stored
    return copied * FLOAT32.itemsize


def _flattened(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner forgets a function's defaults, so the calls are given them first."""
    model = copy.deepcopy(model)
    defaults = {walk.function_key(function): function.attribute_proto for function in model.functions}
    for node in walk.nodes(model):
        given = {attribute.name for attribute in node.attribute}
        node.attribute.extend(a for a in defaults.get(walk.function_key(node), ()) if a.name not in given)
    return onnx.inliner.inline_local_functions(model)


class Stepwise:
    """A `Runner` for a model without fused nodes."""

    name = "onnxruntime CPU, node by node"

    def __init__(self, model: ModelFile) -> None:
        proto, self.notes = adapted(_flattened(model.proto))
        edit.prune(proto.graph)
        self._model, self._graph = dataclasses.replace(model, proto=proto), proto.graph
        self._stored = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in proto.graph.sparse_initializer}
        self._constants: dict[str, onnx.NodeProto] = {}
        self._steps = []
        for node in proto.graph.node:
            if all(map(self._is_constant, outer_reads(node))):
                self._constants |= dict.fromkeys(node.output, node)
            else:
                self._steps.append(node)

    def run(self, feeds: Feed, names: Sequence[str]) -> list[Array]:
        values: dict[str, Value] = {n: a.astype(FLOAT32) if a.dtype == BFLOAT16 else a for n, a in feeds.items()}
        last_use = {name: node for node in self._steps for name in outer_reads(node)}
        for node in self._steps:
            given = {name: values[name] for name in outer_reads(node) if name in values}
            values |= zip(node.output, self._step(node, given), strict=True)
            for name in given:
                if last_use[name] is node and name not in names:
                    del values[name]
        return [self._whole(self._value(name, values)) for name in names]

    def _is_constant(self, name: str) -> bool:
        return name in self._stored or name in self._constants or name in self._sparse

    def _value(self, name: str, values: dict[str, Value]) -> Value:
        if name in values:
            return values[name]
        return self._on_runtime(helper.make_node("Identity", [name], [f"{name}/value"]), [{}])[0][0]

    def _whole(self, value: Value) -> Value:
        if isinstance(value, Gathered) and value.nbytes > _MOST_BYTES:
            raise RunError("run", self._model.path, f"it would copy {value.nbytes / 1e9:.1f} GB of weights at once")
        return value.whole() if isinstance(value, Gathered) else value

    def _on_runtime(self, node: onnx.NodeProto, feeds: Sequence[dict[str, Value]]) -> list[list[Value]]:
        """The node's outputs for each feed. What is not fed is worked out from the stored tensors."""
        whole = self._model.proto
        step = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import)
        graph, pending, seen = step.graph, [node], {"", *feeds[0]}
        graph.name = "step"
        while pending:
            graph.node.append(pending.pop())
            seen.update(graph.node[-1].output)
            for name in dict.fromkeys(name for name in outer_reads(graph.node[-1]) if name not in seen):
                if name in self._constants:
                    pending.append(self._constants[name])
                    seen.update(pending[-1].output)
                elif name in self._stored:
                    graph.initializer.append(self._stored[name])
                else:
                    graph.sparse_initializer.append(self._sparse[name])
                seen.add(name)
        graph.input.extend(itertools.starmap(_declared, feeds[0].items()))
        outputs = [name for name in node.output if name]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        session = OnnxRuntime(dataclasses.replace(self._model, proto=step), kernels=False)
        results = (dict(zip(outputs, session.run(feed, outputs), strict=True)) for feed in feeds)
        return [[result.get(name) for name in node.output] for result in results]

    def _step(self, node: onnx.NodeProto, given: dict[str, Value]) -> list[Value]:
        result = None
        if node.op_type in _GATHERS and given.keys() == {node.input[1]}:
            result = self._gather(node, self._whole(given[node.input[1]]))
        elif node.op_type == "Mul" or any(isinstance(value, Gathered) for value in given.values()):
            operands = [self._value(name, given) if name else None for name in node.input]
            result = self._alike_for_each_matrix(node, operands) or _follow(node, operands)
        if result is None:
            return self._on_runtime(node, [{name: self._whole(value) for name, value in given.items()}])[0]
        return [v.whole() if isinstance(v, Gathered) and v.nbytes <= _LARGE_BYTES else v for v in result]

    def _gather(self, node: onnx.NodeProto, ids: Array) -> list[Value] | None:
        attributes = facts.attributes_of(node)
        axis, tuples = attributes.get("axis", attributes.get("gather_axis", 0)), node.op_type == "GatherND"
        if attributes.get("batch_dims") or not ids.size:
            return None
        distinct, choices = np.unique(ids.reshape(-1, ids.shape[-1] if tuples else 1), axis=0, return_inverse=True)
        [[table]] = self._on_runtime(node, [{node.input[1]: distinct if tuples else distinct[:, 0]}])
        axis, shape = axis % table.ndim, ids.shape[:-1] if tuples else ids.shape
        choice_axes = tuple(range(axis, axis + len(shape)))
        matrices = [np.expand_dims(matrix, choice_axes) for matrix in np.moveaxis(table, axis, 0)]
        return [Gathered(matrices, choices.reshape((1,) * axis + shape + (1,) * (table.ndim - axis - 1)))]

    def _alike_for_each_matrix(self, node: onnx.NodeProto, operands: list[Value]) -> list[Value] | None:
        """An elementwise step that does not tell tokens apart, such as a dequantisation."""
        first = next((value for value in operands if isinstance(value, Gathered)), None)
        if first is None or node.op_type not in _ELEMENTWISE or not all(node.input):
            return None
        rank = max(len(value.shape) for value in operands)
        ids = with_rank(first.ids, rank)
        for value in operands:
            if isinstance(value, Gathered):
                if value.factors or not np.array_equal(with_rank(value.ids, rank), ids):
                    return None
            elif any(1 not in sizes for sizes in zip(with_rank(value, rank).shape, ids.shape, strict=True)):
                return None
        feeds = [
            {n: v.table[at] if isinstance(v, Gathered) else v for n, v in zip(node.input, operands, strict=True)}
            for at in range(len(first.table))
        ]
        return [Gathered([result for [result] in self._on_runtime(node, feeds)], ids)]


def _declared(name: str, value: Value) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _follow(node: onnx.NodeProto, operands: list[Value]) -> list[Value] | None:
    """The node's results without copying a matrix, or None if that is not known to be possible."""
    attributes, lazy = facts.attributes_of(node), [isinstance(value, Gathered) for value in operands]
    if sum(lazy) > 1:
        return None
    if node.op_type == "Mul":
        return _multiplied(*(operands[::-1] if lazy[1] else operands))
    if node.op_type in ("MatMul", "Einsum"):
        ranks = [len(value.shape) for value in operands]
        equation = attributes["equation"].decode() if node.op_type == "Einsum" else _matmul_equation(*ranks)
        labels, result = _parsed(equation, ranks)
        others = [(value, names) for value, names, is_lazy in zip(operands, labels, lazy, strict=True) if not is_lazy]
        return [operands[lazy.index(True)].contracted(labels[lazy.index(True)], others, result)]
    return _rearranged(node, attributes, *operands) if lazy[0] else None


def _multiplied(first: Value, factor: Array) -> list[Value] | None:
    rank = max(len(first.shape), factor.ndim)
    if not isinstance(first, Gathered):
        if math.prod(np.broadcast_shapes(first.shape, factor.shape)) <= 4 * (first.size + factor.size):
            return None
        first = Gathered([first], np.zeros((1,) * first.ndim, int))
    first = first.with_rank(rank)
    return [dataclasses.replace(first, factors=(*first.factors, with_rank(factor, rank)))]


def _matmul_equation(left: int, right: int) -> str:
    rows, columns = "m" * (left > 1), "n" * (right > 1)
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


def _parsed(equation: str, ranks: list[int]) -> tuple[list[Labels], Labels]:
    """An ellipsis becomes negative numbers, counted from its end."""

    def labels(term: str, spare: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *range(-spare if dots else 0, 0), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spares = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return list(map(labels, terms, spares)), labels(right, max(spares))


def _rearranged(node: onnx.NodeProto, attributes: dict[str, Any], x: Gathered, *rest: Value) -> list[Value] | None:
    shape, every_axis = x.shape, range(len(x.shape))
    outline = np.broadcast_to(np.zeros((), bool), shape)
    numbers: list[int] = rest[0].ravel().tolist() if rest and rest[0] is not None else attributes.get("axes", [])
    axis = attributes.get("axis", 0)
    match node.op_type:
        case "Shape":
            return [np.array(shape[attributes.get("start") : attributes.get("end")], np.int64)]
        case "Transpose":
            return [x.moved(lambda array: array.transpose(attributes.get("perm")))]
        case "Cast" if attributes["to"] == onnx.TensorProto.FLOAT:
            return [dataclasses.replace(x.moved(lambda array: array.astype(FLOAT32)), ids=x.ids)]
        case "Identity":
            return [x]
        case "Unsqueeze":
            shape = np.expand_dims(outline, tuple(numbers)).shape
        case "Squeeze":
            shape = outline.squeeze(tuple(numbers) if numbers else None).shape
        case "Reshape":
            shape = outline.reshape([size or shape[at] for at, size in enumerate(numbers)]).shape
        case "Gather" if rest[0].ndim < 2:
            x, shape = x.taken(axis, rest[0].ravel()), _after_gather(shape, axis, rest[0])
        case "Slice":
            parts: list[list[int]] = [[] if part is None else part.tolist() for part in [*rest, None, None]]
            starts, ends, axes, steps = parts[:4]
            for at, *run in zip(axes or every_axis, starts, ends, steps or itertools.repeat(1), strict=False):
                x = x.taken(at, slice(*run))
            return [x]
        case "Split":
            stops = np.cumsum(numbers or [math.ceil(shape[axis] / len(node.output))] * len(node.output)).tolist()
            return [x.taken(axis, slice(*run)) for run in itertools.pairwise([0, *stops])]
        case "ReduceSum" | "ReduceMean" if numbers:
            summed = tuple(at % len(shape) for at in numbers)
            total = x.contracted(every_axis, [], [at for at in every_axis if at not in summed])
            total /= math.prod(shape[at] for at in summed) if node.op_type == "ReduceMean" else 1
            return [np.expand_dims(total, summed) if attributes.get("keepdims", 1) else total]
        case _:
            return None
    result = x.reshaped(shape)
    return [result] if result else None


def _after_gather(shape: tuple[int, ...], axis: int, index: Array) -> tuple[int, ...]:
    axis %= len(shape)
    return shape[:axis] + index.shape + shape[axis + 1 :]
