"""Other spellings for those of transformers' shared functions that cannot be traced for all sizes."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_fuse.models.export.recurrences import SCANS

_aten = torch.ops.aten


@contextmanager
def respelled(model: torch.nn.Module) -> Iterator[None]:
    """While this lasts, the model can be traced but not run."""
    replacements = SCANS | {"select_topk_indices": _best_positions}
    with ExitStack() as stack:
        for source in {sys.modules[type(part).__module__] for part in model.modules()}:
            for name in replacements.keys() & vars(source).keys():
                stack.enter_context(mock.patch.object(source, name, replacements[name]))
        yield


def unsqueeze_as_real(graph: torch.fx.Graph) -> None:
    """Rotary embeddings in complex numbers need an unsqueeze, which has an ONNX translation only for real ones."""
    for node in graph.find_nodes(op="call_function", target=_aten.unsqueeze.default):
        if node.meta["val"].is_complex():
            numbers, axis = node.args[0], node.args[1] % node.meta["val"].ndim
            with graph.inserting_before(node):
                pairs = graph.call_function(_aten.view_as_real.default, (numbers,))
                wider = graph.call_function(_aten.unsqueeze.default, (pairs, axis))
            pairs.meta["val"], wider.meta["val"] = (torch.view_as_real(x.meta["val"]) for x in (numbers, node))
            node.target, node.args = _aten.view_as_complex.default, (wider,)


def _best_positions(scores: Tensor, budget: int, deterministic: bool = False) -> Tensor:
    """For sparse attention: always `budget` positions, however few there are, with -1 for each that is missing."""
    best, positions = pad(scores, (0, budget), value=-torch.inf).topk(budget)
    return positions.masked_fill(best == -torch.inf, -1)
