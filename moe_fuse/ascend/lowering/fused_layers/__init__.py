"""Gives attention, RMS norms and rotary embeddings to CANN's fused operators.

It reads a model that is already in the vocabulary, so ONNX's own operators for these arrive in their definitions. A
layer is read backwards from its result, and every node on the way is accounted for. Only that result is replaced:
whatever else reads a value inside the layer keeps the nodes that it needs.
"""

from collections import Counter

from moe_fuse.arrays import DType
from moe_fuse.ascend.lowering import precision
from moe_fuse.ascend.lowering.draft import Draft
from moe_fuse.ascend.lowering.fused_layers import attention, norms, rotary
from moe_fuse.ascend.lowering.fused_layers.reader import Reader, UnknownShapeError
from moe_fuse.ascend.lowering.fused_layers.writer import Writer
from moe_fuse.ascend.lowering.site import NoEquivalentError
from moe_fuse.ascend.vendor_layers import MoeFuseCannAttention, MoeFuseCannRmsNorm, MoeFuseCannRotary
from moe_fuse.graph import edit

# By the operators that can be a layer's last.
_LAYERS = {
    kind: (layer, module.replace)
    for kinds, layer, module in (
        (["MatMul"], MoeFuseCannAttention, attention),
        (["Mul", "Div"], MoeFuseCannRmsNorm, norms),
        (["Add", "Concat"], MoeFuseCannRotary, rotary),
    )
    for kind in kinds
}


def fuse_layers(draft: Draft, soc: str, half: DType | None) -> None:
    """In the main graph. `half` is the type that float32 products are about to get."""
    graph, reader = draft.proto.graph, Reader(draft)
    wide = precision.sensitive_nodes(graph)
    writer = Writer(draft, reader, soc, lambda name: None if name in wide else half)
    left: dict[tuple[str, str], str] = {}
    for node in (node for node in reader.graph.nodes if node.op in _LAYERS and not node.scope):
        layer, replace = _LAYERS[node.op]
        try:
            replace(node, reader, writer)
        except UnknownShapeError:
            continue
        except NoEquivalentError as obstacle:
            left.setdefault((layer.title, str(obstacle)), node.label)
    edit.replace_nodes(graph, writer.nodes)
    counts = Counter(node.op_type for node in graph.node)
    layers = dict.fromkeys(layer for layer, _ in _LAYERS.values())
    if fused := [f"{counts[each.__name__]} {each.becomes}" for each in layers if counts[each.__name__]]:
        draft.notes.append(f"Uses CANN's fused operators: {', '.join(fused)}.")
    draft.notes += (f"The {kind} at node {at!r} stays unfused, since {why}." for (kind, why), at in left.items())
