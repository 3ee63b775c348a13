"""Crosses between a `ModelProto` and an onnx-graphsurgeon `Graph`. The library is imported only for the latter."""

from typing import Any

import onnx

from moe_fuse.errors import MoeFuseError


def to_proto(model: object) -> onnx.ModelProto:
    """The model itself, or an export of the graph."""
    if isinstance(model, onnx.ModelProto):
        return model
    import onnx_graphsurgeon as gs

    if not isinstance(model, gs.Graph):
        raise MoeFuseError(
            f"expected an onnx.ModelProto or an onnx_graphsurgeon.Graph, not a {type(model).__name__}; "
            "moe_fuse.fuse takes a path"
        )
    graph = model.copy()
    graph.import_domains = list(model.import_domains or []) or None  # exporting would add to the original's list
    graph.producer_name, graph.producer_version = model.producer_name, model.producer_version
    proto: onnx.ModelProto = gs.export_onnx(graph, do_type_check=False)
    return proto


def like(model: object, proto: onnx.ModelProto) -> Any:
    """`proto` as the type of `model`."""
    if isinstance(model, onnx.ModelProto):
        return proto
    import onnx_graphsurgeon as gs

    return gs.import_onnx(proto)
