"""Finds a model's layers, and those of them that repeat an earlier one with other weights."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import Cache
from transformers.exporters.utils import get_leaf_tensors
from transformers.modeling_layers import GradientCheckpointingLayer

from moe_fuse.generating import interface

# Gets the number of the call, the layer, a function that runs it on hidden states, and those states.
Around = Callable[[int, torch.nn.Module, Callable[[Tensor], Any], Tensor], Any]


@dataclass(frozen=True)
class Repeat:
    """A layer that is `template` with other weights and another cache. `names` maps the template's to its own."""

    template: int
    names: dict[str, str]


@contextmanager
def around_layers(model: torch.nn.Module, around: Around) -> Iterator[None]:
    """For one call of the model. Layers are numbered in the order in which they run."""
    numbers, depth = itertools.count(), 0

    def forward(layer: torch.nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if depth or not args or not isinstance(args[0], Tensor):
            return original(*args, **kwargs)
        depth += 1
        try:
            return around(next(numbers), layer, lambda hidden: original(hidden, *args[1:], **kwargs), args[0])
        finally:
            depth -= 1

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                stack.enter_context(mock.patch.object(layer, "forward", partial(forward, layer, layer.forward)))
        yield


def hidden_of(result: Any) -> Tensor:
    """Some layers return more than the hidden states."""
    hidden: Tensor = result if isinstance(result, Tensor) else result[0]
    return hidden


def output_name(layer: int) -> str:
    return f"layers.{layer}.output"


def weights_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Tied weights are there under each of their names."""
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def find_repeats(model: torch.nn.Module, inputs: dict[str, Any]) -> dict[int, Repeat]:
    """Calls the model, whose inputs should be fake tensors.

    Two layers are alike if they have the same settings and run the same operations on the same values, but for their
    hidden states, weights and cache. Those must be their own, and nothing else may leave them.
    """
    recorder = _Recorder(model, inputs["cache"])
    with around_layers(model, recorder.record), recorder:
        model(**inputs)
    templates: dict[Hashable, int] = {}
    repeats = {}
    for number, run in enumerate(recorder.runs):
        if run.is_closed and all(recorder.users[name] == {number} for name in run.names):
            template = templates.setdefault(tuple(run.steps), number)
            if template != number:
                repeats[number] = Repeat(template, dict(zip(recorder.runs[template].names, run.names, strict=True)))
    return repeats


@dataclass
class _Run:
    """What one layer did, in terms that do not tell it from its like."""

    labels: dict[int, Hashable]  # by the tensor's id
    steps: list[str]
    names: list[str] = field(default_factory=list)  # of the weights and cache inputs, in the order of their first use
    is_closed: bool = True


class _Recorder(TorchDispatchMode):
    def __init__(self, model: torch.nn.Module, cache: Cache) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.runs: list[_Run] = []
        self.users: dict[str, set[int | None]] = defaultdict(set)  # None is the code around the layers
        self._cache, self._current = cache, -1
        named = weights_of(model) | self._cached()
        self._names = {id(tensor): name for name, tensor in named.items()}
        self._makers: dict[int, int] = {}
        self._alive = list(named.values())  # so that no id is used twice

    def record(self, number: int, layer: torch.nn.Module, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
        run, before = (
            _Run({id(hidden): "hidden"}, [repr((hidden.shape, hidden.dtype)), *_settings(layer)]),
            self._cached(),
        )
        self.runs.append(run)
        self._label(hidden)
        self._current = number
        result = forward(hidden)
        for name, tensor in self._cached().items():
            if tensor is not before.get(name):
                run.is_closed &= name in run.names
                run.steps.append(repr((self._label(before.get(name)), self._label(tensor))))
        run.steps.append(repr(self._label(hidden_of(result))))
        run.is_closed &= isinstance(result, Tensor) and (result.shape, result.dtype) == (hidden.shape, hidden.dtype)
        self._makers.pop(id(hidden_of(result)), None)
        self._current = -1
        return result

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace == "prim":  # it only asks for the device
            return result
        step = repr((op, tree_map(self._label, (args, kwargs))))
        made = [tensor for tensor in tree_leaves(result) if isinstance(tensor, Tensor)]
        self._alive += made
        if self._current >= 0:
            run = self.runs[self._current]
            run.steps.append(step)
            run.is_closed &= all(isinstance(size, int) for tensor in made for size in tensor.shape)
            for position, tensor in enumerate(made):
                run.labels.setdefault(id(tensor), (len(run.steps), position))
                self._makers[id(tensor)] = self._current
        return result

    def _label(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        self._alive.append(value)
        maker, name = self._makers.get(id(value), self._current), self._names.get(id(value))
        if maker != self._current:
            self.runs[maker].is_closed = False
        if name:
            self.users[name].add(self._current if self._current >= 0 else None)
        if self._current < 0:
            return None
        run = self.runs[self._current]
        if name and name not in run.names:
            run.names.append(name)
            run.labels[id(value)] = ("own", len(run.names), value.shape, value.dtype)
        return run.labels.get(id(value), ("shared", id(value)))

    def _cached(self) -> dict[str, Tensor]:
        return {interface.PAST + name: tensor for name, tensor in get_leaf_tensors(self._cache).items()}


def _settings(layer: torch.nn.Module) -> Iterator[str]:
    """They may matter only at other sizes than the recorded one."""
    for path, part in layer.named_modules():
        plain = {name: value for name, value in vars(part).items() if isinstance(value, (int, float, str))}
        yield repr((path, type(part), [item for item in plain.items() if item[0] != "layer_idx"]))
