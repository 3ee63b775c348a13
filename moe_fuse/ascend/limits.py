"""The chips that the Ascend kernels are written for, and the sizes that they take."""

from collections.abc import Sequence
from typing import NamedTuple

from moe_fuse.arrays import FLOAT16, FLOAT32, DType
from moe_fuse.ascend import vendor, vendor_layers
from moe_fuse.ascend.choices import Kernels
from moe_fuse.ascend.operators import Kernel, MoeFuseDispatch, MoeFuseNarrowMatmul, MoeFuseRouter, Product
from moe_fuse.errors import MoeFuseError


class Chip(NamedTuple):
    cube_cores: int
    vector_cores: int


# Atlas A2, by ATC's --soc_version.
CHIPS = {
    "Ascend910B1": Chip(24, 48),
    "Ascend910B2": Chip(24, 48),
    "Ascend910B2C": Chip(24, 48),
    "Ascend910B3": Chip(20, 40),
    "Ascend910B4": Chip(20, 40),
    "Ascend910B4-1": Chip(20, 40),
}

# Atlas A3, which only CANN's own operators serve.
A3_CHIPS = [f"Ascend910_{model}" for model in (9362, 9372, 9381, 9382, 9391, 9392)]
# Atlas 300I, which has fewer of them.
CHIPS_310P = [f"Ascend310P{model}" for model in (1, 3, 5, 7)]
MEMORY_GIB = {soc: 32 if soc.startswith(("Ascend910B4", "Ascend910_9362")) else 64 for soc in (*CHIPS, *A3_CHIPS)}
MEMORY_GIB |= dict.fromkeys(CHIPS_310P, 22)

MAX_EXPERTS = 512
MAX_FEATURES = 65535  # The cube's loads hold a row's length in 16 bits.

# CANN's own limits are from each operator's definition in every release of the vocabulary, and its tiling in 8.5.0.
_MAX_HEADS, _MAX_HEADS_PER_KEY, _MAX_HEAD_WIDTH, _MAX_ROTARY_WIDTH = 256, 64, 512, 894
_CUBE_SIDE = 16
ROW_UNIT_310P = 32
# What the 310P has in all those releases: the types, and what the last axis of each first input is a multiple of.
# Its attention takes a mask only without a cache, and its gating and rotary embedding came later.
_ON_310P: dict[type[Kernel], tuple[tuple[DType, ...], tuple[int, ...]]] = {
    vendor.MoeFuseCannRouting: ((FLOAT16, FLOAT32), (ROW_UNIT_310P,)),
    vendor.MoeFuseCannGroupedMatmul: ((FLOAT16,), (_CUBE_SIDE, _CUBE_SIDE)),
    vendor.MoeFuseCannSwiGlu: ((FLOAT16,), (2 * ROW_UNIT_310P,)),
    vendor.MoeFuseCannCombine: ((FLOAT16, FLOAT32), (ROW_UNIT_310P,)),
    vendor_layers.MoeFuseCannRmsNorm: ((FLOAT16, FLOAT32), (_CUBE_SIDE,)),
}

_Shapes = Sequence[Sequence[int | str | None] | None]


def check_chip(soc: str, kernels: Kernels = "own") -> None:
    known = [*CHIPS, *([*A3_CHIPS, *CHIPS_310P] if kernels == "cann" else ())]
    if soc in known:
        return
    if soc in (*A3_CHIPS, *CHIPS_310P):
        raise MoeFuseError(
            f"moe-fuse has no kernels of its own for {soc}, only for {', '.join(CHIPS)}; use --kernels cann"
        )
    if soc == "Ascend910B":
        fault = "Ascend910B without a digit is the first-generation chip, for which moe-fuse has no kernels"
    else:
        fault = f"moe-fuse has no kernels for {soc!r}"
    raise MoeFuseError(f"{fault}; use Ascend plus the name that `npu-smi info` prints, one of {', '.join(known)}")


def exceeded(op: Kernel, input_shapes: _Shapes) -> str | None:
    """Why the kernels cannot run a node, if they cannot. Only the shape of the weights has to be known."""
    sizes: list[tuple[str, int | str | None, int]] = []
    if isinstance(op, MoeFuseRouter | MoeFuseDispatch):
        sizes = [("experts", op.experts, MAX_EXPERTS)]
    elif isinstance(op, Product):
        experts, rows, columns = input_shapes[1] or (None, None, None)
        if isinstance(op, MoeFuseNarrowMatmul) and isinstance(columns, int):
            columns = columns * 8 // op.bits
        sizes = [
            ("experts", experts, MAX_EXPERTS),
            ("rows in an expert's matrix", rows, MAX_FEATURES),
            ("columns in an expert's matrix", columns, MAX_FEATURES),
        ]
    elif isinstance(op, vendor.MoeFuseCannGroupedMatmul):
        experts, depth, width = input_shapes[1] or (None, None, None)
        sizes = [
            ("experts", experts, vendor.MAX_EXPERTS),
            ("inputs", depth, MAX_FEATURES),
            ("outputs", width, MAX_FEATURES),
        ]
    for what, size, limit in sizes:
        if not isinstance(size, int):
            return f"its number of {what} is not fixed"
        if not 1 <= size <= limit:
            return f"it has {size} {what}, and the Ascend kernels take 1 to {limit}"
    return None


def unfit(op: Kernel, dtype: DType, input_shapes: _Shapes, soc: str) -> str | None:
    """Why CANN's operator cannot run a node on this chip, if it cannot. `dtype` is that of the first input."""
    if not isinstance(op, vendor.BuiltIn):
        return None
    widths = [shape[-1] if shape else None for shape in input_shapes]
    if soc in CHIPS_310P:
        return _unfit_for_310p(op, dtype, widths)
    if not isinstance(op, vendor_layers.Layer) or not isinstance(width := widths[0], int):
        return None
    if all(signature[0] != dtype for signature in op.signatures):
        hint = " (--dtype converts all but what decides a routing)" * (dtype == FLOAT32)
        return f"{op.becomes} takes no {dtype.name}{hint}"
    if isinstance(op, vendor_layers.MoeFuseCannRotary) and width > _MAX_ROTARY_WIDTH:
        return f"{op.becomes} takes a width of up to {_MAX_ROTARY_WIDTH}, not {width}"
    if isinstance(op, vendor_layers.MoeFuseCannAttention):
        if width % _CUBE_SIDE or width > _MAX_HEAD_WIDTH:
            return f"{op.becomes} takes heads of a multiple of {_CUBE_SIDE} up to {_MAX_HEAD_WIDTH}, not {width}"
        if op.heads > min(_MAX_HEADS, _MAX_HEADS_PER_KEY * op.key_heads):
            return f"{op.becomes} takes up to {_MAX_HEADS} heads, and {_MAX_HEADS_PER_KEY} for each key head"
    return None


def _unfit_for_310p(op: vendor.BuiltIn, dtype: DType, widths: Sequence[int | str | None]) -> str | None:
    if type(op) not in _ON_310P:
        return f"the 310P has no usable {op.becomes}"
    dtypes, units = _ON_310P[type(op)]
    if dtype not in dtypes:
        return f"the 310P's {op.becomes} takes no {dtype.name}"
    for width, unit in zip(widths, units, strict=False):
        if not isinstance(width, int) or width % unit:
            return f"the 310P's {op.becomes} takes rows of a multiple of {unit}, not {width or 'an open size'}"
    return None
