"""Gathers and scatters. An index may name the element's own token and one of its lanes, and nothing else."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from moe_fuse.passes.declined import Declined, Diagnosed
from moe_fuse.passes.tracing import algebra, folding, layout, merging, sizes
from moe_fuse.passes.tracing.alignment import align, checked, feature_axes, lift, lift_positions
from moe_fuse.passes.tracing.context import Context
from moe_fuse.passes.tracing.selections import EXPORT_AGAIN
from moe_fuse.passes.tracing.sizes import Size, divide, product_of
from moe_fuse.passes.tracing.terms import BOOL, INT64, Term, const, term
from moe_fuse.passes.tracing.traced import Axis, Factor, Kind, Traced, cell_array, each, factor_of
from moe_fuse.passes.weights import Lazy, lazy

_OTHER_TOKEN = "uses an index that is not the token's own position, a fixed lane or an expert's id"
_OVERWRITES = (
    "overwrites a token's earlier result where it should add to it, as `index_add` does when it is exported "
    f"without a reduction; {EXPORT_AGAIN}"
)
_TRUE = const(True, BOOL)


def gather(context: Context, data: Any, coordinates: Sequence[Any]) -> Traced:
    """The first axes of `data` are indexed, one by each coordinate. Its other axes broadcast with the coordinates'."""
    depth = len(coordinates)
    data = _indexable(lift(data), depth)
    if data.dims(Kind.TOKENS, Kind.SELECTION):
        coordinates = [lift_positions(context, coordinate) for coordinate in coordinates]
    data, *indices = align(context, [data, *(_spelled_out(c, depth) for c in coordinates)], apart=range(depth))
    data = _labelled(context, data, indices)
    split = data.dims_of(depth - 1).stop
    entries = data.cells.reshape((-1, *data.cells.shape[split:]))

    def picked(*cells: Term) -> Term:
        options = cell_array(cells[depth:], data.cells.shape[:split])
        return _pick(options, list(_lanes(context, data.axes[:depth], cells[:depth])))

    cells = each(picked, *(index.cells for index in indices), *(entries[number, ...] for number in range(len(entries))))
    return checked(context, Traced(data.axes[depth:], cells, data.dtype))


def gather_weights(bank: Lazy | np.ndarray, index: Traced) -> Traced | None:
    """`bank[index]`, unread, if the index holds experts' ids."""
    index = index.without_features(index.dims(Kind.FEATURES))
    if not all(cell.choices for cell in index.cells.flat) or bank.dtype == object:
        return None
    entries = lazy(bank).reshape((bank.shape[0], bank.size // bank.shape[0]))
    axes = feature_axes(bank.shape[1:])

    def entry(cell: Term) -> Term:
        position = _within(cell, bank.shape[0])
        return algebra.weights(entries, position) if isinstance(position, Term) else _fixed(entries, position)

    cells = each(entry, index.cells)
    return Traced(index.axes + axes, cells.reshape(cells.shape + (1,) * sum(map(len, axes))), bank.dtype)


def _fixed(entries: Lazy, position: int) -> Term:
    return algebra.weights(entries.narrow(0, range(position, position + 1)))


def scatter(context: Context, data: Any, coordinates: Sequence[Any], updates: Any, reduction: str) -> Traced:
    """After its indexed axes, `data` has size 1 wherever the coordinates list the writes."""
    if reduction not in ("none", "add"):
        raise Declined(f"has the reduction {reduction!r}, which is not understood")
    depth = len(coordinates)
    data = _indexable(lift(data), depth)
    listing = [axis for axis in range(depth, len(data.axes)) if not data.axes[axis]]
    coordinates = [_spelled_out(lift_positions(context, coordinate), depth) for coordinate in coordinates]
    data, updates, *indices = align(
        context, [data, _led(lift_positions(context, updates), depth), *coordinates], apart=range(depth)
    )
    dims = [dim for axis in listing for dim in updates.dims_of(axis)]
    factors = [updates.factors[dim] for dim in dims]
    if any(factor.kind in (Kind.FEATURES, Kind.MEMBERS) for factor in factors):
        raise Declined("writes single numbers of a row")
    spelled = [dim for dim, factor in zip(dims, factors, strict=True) if factor.kind is not Kind.TOKENS]
    columns = [value.spelled_out(spelled) for value in (updates, *indices)]
    guards = _guards(updates, dims)
    data = _labelled(context, data, indices)
    across_tokens = any(factor.kind is not Kind.LANES for factor in factors) and context.tokens != 1
    counts = across_tokens and not any(f.kind is not Kind.LANES for axis in data.axes[:depth] for f in axis)

    split = data.dims_of(depth - 1).stop
    old = data.spelled_out(d for d in range(split) if data.factors[d].kind is not Kind.TOKENS)
    shape = np.broadcast_shapes(old.shape[split:], guards.shape, *(column.shape for column in columns))
    kept = tuple(1 if dim in dims else length for dim, length in enumerate(shape))
    new = np.broadcast_to(old, old.shape[:split] + kept).copy()
    writes: dict[tuple[int, ...], list[tuple[Term, Term]]] = defaultdict(list)
    spread: list[Any] = [np.broadcast_to(array, shape) for array in (guards, *columns)]
    for spot in np.ndindex(*shape):
        guard, value, *cells = (array[spot] for array in spread)
        rest = tuple(0 if dim in dims else position for dim, position in enumerate(spot))
        for target, condition in _targets(list(_lanes(context, data.axes[:depth], cells)), old.shape[:split]):
            writes[target + rest].append((algebra.apply("And", guard, condition), value))
    for target, pairs in writes.items():
        pairs = [pair for pair in pairs if not pair[0].is_zero]
        if pairs:
            new[target] = (_counted if counts else _written)(context, new[target], pairs, reduction)

    axes = tuple(() if axis in listing else own for axis, own in enumerate(data.axes))
    result = Traced(axes, new.squeeze(tuple(split + dim for dim in dims)), data.dtype)
    if counts and result.dims(Kind.TOKENS, Kind.SELECTION):
        raise Declined(_OTHER_TOKEN)
    return checked(context, result)


def _led(value: Traced, depth: int) -> Traced:
    return replace(value, axes=((),) * depth + value.axes)


def _spelled_out(coordinate: Any, depth: int) -> Traced:
    lifted = lift(coordinate)
    is_uniform = all(cell.width == 1 for cell in lifted.cells.flat)
    if is_uniform and lifted.dims(Kind.FEATURES):
        factors = [Factor(Kind.LANES, f.size) if f.kind is Kind.FEATURES else f for f in lifted.factors]
        lifted = lifted.with_factors(factors, lifted.cells)
    return _led(lifted.without_features(lifted.dims(Kind.FEATURES)), depth)


def _indexable(data: Traced, depth: int) -> Traced:
    data = data.without_features(range(data.dims_of(depth - 1).stop)).merged()
    if any(sum(factor.kind is Kind.LANES for factor in axis) > 1 for axis in data.axes[:depth]):
        return data.merged(lanes=True)
    return data


def _guards(updates: Traced, dims: list[int]) -> np.ndarray:
    """Whether each write takes place."""
    for dim in dims:
        if selection := updates.factors[dim].selection:
            return cell_array(selection.keeps, [-1 if d == dim else 1 for d in range(updates.cells.ndim)])
    return cell_array([_TRUE], [1] * updates.cells.ndim)


def _labelled(context: Context, data: Traced, indices: Sequence[Traced]) -> Traced:
    """An axis of zeros holds nothing yet, so it becomes an axis of whatever its index counts."""
    for axis, index in enumerate(indices):
        dims, cell = data.dims_of(axis), index.first
        if len(dims) != 1 or data.factors[dims[0]].kind is not Kind.LANES or data.cells.shape[dims[0]] > 1:
            continue
        size = data.shape[axis]
        factors: Axis = ()
        if cell.op == "rank" and cell.data[0].size == size:
            factors = (cell.data[0].factor,)
        offset = _affine(cell)[0]
        for digit, symbol in context.digits.items():
            lanes = divide(size, digit.size)
            if isinstance(lanes, int) and sizes.symbols_of(symbol) & sizes.symbols_of(offset):
                orders = ((digit, *factor_of(Kind.LANES, lanes)), (*factor_of(Kind.LANES, lanes), digit))
                factors = orders[isinstance(offset - symbol * lanes, sizes.Polynomial)]
        if factors:
            shape = data.cells.shape
            data = data.replace_factor(
                dims[0], factors, data.cells.reshape(shape[: dims[0]] + (1,) * len(factors) + shape[dims[0] + 1 :])
            )
    return data


def _lanes(context: Context, axes: Sequence[Axis], cells: Sequence[Term]) -> Iterator[int | Term]:
    """For each factor of the indexed axes, the position in the cells: a number, or an id."""
    for axis, cell in zip(axes, cells, strict=True):
        kinds = [factor.kind for factor in axis]
        if not axis:
            if not isinstance(_within(cell, 1), int):
                raise Declined(_OTHER_TOKEN)
        elif kinds == [Kind.SELECTION] and cell.op == "rank" and cell.data[0] is axis[0].selection:
            yield cell.data[1]
        elif kinds == [Kind.LANES] and not isinstance(axis[0].size, int):
            raise Declined(_OTHER_TOKEN)
        elif kinds == [Kind.LANES]:
            yield _within(cell, axis[0].count)
        elif set(kinds) <= {Kind.TOKENS, Kind.LANES} and kinds.count(Kind.LANES) <= 1:
            lane = _lane_of_token(context, axis, cell)
            yield from (lane if kind is Kind.LANES else 0 for kind in kinds)
        else:
            raise Declined(_OTHER_TOKEN)


def _lane_of_token(context: Context, axis: Axis, cell: Term) -> int | Term:
    offset, index, scale = _affine(cell)
    rest = _in_smallest_digits(context, offset - context.token_part(axis))
    lanes = [number for number, factor in enumerate(axis) if factor.kind is Kind.LANES]
    count, stride = (axis[lanes[0]].count, product_of(f.size for f in axis[lanes[0] + 1 :])) if lanes else (1, 1)
    lane = divide(rest, stride)
    if index is None and isinstance(lane, int) and 0 <= lane < count:
        return lane
    if index is not None and isinstance(lane, int) and isinstance(step := divide(scale, stride), int):
        slot, table = algebra.function_of_id(index) or (index, None)
        if table is not None and ((table * step + lane >= 0) & (table * step + lane < count)).all():
            return _within(algebra.lookup(slot, table.astype(INT64) * step + lane), count)
    raise Declined(_OTHER_TOKEN)


def _in_smallest_digits(context: Context, position: Size) -> Size:
    """Writes the token's number in the two digits, such as batch and length, that the position also uses."""
    whole = context.digits.get(Factor(Kind.TOKENS, context.tokens))
    used = [d for d, symbol in context.digits.items() if sizes.symbols_of(symbol) & sizes.symbols_of(position)]
    parts = [digit for digit in used if digit.size != context.tokens]
    if whole is None or len(parts) != 2:
        return position
    inner, outer = sorted(parts, key=lambda digit: digit.stride != 1)
    if (inner.stride, outer.stride, inner.size * outer.size) != (1, inner.size, context.tokens):
        return position
    split = context.digits[outer] * outer.stride + context.digits[inner]
    return sizes.substitute(position, lambda s: split if s in sizes.symbols_of(whole) else sizes.Polynomial({(s,): 1}))


def _affine(cell: Term) -> tuple[Size, Term | None, Size]:
    """The integer as offset + index * scale."""
    if (size := algebra.size_of(cell)) is not None:
        return size, None, 0
    for known, other in (cell.args, cell.args[::-1]) if cell.op in ("Add", "Mul") else ():
        if (size := algebra.size_of(known)) is not None:
            offset, index, scale = _affine(other)
            return (offset + size, index, scale) if cell.op == "Add" else (offset * size, index, scale * size)
    return 0, cell, 1


def _within(cell: Term, count: int) -> int | Term:
    """An index into `count` entries, counted from the front."""
    if cell.op == "given" and not cell.domain:
        return term("given", cell.args, count, INT64) if count > 1 else cell
    slot, table = algebra.function_of_id(cell) or (None, np.array([cell.data if cell.op == "const" else count]))
    if not ((table >= -count) & (table < count)).all():
        is_id = slot is not None and cell.op == "id"
        raise Declined(f"has {count} entries for {len(table)} experts" if is_id else _OTHER_TOKEN)
    position = const(table[0] % count, INT64) if slot is None else algebra.lookup(slot, (table % count).astype(INT64))
    return int(position.data) if position.op == "const" else position


def _pick(options: np.ndarray, lanes: list[int | Term]) -> Term:
    lanes = [lane if length > 1 else 0 for lane, length in zip(lanes, options.shape, strict=True)]
    ids = [lane for lane in lanes if isinstance(lane, Term)]
    if len(ids) > 1:
        raise Declined("is indexed by two ids at once")
    found: Any = options[tuple(slice(None) if isinstance(lane, Term) else lane for lane in lanes)]
    if not ids:
        result: Term = found
        return result
    slot, table = algebra.function_of_id(ids[0]) or _no_id()
    return merging.choose(slot, found[table].tolist())


def _no_id() -> Any:
    raise Declined(_OTHER_TOKEN)


def _targets(lanes: list[int | Term], shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Term]]:
    """The cells that a write may reach, each with the condition for it."""
    ids = [(dim, lane) for dim, lane in enumerate(lanes) if isinstance(lane, Term)]
    fixed = [lane if isinstance(lane, int) else 0 for lane in lanes]
    if len(ids) > 1:
        raise Declined("is indexed by two ids at once")
    if not ids:
        yield tuple(fixed), _TRUE
    for dim, index in ids:
        for position in range(shape[dim]):
            yield (*fixed[:dim], position, *fixed[dim + 1 :]), equals(index, position)


def equals(index: Term, position: int) -> Term:
    if index.op == "id" and index.domain and position < index.domain:
        return algebra.case(position, {index: _TRUE}, const(False, BOOL))
    return algebra.apply("Equal", index, const(position, index.dtype))


def _counted(context: Context, old: Term, writes: list[tuple[Term, Term]], reduction: str) -> Term:
    """Writes from all tokens to one place can only count them."""
    if (
        reduction != "add"
        or any(value.op != "const" or value.data != 1 for _, value in writes)
        or old.dtype.itemsize < 4
    ):
        raise Declined("combines values of different tokens")
    flags = [algebra.cast(guard, INT64) for guard, _ in writes]
    return algebra.apply("Add", old, algebra.amount(context.count(flags), old.dtype))


def _written(_: Context, old: Term, writes: list[tuple[Term, Term]], reduction: str) -> Term:
    zero = const(0, old.dtype)
    if reduction == "none":
        guards, values = zip(*writes, strict=True)
        are_apart = all(algebra.vanishes(a, b) for number, a in enumerate(guards) for b in guards[:number])
        if len(set(values)) > 1 and not are_apart:
            if any(slot.op == "given" for guard in guards for slot in guard.covered):
                raise Diagnosed("keeps one value where a token names an expert twice, as ids that are given may")
            raise Diagnosed(_OVERWRITES) if any(v.layers for v in values) else Declined("writes twice to one place")
        if old.is_zero and are_apart:
            reduction = "add"
        elif are_apart and folding.is_float(old.dtype) and all(v.op == "Add" and old in v.args for v in values):
            reduction, writes = "add", [(guard, v.args[v.args[0] is old]) for guard, v in writes]
    if reduction == "add" and old.dtype != BOOL:
        return algebra.apply("Add", old, algebra.add(*(algebra.where(guard, value, zero) for guard, value in writes)))
    has_results = old.work and len(old.covered) > 1
    if has_results and any(not algebra.vanishes(old, g) and old.covered.keys() - v.covered.keys() for g, v in writes):
        raise Diagnosed(_OVERWRITES)
    for guard, value in writes:
        old = algebra.where(guard, value, old)
    return old


def coordinates_of(indices: Any) -> list[Any]:
    """Those along the last axis of a GatherND's or a ScatterND's indices."""
    if layout.is_constant(indices):
        return [indices.take(np.array(number), indices.ndim - 1) for number in range(indices.shape[-1])]
    last = indices.without_features(indices.dims_of(len(indices.axes) - 1)).merged(lanes=True)
    if not last.axes[-1]:
        return [replace(last, axes=last.axes[:-1])]
    if [factor.kind for factor in last.axes[-1]] != [Kind.LANES]:
        raise Declined(_OTHER_TOKEN)
    cells = last.spelled_out([last.cells.ndim - 1])
    return [Traced(last.axes[:-1], cells[..., number], last.dtype) for number in range(cells.shape[-1])]


def without_columns(coordinates: list[Any], width: Size) -> list[Any] | None:
    """Coordinates that list every column of some rows, as a boolean mask gives them, as those of the rows."""
    *leading, last = coordinates
    if not isinstance(last, Traced) or not isinstance(width, int) or len(last.axes) != 1 or not leading:
        return None
    columns = algebra.weights(lazy(np.arange(width).reshape(1, -1)))
    if last.factors[-1:] != (Factor(Kind.FEATURES, width),) or any(cell is not columns for cell in last.cells.flat):
        return None
    if any(cell.width > 1 for coordinate in leading for cell in coordinate.cells.flat):
        return None
    return [Traced((coordinate.axes[0][:-1],), coordinate.cells[..., 0], INT64) for coordinate in leading]
