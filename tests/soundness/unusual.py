"""Unusual blocks that an earlier pass turned into wrong models, and plain ones that must fuse."""

from functools import partial

import numpy as np
from onnx import TensorProto

from tests.soundness.net import FLOAT, HALF, INT64, Net

CASES = []


def case(build):
    CASES.append(build)
    return build


FALLING = [7, 6, 5, 4, 3, 2, 1, 0]  # logits that send every token to the first experts
TIED = [0, 2, 0, 2, 0, 2, 0, 0]


# Controls.


@case
def control_gather():
    """Softmax, top 2, renormalised, in the gather form. One token, many tokens, a crowd on two experts, and ties."""
    net = Net(("batch", "length"))
    mix, ids = net.route()
    feeds = net.feed(1, 1), net.feed(40, 30), net.feed(2, 600, logits=FALLING), net.feed(1, 4, logits=TIED)
    return net.case(net.gather(net.normalised(mix), ids), *feeds, must_fuse=True)


@case
def control_loop_in_function():
    """The loop form inside a local function that has no attributes. Few tokens and many."""
    net = Net()
    return net.case(net.call(lambda: net.loop(*net.route())), net.feed(3), net.feed(1200), must_fuse=True)


@case
def control_dense_groups():
    """Sigmoid scores, a selection bias and groups masked to zero, as in DeepSeek-V3. Also with every key negative."""
    net = Net()
    scores = net.Sigmoid(net.logits)
    keys = net.Add(scores, np.linspace(-0.1, -0.2, 8).tolist())
    _, ids = net.top_k(net.Where(net.best_group(keys), keys, 0.0))
    y = net.dense(net.normalised(net.pick(scores, ids)), ids)
    return net.case(y, net.feed(300), net.feed(4, logits=np.linspace(-3, -4, 8)), must_fuse=True)


@case
def control_float16():
    """A float16 block with a softmax over the two best logits. Few tokens and many."""
    net = Net(dtype=np.float16)
    best, ids = net.top_k(net.logits)
    return net.case(net.gather(net.Softmax(best), ids), net.feed(1), net.feed(300), must_fuse=True)


# Logic that depends on sizes.


@case
def capacity_along_first_axis():
    """An expert takes 16 tokens of each sequence, and time is the first axis. Shown by 40 steps on two experts."""
    net = Net(("length", "batch"))
    mix, ids = net.route()
    chosen = net.ReduceSum(net.one_hot(ids), [1], keepdims=0)
    by_step = net.Reshape(chosen, net.Concat(net.Shape("x", end=2), [8], axis=0))
    places = net.pick(net.Reshape(net.CumSum(by_step, 0, exclusive=1), [-1, 8]), ids)
    return net.case(net.gather(net.Where(net.Less(places, 16), mix, 0.0), ids), net.feed(40, 2, logits=FALLING))


@case
def capacity_factor():
    """Top 3 of 4 with a capacity of ceil(1.25 T k / E). Shown by 64 tokens on the same experts."""
    net = Net(experts=4)
    mix, ids = net.route(3)
    capacity = net.Cast(net.Ceil(net.Mul(net.Cast(net.count(), to=FLOAT), 1.25 * 3 / 4)), to=INT64)
    mix = net.Where(net.Less(net.places(ids), capacity), mix, 0.0)
    return net.case(net.dense(mix, ids), net.feed(64, logits=FALLING[:4]))


@case
def capacity_through_equal():
    """Only the first 512 tokens of an expert count: floor(place / 512) == 0. Shown by 600 tokens on two experts."""
    net = Net()
    mix, ids = net.route()
    fits = net.Equal(net.Floor(net.Mul(net.Cast(net.places(ids), to=FLOAT), 1 / 512)), 0.0)
    return net.case(net.gather(net.Mul(mix, net.Cast(fits, to=FLOAT)), ids), net.feed(600, logits=FALLING))


@case
def weight_scaled_by_position():
    """The weights grow by log(1 + floor(position / 256)). Shown by 600 tokens."""
    net = Net()
    mix, ids = net.route()
    steps = net.Floor(net.Mul(net.Cast(net.Range(0, net.count(), 1), to=FLOAT), 1 / 256))
    scale = net.Add(net.Log(net.Add(steps, 1.0)), 1.0)
    return net.case(net.gather(net.Mul(mix, net.Unsqueeze(scale, [1])), ids), net.feed(600))


@case
def branch_on_size():
    """The weights are renormalised only in batches of more than 8. Shown by a batch of 9."""
    net = Net(("batch", "length"))
    mix, ids = net.route()
    mix = net.Where(net.Greater(net.Shape("x", end=1), 8), net.normalised(mix), mix)
    return net.case(net.gather(mix, ids), net.feed(2, 4), net.feed(9, 4))


# Initializers that are also inputs.


@case
def overridable_bias():
    """The selection bias is an input with a default. Shown by feeding another."""
    net = Net()
    scores = net.Sigmoid(net.logits)
    _, ids = net.top_k(net.Add(scores, net.overridable("bias", np.linspace(0, 0.1, 8))))
    return net.case(net.gather(net.pick(scores, ids), ids), net.feed(8), net.feed(8, bias=FALLING))


@case
def overridable_scale():
    """One input with a default scales both the routing weights and the residual. Shown by feeding another value."""
    net = Net()
    mix, ids = net.route()
    scale = net.overridable("scale", 2.5)
    y = net.Add(net.gather(net.Mul(mix, scale), ids), net.Mul(net.x, scale))
    return net.case(y, net.feed(8), net.feed(8, scale=0.5))


# Defaults of a local function's attributes.


@case
def function_default_in_expert():
    """The experts' Gemm lies in a function and takes alpha = 0.5 from its default. Shown by any feed."""
    net = Net(experts=4)

    def product(rows, matrix):
        return net.call(lambda: net.refer(net.Gemm(rows, matrix), "alpha", "gain"), gain=0.5)

    return net.case(net.loop(*net.route(), expert=partial(net.swiglu, product=product)), net.feed(8))


@case
def function_default_after_block():
    """A function holds a plain block and then a LeakyRelu, whose slope is the function's default. Shown by any feed."""
    net = Net()
    y = net.call(lambda: net.refer(net.LeakyRelu(net.gather(*net.route())), "alpha", "slope"), slope=0.5)
    return net.case(y, net.feed(8))


# Ties.


@case
def tie_in_contrib_moe():
    """com.microsoft::MoE gives a tie to the higher index. Shown by three equal best logits."""
    net = Net()
    up, down = net.random(8, 24, 16), net.random(8, 16, 24)
    y = net.MoE(net.x, net.logits, up, "", down, k=2, activation_type="relu", domain="com.microsoft")
    return net.case(y, net.feed(8), net.feed(4, logits=TIED))


@case
def tie_to_last_index():
    """Top 1 by ArgMax with select_last_index. Shown by three equal best logits."""
    net = Net()
    scores = net.Softmax(net.logits)
    ids = net.ArgMax(scores, axis=1, select_last_index=1)
    return net.case(net.gather(net.pick(scores, ids), ids), net.feed(8), net.feed(4, logits=TIED))


@case
def tie_at_threshold():
    """Every expert whose score reaches the second best is used. Shown by three equal best logits."""
    net = Net()
    scores = net.Softmax(net.logits)
    second = net.Slice(net.top_k(scores)[0], [1], [2], [1])
    y = net.dense(net.Where(net.GreaterOrEqual(scores, second), scores, 0.0))
    return net.case(y, net.feed(8), net.feed(4, logits=TIED))


@case
def tie_by_saturation():
    """Sigmoid scores choose, and a softmax of the chosen logits weighs. Shown by three logits whose sigmoid is 1."""
    net = Net()
    _, ids = net.top_k(net.Sigmoid(net.logits))
    y = net.gather(net.Softmax(net.pick(net.logits, ids)), ids)
    return net.case(y, net.feed(8), net.feed(4, logits=[30, 31, 32, 0, 0, 0, 0, 0]))


# Rounding and range.


@case
def scores_rounded_to_bfloat16():
    """A float16 model ranks scores that were rounded to bfloat16. Shown by logits that only float16 tells apart."""
    net = Net(dtype=np.float16)
    scores = net.Sigmoid(net.logits)
    _, ids = net.top_k(net.Cast(net.Cast(scores, to=TensorProto.BFLOAT16), to=FLOAT))
    return net.case(net.gather(net.pick(scores, ids), ids), net.feed(4, logits=[4.7, 4.8, 4.9, 0, 0, 0, 0, 0]))


@case
def float16_overflow_guard():
    """Each expert's result is clipped to the range of float16. Shown by features of about 30."""
    net = Net(dtype=np.float16)
    gate, up, down = net.stacks()
    y = net.gather(*net.route(), [gate, up, down * 128], lambda *given: net.Clip(net.swiglu(*given), -65504.0, 65504.0))
    return net.case(y, net.feed(8), net.feed(8, spread=30, logits=np.linspace(1, 0, 8)))


@case
def float32_hidden_values():
    """A float16 model widens its hidden values to float32 for the product. Shown by features of some hundreds."""
    net = Net(dtype=np.float16)

    def expert(rows, gate, up, down):
        gated, up = (net.Cast(net.MatMul(rows, matrix), to=FLOAT) for matrix in (gate, up))
        return net.Cast(net.MatMul(net.Mul(net.Relu(gated), up), net.Cast(down, to=FLOAT)), to=HALF)

    gate, up, down = net.stacks()
    y = net.gather(*net.route(), [gate, up, down / 64], expert)
    return net.case(y, net.feed(8), net.feed(8, spread=400, logits=np.linspace(1, 0, 8)))


# Groups.


@case
def masked_groups_with_negative_keys():
    """Keys and weights outside the best group are zero. Shown by negative keys, which lose to those zeros."""
    net = Net()
    scores = net.Sigmoid(net.logits)
    keys = net.Add(scores, np.linspace(-0.02, -0.04, 8).tolist())
    kept = net.best_group(keys)
    _, ids = net.top_k(net.Where(kept, keys, 0.0))
    y = net.gather(net.pick(net.Where(kept, scores, 0.0), ids), ids)
    return net.case(y, net.feed(8), net.feed(4, logits=[-3, -5, -5, -5, -3.5, -4, -4, -4]))


# Weights that are misread.


def saturating_float8(net):
    """The up matrices pass through float8, and one of their weights is past its range."""
    gate, up, down = net.stacks()
    up[1, 0, 0] = 1000
    rounded = net.Cast(net.Cast(up, to=TensorProto.FLOAT8E4M3FN), to=FLOAT)
    return net.case(net.gather(*net.route(), [gate, rounded, down]), net.feed(2, logits=FALLING[:4]))


@case
def float8_saturation():
    """A Cast to float8 saturates one weight of 1000 to 448. Shown by tokens on its expert."""
    return saturating_float8(Net(experts=4))


@case
def float8_saturation_in_large_block():
    """The same in a block of over 2**23 weights, which must be checked as well as a small one."""
    return saturating_float8(Net(experts=4, width=1024, hidden=704))


@case
def product_minus_its_mean_over_slots():
    """The gate is centred over the slots, which gives exactly zero for an expert named twice. Shown by large rows."""
    net = Net()

    def expert(rows, gate, up, down):
        gated = net.MatMul(rows, gate)
        return net.MatMul(net.Mul(net.MatMul(rows, up), net.Sigmoid(net.Sub(gated, net.ReduceMean(gated, [1])))), down)

    mix, _ = net.route()
    y = net.gather(mix, net.input("ids", ["tokens", 2], np.int64), expert=expert)
    return net.case(y, {"x": net.feed(50)["x"] * 1e6, "ids": np.full((50, 2), 3)})


def _tested_for_zero(net, step):
    def expert(rows, gate, up, down):
        gated = net.MatMul(rows, gate)
        hidden = step(net.Mul(net.Mul(gated, net.Sigmoid(gated)), net.MatMul(rows, up)))
        return net.MatMul(net.Where(net.Equal(hidden, 0.0), 1000.0, net.Tanh(hidden)), down)

    return net.case(net.gather(*net.route(), expert=expert), {"x": net.feed(6)["x"] * 40}, must_fuse=True)


@case
def hidden_units_tested_for_zero():
    """A unit that is exactly zero becomes one. Shown by large rows, where onnxruntime's Sigmoid reaches zero."""
    return _tested_for_zero(Net(), lambda hidden: hidden)


@case
def running_sums_of_hidden_units_tested_for_zero():
    """The same test, behind a node that mixes tokens, and so stays between two fused parts."""
    net = Net()
    return _tested_for_zero(net, lambda hidden: net.CumSum(hidden, np.array(0)))


@case
def legacy_contrib_shapes():
    """com.microsoft::MoE with its weights declared in the older order, [E,width,hidden]. Shown by any feed."""
    net = Net(hidden=32)
    _, up, down = net.stacks()
    y = net.MoE(net.x, net.logits, up, "", down, k=2, activation_type="relu", domain="com.microsoft")
    return net.case(y, net.feed(8))


@case
def mixed_4_and_8_bits():
    """Expert 0 has 4 bits and a low selection bias; the others have 8 bits. Shown by tokens that reach expert 0."""
    net = Net(experts=4)

    def product(rows, bits):
        codes, scales = net.rng.integers(0, 256, (16, 1, 2 * bits), np.uint8), [2.0**-bits] * 16
        return net.MatMulNBits(rows, codes, scales, K=16, N=16, block_size=16, bits=bits, domain="com.microsoft")

    scores = net.Sigmoid(net.logits)
    _, ids = net.top_k(net.Add(scores, [-0.9, 0.0, 0.0, 0.0]))
    bits = [4, 8, 8, 8]
    y = net.loop(net.pick(scores, ids), ids, [bits, bits, bits], partial(net.swiglu, product=product))
    return net.case(y, net.feed(8), net.feed(4, logits=[6, 2, -4, -5]))
