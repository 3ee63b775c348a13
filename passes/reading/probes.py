"""The shapes and routings on which a block is traced."""

import math
from dataclasses import dataclass, field

import numpy as np

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing.evaluation import Constants
from moe_fuse.passes.tracing.shapes import Derived, Outline, Shapes

Size = tuple[int, int]  # the batch and the length of the model's inputs
CROWD = 48  # the tokens of a block's largest sample: enough to take a kernel's path for many rows


@dataclass
class Context:
    """What the blocks of one model share."""

    constants: Constants
    derived: dict[str, Derived] = field(default_factory=dict)
    _shapes: dict[Size, Shapes] = field(default_factory=dict)

    def shapes(self, size: Size) -> Shapes:
        if size not in self._shapes:
            self._shapes[size] = Shapes(self.constants, self.derived, *size)
        return self._shapes[size]


@dataclass(frozen=True)
class Tokens:
    """A candidate for the block's input."""

    name: str
    assumed: Outline | None = None  # its rank, width and type, where the model does not tell

    def shapes(self, context: Context, size: Size) -> Shapes:
        if self.assumed is None:
            return context.shapes(size)
        shapes = Shapes(context.constants, context.derived, *size)
        leading = size if len(self.assumed.shape) == 3 else (math.prod(size),)
        shapes.values[self.name] = Outline((*leading, self.assumed.shape[-1]), self.assumed.dtype)
        return shapes


def outline(shapes: Shapes, name: str) -> Outline:
    value = shapes.outline(name)
    if value is None:
        raise Declined(f"the shape of {name!r} cannot be worked out; export with shapes, or run onnx's shape inference")
    return Outline(value.shape, value.dtype)


def favouring(firsts: Array, experts: int, k: int) -> Array:
    """Logits [T,E] under which token t likes expert `firsts[t]` best, then those after it, with no ties."""
    ranks = (np.arange(experts) - firsts[:, None]) % experts
    return np.asarray(2.0 * (ranks < k) - 4.0 * ranks / experts - 0.01 * np.sqrt(ranks), np.float32)


def shuffled(count: int, experts: int) -> Array:
    """Logits [T,E] in a seeded random order for each token, with no ties."""
    ranks = np.random.default_rng(count).permuted(np.tile(np.arange(experts), (count, 1)), axis=1)
    return np.asarray(3.0 - 6.0 * np.sqrt(ranks / experts), np.float32)
