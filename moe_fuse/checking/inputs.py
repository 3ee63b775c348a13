"""Makes up inputs for a model: token ids in range, masks, positions, an empty cache or state, random activations."""

import enum
import math
import re
from collections.abc import Callable

import numpy as np
import onnx

from moe_fuse.arrays import BFLOAT16, Array, Shape
from moe_fuse.checking import attention, lookups
from moe_fuse.checking.signature import Input, required_inputs
from moe_fuse.errors import MoeFuseError

_FALLBACK_IDS = 2  # valid in any table
_IMAGES, _IMAGE_SIDE = 8, 8
_MASKED = -1e4  # fits every float type


class _Role(enum.Enum):
    IDS = enum.auto()
    ACTIVATIONS = enum.auto()
    MASK = enum.auto()
    POSITIONS = enum.auto()
    CACHE = enum.auto()
    STATE = enum.auto()  # of a convolution or a recurrence, which has no positions
    SWITCH = enum.auto()


def _is_float(slot: Input) -> bool:
    return slot.dtype.kind == "f" or slot.dtype == BFLOAT16


def _role(slot: Input, is_alone: bool) -> _Role:
    name = slot.name.lower()
    if "mask" in name:
        return _Role.MASK
    if re.search("position|pos_id|input_pos", name) and not _is_float(slot):
        return _Role.POSITIONS
    if re.search("conv|recurrent|ssm|mamba|lstm|rnn|(?<!hidden_)state", name) and _is_float(slot) and not is_alone:
        return _Role.STATE
    if re.search("past|cache|key_values", name):
        return _Role.CACHE
    if slot.dtype.kind == "b":
        return _Role.SWITCH
    return _Role.ACTIVATIONS if _is_float(slot) else _Role.IDS


class InputMaker:
    """Axes are sized by their place, since exporters name the same axis differently from one input to the next."""

    def __init__(self, model: onnx.ModelProto, width: int = 1, choices: int = _FALLBACK_IDS) -> None:
        """`width` is the hidden size, where it is not declared. `choices` bounds the ids that index no table."""
        self._inputs = required_inputs(model.graph)
        self._width = width
        self._roles = {slot.name: _role(slot, len(self._inputs) == 1) for slot in self._inputs}
        self._buffers = attention.cache_buffers(model.graph)
        self._limits = lookups.id_limits(model.graph)
        logits = (value.type.tensor_type.shape.dim for value in model.graph.output if value.name == "logits")
        self._vocabulary = next((axes[-1].dim_value for axes in logits if axes), 0) or choices
        carriers = (
            slot
            for slot in self._inputs
            if self._roles[slot.name] in (_Role.IDS, _Role.ACTIVATIONS) and slot.shape != ()
        )
        self._main = max(carriers, key=lambda slot: min(len(self._token_axes(slot)), 2), default=None)
        self._past = self._fixed_past()

    @property
    def activations(self) -> list[str]:
        return [slot.name for slot in self._inputs if self._roles[slot.name] is _Role.ACTIVATIONS and slot.shape != ()]

    @property
    def takes_words(self) -> bool:
        return any(role is not _Role.ACTIVATIONS for role in self._roles.values())

    def settle(self, accepts: Callable[[dict[str, Array]], bool]) -> None:
        """A state of fixed size may look like a cache of fixed length. Only the model can tell them apart."""
        if self._past and not accepts(self.make(2, seed=0)):
            self._past = 0

    def make(self, tokens: int, seed: int, batch: int = 1, repeats_one_token: bool = False) -> dict[str, Array]:
        """A prompt of about `tokens` tokens in `batch` sequences, as far as the model's fixed sizes allow."""
        batch, length = self._split(tokens, min(batch, tokens))
        random = np.random.default_rng(seed)
        feed = {}
        for slot in self._inputs:
            values, role = self._values(slot, self._shape(slot, batch, length), random, seed), self._roles[slot.name]
            if repeats_one_token and role in (_Role.IDS, _Role.ACTIVATIONS) and values.ndim and values.size:
                first = values.ravel()[: values.shape[-1] if role is _Role.ACTIVATIONS else 1]
                values = np.broadcast_to(first, values.shape)
            feed[slot.name] = np.asarray(values).astype(slot.dtype, order="C")
        return feed

    def count_tokens(self, feed: dict[str, Array]) -> int:
        if self._main is None:
            return 1
        shape = feed[self._main.name].shape
        return math.prod(shape[:-1] if _is_float(self._main) else shape)

    def _split(self, tokens: int, batch: int) -> tuple[int, int]:
        """The number of sequences and their length."""
        axes = self._token_axes(self._main) if self._main else ()
        match axes:
            case (int(fixed_batch), int(fixed_length)):
                return fixed_batch, fixed_length
            case (str(), int(fixed_length)):
                return math.ceil(tokens / fixed_length), fixed_length
            case (int(fixed_batch), str()):
                batch = fixed_batch
            case (_,):
                batch = 1
        return batch, math.ceil(tokens / batch)

    def _token_axes(self, slot: Input) -> tuple[int | str, ...]:
        if slot.shape is None:
            return "", ""
        return slot.shape[:-1] if self._roles[slot.name] is _Role.ACTIVATIONS else slot.shape

    def _shape(self, slot: Input, batch: int, length: int) -> Shape:
        """The declared sizes, and for dynamic axes the usual ones, matched from the last axis backwards."""
        role = self._roles[slot.name]
        declared = slot.shape if slot.shape is not None else ("",) * (3 if role is _Role.ACTIVATIONS else 2)
        usual: Shape = (batch, length)
        if role is _Role.ACTIVATIONS:
            usual = (batch, length, self._width) if len(declared) > 2 else (batch * length, self._width)
            if len(declared) > 3:
                usual = (min(batch * length, _IMAGES), *[_IMAGE_SIDE] * (len(declared) - 1))
        elif role is _Role.STATE:
            usual = (batch,) * len(declared)
        elif role is _Role.MASK:
            seen = self._past + length
            usual = {3: (batch, length, seen), 4: (batch, 1, length, seen)}.get(len(declared), (batch, seen))
        elif role is _Role.CACHE:
            buffer = self._buffers.get(slot.name, attention.Buffer(0, 0))
            usual = (batch, buffer.positions, buffer.positions, buffer.head_size)
            usual = usual if len(declared) > 3 else (batch, 0, 0)[: len(declared)]
        elif declared == self._batch_axis():
            usual = (batch,)  # one value for each sequence
        usual = (1,) * len(declared) + usual
        return tuple(
            size if isinstance(size, int) else usual[axis - len(declared)] for axis, size in enumerate(declared)
        )

    def _batch_axis(self) -> tuple[int | str, ...] | None:
        axes = self._token_axes(self._main) if self._main else ()
        return axes[:1] if len(axes) > 1 and axes[0] else None

    def _fixed_past(self) -> int:
        """The positions in a cache of fixed length, which a mask of dynamic length must cover."""
        caches = (
            slot for slot in self._inputs if self._roles[slot.name] is _Role.CACHE and slot.name not in self._buffers
        )
        lengths = (slot.shape[-2] for slot in caches if slot.shape and len(slot.shape) > 2)
        return min((length if isinstance(length, int) else 0 for length in lengths), default=0)

    def _values(self, slot: Input, shape: Shape, random: np.random.Generator, seed: int) -> Array:
        if slot.dtype.kind in "OSU":
            raise MoeFuseError(f"cannot make up text for the input {slot.name!r}; give a feed with --inputs")
        match self._roles[slot.name]:
            case _Role.ACTIVATIONS:
                return random.standard_normal(shape) if shape else np.ones(shape)
            case _Role.IDS if shape:
                return random.integers(self._limits.get(slot.name, self._vocabulary), size=shape)
            case _Role.POSITIONS if shape:
                return np.broadcast_to(np.arange(shape[-1]), shape)
            case _Role.MASK if len(shape) > 2:
                causal = np.broadcast_to(np.tri(shape[-2], shape[-1], dtype=np.bool_), shape)
                return np.where(causal, 0, _MASKED) if _is_float(slot) else causal
            case _Role.MASK:
                return np.ones(shape)
            case _Role.SWITCH:
                return np.full(shape, seed % 2 == 0)  # both branches of an If get their turn
            case _:
                return np.zeros(shape)
