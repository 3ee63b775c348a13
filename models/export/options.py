"""What a user can choose about an export, and what its folder holds. Importing this needs no PyTorch."""

from dataclasses import dataclass
from typing import Literal

from moe_fuse.errors import MoeFuseError
from moe_fuse.generating.interface import MANIFEST as MANIFEST
from moe_fuse.generating.interface import MODEL as MODEL

UNFUSED = "unfused"

ExportDType = Literal["fp32", "fp16"]


@dataclass(frozen=True)
class StaticShape:
    """Fixed sizes for every input, as NPUs prefer."""

    context: int  # the positions that the KV cache holds
    batch: int = 1
    tokens: int = 1  # per sequence and call

    def __post_init__(self) -> None:
        if self.context <= self.tokens:
            raise MoeFuseError(f"--context {self.context} must be larger than --tokens {self.tokens}; raise it")
