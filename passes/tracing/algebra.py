"""Makes terms. These are all the rules under which a step is dropped or moved, and each holds for every input.

One thing is taken for granted: that zero times a value is zero, so an unchosen expert's overflow spoils nothing.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from moe_fuse.passes.declined import Declined
from moe_fuse.passes.tracing import folding
from moe_fuse.passes.tracing.sizes import COMPARISONS, Size, coefficients_of, least
from moe_fuse.passes.tracing.terms import BOOL, ID_OPERATORS, INT64, Table, Term, const, differ, term
from moe_fuse.passes.weights import Lazy

_LARGEST_CASE = 1 << 16
_LARGEST_FACTORS = 64, 1 << 30  # of a size or a position: in a 32-bit type, and in int64
_OF_ONE_ID = ID_OPERATORS | {"case", "const", "lookup"}
_NO_ARITHMETIC = frozenset({"Cast", "Where", "Max", "Min", "Neg", "Abs", *COMPARISONS})
# Arguments at which a function's value is exact.
_EXACT_POINTS = {("Sigmoid", -np.inf): 0, ("Exp", -np.inf): 0} | {
    (op, 0): 0 for op in ("Elu", "Erf", "HardSwish", "LeakyRelu", "Mish", "Relu", "Selu", "Softsign", "Tanh")
}
# These hold every count and position exactly, up to the 2**23 rows that are taken to be the most.
_COUNTING_TYPES = (*folding.INDEX_TYPES, FLOAT32, np.dtype(np.float64))


def amount(size: Size, dtype: DType = INT64) -> Term:
    return const(size, dtype) if isinstance(size, int) else term("amount", (), size, dtype)


def size_of(value: Term) -> Size | None:
    """The integer that a term is, where it needs no data."""
    if value.op == "const" and value.dtype in _COUNTING_TYPES and float(value.data).is_integer():
        return int(value.data)
    size: Size | None = value.data if value.op == "amount" else None
    return size


def apply(op: str, *args: Term, dtype: DType | None = None, attributes: Hashable = None) -> Term:
    """An element-wise ONNX operator. Only Cast needs `dtype`."""
    if dtype is None:
        dtype = BOOL if op in COMPARISONS else args[op == "Where"].dtype
    if op == "Where":
        return where(*args)
    for rule in _RULES:
        if (result := rule(op, args, dtype, attributes)) is not None:
            return result
    return term(op, args, attributes, dtype, max(arg.width for arg in args))


def add(*args: Term) -> Term:
    """In a balanced tree, which stays shallow."""
    half = len(args) // 2
    return apply("Add", add(*args[:half]), add(*args[half:])) if half else args[0]


def cast(value: Term, dtype: DType) -> Term:
    return apply("Cast", value, dtype=dtype)


def where(condition: Term, then: Term, otherwise: Term) -> Term:
    args, zero = (condition, then, otherwise), const(0, then.dtype)
    if condition.op == "const" or then is otherwise:
        return then if condition.data else otherwise
    if then.op == "Add" and otherwise in then.args and folding.is_float(then.dtype):
        added = then.args[then.args[0] is otherwise]
        return apply("Add", otherwise, where(condition, added, zero))
    is_flag = condition.op == "case" and then.op == otherwise.op == "const"  # quicker by cases than by a table
    if not is_flag and (table := _tabulated("Where", args, then.dtype, None)) is not None:
        return table
    if condition.op == "case":
        if otherwise.covered and vanishes(otherwise, condition):
            return apply("Add", otherwise, where(condition, then, zero))
        return _by_case(lambda *each: where(*each), args, condition)
    if otherwise.is_zero and then.layers and not then.indices and (found := function_of_id(condition)):
        return add(*(case(int(value), {found[0]: then}, zero) for value in np.flatnonzero(found[1])))
    return term("Where", args, None, then.dtype, max(arg.width for arg in args))


def case(value: int, hits: dict[Term, Term], miss: Term) -> Term:
    """`hits[slot]` if that slot holds the id `value`, which at most one of them can; otherwise `miss`."""
    if len(hits) == next(iter(hits)).domain and len(set(hits.values())) == 1:
        return next(iter(hits.values()))  # there are as many slots as ids, so one of them holds it
    slots = sorted((slot for slot, hit in hits.items() if hit is not miss), key=id)
    if not slots:
        return miss
    args = (miss, *(hits[slot] for slot in slots))
    return term("case", args, (value, tuple(slots)), miss.dtype, max(arg.width for arg in args))


def hits_of(value: Term) -> dict[Term, Term]:
    return dict(zip(value.data[1], value.args[1:], strict=True))


def casewise(function: Callable[..., Term], *args: Term) -> Term | None:
    """Applies `function` in each case, if the operands' cases are about one id and exclude each other."""
    cases = [arg for arg in args if arg.op == "case"]
    if cases and all(_agree(cases[0], other) for other in cases[1:]):
        return _by_case(function, args, cases[0])
    return None


def vanishes(value: Term, condition: Term) -> bool:
    """Whether `value` is zero wherever the condition, a case, is true."""
    if value.is_zero:
        return True
    if condition.op != "case" or not condition.is_sparse or not value.is_sparse:
        return False
    bit, pairs = 1 << condition.data[0], itertools.product(condition.data[1], value.covered.items())
    return all(not ids & bit if a is b else ids == bit and differ(a, b) for a, (b, ids) in pairs)


def function_of_id(value: Term) -> tuple[Term, Array] | None:
    """The id and the value for each of its values, if nothing else matters to the term."""
    if value.op in ID_OPERATORS and value.domain:
        return value, np.arange(value.domain, dtype=value.dtype)
    if value.op == "lookup":
        return value.args[0], value.data.values
    if value.op == "case" and len(value.args) == 2 and all(arg.op == "const" for arg in value.args):
        slot = value.data[1][0]
        if slot.domain:
            table = np.full(slot.domain, value.args[0].data, value.dtype)
            table[value.data[0]] = value.args[1].data
            return slot, table
    return None


def lookup(slot: Term, table: Array) -> Term:
    if (table == table[0]).all():
        return const(table[0], table.dtype)
    if table.dtype == slot.dtype and (table == np.arange(len(table))).all():
        return slot
    if len(hot := np.flatnonzero(table)) == 1:
        return case(int(hot[0]), {slot: const(table[hot[0]], table.dtype)}, const(0, table.dtype))
    return term("lookup", (slot,), Table.of(np.ascontiguousarray(table)), table.dtype)


def weights(bank: Lazy, index: Term | None = None) -> Term:
    """`bank` has one entry, or one for each value of `index`."""
    width = bank.size // bank.shape[0]
    if width > 1 or bank.ndim > 2:
        return term("weights", () if index is None else (index,), bank, bank.dtype, width)
    values = np.asarray(bank.read()).reshape(-1)
    if index is None:
        return const(values[0], bank.dtype)
    slot, positions = function_of_id(index) or _not_an_id()
    return lookup(slot, values[positions])


def _not_an_id() -> Any:
    raise Declined("chooses weights by something other than an expert's id")


def _agree(a: Term, b: Term) -> bool:
    return a.data[0] == b.data[0] and all(x is y or differ(x, y) for x in a.data[1] for y in b.data[1])


def _by_case(function: Callable[..., Term], args: Sequence[Term], leader: Term) -> Term:
    opened: dict[Term, dict[Term, Term]] = {leader: hits_of(leader)}
    for arg in args:
        if arg.op == "case" and all(_agree(arg, other) for other in opened):
            opened[arg] = hits_of(arg)

    def at(slot: Term | None) -> Term:
        return function(*(opened[arg].get(slot, arg.args[0]) if arg in opened else arg for arg in args))  # type: ignore[arg-type]

    slots = {slot for hits in opened.values() for slot in hits}
    return case(leader.data[0], {slot: at(slot) for slot in slots}, at(None))


def _identities(op: str, args: Sequence[Term], dtype: DType, _: Hashable) -> Term | None:
    if op == "Cast":
        inner = args[0]
        if inner.op == "Cast" and is_widening(inner) and inner.args[0].dtype == dtype:
            return inner.args[0]
        return inner if inner.dtype == dtype else None
    for known, other in itertools.permutations(args) if len(args) == 2 else ():
        if known.op != "const" or other.op == "const":
            continue
        is_second = known is args[1]
        if (op, known.data) in (("Add", 0), ("Mul", 1), ("And", True), ("Or", False)):
            return other
        if is_second and (op, known.data) in (("Sub", 0), ("Div", 1), ("Pow", 1)):
            return other
        if (op, known.data) in (("Max", -np.inf), ("Min", np.inf)):
            return other
        if (op, known.data) in (("Mul", 0), ("And", False), ("Or", True)) or (op == "Div" and args[0].is_zero):
            return known
    return None


def is_widening(value: Term) -> bool:
    """Whether it is a Cast that changes no value."""
    return value.op == "Cast" and folding.is_widening(value.args[0].dtype, value.dtype)


def _on_constants(op: str, args: Sequence[Term], dtype: DType, attributes: Hashable) -> Term | None:
    if args[0].op == "weights" and op == "Cast":
        return weights(folding.cast(args[0].data, dtype), *args[0].args)
    if any(arg.op != "const" for arg in args):
        return None
    if (op, args[0].data) in _EXACT_POINTS:
        return const(_EXACT_POINTS[op, args[0].data], dtype)
    result = _computed(op, [np.array(arg.data, arg.dtype) for arg in args], dtype, attributes)
    return None if result is None else const(result, dtype)


def _computed(op: str, arrays: Sequence[Array], dtype: DType, attributes: Hashable) -> Array | None:
    """The result, where every runtime gives the same one."""
    if dtype in (FLOAT16, BFLOAT16) and op not in _NO_ARITHMETIC and not all(np.isin(a, (0, 1)).all() for a in arrays):
        return None  # a runtime may hold such a result in float32
    if op == "Cast":
        return np.asarray(folding.cast(arrays[0], dtype))
    if op == "Mod" and dtype.kind in "iu" and np.all(arrays[1]):
        return np.asarray((np.fmod if attributes == (("fmod", 1),) else np.mod)(*arrays))
    if op == "Relu" or (op == "Pow" and not arrays[0].any() and (arrays[1] > 0).all()):
        return np.asarray(np.maximum(arrays[0], np.zeros((), dtype)))
    return np.asarray(folding.EXACT[op](*arrays), dtype) if op in folding.EXACT else None


def _on_amounts(op: str, args: Sequence[Term], dtype: DType, _: Hashable) -> Term | None:
    is_rounding = op == "Floor" or (op == "Cast" and dtype in folding.INDEX_TYPES)
    if is_rounding and args[0].op == "Div" and (quotient := _floor_quotient(*args[0].args)) is not None:
        return amount(quotient, dtype)
    if op in ("Abs", "Sign") and args[0].op == "Div" and _floor_quotient(*args[0].args) is not None:
        return args[0] if op == "Abs" else apply("Sign", args[0].args[0])
    if op == "Mul" and (signed := next((arg for arg in args if arg.op == "Sign"), None)):
        return _times_sign(signed.args[0], args[args[0] is signed])
    if all(arg.op != "amount" for arg in args):
        return None
    sizes = [size for arg in args if (size := size_of(arg)) is not None]
    if len(sizes) < len(args):
        return None
    if not all(_is_moderate(size, arg.dtype) for size, arg in zip(sizes, args, strict=True)):
        return None
    if op == "Cast" and dtype == BOOL:
        return const(True, BOOL) if (least(sizes[0]) or 0) > 0 else None
    if op in ("Cast", "Floor", "Ceil"):
        return amount(sizes[0], dtype) if dtype in _COUNTING_TYPES and _is_moderate(sizes[0], dtype) else None
    if op == "Div" and folding.is_float(dtype):
        quotient = _floor_quotient(*args)
        return amount(quotient, dtype) if quotient is not None and quotient * sizes[1] == sizes[0] else None
    result = folding.size_result(op, *sizes)
    if result is None or dtype == BOOL:
        return None if result is None else const(result, dtype)
    return amount(result, dtype) if _is_moderate(result, dtype) else None


def _is_moderate(size: Size, dtype: DType) -> bool:
    """Whether the type holds it exactly, so that what is added and taken away again cancels."""
    return all(abs(factor) <= _LARGEST_FACTORS[dtype == INT64] for factor in coefficients_of(size).values())


def _floor_quotient(dividend: Term, divisor: Term) -> Size | None:
    """Exporters spell `position // k` in floating point too."""
    a, b = size_of(dividend), size_of(divisor)
    return None if a is None or b is None else folding.size_result("Div", a, b)


def _times_sign(signed: Term, factor: Term) -> Term | None:
    """A whole quotient times the sign of its dividend, which is 1 unless both are 0."""
    a, b = size_of(signed), size_of(factor)
    if a is None or b is None or not folding.size_result("GreaterOrEqual", b, 0):
        return None
    return factor if folding.size_result("GreaterOrEqual", a, b) else None


def _on_open_id(op: str, args: Sequence[Term], dtype: DType, _: Hashable) -> Term | None:
    """An id of unknown range can still be compared with a number."""
    if op == "Cast" and args[0].op == "given" and not args[0].domain and dtype == INT64:
        return term("given", (cast(args[0].args[0], dtype),), None, dtype)
    for slot, number in itertools.permutations(args) if op == "Equal" else ():
        if slot.op == "given" and not slot.domain and number.op == "const" and 0 <= number.data < _LARGEST_CASE:
            return case(number.data, {slot: const(True, BOOL)}, const(False, BOOL))
    return None


def _on_cases(op: str, args: Sequence[Term], dtype: DType, attributes: Hashable) -> Term | None:
    # A sum of different experts' results, or of one with a residual, must stay a flat sum.
    if op == "Add" and any(arg.op != "case" and not arg.is_static for arg in args):
        return None
    if any(arg.indices for arg in args) and not any(arg.is_sparse for arg in args):
        return None
    # Of two ids, either may be the exception; a table settles which.
    has_two_ids = all(arg.op != "case" or arg.data[1][0].domain == 2 for arg in args)
    if has_two_ids and (table := _tabulated(op, args, dtype, attributes)) is not None:
        return table
    result = casewise(lambda *each: apply(op, *each, dtype=dtype, attributes=attributes), *args)
    return _tabulated(op, args, dtype, attributes) if result is None else result


def _tabulated(op: str, args: Sequence[Term], dtype: DType, attributes: Hashable) -> Term | None:
    """Computes a function of one id for every value of that id."""
    if any(arg.op not in _OF_ONE_ID for arg in args):
        return None
    slots, arrays = set(), []
    for arg in args:
        if arg.op == "const":
            arrays.append(np.array(arg.data, arg.dtype))
        elif found := function_of_id(arg):
            slots.add(found[0])
            arrays.append(found[1])
        else:
            return None
    table = _computed(op, arrays, dtype, attributes) if len(slots) == 1 else None
    return None if table is None else lookup(slots.pop(), table)


_RULES = (_identities, _on_constants, _on_amounts, _on_open_id, _on_cases, _tabulated)
