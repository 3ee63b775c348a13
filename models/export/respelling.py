"""Other spellings for those of transformers' shared functions that cannot be traced for all sizes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map
from transformers.cache_utils import DynamicCompressedLayer

from moe_fuse.models.export.recurrences import SCANS

_aten = torch.ops.aten
_store_in_room: Any = DynamicCompressedLayer.update_compressed_states


@contextmanager
def respelled(model: torch.nn.Module) -> Iterator[None]:
    """While this lasts, the model can be traced but not run."""
    replacements = SCANS | {"select_topk_indices": _best_positions}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(DynamicCompressedLayer, "update_compressed_states", _store_groups))
        for source in {sys.modules[type(part).__module__] for part in model.modules()}:
            for name in replacements.keys() & vars(source).keys():
                stack.enter_context(mock.patch.object(source, name, replacements[name]))
        for part in model.modules():
            if type(part).__name__.endswith("RotaryEmbedding"):
                stack.enter_context(mock.patch.object(part, "forward", partial(_every_way, part, part.forward, ())))
        yield


def unsqueeze_as_real(module: torch.fx.GraphModule) -> None:
    """Rotary embeddings in complex numbers need an unsqueeze, which has an ONNX translation only for real ones."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_aten.unsqueeze.default):
        if node.meta["val"].is_complex():
            numbers, axis = node.args[0], node.args[1] % node.meta["val"].ndim
            with graph.inserting_before(node):
                pairs = graph.call_function(_aten.view_as_real.default, (numbers,))
                wider = graph.call_function(_aten.unsqueeze.default, (pairs, axis))
            pairs.meta["val"], wider.meta["val"] = (torch.view_as_real(x.meta["val"]) for x in (numbers, node))
            node.target, node.args = _aten.view_as_complex.default, (wider,)
    module.recompile()


def _every_way(
    module: torch.nn.Module, forward: Callable[..., Any], decided: tuple[bool, ...], /, *args: Any, **kwargs: Any
) -> Any:
    """Rotary embeddings may change with the last position. This takes each branch, and lets the graph choose.

    The first conditions come out as `decided`. Whatever a branch stores in the module is forgotten.
    """
    conditions: list[Tensor] = []

    def decide(condition: Tensor) -> bool:
        conditions.append(condition != 0)
        return len(conditions) > len(decided) or decided[len(conditions) - 1]

    with mock.patch.dict(vars(module)), mock.patch.dict(module._buffers), mock.patch.object(Tensor, "__bool__", decide):
        module._buffers.update({name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)})
        result = forward(*args, **kwargs)
    for at in reversed(range(len(decided), len(conditions))):
        other = _every_way(module, forward, (*decided, *[True] * (at - len(decided)), False), *args, **kwargs)
        result = tree_map(partial(torch.where, conditions[at]), result, other)
    return result


def _best_positions(scores: Tensor, budget: int, deterministic: bool = False) -> Tensor:
    """For sparse attention: always `budget` positions, however few there are, with -1 for each that is missing."""
    best, positions = pad(scores, (0, budget), value=-torch.inf).topk(budget)
    return positions.masked_fill(best == -torch.inf, -1)


def _store_groups(
    layer: Any, states: Tensor, counts: Tensor, tokens: int, group_size: int = 1, name: str = "indexer", *rest: Any
) -> Any:
    """Sparse attention caches a row for each group of positions. This makes room whether or not any is lacking."""
    if (held := layer.compressed_states.get(name)) is not None:
        lacking = (counts.shape[1] + group_size - 2) // group_size - held.shape[1]
        layer.compressed_states[name] = pad(held, (0, 0, 0, lacking))
    return _store_in_room(layer, states, counts, tokens, group_size, name, *rest)
