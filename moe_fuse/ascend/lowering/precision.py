"""Converts a float32 model to 16 bits: its matrix products, their weights and its embedding tables.

All other arithmetic stays in float32, as do the model's inputs and outputs. A value keeps its name and its type, and
gains a 16-bit twin where a converted node reads or writes it; the casts that nothing reads are pruned afterwards.
"""

from onnx import GraphProto, NodeProto, TensorProto, defs, helper, numpy_helper

from moe_fuse.arrays import FLOAT32, DType
from moe_fuse.ascend import operators
from moe_fuse.ascend.lowering.draft import Draft
from moe_fuse.ascend.lowering.vocabulary import OPSET
from moe_fuse.errors import MoeFuseError
from moe_fuse.graph import edit, facts, walk
from moe_fuse.operators.builder import Builder
from moe_fuse.operators.definitions import DOMAIN

HALF_KINDS = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PRODUCTS = {"MatMul", "Einsum", "Conv", "GroupedMatmul", "MoeFuseCannAttention"}
# They give the same values whether rounding comes before or after them.
_MOVES = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Expand", "Tile"}
_MOVES |= {"Slice", "Split", "Concat", "Gather", "GatherND", "GatherElements"}
_MEASURES = {"Shape", "Size"}
# Rounding their input changes a choice of experts, or turns a rotary angle by whole radians.
_SENSITIVE = {"MoERouter", "MoEDispatch", "TopK", "ArgMax", "ArgMin", "Cos", "Sin"}


def narrow(draft: Draft, dtype: DType) -> None:
    for node in walk.nodes(draft.proto.graph):
        own = facts.dtype_of(draft.types, node.input[0]) if node.op_type == "GroupedMatmul" else None
        if own is not None and own not in (FLOAT32, dtype):
            raise MoeFuseError(f"--dtype converts a float32 model, and this one is {own.name}; leave the option out")
    kept = sensitive_nodes(draft.proto.graph)
    for graph in walk.graphs(draft.proto.graph):
        _Narrowing(draft, dtype, graph, kept).apply()
    edit.prune(draft.proto.graph)


def sensitive_nodes(graph: GraphProto) -> set[str]:
    """The names of the nodes that lead to a sensitive one, back to and including the nearest products."""
    values: set[str] = set()
    kept = set()
    for node in reversed(list(walk.nodes(graph))):
        if node.op_type in _SENSITIVE:
            values.add(node.input[0])
        elif node.domain != DOMAIN and node.op_type not in _MEASURES and not values.isdisjoint(node.output):
            kept.add(node.name)
            if node.op_type not in _PRODUCTS:
                values.update(node.input)
    return kept


class _Narrowing:
    """The conversion of one graph."""

    def __init__(self, draft: Draft, dtype: DType, graph: GraphProto, kept: set[str]) -> None:
        self._draft, self._types, self._dtype, self._graph, self._kept = draft, draft.types, dtype, graph, kept
        self._twins: dict[str, str] = {}
        self._born_narrow: set[str] = set()  # the values whose twin is the original

    def apply(self) -> None:
        wanted = self._nodes_read_narrow()
        nodes: list[NodeProto] = []
        for node in self._graph.node:
            if (node.op_type in _MEASURES or self._narrows(node)) and node.input[0] in self._born_narrow:
                node.input[0] = self._twins[node.input[0]]
            elif self._widens(node):
                self._twins[node.output[0]] = node.input[0]
            is_narrow = node.name in wanted or (self._may_convert(node) and self._follows_its_inputs(node))
            nodes += self._convert(node) if is_narrow else [node]
        edit.set_nodes(self._graph, nodes)

    def _narrows(self, node: NodeProto) -> bool:
        """The model's own casts, as around a 16-bit cache, need no way through float32."""
        return self._cast_types(node) == [FLOAT32, self._dtype]

    def _widens(self, node: NodeProto) -> bool:
        return self._cast_types(node) == [self._dtype, FLOAT32]

    def _cast_types(self, node: NodeProto) -> list[DType | None]:
        return [facts.dtype_of(self._types, name) for name in (*node.input, *node.output) if node.op_type == "Cast"]

    def _floats(self, node: NodeProto) -> list[int]:
        """The positions of the inputs that would change type. Of a fused node, only the rows do."""
        inputs = node.input[:1] if node.domain == DOMAIN else node.input
        return [position for position, name in enumerate(inputs) if facts.dtype_of(self._types, name) == FLOAT32]

    def _may_convert(self, node: NodeProto) -> bool:
        if node.name in self._kept or not self._floats(node):
            return False
        if node.domain or node.op_type not in _PRODUCTS | _MOVES:
            return node.domain == DOMAIN or (node.domain == operators.DOMAIN and node.op_type in _PRODUCTS)
        (constraint, *_) = defs.get_schema(node.op_type, OPSET).type_constraints
        return f"tensor({self._dtype.name})" in constraint.allowed_type_strs

    def _nodes_read_narrow(self) -> set[str]:
        """The products, and the moves whose results go to nothing else."""
        wanted = set()
        read_wide = {value.name for value in self._graph.output}
        for node in reversed(self._graph.node):
            only_narrow = node.op_type in _MOVES and read_wide.isdisjoint(node.output)
            narrow_inputs = []
            if (node.op_type in _PRODUCTS or only_narrow) and self._may_convert(node):
                wanted.add(node.name)
                narrow_inputs = [node.input[position] for position in self._floats(node)]
            if node.op_type not in _MEASURES and not self._narrows(node):
                read_wide.update(name for name in walk.reads(node) if name not in narrow_inputs)
        return wanted

    def _follows_its_inputs(self, node: NodeProto) -> bool:
        table = self._draft.constants.get(node.input[0])
        if node.op_type == "Gather" and table and table.is_large and len(table.shape) == 2:
            return True
        follows = node.op_type in _MOVES or node.op_type == "MoECombine"
        return follows and all(node.input[position] in self._born_narrow for position in self._floats(node))

    def _convert(self, node: NodeProto) -> list[NodeProto]:
        builder = self._draft.builder_for(node)
        for position in self._floats(node):
            node.input[position] = self._twin_of(builder, node.input[position])
        builder.nodes.append(node)
        for position, name in enumerate(node.output):
            node.output[position] = self._declare_twin(name, builder.name("narrow"))
            self._born_narrow.add(name)
            builder.node("Cast", [self._twins[name]], [name], to=helper.np_dtype_to_tensor_dtype(FLOAT32))
        return builder.nodes

    def _twin_of(self, builder: Builder, name: str) -> str:
        if name in self._twins:
            return self._twins[name]
        if constant := self._draft.constants.get(name):
            twin = self._draft.add_constant(builder.name("weight"), constant.astype(self._dtype, name))
            return self._declare_twin(name, twin)
        return self._declare_twin(name, builder.cast(name, self._dtype))

    def _declare_twin(self, name: str, twin: str) -> str:
        self._twins[name], kind = twin, helper.np_dtype_to_tensor_dtype(self._dtype)
        self._types[twin] = helper.make_tensor_type_proto(kind, facts.shape_of(self._types, name))
        return twin


def through_float32(builder: Builder, node: NodeProto, types: facts.Types) -> None:
    """Adds `node` with casts around it."""
    inputs = [builder.cast(name, FLOAT32) if _is_half(types, name) else name for name in node.input]
    outputs = [builder.name("wide") if _is_half(types, name) else name for name in node.output]
    wide = NodeProto(name=node.name, domain=node.domain, op_type=node.op_type, input=inputs, output=outputs)
    wide.attribute.extend(node.attribute)
    for attribute in wide.attribute:
        if attribute.t.data_type in HALF_KINDS:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(FLOAT32)))
    builder.nodes.append(wide)
    for result, name in zip(outputs, node.output, strict=True):
        if result != name:
            builder.node("Cast", [result], [name], to=types[name].tensor_type.elem_type)


def _is_half(types: facts.Types, name: str) -> bool:
    return name in types and types[name].tensor_type.elem_type in HALF_KINDS
