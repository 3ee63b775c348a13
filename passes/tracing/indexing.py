"""Gathers and scatters of cells, element by element."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from moe_fuse.arrays import Array
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.tracing import concrete
from moe_fuse.passes.tracing.algebra import Algebra
from moe_fuse.passes.tracing.cells import (
    Cells,
    Regrouped,
    aligned,
    constant_cells,
    first_if_uniform,
    fold,
    formula_ids,
    like,
    token_numbers,
)
from moe_fuse.passes.tracing.layout import Tensor, settled, whole_rows

_OVERWRITES = (
    "overwrites a token's earlier result where it should add to it, so the export is wrong; "
    "export again with torch.onnx.export(dynamo=True), which keeps index_add"
)


def _per_cell(cells: Cells, indices: Tensor) -> Array:
    """Indices that were repeated along the feature axis, once for each row."""
    array: Array = concrete.array(indices)
    if cells.axis is None:
        return array
    once = first_if_uniform(array, cells.axis)
    if array.shape[cells.axis] != cells.width or once.shape[cells.axis] != 1:
        raise Declined("treats the features of a row differently")
    return once


def _element_positions(node: Node, cells: Cells, indices: Tensor) -> Array:
    axis = normalize_axis_index(node.attributes.get("axis", 0), cells.ndim)
    if axis == cells.axis:
        raise Declined("picks single features out of a row")
    picks = _per_cell(cells, indices)
    coordinates: list[Array] = list(np.indices(picks.shape, sparse=True))
    coordinates[axis] = picks
    return np.asarray(np.arange(cells.codes.size).reshape(cells.codes.shape)[tuple(coordinates)])


def _gather_elements(node: Node, cells: Cells | Regrouped, indices: Tensor) -> Cells:
    source: Cells = settled(cells)
    return replace(source, codes=source.codes.ravel()[_element_positions(node, source, indices)])


def _loses_results(algebra: Algebra, old: Array, new: Array) -> bool:
    """Whether a token's weighted rows give way to others of the same token that do not include them."""
    if (token_numbers(old) != token_numbers(new))[token_numbers(old) >= 0].any():
        return False
    pairs = set(zip(formula_ids(old).tolist(), formula_ids(new).tolist(), strict=True))
    return any(not algebra.formulas[was].weights <= algebra.formulas[now].weights for was, now in pairs)


def _scatter(node: Node, target: Cells, positions: Array, updates: Array) -> Cells:
    if positions.size != updates.size:
        raise ValueError("the updates do not match the indices")
    codes, positions, updates = target.codes.flatten(), positions.ravel(), updates.ravel()
    reduction = node.attributes.get("reduction", "none")
    if reduction == "none":
        loses_results = target.axis is not None and _loses_results(target.algebra, codes[positions], updates)
        codes[positions] = updates
        if loses_results or (codes[positions] != updates).any():
            raise Declined(_OVERWRITES)
    elif reduction == "add":
        while len(positions):
            distinct, first = np.unique(positions, return_index=True)
            codes[distinct] = fold(target.algebra, lambda a, b: a + b, np.stack([codes[distinct], updates[first]], -1))
            positions, updates = np.delete(positions, first), np.delete(updates, first)
    else:
        raise Declined(f"combines the experts by {reduction!r}, not by adding them")
    return replace(target, codes=codes.reshape(target.codes.shape))


def _scatter_elements(node: Node, data: Tensor, indices: Tensor, updates: Tensor) -> Cells:
    target, source = aligned([settled(data), settled(updates)])
    return _scatter(node, target, _element_positions(node, target, indices), source.codes)


def _scatter_nd(node: Node, data: Tensor, indices: Tensor, updates: Tensor) -> Cells:
    coordinates, data = concrete.array(indices), settled(data)
    rows = updates.rows if isinstance(updates, Regrouped) else updates
    if isinstance(data, Cells) and (data.axis is not None or not isinstance(rows, Cells) or rows.axis is None):
        target = data
    elif isinstance(updates, Regrouped):
        target = constant_cells(rows.algebra, data, data.ndim - 1, rows.width)
    else:
        target = like(rows, data, data.ndim)
    if target.axis is not None and target.axis < coordinates.shape[-1]:
        coordinates = whole_rows(target, coordinates)
    shape = (math.prod(coordinates.shape[:-1]), *target.shape[coordinates.shape[-1] :])
    if math.prod(shape) != math.prod(updates.shape):
        raise ValueError("the updates do not match the indices")
    source = like(target, settled(updates.reshape(shape)), len(shape))
    places = np.arange(target.codes.size).reshape(target.codes.shape)[tuple(np.moveaxis(coordinates, -1, 0))]
    return _scatter(node, target, np.asarray(places), source.codes)


def _where(_: Node, condition: Tensor, chosen: Tensor, other: Tensor) -> Cells:
    shape = np.broadcast_shapes(condition.shape, chosen.shape, other.shape)
    yes, no = (cells.broadcast(shape) for cells in aligned([settled(chosen), settled(other)]))
    mask = _per_cell(yes, np.broadcast_to(concrete.array(condition), shape))
    return replace(yes, codes=np.where(mask, yes.codes, no.codes))


OPERATORS: dict[str, Callable[..., Cells]] = {
    "GatherElements": _gather_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Where": _where,
}
