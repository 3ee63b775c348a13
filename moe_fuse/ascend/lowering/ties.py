"""ATC's parser builds a graph outwards from its inputs, and silently drops an output that it does not reach."""

import numpy as np
from onnx import GraphProto

from moe_fuse.ascend.lowering.draft import Draft
from moe_fuse.ascend.lowering.inference import Inference
from moe_fuse.ascend.lowering.site import Site
from moe_fuse.ascend.lowering.vocabulary import OPSET
from moe_fuse.graph import names, walk


def tie_constant_outputs(draft: Draft) -> None:
    """Makes each such output seem to depend on the size of an input, or in a branch on that of the condition."""
    if draft.proto.graph.input:
        _tie(draft, draft.proto.graph, draft.proto.graph.input[0].name)


def _tie(draft: Draft, graph: GraphProto, anchor: str) -> None:
    constant = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        for branch in walk.subgraphs(node) if node.op_type == "If" else ():
            _tie(draft, branch, node.input[0])
        if constant.issuperset(walk.reads(node)):
            constant.update(node.output)
    for name in dict.fromkeys(value.name for value in graph.output if value.name in constant):
        maker = next(node for node in graph.node if name in node.output)
        site = Site(draft, Inference(draft), graph, maker, OPSET)
        loose = site.name("loose")
        names.rename_values(graph, {name: loose})
        nothing = site.op("Mul", site.op("Size", anchor), np.int64(0))
        site.node("Reshape", [loose, site.op("Add", site.op("Shape", loose), nothing)], [name], allowzero=1)
        graph.node.extend(site.nodes)
        for value in graph.output:
            value.name = name if value.name == loose else value.name
