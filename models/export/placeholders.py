"""Nodes that pass through tracing unopened, and are replaced in the ONNX graph."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

DOMAIN = "moe_fuse.export"


def placeholder(
    kind: str, inputs: Sequence[torch.Tensor], like: Sequence[torch.Tensor], label: str = ""
) -> Sequence[torch.Tensor]:
    """Its results have the shapes and types of `like`."""
    dtypes, shapes = [tensor.dtype for tensor in like], [tensor.shape for tensor in like]
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{kind}", inputs, {"label": label}, dtypes=dtypes, shapes=shapes, version=1
    )


def placeholders_in(graph: ir.Graph, kind: str) -> list[ir.Node]:
    return [node for node in graph if (node.domain, node.op_type) == (DOMAIN, kind)]
