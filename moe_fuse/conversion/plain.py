"""`--to plain`: standard operators with no function, loop or sequence. Each expert still sees only its own rows."""

import numpy as np
import onnx
import onnx.inliner

from moe_fuse.arrays import FLOAT32, Array
from moe_fuse.conversion.blocks import Product, Rewrite, bind
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelWriter
from moe_fuse.graph import walk
from moe_fuse.operators.bodies import experts
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN


def unroll(product: Product, builder: Builder, writer: ModelWriter) -> Rewrite:
    """A Slice and a MatMul for each expert, in the model's own type."""
    op, dtype = builder.op, product.dtype
    rewrite = Rewrite([product.node], builder, storage=dtype.name)

    def stored(hint: str, values: Array) -> str:
        rewrite.tensors.append(writer.store(builder.name(hint), values.astype(dtype, copy=False)))
        return rewrite.tensors[-1].name

    rows = builder.cast(experts.gather_rows(builder, product.op.k, dict.fromkeys(product.inputs, FLOAT32)), dtype)
    names = [builder.name("offset") for _ in range(product.experts + 1)]
    bounds = builder.node("Split", [builder.cast("offsets", np.dtype(np.int64)), [1] * len(names)], names)
    first_axis, parts = builder.constant([0]), []
    for expert in range(product.experts):
        own = op("Slice", rows, bounds[expert], bounds[expert + 1], first_axis)
        part = op("MatMul", own, stored("weights", product[expert].T))
        parts.append(part if product.bias is None else op("Add", part, stored("bias", product.bias[expert])))
    result = experts.epilogue(builder, product.op, builder.cast(op("Concat", *parts, axis=0), FLOAT32))
    builder.cast(result, dtype)
    bind(builder, product.inputs)
    builder.nodes[-1].output[:] = product.node.output
    return rewrite


def inline_functions(model: onnx.ModelProto) -> list[str]:
    """Edits `model` in place. Returns a note if operators of other domains remain."""
    try:
        model.CopyFrom(onnx.inliner.inline_local_functions(model, convert_version=True))
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise MoeFuseError(f"cannot inline the model's functions: {error}; fuse the original again") from error
    foreign = [node for node in walk.nodes(model) if node.domain not in walk.STANDARD_DOMAINS]
    if ours := [node for node in foreign if node.domain == DOMAIN]:
        raise MoeFuseError(f"a tool has dropped the function body of node {ours[0].name!r}; fuse the original again")
    kinds = sorted({f"{node.domain}.{node.op_type}" for node in foreign})
    return [f"outside its blocks the model still uses {', '.join(kinds)}"] if kinds else []
