"""Combines the plain PyTorch spellings with routers, experts, exporters and opsets."""

from dataclasses import replace
from functools import partial
from itertools import count, cycle

import torch
from torch import nn
from torch.nn import functional

from tests.exports import generate_spellings as spell
from tests.exports.generate_case import Case

SPELLINGS = {
    "loop": "where_index_add onto_residual onto_shared where_plus_equals any_mask slot_masks repeated_rows "
    "nonzero_select",
    "sorted": "sort_and_slice",
    "dense": "stack_and_weigh stack_and_bmm stack_and_index equality_masks where_per_slot threshold_mask dense_einsum "
    "dense_broadcast weigh_before_down",
    "gather": "gather_einsum gather_per_slot gather_embedding gather_multiply_reduce",
}
NEAR_MISSES = """capacity cumulative_capacity small_weights_dropped last_expert_wins first_slot_weight swapped_slots
    clamped_outputs merged_weights expert_choice"""
EXPERTS = [
    spell.Gated,
    spell.TwoLayer,
    partial(spell.Gated, functional.gelu, bias=True),
    spell.UpThenGate,
    partial(spell.TwoLayer, spell.spelled_tanh_gelu),
    partial(spell.TwoLayer, spell.squared_relu),
    partial(spell.Gated, spell.quick_gelu),
]


class Branches(nn.Module):
    """A block in each branch of an If."""

    def __init__(self, build):
        super().__init__()
        self.first, self.second = build(), build()

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.first(x).clone(), lambda x: self.second(x).clone(), (x,))


class Twice(nn.Module):
    """Two blocks on one set of weights."""

    def __init__(self, build):
        super().__init__()
        self.block = build()

    def forward(self, x):
        return self.block(x + self.block(x))


def _case(name, form, spelling, router=spell.renormalised, expert=spell.Gated, experts=4, k=2, flatten=True, **rest):
    build = partial(spell.Block, spelling, router, expert, experts, k, flatten)
    return Case(f"own_{name}", build, "own", form, experts, k, note=f"Router: {router.__name__}.", **rest)


def _base_cases():
    routers = cycle([spell.renormalised, spell.topk_softmax, spell.softmax_topk])
    experts, sizes = cycle(EXPERTS), cycle([(4, 2), (5, 3), (6, 2), (3, 2)])
    for form, names in SPELLINGS.items():
        for name in names.split():
            yield _case(name, form, getattr(spell, name), next(routers), next(experts), *next(sizes))
    for form, name in [("loop", "any_mask"), ("dense", "equality_masks"), ("dense", "dense_einsum")]:
        yield _case(f"{name}_rank3", form, getattr(spell, name), flatten=False)
    for router in (spell.argmax, spell.maximum, spell.softmax_topk):
        yield _case(f"top1_{router.__name__}_loop", "loop", spell.assign_top1, router, k=1)
        yield _case(f"top1_{router.__name__}_gather", "gather", spell.gather_per_slot, router, k=1)
    for router in (spell.masked_softmax, spell.l1_sigmoid, spell.sorted_slice, spell.temperature, spell.log_softmax):
        yield _case(f"router_{router.__name__}", "gather", spell.gather_einsum, router)
    yield _case("router_softplus", "gather", spell.gather_einsum, spell.softplus)
    yield _case("gather_unweighted_mean", "gather", spell.gather_unweighted_mean, expect="fuse-or-leave")
    yield _case("all_chosen", "gather", spell.gather_einsum, k=4, expect="fuse-or-leave")

    for name in NEAR_MISSES.split():
        yield _case(f"near_{name}", "other", getattr(spell, name), spell.topk_softmax, expect="fuse-or-leave")
    widths = count(8, 4)
    odd_experts = {
        "widths": lambda: spell.TwoLayer(width=next(widths)),
        "leaky_relu": partial(spell.TwoLayer, functional.leaky_relu),
        "three_layers": lambda: nn.Sequential(spell.TwoLayer(), nn.ReLU(), nn.Linear(spell.HIDDEN, spell.HIDDEN)),
    }
    for name, expert in odd_experts.items():
        yield _case(f"near_{name}", "loop", spell.where_plus_equals, expert=expert, expect="fuse-or-leave")


def cases(folder):
    older_opsets, newer_opsets = cycle(range(16, 21)), cycle(range(18, 24))
    bases = {case.name.removeprefix("own_"): case for case in _base_cases()}
    for case in bases.values():
        yield replace(case, name=f"{case.name}_ts", opset=next(older_opsets))
        yield replace(case, name=f"{case.name}_dynamo", exporter="dynamo", opset=next(newer_opsets))

    variants = {
        "ts_opset13": {"opset": 13},
        "ts_static": {"static": True},
        "ts_functions": {"functions": True},
        "ts_fp16": {"dtype": "float16"},
        "dynamo_bf16": {"exporter": "dynamo", "dtype": "bfloat16"},
        "dynamo_static": {"exporter": "dynamo", "static": True},
        "dynamo_unoptimised": {"exporter": "dynamo", "optimise": False},
    }
    for case in (bases["where_plus_equals"], bases["stack_and_weigh"], bases["gather_einsum"]):
        for suffix, settings in variants.items():
            yield replace(case, name=f"{case.name}_{suffix}", **settings)
        yield replace(case, name=f"{case.name}_if", build=partial(Branches, case.build), exporter="dynamo", blocks=2)
        yield replace(case, name=f"{case.name}_twice", build=partial(Twice, case.build), blocks=2)
