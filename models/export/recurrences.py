"""Linear attention and state-space layers as ONNX `Scan` nodes, which take any number of tokens.

transformers computes them in Python loops over chunks, which tracing would freeze at one length. Its families share
four such functions, and those come down to two recurrences.
"""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from moe_fuse.models.export.placeholders import placeholder, placeholders_in

# One token's step. Every value is [batch, heads, rows, columns], or broadcasts to that.
_STEPS = {
    "DeltaRule": """step (state, query, key, value, decay, beta) => (next_state, output) {
        faded = Mul(state, decay)
        recalled = MatMul(key, faded)
        surprise = Sub(value, recalled)
        change = Mul(surprise, beta)
        column = Transpose <perm = [0, 1, 3, 2]> (key)
        written = Mul(column, change)
        next_state = Add(faded, written)
        output = MatMul(query, next_state)
    }""",
    # The rates are carried along, so that the body reads nothing from the graph around it.
    "StateSpace": """step (state, rates, time, x, b, c) => (next_state, same_rates, output) {
        exponent = Mul(time, rates)
        decay = Exp(exponent)
        faded = Mul(state, decay)
        written = Mul(x, b)
        next_state = Add(faded, written)
        same_rates = Identity(rates)
        output = MatMul(next_state, c)
    }""",
}


def spell_recurrences(graph: ir.Graph) -> None:
    for kind, text in _STEPS.items():
        for node in placeholders_in(graph, kind):
            body = ir.from_proto(onnx.parser.parse_graph(text))
            for value in (*body.inputs, *(output for step in body for output in step.outputs)):
                value.name, value.dtype = f"{node.outputs[0].name}/{value.name}", ir.DataType.FLOAT
            node.domain, node.op_type, node.version = "", "Scan", None
            node.attributes.clear()
            node.attributes.add(ir.AttrGraph("body", body))
            node.attributes.add(ir.AttrInt64("num_scan_inputs", len(node.inputs) - len(node.outputs) + 1))


def _scan(kind: str, carried: list[Tensor], by_token: list[Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the outputs, shaped as `like`, and the last state. `by_token` and `like` are [batch, tokens, ...]."""
    carried, steps = [part.float() for part in carried], [part.float().transpose(0, 1) for part in by_token]
    state, *_, outputs = placeholder(kind, [*carried, *steps], [*carried, like.float().transpose(0, 1)])
    return outputs.transpose(0, 1), state


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """All are [batch, tokens, heads, ...]. The decay `g` is a head's, or one for each channel of its keys."""
    dtype, (batch, _tokens, heads, width) = query.dtype, value.shape
    query, key = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    query, key = _for_each_head(query * query.shape[-1] ** -0.5, heads), _for_each_head(key, heads)
    state = key.new_zeros(batch, heads, key.shape[-1], width) if initial_state is None else initial_state
    decay = g.float().exp()[..., None]
    rows = [x.unsqueeze(-2) for x in (query, key, value)]
    factors = [decay if decay.ndim == 5 else decay[..., None], beta[..., None, None]]
    outputs, state = _scan("DeltaRule", [state], [*rows, *factors], like=rows[2])
    return outputs.squeeze(-2).to(dtype), state


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    x = hidden_states.float()
    batch, _tokens, heads, width = x.shape
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    time = (softplus(dt) if dt_softplus else dt).float().clamp(*dt_limit)[..., None, None]
    state = x.new_zeros(batch, heads, width, B.shape[-1]) if initial_states is None else initial_states
    by_token = [time, x[..., None] * time, _for_each_head(B, heads).unsqueeze(-2), _for_each_head(C, heads)[..., None]]
    outputs, state = _scan("StateSpace", [state, A[:, None, None]], by_token, like=by_token[1])
    outputs = outputs.squeeze(-1) if D is None else outputs.squeeze(-1) + D[..., None] * x
    return (outputs, state) if return_final_states else outputs


def _mamba(
    module: Any, hidden_states: Tensor, time_step: Tensor, B: Tensor, C: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Tensor:
    """One head, whose channels each have their own time step. `B` and `C` have the tokens first, the others last."""
    x, time, bias = hidden_states.transpose(1, 2).float(), time_step.transpose(1, 2).float(), module.dt_proj.bias
    time, rates = softplus(time if bias is None else time + bias)[..., None], -module.A_log.float().exp()
    state = cache.get_recurrent_state(module.layer_idx, state_idx=0)
    state = x.new_zeros(x.shape[0], *rates.shape) if state is None else state
    by_token = [time, x[..., None] * time, B.unsqueeze(-2), C[..., None]]
    outputs, state = _scan("StateSpace", [state, rates], by_token, like=by_token[1])
    cache.update_recurrent_state(state, module.layer_idx)
    mixed: Tensor = outputs.squeeze(-1) + module.D * x
    return mixed.transpose(1, 2) * silu(gate)


def _for_each_head(groups: Tensor, heads: int) -> Tensor:
    if groups.shape[2] == heads:
        return groups
    return groups.unsqueeze(3).expand(-1, -1, -1, heads // groups.shape[2], -1).flatten(2, 3)


# By the name that transformers gives the function, in each family that has it.
SCANS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_scan_forward": _mamba,
}
