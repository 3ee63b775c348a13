"""What lies around a replaced value: the nodes that stay, and the inputs at which the check cuts it out."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from moe_fuse.arrays import BFLOAT16, FLOAT16
from moe_fuse.checking.subject import Cut, Slot
from moe_fuse.passes.declined import Declined, Diagnosed
from moe_fuse.passes.description import Existing, Operand, operands_of, standard
from moe_fuse.passes.graph import SHAPE_READERS, Graph, Node, Source
from moe_fuse.passes.reading.sources import Sources
from moe_fuse.passes.reading.sums import Mixture
from moe_fuse.passes.tracing import folding, layout
from moe_fuse.passes.tracing.sizes import Size, Symbol, substitute, symbols_of
from moe_fuse.passes.tracing.terms import Choice, Term, subterms
from moe_fuse.passes.tracing.trace import Outcome, Trace
from moe_fuse.passes.tracing.traced import Kind, Traced

_MEMBERS = 3  # rows for each token in the check, where their number is open
_LOOK_AHEAD = 16
_SUMS = frozenset({"Add", "Sub", "Sum"})
_KEEPS_SUMS = _SUMS | layout.RESHAPES.keys() | {"Cast", "Transpose"}


def names_read(*values: Operand) -> list[str]:
    return list(dict.fromkeys(value.name for value in operands_of(*values) if isinstance(value, Existing)))


def needed_since(graph: Graph, names: Iterable[str], start: int, stops: Collection[str] = ()) -> list[Node]:
    """The ancestors from position `start` on."""

    def recent(values: Iterable[str]) -> list[str]:
        return [name for name in values if graph.position(name) >= start and name not in stops]

    return graph.ancestors(recent(names), lambda node: recent(node.reads))


def release_experts(
    trace: Trace, outcome: Outcome, kept: list[str], sources: Sources, fused: Collection[str]
) -> dict[str, Operand]:
    """Makes sure that the original's products go. Returns new values for the Shape nodes that would keep them."""
    graph = trace.graph
    products = {node for bit, node in enumerate(trace.products) if outcome.products >> bit & 1}
    start = min(node.index for node in products)
    staying = products.intersection(needed_since(graph, kept, start, fused))
    products -= staying
    last = graph.producers[outcome.name]
    region = needed_since(graph, [outcome.name], start, fused)
    inner = set(products)
    for node in region:
        if node.op not in SHAPE_READERS and any(graph.producers.get(name) in inner for name in node.reads):
            inner.add(node)
    if not products:
        raise Declined("the experts' own products are needed to compute their weights", last)
    # Computed twice, it would round in two ways, and the difference would show where the two cancel.
    for node in sorted(staying, key=lambda node: node.index):
        if isinstance(value := trace.values[node.outputs[0]], Traced) and _is_experts_work(value):
            raise Diagnosed(
                f"the result of this {node.proto.op_type}, a step inside the experts, is also read by nodes that stay",
                node,
            )

    shapes: dict[str, Operand] = {}
    going = {last}
    for node in reversed(region):
        names = [name for name in node.outputs if name and name != outcome.name]
        readers = {reader for name in names for reader in graph.consumers[name]} - going
        if node in inner:
            for reader in [reader for reader in readers if reader.op in SHAPE_READERS]:
                shapes[reader.outputs[0]] = _shape_read(trace, reader, sources)
                readers.remove(reader)
        if not readers and not any(name in graph.outputs or name in kept for name in names):
            going.add(node)
        elif node in inner:
            raise Diagnosed(
                f"the result of this {node.proto.op_type}, a step inside the experts, is also used elsewhere", node
            )
    return shapes


def _is_experts_work(value: Traced) -> bool:
    return bool(value.first.indices or value.dims(Kind.LANES) or value.dims(Kind.SELECTION))


def require_no_cancelling(trace: Trace, output: str, addend: Term) -> None:
    """The addend now comes last. That only moves the sum's rounding, unless the addend is taken away again."""
    graph, own, names = trace.graph, _leaves([addend]), [output]
    for name in itertools.islice(names, _LOOK_AHEAD):
        for node in graph.data_consumers(name):
            others = [trace[other] for other in node.data_inputs if other not in names] if node.op in _SUMS else []
            cells = [cell for other in others if isinstance(other, Traced) for cell in other.cells.flat]
            again = [cell for cell in cells if not cell.layers and own & _leaves([cell])]
            if again and (node.op == "Sub" or any(map(_may_negate, subterms(*again, addend)))):
                raise Diagnosed(
                    "what is added among the experts' results is taken away again, which bares its rounding", node
                )
            names += node.outputs[:1] if node.op in _KEEPS_SUMS else ()


def _may_negate(step: Term) -> bool:
    return step.op in ("Neg", "Sub") or (step.op == "const" and step.data < 0)


def _shape_read(trace: Trace, reader: Node, sources: Sources) -> Operand:
    sizes = trace[reader.outputs[0]]
    try:
        if not isinstance(sizes, np.ndarray):
            raise Declined("its sizes are not known")
        shape = sources.shape(tuple(sizes.ravel().tolist()))
    except Declined:
        raise Diagnosed("the number of tokens that an expert takes is also used elsewhere", reader) from None
    return standard("Identity", shape) if sizes.ndim else standard("Reshape", shape, [])


@dataclass(frozen=True)
class Surroundings:
    trace: Trace
    start: Node  # the choice, or the first reader of given ids
    fused: Collection[str]

    def cut(self, output: str, kept: list[str], mixture: Mixture, experts: int, members: Size) -> Cut:
        trace, context = self.trace, self.trace.context
        names = self._inputs([output, *kept])
        choices = {choice for index in mixture.ids for choice in index.choices}
        keys = [choice.keys for choice in choices if isinstance(choice, Choice)]
        widest = max((key.width for key in keys), default=0)
        terms = subterms(*mixture.rows, *(mixture.mix or ()), *keys)
        logits = {
            name: axis
            for name in _leaves(keys) & names.keys()
            if (axis := _feature_axis(trace.values[name], widest)) is not None
        }
        given = _leaves(choice for choice in choices if isinstance(choice, Term))
        multiplied = _leaves(part.args[0] for part in terms if part.op == "product")
        return Cut(
            output,
            lambda count: _slots(names, context.tokens, members, count),
            experts,
            len(mixture.ids),
            rows=tuple(name for name in names if name in multiplied and name not in logits and name not in given),
            logits=logits,
            ids={name: experts for name in names if name in given},
            has_16_bit_steps=any(part.dtype in (FLOAT16, BFLOAT16) for part in terms),
            keeps_ties=not context.changes_ties,
            place=trace.graph.places.__getitem__,
        )

    def _inputs(self, roots: list[str]) -> dict[str, Slot]:
        """Whatever hangs on the choice is inside, also where the trace did not look into it. Sizes are symbols."""
        trace, graph = self.trace, self.trace.graph
        routed = {self.start}
        for later in needed_since(graph, roots, self.start.index, self.fused):
            if any(graph.producers.get(name) in routed for name in later.reads):
                routed.add(later)
        after_fused = set(self.fused)
        for later in needed_since(graph, roots[1:], self.start.index, self.fused):
            if later in routed and not after_fused.isdisjoint(later.reads):
                after_fused.update(later.outputs)

        inputs: dict[str, Slot] = {}
        pending, seen = list(roots), set()
        while pending:
            name = pending.pop()
            source, node = graph.source(name), graph.producers.get(name)
            if name in seen or source is Source.CONSTANTS or name in graph.overridable:
                continue
            seen.add(name)
            is_traced = name in trace.values and name not in trace.leaves
            known = trace.statics[name] if node not in routed else None
            if isinstance(known, np.ndarray):
                inputs[name] = Slot(known.shape, folding.type_of(known), known)
            elif node and (
                name == roots[0] or is_traced or source is Source.SHAPES or (node in routed and name not in after_fused)
            ):
                pending += node.reads
            elif outline := trace.statics.outline(name):
                inputs[name] = Slot(outline.shape, outline.dtype)  # type: ignore[arg-type]
            else:
                raise Declined(f"the shape of {name!r} cannot be worked out, so a fusion cannot be checked")
        return inputs


def _leaves(terms: Iterable[Term]) -> set[str]:
    return {part.data[0] for part in subterms(*terms) if part.op == "input"}


def _feature_axis(value: Traced, width: int) -> int | None:
    axes = (axis for axis, factors in enumerate(value.axes) if [f.kind for f in factors] == [Kind.FEATURES])
    return next(axes, None) if value.width == width else None


def _slots(inputs: Mapping[str, Slot], tokens: Size, members: Size, count: int) -> dict[str, Slot]:
    """With numbers for the symbols, such that there are about `count` tokens."""
    free = sorted(_free_symbols(tokens))
    values = dict.fromkeys(_free_symbols(members), _MEMBERS) | dict.fromkeys(free, 1)
    if free:
        values[free[0]] = 2 if len(free) > 1 and count > 3 else 1
        values[free[-1]] = -(-count // values[free[0]])

    def number(size: Size) -> int:
        def value_of(symbol: Symbol) -> int:
            return symbol.recipe[0](*map(number, symbol.recipe[1])) if symbol.recipe else values.get(symbol, 1)

        result = substitute(size, value_of)
        assert isinstance(result, int)
        return result

    def fixed(slot: Slot) -> np.ndarray | None:
        if slot.fixed is None or slot.fixed.dtype != object:
            return slot.fixed
        return np.array([number(size) for size in slot.fixed.flat], slot.dtype).reshape(slot.fixed.shape)

    return {name: Slot(tuple(map(number, slot.shape)), slot.dtype, fixed(slot)) for name, slot in inputs.items()}


def _free_symbols(size: Size) -> set[Symbol]:
    return {
        free
        for symbol in symbols_of(size)
        for free in (set().union(*map(_free_symbols, symbol.recipe[1])) if symbol.recipe else {symbol})
    }
