"""The chips that the Ascend kernels are written for, and the sizes that they take."""

from collections.abc import Sequence
from typing import NamedTuple

from moe_fuse.ascend import vendor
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
MEMORY_GIB = {soc: 32 if soc.startswith(("Ascend910B4", "Ascend910_9362")) else 64 for soc in (*CHIPS, *A3_CHIPS)}

MAX_EXPERTS = 512
MAX_FEATURES = 65535  # The cube's loads hold a row's length in 16 bits.


def check_chip(soc: str, kernels: Kernels = "own") -> None:
    known = [*CHIPS, *(A3_CHIPS if kernels == "cann" else ())]
    if soc in known:
        return
    if soc in A3_CHIPS:
        raise MoeFuseError(f"our kernels are written for Atlas A2, and {soc} is an A3; use --kernels cann")
    if soc == "Ascend910B":
        fault = "Ascend910B without a digit is the first-generation chip, for which moe-fuse has no kernels"
    else:
        fault = f"moe-fuse has no kernels for {soc!r}"
    raise MoeFuseError(f"{fault}; use Ascend plus the name that `npu-smi info` prints, one of {', '.join(known)}")


def exceeded(op: Kernel, input_shapes: Sequence[Sequence[int | str | None] | None]) -> str | None:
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
