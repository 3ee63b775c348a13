"""Edits a model's main graph, for the rewrites and mutations of the property tests."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.passes.running import observe


class Editor:
    def __init__(self, model, feed, seed):
        self.model, self.graph = model, model.graph
        self.opset = next(entry.version for entry in model.opset_import if not entry.domain)
        self.values = observe(model, feed)
        self.random = np.random.default_rng(seed)
        self._numbers = itertools.count()

    def pick(self, options):
        options = list(options)
        return options[self.random.integers(len(options))]

    def some(self, wanted, share):
        """A random share of the wanted nodes whose tensors were observed."""
        observed = (n for n in self.graph.node if all(name in self.values for name in filter(None, n.input)))
        return [n for n in observed if n.output[0] in self.values and wanted(n) and self.random.random() < share]

    def constant(self, value, dtype=None):
        name = f"edit_{next(self._numbers)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, kind, *inputs, **attributes):
        """Appends a node, which leaves the graph unsorted."""
        name = f"edit_{next(self._numbers)}"
        self.graph.node.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def wrap(self, node, build):
        """Passes the node's first output through the nodes that `build` appends."""
        name, node.output[0] = node.output[0], f"edit_{next(self._numbers)}"
        self.values[node.output[0]] = self.values[name]
        build(node.output[0])
        self.graph.node[-1].output[0] = name

    def replace(self, node, result):
        """Turns the node into an Identity of `result`."""
        node.CopyFrom(onnx.NodeProto(op_type="Identity", input=[result], output=node.output[:1]))


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
