"""What a block computes, free of any exporter's spelling. `read` writes this and `rewrite` reads it."""

from dataclasses import dataclass, field

from moe_fuse.arrays import Array, DType
from moe_fuse.operators.definitions import GroupedMatmul, MoERouter
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing.shapes import Outline, ShapeRule
from moe_fuse.passes.weights import Lazy


@dataclass(frozen=True)
class Projection:
    """One layer of one expert."""

    op: GroupedMatmul
    matrix: Lazy  # [N,K]
    bias: Lazy | None  # [N]


Expert = tuple[Projection, ...]


@dataclass(frozen=True)
class KnownRouter:
    op: MoERouter
    selection_bias: Array | None
    ids: str | None  # the original's T*k choices, where it has them in one tensor

    @property
    def k(self) -> int:
        return self.op.k


@dataclass(frozen=True)
class KeptRouter:
    """The model's own router nodes stay. Each tuple of tensors is joined into one of [T,k]."""

    k: int
    ids: tuple[str, ...]
    mix: tuple[str, ...]
    dense: bool  # `mix` is one [T,E] tensor, from which `ids` pick
    scale: float
    why: Declined


@dataclass(frozen=True)
class Block:
    gate: Node
    tokens: str
    logits: str
    router: KnownRouter | KeptRouter
    experts: tuple[Expert, ...]
    output: str
    output_type: DType
    output_shape: ShapeRule
    # The outlines of everything that the block takes in, for several token counts, smallest first.
    samples: tuple[dict[str, Outline], ...]
    has_16_bit_steps: bool = False
    weighs_input: bool = False
    addends: tuple[str, ...] = ()  # residuals and shared experts that the original adds among the routed ones
    shapes_read: dict[str, ShapeRule] = field(default_factory=dict)  # outputs of Shape nodes on values that go
    copies_weights: bool = False  # the original gathers a matrix for each token and choice
    notes: tuple[str, ...] = ()

    @property
    def dtype(self) -> DType:
        """The type in which the experts compute."""
        return self.experts[0][0].matrix.dtype

    def summary(self) -> str:
        first = self.experts[0][0].op
        widths = " > ".join(map(str, [first.in_features, *(layer.op.out_features for layer in self.experts[0])]))
        kind = ("gated " if first.gated else "") + ("linear" if first.activation == "none" else first.activation)
        biased = any(layer.bias for expert in self.experts for layer in expert)
        router = f"{self.router.op.scoring} router" if isinstance(self.router, KnownRouter) else "own router"
        return f"{router.replace('none', 'plain')}, {kind} experts {widths}{' with biases' if biased else ''}"
