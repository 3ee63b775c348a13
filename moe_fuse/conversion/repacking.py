"""`--to fused`: the same node with its weights in another storage."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from moe_fuse.arrays import FLOAT32, Array, DType
from moe_fuse.calibration import Statistics
from moe_fuse.choices import FIRST_OPSET_WITH_BFLOAT16
from moe_fuse.conversion.blocks import Product, Rewrite
from moe_fuse.conversion.plan import Plan
from moe_fuse.files import ModelWriter
from moe_fuse.operators import bodies
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.storage import Matrix, Storage, choose_storage

_INT32 = np.dtype(np.int32)
_PACKERS = 2  # each holds an expert in memory


def storage_for(product: Product, choices: Plan, opset: int) -> Storage:
    """What fusing the original would have chosen, but that `auto` never widens packed weights."""

    def choose(matrices: Iterable[Matrix]) -> Storage:
        bfloat16 = opset >= FIRST_OPSET_WITH_BFLOAT16
        return choose_storage(product.op, matrices, choices.weights, choices.compute, choices.portable, bfloat16)

    first = product.matrix(0)
    if not isinstance(first, np.ndarray) or first.dtype == product.dtype or choices.weights != "auto":
        return choose(product.matrices())
    experts = range(product.experts)
    if product.dtype != FLOAT32 and not all(_holds(product.dtype, product[expert]) for expert in experts):
        return choose(product.matrices())
    as_exported = choose(product[expert].astype(product.dtype, copy=False) for expert in experts)
    is_wider = not choices.portable and as_exported.dtype.itemsize > first.dtype.itemsize
    return choose(product.matrices()) if is_wider else as_exported


def _holds(dtype: DType, values: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(dtype).astype(FLOAT32), values, equal_nan=True)


def repack(
    product: Product, storage: Storage, builder: Builder, writer: ModelWriter, inputs_seen: Statistics | None
) -> Rewrite:
    def pack(expert: int) -> dict[str, Array]:
        parts = storage.pack(product.matrix(expert), inputs_seen.covariance(expert) if inputs_seen else None)._asdict()
        parts["bias"] = None if product.bias is None else product.bias[expert]
        return {role: part for role, part in parts.items() if part is not None}

    def store(expert: int) -> None:
        for role, part in (pack(expert) if expert else first).items():
            writer.fill(tensors[role], expert, part)

    types = {"x": product.dtype, "offsets": _INT32, "order": _INT32, "mix": FLOAT32}
    inputs = {role: (name, types[role]) for role, name in product.inputs.items() if role in types}
    first, tensors = pack(0), {}
    for role, part in first.items():
        tensors[role] = writer.reserve(builder.name(role), part.dtype, (product.experts, *part.shape))
        inputs[role] = tensors[role].name, part.dtype
    with ThreadPoolExecutor(_PACKERS) as pool:
        list(pool.map(store, range(product.experts)))
    bodies.call(builder, storage.op, **inputs)
    builder.nodes[-1].name = product.node.name
    builder.nodes[-1].output[:] = product.node.output
    return Rewrite([product.node], builder, list(tensors.values()), storage.name, storage.losses)
