"""Rewrites a model's standard nodes into the vocabulary, in one pass from the inputs to the outputs."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx
import onnx.inliner
from onnx import GraphProto, NodeProto, defs, helper, numpy_helper

from moe_fuse.ascend.lowering.draft import Constant, Draft, with_constants_lifted
from moe_fuse.ascend.lowering.inference import Inference
from moe_fuse.ascend.lowering.precision import through_float32
from moe_fuse.ascend.lowering.rules import RULES, UNREAD
from moe_fuse.ascend.lowering.site import NoEquivalentError, Rule, Site
from moe_fuse.ascend.lowering.vocabulary import OPSET, VOCABULARY
from moe_fuse.errors import CheckError
from moe_fuse.graph import edit, facts, names, walk
from moe_fuse.operators.definitions import DOMAIN

_OLDEST_OPSET = 11
_FUNCTIONS_OPSET = 18  # from which most activations are defined as functions
_ONLY_FOR_8_BIT_FLOATS = {"saturate", "round_mode"}


def rewrite(draft: Draft, allowed: Collection[str] = ()) -> None:
    """A node that has no equivalent stays, for the preflight to name, and `draft.obstacles` says why."""
    opset = facts.opset_of(draft.proto)
    if 0 < opset < _OLDEST_OPSET:
        raise CheckError(f"the model has opset {opset}, and ATC needs {_OLDEST_OPSET} or later; export it again")
    before = {node.op_type for node in walk.nodes(draft.proto.graph)}
    edit.prune(draft.proto.graph)
    rewriting = _Rewriting(draft, allowed, RULES)
    rewriting.rewrite_graph(draft.proto.graph, opset)
    edit.prune(draft.proto.graph)
    edit.remove_where(draft.proto.opset_import, lambda entry: not entry.domain)
    draft.proto.opset_import.insert(0, helper.make_opsetid("", OPSET))
    if replaced := before & rewriting.replaced:
        draft.notes.append(f"Rewrote {', '.join(sorted(replaced))} in forms that every supported CANN reads.")


def rewrite_fused(draft: Draft, rules: Mapping[str, Rule]) -> None:
    """In a model that is otherwise in the vocabulary, applies rules to the `moe_fuse` nodes, by their operator."""
    rewriting = _Rewriting(draft, (), RULES | {(DOMAIN, kind): rule for kind, rule in rules.items()})
    for graph in walk.graphs(draft.proto.graph):
        lowered = (rewriting.lower(graph, node, OPSET) if node.domain == DOMAIN else [node] for node in graph.node)
        edit.set_nodes(graph, [final for nodes in lowered for final in nodes])
    edit.prune(draft.proto.graph)


class _Rewriting:
    def __init__(self, draft: Draft, allowed: Collection[str], rules: Mapping[tuple[str, str], Rule]) -> None:
        self._rules = rules
        self._draft, self._allowed, self._known = draft, allowed, Inference(draft)
        self._used = {name for node in draft.proto.graph.node for name in walk.reads(node)}
        self._used |= {value.name for value in draft.proto.graph.output}
        self.replaced: set[str] = set()  # the operators that gave way to others

    def rewrite_graph(self, graph: GraphProto, opset: int) -> None:
        edit.set_nodes(graph, [final for node in graph.node for final in self.lower(graph, node, opset)])

    def lower(self, graph: GraphProto, node: NodeProto, opset: int) -> Iterator[NodeProto]:
        while node.input and not node.input[-1]:
            node.input.pop()
        for subgraph in walk.subgraphs(node):
            self.rewrite_graph(subgraph, opset)
        site = Site(self._draft, self._known, graph, node, opset)
        try:
            results = self._apply_rule(site)
            if results is not None:
                self._connect(site, results)
        except NoEquivalentError as obstacle:
            self._draft.obstacles[node.name] = str(obstacle)
            results = None
        if results is None:
            yield from self._keep(graph, node, opset)
            return
        self._used.update(name for added in site.nodes for name in walk.reads(added))
        if all(added.op_type != node.op_type for added in site.nodes):
            self.replaced.add(node.op_type)
        for added in site.nodes:
            is_final = (added.domain, added.op_type) == (node.domain, node.op_type)
            yield from (self._keep if is_final else self.lower)(graph, added, site.opset)

    def _apply_rule(self, site: Site) -> list[str] | None:
        node = site.original
        if node.op_type in UNREAD and node.op_type in self._allowed:
            return None
        if rule := self._rules.get((node.domain, node.op_type)):
            return rule(site)
        return None if node.domain or node.op_type in VOCABULARY else _expand_function(site)

    def _connect(self, site: Site, results: list[str]) -> None:
        """Gives the results the names of the node's outputs, and the last node its name."""
        made = {name for added in site.nodes for name in added.output}
        renamed: dict[str, str] = {}
        for position, name in enumerate(site.original.output):
            result = results[position] if position < len(results) else ""
            if name not in self._used:
                continue
            if not result:
                raise NoEquivalentError(f"its output {name!r} is used")
            if result in made and result not in renamed:
                renamed[result] = name
                if result in self._draft.types:
                    self._draft.types[name] = self._draft.types[result]
            else:
                site.node("Identity", [result], [name])
            if self._known.is_natural(result):
                self._known.declare_natural(name)
        for added in site.nodes:
            for slots in (added.input, added.output):
                slots[:] = [renamed.get(name, name) for name in slots]
        if site.nodes:
            own = [added for added in site.nodes if added.op_type == site.kind]
            (own or site.nodes)[-1].name = site.original.name

    def _keep(self, graph: GraphProto, node: NodeProto, opset: int) -> Iterator[NodeProto]:
        if not node.domain and defs.has(node.op_type, OPSET):
            _drop_newer_defaults(node, opset)
            if self._has_newer_types(node):
                site = Site(self._draft, self._known, graph, node, opset)
                through_float32(site, node, self._draft.types | self._halves_made_by(node))
                for added in site.nodes:
                    self._known.record(added)
                yield from site.nodes
                return
        self._known.record(node)
        is_result = any(value.name in node.output for value in graph.output)
        if not is_result and (value := self._known.folded(node)) is not None:
            self._draft.add_constant(node.output[0], Constant.of(value), graph)
        else:
            yield node

    def _has_newer_types(self, node: NodeProto) -> bool:
        """Cos and TopK, among others, took a 16-bit float only after OPSET."""
        found = {f"tensor({facts.dtype_of(self._draft.types, name)})" for name in node.input}
        if not (halves := found & {"tensor(float16)", "tensor(bfloat16)"}):
            return False
        schema = defs.get_schema(node.op_type, OPSET)
        return not halves <= {kind for constraint in schema.type_constraints for kind in constraint.allowed_type_strs}

    def _halves_made_by(self, node: NodeProto) -> facts.Types:
        """The outputs that the operator's definition gives the type of the first input."""
        schema = defs.get_schema(node.op_type, OPSET)
        outputs = zip(node.output, schema.outputs, strict=False)
        same = [name for name, formal in outputs if formal.type_str == schema.inputs[0].type_str]
        return dict.fromkeys(same, self._draft.types[node.input[0]])


def _drop_newer_defaults(node: NodeProto, opset: int) -> None:
    """Removes the attributes that OPSET does not have, where they change nothing."""
    if opset <= OPSET:
        return
    old, new = (defs.get_schema(node.op_type, version).attributes for version in (OPSET, opset))

    def changes_nothing(attribute: onnx.AttributeProto) -> bool:
        if attribute.name in old or attribute.name not in new:
            return False
        default = new[attribute.name].default_value
        is_default = default.type and helper.get_attribute_value(default) == helper.get_attribute_value(attribute)
        return bool(is_default or attribute.name in _ONLY_FOR_8_BIT_FLOATS)

    edit.remove_where(node.attribute, changes_nothing)


def _expand_function(site: Site) -> list[str] | None:
    """Attention, RotaryEmbedding and many activations are defined by ONNX as functions of other operators."""
    node, opset = site.original, max(site.original_opset, _FUNCTIONS_OPSET)
    schema: Any = defs.get_schema(node.op_type, opset) if defs.has(node.op_type, opset) else None
    if not (schema and (schema.has_function or schema.has_context_dependent_function)):
        return None
    inputs = list(dict.fromkeys(filter(None, node.input)))
    for position, name in enumerate(node.input):
        if name:
            site.dtype(position)  # a body depends on its types
    # The inliner looks up the type of every input among the value infos, of an absent one too.
    declared = [onnx.ValueInfoProto(name=name, type=site.draft.types[name]) for name in inputs]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "call", declared, outputs, value_info=[onnx.ValueInfoProto(type={})])
    call = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    try:
        body = onnx.inliner.inline_selected_functions(call, [("", node.op_type)], inline_schema_functions=True)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise NoEquivalentError(f"ONNX cannot expand it ({str(error).splitlines()[0]})") from error
    graph = with_constants_lifted(body).graph
    if any(inner.op_type == node.op_type or walk.subgraphs(inner) for inner in graph.node):
        return None
    fresh = {name: site.name("inner") for inner in graph.node for name in inner.output if name}
    fresh |= {tensor.name: site.constant(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    names.rename_values(graph, fresh)
    for inner in graph.node:
        inner.name = site.name(inner.op_type)
    site.nodes, site.opset = list(graph.node), opset
    return [fresh.get(name, "") for name in node.output]
