"""Inserts or changes one node anywhere in a flat model: on floats, ids, masks, sizes, weights or attributes."""

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from tests.soundness.net import BFLOAT, DOUBLE, END, FLOAT, HALF, INT64, OPSETS, Writer, kind_of

_LIMITS = [1, 2, 3, 5, 8, 16, 40, 64, 256, 512, 1000, 2048]
_ALIKE = [
    ["Add", "Sub", "Mul", "Max", "Min"],
    ["Relu", "Sigmoid", "Tanh", "Gelu", "Softmax", "LogSoftmax", "Hardmax", "HardSigmoid", "Softplus", "Exp", "Abs"],
    ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"],
    ["Equal", "GreaterOrEqual", "LessOrEqual", "Less"],
    ["ArgMax", "ArgMin"],
    ["Gather", "GatherElements"],
    ["Div", "Mul"],
]
_SCATTERS = {"reduction": ["none", "add", "max", "mul"]}
_CONTRIB = {
    "k": [1, 2, 4],
    "normalize_routing_weights": [0, 1],
    "activation_type": ["relu", "identity", "silu"],
    "activation_alpha": [0.5],
    "activation_beta": [-1.0],
    "swiglu_limit": [0.5, 100.0],
    "use_sparse_mixer": [1],
}
_ATTRIBUTES = {
    "ArgMax": {"select_last_index": [1]},
    "CumSum": {"exclusive": [1], "reverse": [1]},
    "DequantizeLinear": {"axis": [0, 1]},
    "Einsum": {"equation": ["tkh,tkwh->tkw", "tkh,tj->th", "skh,tk->th", "tjh,tkhw->tkw"]},
    "Gelu": {"approximate": ["tanh"]},
    "Gemm": {"alpha": [0.5], "beta": [0.0, 2.0], "transB": [0]},
    "LayerNormalization": {"axis": [0, -2], "epsilon": [0.1]},
    "LeakyRelu": {"alpha": [0.3]},
    "MoE": _CONTRIB,
    "QMoE": _CONTRIB,
    "ScatterElements": _SCATTERS,
    "ScatterND": _SCATTERS,
    "Softmax": {"axis": [0, -2]},
    "TopK": {"largest": [0, 1], "sorted": [0]},
}


class Mutator(Writer):
    """Edits `model`. `values` holds each of its tensors on one feed, for their types and shapes."""

    def __init__(self, model, values, rng, prefix):
        super().__init__(prefix=prefix)
        self.graph, self.values, self.rng = model.graph, values, rng
        self.overrides = {}  # what a caller may feed for the initializers that became inputs
        self.known = [node for node in self.graph.node if all(name in values for name in node.output)]

    def one(self, options):
        return options[self.rng.integers(len(options))]

    def mutate(self):
        """Returns what was done, or None if the draw does not apply."""
        changes = [self.swap_operator, self.set_attribute, self.rewire, self.edit_constant, self.open_up]
        return self.one([self.insert] * 9 + changes)()

    # Changes

    def swap_operator(self):
        node = self.one(self.known)
        if len(node.input) == 2 and self.rng.random() < 0.2:
            node.input.reverse()
            return f"the operands of {node.name} change places"
        if families := [family for family in _ALIKE if node.op_type in family]:
            node.op_type = self.one([op for op in self.one(families) if op != node.op_type])
            return f"{node.name} becomes {node.op_type}"
        return None

    def set_attribute(self):
        if not (nodes := [node for node in self.known if node.op_type in _ATTRIBUTES]):
            return None
        node = self.one(nodes)
        name, options = self.one(list(_ATTRIBUTES[node.op_type].items()))
        kept, value = [attribute for attribute in node.attribute if attribute.name != name], self.one(options)
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])
        return f"{node.name} gets {name}={value}"

    def rewire(self):
        node, slot = self.some_operand()
        old, new = node.input[slot], self.twin(node.input[slot], node)
        node.input[slot] = new or old
        return new and f"{node.name} reads {new} for {old}"

    def edit_constant(self):
        tensor = self.one(self.graph.initializer)
        array = numpy_helper.to_array(tensor).copy()
        at = self.rng.integers(array.size)
        if array.dtype.kind == "f":
            array.flat[at] = self.one([0, -array.flat[at], array.flat[at] * 1.5 + 0.5, 1000, -20])
        elif array.dtype.kind == "i":
            array.flat[at] = self.one(_LIMITS) if array.flat[at] == END else array.flat[at] + self.one([-2, -1, 1, 2])
        else:
            array.flat[at] ^= 1
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return f"element {at} of {tensor.name} becomes {array.flat[at]}"

    def open_up(self):
        if self.rng.random() < 0.5:
            name = self.one([name for node in self.known for name in node.output if name != "y"])
            self.graph.output.append(helper.make_tensor_value_info(name, kind_of(self.values[name].dtype), None))
            return f"{name} becomes an output"
        tensor = self.one(self.graph.initializer)
        array = numpy_helper.to_array(tensor)
        self.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, array.shape))
        other = array * -0.5 + 0.25 if array.dtype.kind == "f" else np.flip(array) ^ (array.size == 1)
        self.overrides[tensor.name] = np.array(other, array.dtype)
        return f"{tensor.name} becomes an input with a default"

    def some_operand(self, kinds="fiub"):
        """Mostly a computed value, since small constants outnumber those."""
        stored = {tensor.name for tensor in self.graph.initializer} if self.rng.random() < 0.8 else ()
        slots = [(node, slot) for node in self.known for slot, name in enumerate(node.input) if name in self.values]
        slots = [(node, slot) for node, slot in slots if node.input[slot] not in stored]
        return self.one([(n, slot) for n, slot in slots if self.values[n.input[slot]].dtype.kind in kinds] or slots)

    def twin(self, name, reader):
        """Another value of the same type and shape that is there before `reader`."""
        earlier = [tensor.name for tensor in self.graph.initializer]
        for node in self.graph.node:
            if node.output == reader.output:
                break
            earlier += node.output
        outline = self.values[name].shape, self.values[name].dtype
        twins = [n for n in earlier if n in self.values and (self.values[n].shape, self.values[n].dtype) == outline]
        twins = [twin for twin in twins if twin != name]
        return self.one(twins) if twins else None

    # Insertions

    def insert(self):
        reader, slot = self.some_operand(self.one(["f", "f", "f", "i", "i", "ib", "b", "fiub"]))
        name = reader.input[slot]
        self.sample, self.reader = self.values[name], reader
        self.dtype, self.axis = self.sample.dtype, int(self.rng.integers(max(self.sample.ndim, 1)))
        self.axis = self.one([0, self.axis])
        result = self.conditional(name) if self.rng.random() < 0.3 else self.changed(name)
        everywhere = self.rng.random() < 0.6
        readers = [node for node in self.graph.node if name in node.input] if everywhere else [reader]
        position = list(self.graph.node).index(reader)
        for node in self.graph.node[position:]:
            if node in readers:
                node.input[:] = [result if given == name else given for given in node.input]
        for node in reversed(self.nodes):
            self.graph.node.insert(position, node)
        self.graph.initializer.extend(self.initializers)
        steps = ", ".join(node.op_type for node in self.nodes)
        return f"{name} passes {steps} before {reader.name}{' and its later readers' * everywhere}"

    def number(self, *options):
        return np.array(self.one(options)).astype(self.dtype)

    def changed(self, value):
        by_kind = {"f": self.float_step, "b": self.mask_step}.get(self.dtype.kind, self.integer_step)
        return self.moved(value) if self.sample.ndim and self.rng.random() < 0.2 else by_kind(value)

    def along_axis(self, vector):
        return self.Reshape(vector, [-1] + [1] * (self.sample.ndim - 1 - self.axis))

    def positions(self, value):
        return self.along_axis(self.Range(0, self.size(value, self.axis), 1))

    def beyond(self, count):
        """Whether `count` has passed a limit, in one of several spellings."""
        limit = self.one(_LIMITS)
        match self.one(["compare", "compare", "divide", "floor", "minimum", "remainder", "exactly"]):
            case "compare":
                return self.GreaterOrEqual(count, limit)
            case "divide":
                return self.Cast(self.Div(count, limit), to=TensorProto.BOOL)
            case "floor":
                steps = self.Floor(self.Mul(self.Cast(count, to=FLOAT), np.float32(1 / limit)))
                return self.Not(self.Equal(steps, np.float32(0)))
            case "minimum":
                return self.Not(self.Equal(self.Min(count, limit), count))
            case "remainder":
                return self.Not(self.Equal(self.Mod(count, limit), count))
        return self.Equal(count, limit)

    def conditional(self, value):
        """Changed only past a position, a size or a count, or where an element is large."""
        match self.one(["position", "size", "count", "element"] if self.sample.ndim else ["size"]):
            case "position":
                count = self.positions(value)
            case "size":
                count = self.size("x", self.one([0, -2]))
            case "count":
                count = self.CumSum(self.through(value, TensorProto.BOOL, INT64), self.axis)
            case _:
                count = self.Abs(self.Cast(value, to=INT64))
        other = self.changed(value) if self.rng.random() < 0.6 else self.value(self.number(0))
        if self.dtype.kind == "b":
            return self.Xor(value, self.And(self.beyond(count), self.Xor(value, other)))
        return self.Where(self.beyond(count), other, value)

    def moved(self, value):
        match self.one(["reverse", "roll", "cut", "cut", "first", "repeat"]):
            case "reverse":
                return self.Slice(value, [-1], [-END], [self.axis], [-1])
            case "roll":
                parts = (self.Slice(value, [start], [end], [self.axis]) for start, end in ((1, END), (0, 1)))
                return self.Concat(*parts, axis=self.axis)
            case "cut":
                limit = self.one([*_LIMITS, END])
                return self.Slice(value, *self.one([([0], [limit]), ([-limit], [END])]), [self.axis])
            case "first":
                return self.Expand(self.Slice(value, [0], [1], [self.axis]), self.Shape(value))
        places = self.Range(0, self.size(value, self.axis), 1)
        return self.Gather(value, self.node(self.one(["Mod", "Min"]), places, self.one(_LIMITS)), axis=self.axis)

    def combined(self, value, operators):
        return self.node(self.one(operators), value, self.twin(value, self.reader) or value)

    def float_step(self, value):
        own = kind_of(self.dtype)
        match self.one(["unary", "scalar", "scalar", "bound", "cast", "cancel", "vector", "axis", "twin", "position"]):
            case "unary":
                return self.node(
                    self.one(["Identity", "Neg", "Abs", "Relu", "Tanh", "Floor", "Sigmoid", "Sign"]), value
                )
            case "scalar":
                return self.node(self.one(["Mul", "Mul", "Add", "Div", "Sub"]), value, self.number(-1, 0.5, 1, 3, 0))
            case "bound":
                bound = self.number(0.01, 0.5, 6, 100, 3e3, 65504)
                return self.Clip(value, *self.one([(-bound, bound), ("", bound), (-bound,), (bound / 100,)]))
            case "cast":
                return self.through(
                    value, self.one([HALF, BFLOAT, DOUBLE, FLOAT, INT64, TensorProto.FLOAT8E4M3FN]), own
                )
            case "cancel":
                far, pair = self.number(6e4, 1e3, 1e-4), self.one([("Add", "Sub"), ("Mul", "Div")])
                return self.node(pair[1], self.node(pair[0], value, far), far)
            case "vector" if self.sample.ndim:
                vector = self.rng.uniform(-0.5, 2, self.sample.shape[self.axis]).astype(self.dtype)
                return self.node(self.one(["Mul", "Add"]), value, self.along_axis(vector))
            case "axis" if self.sample.ndim:
                if (chance := self.rng.random()) < 0.3:
                    return self.Softmax(value, axis=self.axis) if chance < 0.15 else self.CumSum(value, self.axis)
                reduced = self.node(self.one(["ReduceMean", "ReduceMax", "ReduceSum"]), value, [self.axis])
                return self.node(self.one(["Sub", "Mul", "Div"]), value, reduced)
            case "position" if self.sample.ndim:
                count = self.one([self.positions, lambda _: self.size("x")])(value)
                return self.Mul(value, self.real(self.Add(self.Div(count, self.one(_LIMITS)), 1)))
        return self.combined(value, ["Add", "Mul", "Max", "Sub"])

    def integer_step(self, value):
        own = kind_of(self.dtype)
        match self.one(["bound", "bound", "shift", "rule", "cast", "twin"]):
            case "bound":
                return self.node(self.one(["Min", "Min", "Mod", "Max", "Div"]), value, self.number(*_LIMITS[:-3], 2, 3))
            case "shift":
                return self.node(self.one(["Add", "Sub", "Mul", "BitwiseXor"]), value, self.number(0, 1, 1, 4, 8))
            case "rule":
                return self.Where(self.Equal(value, self.number(0, 1, 3, 5, 300)), self.number(0, 1, 2), value)
            case "cast":
                narrow = [TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, HALF, BFLOAT, FLOAT]
                return self.through(value, self.one(narrow), own)
        return self.combined(value, ["Min", "Max"])

    def mask_step(self, value):
        return self.Not(value) if self.rng.random() < 0.3 else self.combined(value, ["And", "Or", "Xor"])


def wrap_in_function(model, rng):
    """Moves a run of nodes into a local function, which takes some of their attributes as its own."""
    nodes = list(model.graph.node)
    start, stop = (0, len(nodes)) if rng.random() < 0.3 else sorted(rng.choice(len(nodes) + 1, 2, replace=False))
    inner = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes[start:stop]]
    made = [name for node in inner for name in node.output]
    later = {name for node in nodes[stop:] for name in node.input} | {value.name for value in model.graph.output}
    reads = list(dict.fromkeys(name for node in inner for name in node.input if name and name not in made))
    results = [name for name in made if name in later] or made[-1:]
    call = helper.make_node("Part", reads, results, "call", domain="local")
    defaults, required = [], []
    for attribute in (attribute for node in inner for attribute in node.attribute if rng.random() < 0.5):
        outer = AttributeProto.FromString(attribute.SerializeToString())
        outer.name = f"setting{len(defaults) + len(required)}"
        attribute.CopyFrom(AttributeProto(name=attribute.name, type=attribute.type, ref_attr_name=outer.name))
        if rng.random() < 0.5:
            defaults.append(outer)
        else:
            required.append(outer.name)
            call.attribute.append(outer)
    model.functions.append(helper.make_function("local", "Part", reads, results, inner, OPSETS, required, defaults))
    del model.graph.node[start:stop]
    model.graph.node.insert(start, call)
    return f"nodes {start} to {stop} lie in a function"
