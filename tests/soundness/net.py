"""Writes a small model around one block. It uses nothing of the product."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

FLOAT, HALF, DOUBLE, BFLOAT = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16
INT64, BOOL = TensorProto.INT64, TensorProto.BOOL
OPSETS = [helper.make_opsetid(*entry) for entry in (("", 21), ("com.microsoft", 1), ("local", 1))]
END = 2**62


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: tuple
    must_fuse: bool = False


def kind_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Writer:
    """Every ONNX operator is a method, as in `net.Softmax(net.logits)`."""

    def __init__(self, dtype=np.float32, prefix=""):
        self.dtype, self.prefix = np.dtype(dtype), prefix
        self.nodes, self.initializers, self.numbers = [], [], itertools.count()

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.node, op)

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [f"{self.prefix}{op}_{next(self.numbers)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, [self.value(v) for v in inputs], names, names[0], **attributes))
        return names if outputs > 1 else names[0]

    def value(self, value):
        """A name as it is, and anything else as an initializer. Python's floats take the model's type."""
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(self.dtype)
        self.initializers.append(numpy_helper.from_array(array, f"{self.prefix}constant_{next(self.numbers)}"))
        return self.initializers[-1].name

    def through(self, value, *kinds):
        """Casts to each type in turn."""
        for kind in kinds:
            value = self.Cast(value, to=kind)
        return value

    def real(self, value):
        return self.Cast(value, to=kind_of(self.dtype))

    def size(self, value, axis=0):
        return self.Gather(self.Shape(value), axis)


class Net(Writer):
    """The gate copies a token's first features, so a feed can set the logits exactly."""

    def __init__(self, axes=("tokens",), experts=8, width=16, hidden=24, dtype=np.float32, seed=0):
        super().__init__(dtype)
        self.axes, self.experts, self.width, self.hidden = axes, experts, width, hidden
        self.functions, self.rng = [], np.random.default_rng(seed)
        self.inputs = [self.declare("x", [*axes, width])]
        self.x = self.Reshape("x", [-1, width])
        self.logits = self.MatMul(self.x, np.eye(width, experts, dtype=dtype))

    def declare(self, name, shape, dtype=None):
        return helper.make_tensor_value_info(name, kind_of(dtype or self.dtype), shape)

    def input(self, name, shape, dtype=None):
        self.inputs.append(self.declare(name, shape, dtype))
        return name

    def overridable(self, name, default):
        """An initializer that is also an input, so that a caller may feed another value."""
        default = np.asarray(default)
        default = default.astype(self.dtype) if default.dtype.kind == "f" else default
        self.initializers.append(numpy_helper.from_array(default, name))
        return self.input(name, default.shape, default.dtype)

    def _apart(self, build):
        start = len(self.nodes)
        result = build()
        nodes, self.nodes = self.nodes[start:], self.nodes[:start]
        return nodes, result

    def branch(self, build):
        """The nodes that `build` adds, as a branch of an If."""
        nodes, result = self._apart(lambda: self.Identity(build()))
        return helper.make_graph(nodes, result, [], [self.declare(result, None)])

    def call(self, build, given=(), **defaults):
        """The nodes that `build` adds, as a call of a local function. `given` are the call's own attributes."""
        nodes, result = self._apart(build)
        made = {name for node in nodes for name in node.output}
        reads = list(dict.fromkeys(name for node in nodes for name in node.input if name and name not in made))
        attributes = [helper.make_attribute(*default) for default in defaults.items()]
        name = f"Function_{len(self.functions)}"
        self.functions.append(helper.make_function("local", name, reads, [result], nodes, OPSETS, [], attributes))
        return self.node(name, *reads, domain="local", **dict(given))

    def refer(self, result, attribute, to, kind=AttributeProto.FLOAT):
        """Makes the last node, which gives `result`, take an attribute from the function around it."""
        self.nodes[-1].attribute.append(AttributeProto(name=attribute, ref_attr_name=to, type=kind))
        return result

    # Routing: `mix` and `ids` are [T,k].

    def top_k(self, keys, k=2, **attributes):
        return self.TopK(keys, [k], outputs=2, **attributes)

    def route(self, k=2):
        return self.top_k(self.Softmax(self.logits), k)

    def pick(self, scores, ids):
        return self.GatherElements(scores, ids, axis=1)

    def normalised(self, mix):
        return self.Div(mix, self.ReduceSum(mix, [-1]))

    def best_group(self, keys, groups=2):
        """A mask [T,E] of the experts in the group that holds each token's best key."""
        size = self.experts // groups
        _, best = self.top_k(self.ReduceMax(self.Reshape(keys, [-1, groups, size]), [-1], keepdims=0), 1)
        return self.Equal(best, np.arange(self.experts) // size)

    def count(self):
        return self.size(self.x)

    def one_hot(self, ids):
        return self.Cast(self.Equal(self.Unsqueeze(ids, [-1]), np.arange(self.experts)), to=INT64)

    def places(self, ids):
        """For each choice, how many earlier tokens chose the same expert."""
        return self.pick(self.CumSum(self.ReduceSum(self.one_hot(ids), [1], keepdims=0), 0, exclusive=1), ids)

    def table(self, mix, ids):
        return self.ScatterElements(self.Expand(0.0, self.Shape(self.logits)), ids, mix, axis=1)

    # Experts: SwiGLU, in four forms that each give the weighted sum [T,width].

    def random(self, *shape):
        return (self.rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5).astype(self.dtype)

    def stacks(self):
        """The gate, up and down matrices of all experts."""
        up, down = (self.experts, self.width, self.hidden), (self.experts, self.hidden, self.width)
        return [self.random(*shape) for shape in (up, up, down)]

    def swiglu(self, rows, gate, up, down, product=None):
        product = product or self.MatMul
        gated = product(rows, gate)
        return product(self.Mul(self.Mul(gated, self.Sigmoid(gated)), product(rows, up)), down)

    def gather(self, mix, ids, stacks=None, expert=None):
        matrices = [self.Gather(stack, ids) for stack in stacks or self.stacks()]
        results = (expert or self.swiglu)(self.Unsqueeze(self.x, [1, 2]), *matrices)
        return self.ReduceSum(self.Mul(results, self.Unsqueeze(mix, [2, 3])), [1, 2], keepdims=0)

    def dense(self, mix, ids=None, stacks=None, expert=None):
        """Without `ids`, `mix` is [T,E] already."""
        mix = self.table(mix, ids) if ids else mix
        results = (expert or self.swiglu)(self.x, *(stacks or self.stacks()))
        return self.ReduceSum(self.Mul(results, self.Unsqueeze(self.Transpose(mix), [2])), [0], keepdims=0)

    def loop(self, mix, ids, stacks=None, expert=None, limit=lambda choices: choices, start=None, reduction="add"):
        """`limit` may drop some of an expert's [n,2] choices."""
        total = start or self.Expand(0.0, self.Shape(self.x))
        for number, matrices in enumerate(zip(*(stacks or self.stacks()), strict=True)):
            choices = limit(self.Transpose(self.NonZero(self.Equal(ids, number))))
            tokens = self.Slice(choices, [0], [1], [1])
            results = (expert or self.swiglu)(self.GatherND(self.x, tokens), *matrices)
            weighted = self.Mul(results, self.Unsqueeze(self.GatherND(mix, choices), [1]))
            total = self.ScatterND(total, tokens, weighted, reduction=reduction)
        return total

    def sorted(self, mix, ids, stacks=None, expert=None, k=2, positions=lambda order: order):
        """`positions` may change the sorted rows' numbers before they are used."""
        flat = self.Reshape(ids, [-1])
        order = positions(self.TopK(flat, self.Shape(flat), largest=0, outputs=2)[1])
        rows = self.Gather(self.x, self.Div(order, k))
        ends = self.CumSum(self.ReduceSum(self.one_hot(flat), [0], keepdims=0), 0)
        start, parts = [0], []
        for number, matrices in enumerate(zip(*(stacks or self.stacks()), strict=True)):
            end = self.Gather(ends, [number])
            parts.append((expert or self.swiglu)(self.Slice(rows, start, end, [0]), *matrices))
            start = end
        weights = self.Unsqueeze(self.Gather(self.Reshape(mix, [-1]), order), [1])
        _, inverse = self.TopK(order, self.Shape(order), largest=0, outputs=2)
        results = self.Gather(self.Mul(self.Concat(*parts, axis=0), weights), inverse)
        return self.ReduceSum(self.Reshape(results, [-1, k, self.width]), [1], keepdims=0)

    # Feeds, and the finished case.

    def feed(self, *shape, logits=None, spread=1.0, **others):
        """Random tokens, all with the same `logits` if those are given."""
        x = self.rng.standard_normal((*shape, self.width)) * spread
        if logits is not None:
            x[..., : self.experts] = logits
        feed = {name: v if isinstance(v, np.ndarray) else np.asarray(v, self.dtype) for name, v in others.items()}
        return {"x": x.astype(self.dtype), **feed}

    def model(self, result):
        nodes = [*self.nodes, helper.make_node("Identity", [result], ["y"])]
        graph = helper.make_graph(nodes, "block", self.inputs, [self.declare("y", None)], self.initializers)
        return helper.make_model(graph, ir_version=10, opset_imports=OPSETS, functions=self.functions)

    def case(self, result, *feeds, must_fuse=False):
        return Case(self.model(result), feeds, must_fuse)
