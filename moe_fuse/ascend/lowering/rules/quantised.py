"""Quantised and packed weights outside the experts, widened to constants."""

from collections.abc import Callable

import numpy as np
from onnx import helper

from moe_fuse.arrays import FLOAT32, Array, DType, Shape
from moe_fuse.ascend.lowering.draft import Constant
from moe_fuse.ascend.lowering.site import CONTRIB, NoEquivalentError, Rule, Site
from moe_fuse.operators import storage
from moe_fuse.operators.definitions import DOMAIN, DenseGather, DenseMatmul


def _widened(site: Site, dtype: DType, shape: Shape, compute: Callable[[], Array]) -> str:
    site.draft.notes.append(f"Widened the quantised weights of {site.kind} nodes to {dtype.name}.")
    return site.add_constant(Constant(dtype, shape, lambda: [np.ascontiguousarray(compute(), dtype)]))


def _optional(site: Site, position: int) -> Constant | None:
    return site.recipe(position) if site.input(position) else None


def _dequantise(codes: Array, scales: Array, zeros: Array, axis: int, block_size: int) -> Array:
    """`scales` and `zeros` hold one value, one for each index of `axis`, or one for each block along it."""

    def spread(values: Array) -> Array:
        values = values.astype(FLOAT32)
        if values.size == 1:
            return values.reshape(())
        if block_size:
            return np.take(values, np.arange(codes.shape[axis]) // block_size, axis)
        return values.reshape(-1, *[1] * (codes.ndim - axis % codes.ndim - 1))

    return np.asarray((codes.astype(FLOAT32) - spread(zeros)) * spread(scales))


def _fields(packed: Array, bits: int, count: int) -> Array:
    """The first `count` codes along the last axis of bytes, low bits first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return np.asarray(fields.reshape(*packed.shape[:-1], -1)[..., :count])


def _dequantize_linear(site: Site) -> list[str]:
    codes, scales, zeros = site.recipe(0), site.recipe(1), _optional(site, 2)
    kind = site.attributes.get("output_dtype")
    layout = site.attributes.get("axis", 1), site.attributes.get("block_size", 0)

    def compute() -> Array:
        return _dequantise(codes.array(), scales.array(), zeros.array() if zeros else np.zeros(()), *layout)

    return [_widened(site, helper.tensor_dtype_to_np_dtype(kind) if kind else scales.dtype, codes.shape, compute)]


def _unpacked(site: Site, bits: int, shape: Shape, block_size: int) -> Callable[[], Array]:
    """onnxruntime's packing in bytes, with blocks along the last axis. The scales are the third input."""
    codes, scales, zeros = site.recipe(1 if site.kind == "MatMulNBits" else 0), site.recipe(2), _optional(site, 3)
    if bits not in (2, 4, 8):
        raise NoEquivalentError(f"it has {bits}-bit weights")
    *rows, length = shape

    def compute() -> Array:
        steps = scales.array().reshape(*rows, -1)
        middle = zeros.array().reshape(*rows, -1) if zeros else np.array(2 ** (bits - 1))
        if middle.dtype == np.uint8:
            middle = _fields(middle, bits, steps.shape[-1])
        return _dequantise(_fields(codes.array().reshape(*rows, -1), bits, length), steps, middle, -1, block_size)

    return compute


def _matmul_n_bits(site: Site) -> list[str]:
    """The inputs are x, codes, scales, zero points, a group index (obsolete) and a bias."""
    if site.input(4):
        raise NoEquivalentError("it has a group index")
    width, depth, block = (site.attributes[name] for name in ("N", "K", "block_size"))
    matrix = _unpacked(site, site.attributes.get("bits", 4), (width, depth), block)
    product = site.op("MatMul", site.input(0), _widened(site, site.dtype(2), (depth, width), lambda: matrix().T))
    return [site.op("Add", product, site.input(5)) if site.input(5) else product]


def _gather_block_quantized(site: Site) -> list[str]:
    """The inputs are codes, indices, scales and zero points."""
    codes, scales, zeros = site.recipe(0), site.recipe(2), _optional(site, 3)
    axis, block = site.attributes.get("quantize_axis", 1), site.attributes.get("block_size", 128)
    shape, bits = codes.shape, site.attributes.get("bits", 4)

    def compute() -> Array:
        return _dequantise(codes.array(), scales.array(), zeros.array() if zeros else np.zeros(()), axis, block)

    if codes.dtype == np.uint8:
        shape = (*shape[:-1], shape[-1] * 8 // bits)
    values = _unpacked(site, bits, shape, block) if codes.dtype == np.uint8 else compute
    table = _widened(site, scales.dtype, shape, values)
    return [site.op("Gather", table, site.input(1), axis=site.attributes.get("gather_axis", 0))]


def _dense(site: Site) -> list[str]:
    """An embedding and a head that share a matrix still do."""
    looks_up = site.kind == DenseGather.__name__
    op = (DenseGather if looks_up else DenseMatmul).from_node(site.original).grouped()
    dtype, stored = FLOAT32 if looks_up else site.dtype(), list(map(site.recipe, range(1, len(site.original.input))))

    def values() -> list[Array]:
        return [storage.unpack(op, storage.Packed(*(part.array()[0] for part in stored))).astype(dtype, copy=False)]

    if (matrix := f"{site.input(1)}/atc.{dtype.name}") not in site.draft.constants:
        site.draft.add_constant(matrix, Constant(dtype, (op.out_features, op.in_features), values))
        site.draft.notes.append(f"Unpacked the matrices of --dense to {dtype.name}.")
    if looks_up:
        return [site.op("Gather", matrix, site.input(0))]
    return [site.op("MatMul", site.input(0), site.op("Transpose", matrix, perm=[1, 0]))]


RULES: dict[str, Rule] = {
    f"{DOMAIN}::DenseGather": _dense,
    f"{DOMAIN}::DenseMatmul": _dense,
    "DequantizeLinear": _dequantize_linear,
    f"{CONTRIB}::DequantizeLinear": _dequantize_linear,
    f"{CONTRIB}::GatherBlockQuantized": _gather_block_quantized,
    f"{CONTRIB}::MatMulNBits": _matmul_n_bits,
}
