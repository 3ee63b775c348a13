"""Accounts for the nodes outside a block that read values inside it."""

from moe_fuse.passes.declined import Declined
from moe_fuse.passes.graph import Node
from moe_fuse.passes.reading.weighted_sum import Run
from moe_fuse.passes.tracing.cells import Cells, Regrouped
from moe_fuse.passes.tracing.shapes import ShapeRule
from moe_fuse.passes.weights import Lazy


def shapes_read(runs: list[Run], nodes: list[Node], kept: list[str]) -> dict[str, ShapeRule]:
    """Rules for the Shape nodes that would otherwise keep the original experts alive.

    `kept` names the values that the replacement reads. The router's values stay available as they are.
    """
    trace, output = runs[0].trace, nodes[-1]
    graph, inside = trace.graph, set(nodes)
    experts = {name for node in nodes[:-1] for name in node.outputs if _is_expert_work(name, runs[0])}

    def follow(node: Node) -> list[str]:
        if node.op == "Shape" and node.inputs[0] in experts:
            return []
        return [name for name in node.reads if graph.producers.get(name) in inside and name not in output.outputs]

    outside = {c for node in nodes[:-1] for name in node.outputs if name for c in graph.consumers[name]} - inside
    roots = [*kept, *graph.outputs, *(name for node in outside for name in node.outputs)]
    alive = graph.ancestors([n for n in roots if graph.producers.get(n) in outside | inside - {output}], follow)
    rules = {}
    for node in alive:
        if not experts.isdisjoint(node.outputs):
            raise Declined(f"the result of this {node.op}, a step inside the experts, is also used elsewhere", node)
        if node.op == "Shape" and node.inputs[0] in experts:
            samples = [(run.trace.probe.tokens.shape, tuple(run.trace[node.outputs[0]].tolist())) for run in runs]
            if (rule := ShapeRule.fit(samples)) is None:
                raise Declined("the number of tokens that an expert takes is also used elsewhere", node)
            rules[node.outputs[0]] = rule
    return rules


def _is_expert_work(name: str, run: Run) -> bool:
    value = run.trace.values.get(name)
    value = value.rows if isinstance(value, Regrouped) else value
    if name not in run.trace.routed:
        return False
    return isinstance(value, Lazy) or (isinstance(value, Cells) and value.axis is not None)
