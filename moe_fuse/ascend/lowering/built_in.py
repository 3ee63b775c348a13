"""Turns the `moe_fuse` nodes into CANN's own MoE operators. What those lack becomes standard nodes."""

import math

import numpy as np
from onnx import NodeProto, TensorProto, helper

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.ascend import limits, vendor
from moe_fuse.ascend.lowering import experts
from moe_fuse.ascend.lowering.draft import Constant, Draft
from moe_fuse.ascend.lowering.rewriting import rewrite_fused
from moe_fuse.ascend.lowering.site import INT32, INT64, Site
from moe_fuse.choices import DEFAULT_SOC
from moe_fuse.graph import facts, walk
from moe_fuse.operators import definitions
from moe_fuse.operators.bodies import routing
from moe_fuse.operators.bodies.experts import epilogue
from moe_fuse.operators.definitions import GroupedMatmul, MoEDispatch, MoERouter

_NEGLIGIBLE = 1e-11  # beside a sum of scores, which is at least 1/1024


def lower_to_built_in(draft: Draft, soc: str = DEFAULT_SOC) -> None:
    mapping = _Mapping(draft, soc)
    rules = {"MoERouter": mapping.router, "MoEDispatch": mapping.dispatch, "GroupedMatmul": mapping.product}
    rewrite_fused(draft, rules | {"MoECombine": mapping.combine})
    experts.attach_bodies(draft)


def _add(site: Site, op: vendor.BuiltIn, inputs: list[str], dtype: DType) -> list[str]:
    """`dtype` is that of the first input."""
    op.add_to(site, inputs)
    outputs = list(site.nodes[-1].output)
    signature = next((types for types in op.signatures if types[0] == dtype), op.signatures[0])
    shapes = op.output_shapes([facts.shape_of(site.draft.types, name) or [None, None] for name in inputs if name])
    for name, kind, shape in zip(outputs, signature[len(op.inputs) :], shapes, strict=True):
        site.draft.types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(kind), shape)
    return outputs


class _Mapping:
    def __init__(self, draft: Draft, soc: str) -> None:
        self._draft, self._soc = draft, soc
        self._sorted: dict[tuple[str, str, int], str] = {}  # by a product's x, order and k: what routing gathered
        self._ends: dict[str, str] = {}  # by offsets
        self._weights: dict[tuple[object, ...], str] = {}
        self._noted: set[str] = set()

    def _fits(self, site: Site, op: vendor.BuiltIn, first: str, dtype: DType) -> bool:
        """Notes it if the chip's operator does not take this input."""
        if reason := limits.unfit(op, dtype, [facts.shape_of(self._draft.types, first)], self._soc):
            if reason not in self._noted:
                self._draft.notes.append(f"At node {site.original.name!r}, standard operators step in: {reason}.")
            self._noted.add(reason)
        return not reason

    def router(self, site: Site) -> list[str]:
        op = MoERouter.from_node(site.original)
        source = site.input(0) if op.scoring == "softmax" else _before_softmax(site) if op.scoring == "none" else None
        is_plain = op.kept_groups >= op.groups and not site.input(1)
        is_plain &= not (op.normalize and (op.epsilon > _NEGLIGIBLE or op.min_sum > 1 / op.experts))
        gating = vendor.MoeFuseCannGating(op.experts, op.k, op.normalize)
        if not (source and is_plain):
            self._draft.notes.append("CANN's gating is a plain softmax, so other routers stay standard operators.")
        if source and is_plain and self._fits(site, gating, source, FLOAT32):
            logits = site.converted(source, site.dtype(), FLOAT32)
            mix, ids = _add(site, gating, [logits], FLOAT32)
            mix = mix if op.scale == 1 else site.op("Mul", mix, np.float32(op.scale))
            if site.input(2):
                mix = site.op("Mul", mix, site.op("Gather", site.input(2), site.known.declare_natural(ids)))
        else:
            given = {role: name for role, name in zip(op.inputs, site.original.input, strict=False) if name}
            mix, ids, *_ = routing.router(site, op, dict.fromkeys(given, FLOAT32))
            _bind(site, given)
        return [mix, site.known.declare_natural(ids), *self._plan(site, ids, op.experts, op.k)]

    def dispatch(self, site: Site) -> list[str]:
        k = (site.known_shape() or [None])[-1]
        return self._plan(site, site.input(0), MoEDispatch.from_node(site.original).experts, k)

    def _plan(self, site: Site, ids: str, count: int, k: int | None) -> list[str]:
        """CANN's routing sorts and gathers at once, so it takes the rows of the first product that gathers."""
        order, _, offsets = site.original.output[-3:]
        op, x = vendor.MoeFuseCannRouting(count), self._gathered_rows(site, order, k)
        dtype = facts.dtype_of(self._draft.types, x or "") or FLOAT32
        if not (x and self._fits(site, op, x, dtype)):
            x, dtype = None, FLOAT32
        rows, places, ends = _add(site, op, [x or _any_rows(site, ids), ids], dtype)
        if x and k:
            self._sorted[x, order, k] = rows
        self._ends[offsets] = site.cast(ends, INT64)
        site.known.declare_natural(places)
        steps = site.op("Range", np.int32(0), site.cast(site.op("Size", places), INT32), np.int32(1))
        return [
            site.known.declare_natural(site.op("ScatterElements", places, places, steps)),
            site.known.declare_natural(site.op("Reshape", places, site.op("Shape", ids), allowzero=1)),
            site.op("Concat", np.zeros(1, INT32), ends, axis=0),
        ]

    def _gathered_rows(self, site: Site, order: str, k: int | None) -> str | None:
        """None if no product in this graph gathers, or if its rows themselves follow from the plan."""
        later = set(site.original.output)
        for node in site.graph.node:
            if _gathers(node, order, k) and node.input[0] not in later:
                return str(node.input[0])
            if not later.isdisjoint(walk.reads(node)):
                later.update(node.output)
        return None

    def product(self, site: Site) -> list[str]:
        op, dtype = GroupedMatmul.from_node(site.original), site.dtype()
        rows, _, offsets, order, mix, bias = map(site.input, range(6))
        if order:
            rows = self._sorted.get((rows, order, op.k)) or site.op(
                "Gather", rows, site.op("Div", order, np.int32(op.k))
            )
        if mix:
            factors = site.op("Gather", site.op("Reshape", mix, [-1, 1]), order)
            rows = site.narrow(site.op("Mul", site.converted(rows, dtype, FLOAT32), factors))
        ends = self._ends.get(offsets) or site.cast(site.op("Slice", offsets, [1], [site.length(1, 0) + 1]), INT64)
        operands = [rows, self._matrices(site), ends, bias and site.converted(bias, FLOAT32, vendor.bias_type(dtype))]
        (products,) = _add(site, vendor.MoeFuseCannGroupedMatmul(dtype, int(bool(bias))), operands, dtype)
        is_unclamped = (op.gate_max, op.up_min, op.up_max, op.up_offset) == (math.inf, -math.inf, math.inf, 0)
        is_swiglu = is_unclamped and (op.activation, op.gated, op.alpha) == ("silu", 1, 1)
        if is_swiglu and self._fits(site, vendor.MoeFuseCannSwiGlu(), products, dtype):
            return _add(site, vendor.MoeFuseCannSwiGlu(), [products], dtype)
        if is_unclamped and (op.activation, op.gated) == ("none", 0):
            return [products]
        return [site.narrow(epilogue(site, op, site.converted(products, dtype, FLOAT32)))]

    def combine(self, site: Site) -> list[str]:
        op, (rows, inverse, mix) = vendor.MoeFuseCannCombine(), map(site.input, range(3))
        mix = site.narrow(mix) if mix else site.op("Expand", site.number(1), site.op("Shape", inverse))
        operands = [rows, site.known.declare_natural(site.op("Reshape", inverse, [-1])), mix]
        if self._fits(site, op, rows, site.dtype()):
            return _add(site, op, operands, site.dtype())
        start, results = len(site.nodes), op.body(site, site.dtype(), [])
        _bind(site, dict(zip(op.inputs, operands, strict=True)), start)
        return results

    def _matrices(self, site: Site) -> str:
        key = (site.dtype(), site.input(1), *site.original.input[6:])
        if key not in self._weights:
            self._weights[key] = site.add_constant(_turned(experts.Matrices(self._draft, site.original), site.dtype()))
        return self._weights[key]


def _bind(site: Site, given: dict[str, str], start: int = 0) -> None:
    """A function's body, which was written from node `start` on, reads its inputs by their roles."""
    for node in site.nodes[start:]:
        node.input[:] = [given.get(name, name) for name in node.input]


def _any_rows(site: Site, ids: str) -> str:
    """For a routing that only has to sort, in a width that every chip takes."""
    rows = site.op("Gather", site.cast(ids, FLOAT32), np.zeros(limits.ROW_UNIT_310P, INT64), axis=1)
    site.draft.types[rows] = helper.make_tensor_type_proto(TensorProto.FLOAT, [None, limits.ROW_UNIT_310P])
    return rows


def _turned(matrices: experts.Matrices, dtype: DType) -> Constant:
    count, rows, depth = matrices.shape
    matrices.note_widening(dtype)
    turned = Constant(FLOAT32, (count, depth, rows), lambda: (np.ascontiguousarray(m.T) for m in matrices.values()))
    return turned.astype(dtype, matrices.name)


def _before_softmax(site: Site) -> str | None:
    """The logits, if the router's scores are a softmax over its experts."""
    maker = next((node for node in site.graph.node if site.input(0) in node.output), None)
    is_softmax = maker and maker.op_type == "Softmax" and facts.attributes_of(maker).get("axis", -1) in (-1, 1)
    return str(maker.input[0]) if maker and is_softmax else None


def _gathers(node: NodeProto, order: str, k: int | None) -> bool:
    is_product = definitions.operator_of(node) is GroupedMatmul
    return is_product and node.input[3:4] == [order] and GroupedMatmul.from_node(node).k == k
