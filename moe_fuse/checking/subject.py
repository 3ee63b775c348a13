"""What the pass hands to the check: where a block lies in the original, and the nodes that are to replace it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from moe_fuse.arrays import Array, DType, Shape


class Step(NamedTuple):
    """From a graph or a function into one of its nodes."""

    node: int  # the position among the scope's nodes, as they are stored
    subgraph: str = ""  # the attribute, such as "then_branch" or "body"; empty for a call of a local function


class Place(NamedTuple):
    """A value of the original. Any of its names will do: the caller's or the function's, in any scope that sees it."""

    path: tuple[Step, ...]  # from the main graph
    name: str


class Slot(NamedTuple):
    """One input of the block at one size."""

    shape: Shape
    dtype: DType
    fixed: Array | None = None  # the only value that it may have, as for a tensor of sizes


def in_main_graph(name: str) -> Place:
    return Place((), name)


@dataclass(frozen=True)
class Cut:
    """A block of the original: whatever computes `output` from the inputs and from constants.

    All names are the pass's own. An input without a role below gets faint noise if it is a float, and else ones.
    """

    output: str
    # The inputs for about so many tokens. Called with counts from 1 to a few hundred; a static export ignores them.
    inputs: Callable[[int], Mapping[str, Slot]]
    experts: int
    top_k: int
    rows: tuple[str, ...]  # the inputs that the experts multiply
    logits: Mapping[str, int] = field(default_factory=dict)  # inputs that steer the choice, with the experts' axis
    ids: Mapping[str, int] = field(default_factory=dict)  # integer inputs, each valid from 0 to below this number
    has_16_bit_steps: bool = False
    keeps_ties: bool = True  # false where the user accepted another rule for exact ties
    place: Callable[[str], Place] = in_main_graph  # for the inputs, the output and all else that a candidate reads


@dataclass(frozen=True)
class Candidate:
    """Nodes that write `Cut.output`. They may read the inputs, constants, and what the original computes from those."""

    nodes: Sequence[onnx.NodeProto]
    functions: Sequence[onnx.FunctionProto]
    tensors: Sequence[onnx.TensorProto]
    opset: int
    offsets: str  # of the plan, which shows the experts that a probe reached, in any order
    losses: tuple[str, ...] = ()  # the keys of `tolerances.LOSSY` to which weights or activations were rounded


@dataclass(frozen=True)
class Verdict:
    error: float  # of the worst token
    tolerance: float  # what `diff` is to hold the block to
    notes: tuple[str, ...]


class Veto(Exception):
    """The candidate differs from the original, or the two cannot be compared. The message is the reason."""
