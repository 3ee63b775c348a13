"""The many ways that people write an MoE block in PyTorch: routers, experts, and the code between them."""

import torch
from torch import nn
from torch.nn import functional

from tests.exports.generate_case import HIDDEN, WIDTH

# ---- Routers: logits [..., E] and k to weights and ids, both [..., k].


def softmax_topk(logits, k):
    return logits.softmax(-1).topk(k, dim=-1)


def renormalised(logits, k):
    weights, ids = logits.softmax(-1).topk(k, dim=-1, sorted=False)
    return weights / weights.sum(-1, keepdim=True), ids


def topk_softmax(logits, k):
    best, ids = logits.topk(k, dim=-1)
    return best.softmax(-1), ids


def masked_softmax(logits, k):
    best, ids = logits.topk(k, dim=-1)
    return torch.full_like(logits, -torch.inf).scatter(-1, ids, best).softmax(-1).gather(-1, ids), ids


def l1_sigmoid(logits, k):
    weights, ids = logits.sigmoid().topk(k, dim=-1)
    return 2.5 * functional.normalize(weights, p=1, dim=-1), ids


def sorted_slice(logits, k):
    weights, ids = logits.softmax(-1).sort(dim=-1, descending=True)
    return weights[..., :k], ids[..., :k]


def temperature(logits, k):
    weights, ids = (logits / 0.7).softmax(-1).topk(k, dim=-1)
    return weights / (weights.sum(-1, keepdim=True) + 1e-6), ids


def log_softmax(logits, k):
    weights, ids = logits.log_softmax(-1).topk(k, dim=-1)
    return weights.exp(), ids


def argmax(logits, k):
    ids = logits.argmax(-1, keepdim=True)
    return logits.softmax(-1).gather(-1, ids), ids


def maximum(logits, k):
    return logits.softmax(-1).max(-1, keepdim=True)


def softplus(logits, k):
    return functional.softplus(logits).sqrt().topk(k, dim=-1)


# ---- Experts


class Gated(nn.Module):
    def __init__(self, activation=functional.silu, bias=False):
        super().__init__()
        self.activation = activation
        self.gate, self.up = nn.Linear(HIDDEN, WIDTH, bias), nn.Linear(HIDDEN, WIDTH, bias)
        self.down = nn.Linear(WIDTH, HIDDEN, bias)

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


class UpThenGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(HIDDEN, 2 * WIDTH), nn.Linear(WIDTH, HIDDEN)

    def forward(self, x):
        up, gate = self.both(x).chunk(2, dim=-1)
        return self.down(up * functional.silu(gate))


class TwoLayer(nn.Module):
    def __init__(self, activation=functional.relu, width=WIDTH):
        super().__init__()
        self.activation = activation
        self.up, self.down = nn.Linear(HIDDEN, width), nn.Linear(width, HIDDEN)

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


def spelled_tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x.pow(3))))


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def squared_relu(x):
    return functional.relu(x).square()


class Block(nn.Module):
    """Holds both a list of experts and stacked weights; an export keeps those that `spelling` reads."""

    def __init__(self, spelling, router, expert, experts, k, flatten=True):
        super().__init__()
        self.spelling, self.router, self.k, self.flatten = spelling, router, k, flatten
        self.gate = nn.Linear(HIDDEN, experts, bias=experts % 2 == 1)
        self.experts = nn.ModuleList(expert() for _ in range(experts))
        self.shared = Gated()
        self.w_gate, self.w_up = (nn.Parameter(torch.empty(experts, HIDDEN, WIDTH)) for _ in range(2))
        self.w_down = nn.Parameter(torch.empty(experts, WIDTH, HIDDEN))
        self.b_up, self.b_down = nn.Parameter(torch.empty(experts, WIDTH)), nn.Parameter(torch.empty(experts, HIDDEN))

    def forward(self, x):
        tokens = x.reshape(-1, HIDDEN) if self.flatten else x
        return self.spelling(self, tokens, *self.router(self.gate(tokens), self.k)).reshape(x.shape)

    def scattered(self, weights, ids):
        return weights.new_zeros(*weights.shape[:-1], len(self.experts)).scatter(-1, ids, weights)

    def one_hot(self, ids):
        return functional.one_hot(ids, len(self.experts))


# ---- Loops over experts, each on its own tokens.


def where_index_add(block, x, weights, ids, start=None):
    y = torch.zeros_like(x) if start is None else start
    for number, expert in enumerate(block.experts):
        token, slot = torch.where(ids == number)
        y = y.index_add(0, token, expert(x[token]) * weights[token, slot, None])
    return y


def onto_residual(block, x, weights, ids):
    return where_index_add(block, x, weights, ids, start=x.clone())


def onto_shared(block, x, weights, ids):
    return where_index_add(block, x, weights, ids, start=block.shared(x))


def where_plus_equals(block, x, weights, ids):
    y = torch.zeros_like(x)
    for number, expert in enumerate(block.experts):
        token, slot = torch.where(ids == number)
        y[token] += weights[token, slot, None] * expert(x[token])
    return y


def any_mask(block, x, weights, ids):
    y, dense = torch.zeros_like(x), block.scattered(weights, ids)
    for number, expert in enumerate(block.experts):
        mask = (ids == number).any(-1)
        y[mask] += expert(x[mask]) * dense[..., number][mask].unsqueeze(-1)
    return y


def slot_masks(block, x, weights, ids):
    y = torch.zeros_like(x)
    for slot in range(block.k):
        for number, expert in enumerate(block.experts):
            mask = ids[:, slot] == number
            y[mask] += weights[mask, slot].unsqueeze(-1) * expert(x[mask])
    return y


def repeated_rows(block, x, weights, ids):
    rows, flat = x.repeat_interleave(block.k, dim=0), ids.reshape(-1)
    y = torch.zeros_like(rows)
    for number, expert in enumerate(block.experts):
        y[flat == number] = expert(rows[flat == number])
    return (y.view(-1, block.k, HIDDEN) * weights.unsqueeze(-1)).sum(1)


def nonzero_select(block, x, weights, ids):
    y, dense = torch.zeros_like(x), block.scattered(weights, ids)
    for number, expert in enumerate(block.experts):
        token = (dense[:, number] > 0).nonzero().squeeze(1)
        rows = expert(x.index_select(0, token)) * dense[:, number].index_select(0, token).unsqueeze(1)
        y = y.scatter_add(0, token.unsqueeze(1).expand(-1, HIDDEN), rows)
    return y


def assign_top1(block, x, weights, ids):
    y = torch.zeros_like(x)
    for number, expert in enumerate(block.experts):
        mask = ids[:, 0] == number
        y[mask] = expert(x[mask])
    return y * weights


def sort_and_slice(block, x, weights, ids):
    order = ids.reshape(-1).argsort()
    ends = block.one_hot(ids).sum((0, 1)).cumsum(0)
    token = order // block.k
    rows, parts = x[token], []
    for number, expert in enumerate(block.experts):
        parts.append(expert(rows[ends[number - 1] if number else 0 : ends[number]]))
    scaled = torch.cat(parts) * weights.reshape(-1)[order, None]
    return torch.zeros_like(x).scatter_add(0, token[:, None].expand(-1, HIDDEN), scaled)


# ---- Every expert on every token.


def stack_and_weigh(block, x, weights, ids):
    outputs = torch.stack([expert(x) for expert in block.experts], dim=-1)
    return (outputs * block.scattered(weights, ids).unsqueeze(-2)).sum(-1)


def stack_and_bmm(block, x, weights, ids):
    outputs = torch.stack([expert(x) for expert in block.experts], dim=1)
    return torch.bmm(block.scattered(weights, ids).unsqueeze(1), outputs).squeeze(1)


def stack_and_index(block, x, weights, ids):
    outputs = torch.stack([expert(x) for expert in block.experts])
    return (outputs[ids, torch.arange(x.shape[0])[:, None]] * weights[..., None]).sum(1)


def equality_masks(block, x, weights, ids):
    shares = [(weights * (ids == number)).sum(-1, keepdim=True) for number in range(len(block.experts))]
    return sum(share * expert(x) for share, expert in zip(shares, block.experts, strict=True))


def where_per_slot(block, x, weights, ids):
    y = torch.zeros_like(x)
    for number, expert in enumerate(block.experts):
        output = expert(x)
        for slot in range(block.k):
            y = torch.where(ids[..., slot, None] == number, y + weights[..., slot, None] * output, y)
    return y


def threshold_mask(block, x, weights, ids):
    logits = block.gate(x)
    dense = logits.masked_fill(logits < logits.topk(block.k).values[..., -1:], -torch.inf).softmax(-1)
    return sum(dense[..., number, None] * expert(x) for number, expert in enumerate(block.experts))


def dense_einsum(block, x, weights, ids):
    hidden = functional.gelu(torch.einsum("...h,ehf->...ef", x, block.w_up) + block.b_up)
    outputs = torch.einsum("...ef,efh->...eh", hidden, block.w_down) + block.b_down
    return torch.einsum("...e,...eh->...h", block.scattered(weights, ids), outputs)


def dense_broadcast(block, x, weights, ids):
    outputs = (functional.silu(x @ block.w_gate) * (x @ block.w_up)) @ block.w_down
    return (outputs * (block.one_hot(ids) * weights[..., None]).sum(1).T[..., None]).sum(0)


def weigh_before_down(block, x, weights, ids):
    hidden = functional.relu(torch.einsum("th,ehf->tef", x, block.w_up)) * block.scattered(weights, ids)[..., None]
    return hidden.flatten(1) @ block.w_down.flatten(0, 1)


# ---- Weights gathered for each token.


def gather_einsum(block, x, weights, ids):
    gate, up = (torch.einsum("th,tkhf->tkf", x, stacked[ids]) for stacked in (block.w_gate, block.w_up))
    outputs = torch.einsum("tkf,tkfh->tkh", functional.silu(gate) * up, block.w_down[ids])
    return torch.einsum("tkh,tk->th", outputs, weights)


def gather_per_slot(block, x, weights, ids):
    y = 0
    for slot in range(block.k):
        chosen = ids[:, slot]
        hidden = torch.baddbmm(block.b_up[chosen].unsqueeze(1), x.unsqueeze(1), block.w_up[chosen]).relu()
        y = y + weights[:, slot, None] * (torch.bmm(hidden, block.w_down[chosen]).squeeze(1) + block.b_down[chosen])
    return y


def gather_embedding(block, x, weights, ids):
    up = functional.embedding(ids, block.w_up.flatten(1)).view(-1, block.k, HIDDEN, WIDTH)
    down = functional.embedding(ids, block.w_down.flatten(1)).view(-1, block.k, WIDTH, HIDDEN)
    return (((x[:, None, None] @ up).tanh() @ down).squeeze(2) * weights[..., None]).sum(1)


def gather_multiply_reduce(block, x, weights, ids):
    hidden = (x[:, None, :, None] * block.w_up[ids]).sum(2).relu()
    return ((hidden[..., None] * block.w_down[ids]).sum(2) * weights[..., None]).sum(1)


def gather_unweighted_mean(block, x, weights, ids):
    return ((x[:, None, None] @ block.w_up[ids]).relu() @ block.w_down[ids]).squeeze(2).mean(1)


# ---- Near misses: fusing one as a plain block would change the model.


def capacity(block, x, weights, ids):
    y = torch.zeros_like(x)
    for number, expert in enumerate(block.experts):
        token, slot = (indices[:64] for indices in torch.where(ids == number))
        y[token] += weights[token, slot, None] * expert(x[token])
    return y


def cumulative_capacity(block, x, weights, ids):
    dense = block.scattered(weights, ids)
    dense = dense * ((dense > 0).long().cumsum(0) <= 300)
    return sum(dense[:, number, None] * expert(x) for number, expert in enumerate(block.experts))


def small_weights_dropped(block, x, weights, ids):
    return gather_einsum(block, x, weights * (weights > 0.01), ids)


def last_expert_wins(block, x, weights, ids):
    y = torch.zeros_like(x)
    for number, expert in enumerate(block.experts):
        token, slot = torch.where(ids == number)
        y[token] = weights[token, slot, None] * expert(x[token])
    return y


def first_slot_weight(block, x, weights, ids):
    return gather_einsum(block, x, weights[:, :1].expand(-1, block.k), ids)


def swapped_slots(block, x, weights, ids):
    return where_plus_equals(block, x, weights.flip(-1), ids)


def clamped_outputs(block, x, weights, ids):
    outputs = ((x[:, None, None] @ block.w_up[ids]).relu() @ block.w_down[ids]).squeeze(2)
    return (outputs.clamp(-1e4, 1e4) * weights[..., None]).sum(1)


def merged_weights(block, x, weights, ids):
    up, down = ((stacked[ids] * weights[..., None, None]).sum(1) for stacked in (block.w_up, block.w_down))
    return ((x[:, None] @ up).relu() @ down).squeeze(1)


def expert_choice(block, x, weights, ids):
    share, token = block.gate(x).softmax(-1).T.topk(1, dim=-1)
    outputs = ((x[token] @ block.w_up).relu() @ block.w_down) * share[..., None]
    return torch.zeros_like(x).scatter_add(0, token.expand(-1, HIDDEN), outputs.squeeze(1))
