"""The kinds of block in `unusual.py`, in other spellings and other forms."""

from functools import partial

import numpy as np
from onnx import AttributeProto, TensorProto

from tests.soundness.net import BFLOAT, BOOL, DOUBLE, END, FLOAT, HALF, INT64, Net
from tests.soundness.unusual import FALLING, TIED, case

# Controls.


@case
def control_sorted():
    net = Net(("batch", "length"))
    feeds = net.feed(1, 1), net.feed(2, 700, logits=FALLING), net.feed(1, 4, logits=TIED)
    return net.case(net.sorted(*net.route()), *feeds, must_fuse=True)


@case
def control_function_with_unrelated_default():
    net = Net()
    y = net.call(
        lambda: net.dense(*net.top_k(net.refer(net.Softmax(net.logits), "axis", "at", AttributeProto.INT))), at=1
    )
    return net.case(y, net.feed(50), must_fuse=True)


@case
def control_block_in_a_branch():
    net = Net()
    branches = {"then_branch": net.branch(lambda: net.gather(*net.route())), "else_branch": net.branch(lambda: net.x)}
    y = net.If(net.Greater(net.count(), 4), **branches)
    return net.case(y, net.feed(3), net.feed(50), must_fuse=True)


# Logic that depends on sizes.


@case
def capacity_by_slicing_each_expert():
    net = Net()
    y = net.loop(*net.route(), limit=lambda choices: net.Slice(choices, [0], [700], [0]))
    return net.case(y, net.feed(800, logits=FALLING))


@case
def capacity_keeps_the_last_tokens():
    net = Net()
    y = net.loop(*net.route(), limit=lambda choices: net.Slice(choices, [-1024], [END], [0]))
    return net.case(y, net.feed(1100, logits=FALLING))


@case
def capacity_through_one_hot_depth():
    """A place past the depth gives a row of zeros."""
    net = Net()
    mix, ids = net.route()
    fits = net.ReduceSum(net.OneHot(net.places(ids), 300, [0.0, 1.0]), [-1], keepdims=0)
    return net.case(net.gather(net.Mul(mix, fits), ids), net.feed(400, logits=FALLING))


@case
def capacity_through_a_triangle():
    """Places are counted by a product with a triangle of ones."""
    net = Net()
    mix, ids = net.route()
    ones = net.Expand(1.0, net.Expand(net.count(), [2]))
    places = net.MatMul(net.Trilu(ones, upper=0), net.real(net.ReduceSum(net.one_hot(ids), [1], keepdims=0)))
    room = net.Sign(net.Relu(net.Sub(200.0, places)))
    return net.case(net.dense(net.Mul(net.table(mix, ids), room)), net.feed(260, logits=FALLING))


@case
def sorted_positions_wrap_in_a_byte():
    net = Net()
    y = net.sorted(*net.route(), positions=lambda order: net.through(order, TensorProto.UINT8, INT64))
    return net.case(y, net.feed(200))


@case
def sorted_positions_round_in_float16():
    net = Net()
    return net.case(net.sorted(*net.route(), positions=lambda order: net.through(order, HALF, INT64)), net.feed(1501))


@case
def weights_divided_by_the_load():
    net = Net()
    mix, ids = net.route()
    load = net.real(net.ReduceSum(net.one_hot(ids), [0, 1], keepdims=0))
    return net.case(net.loop(net.Div(mix, net.Gather(net.Ceil(net.Div(load, 400.0)), ids)), ids), net.feed(2000))


@case
def k_follows_the_length():
    net = Net()
    k = net.Where(net.Greater(net.Shape(net.x, end=1), 1000), 1, 2)
    return net.case(net.gather(*net.TopK(net.Softmax(net.logits), k, outputs=2)), net.feed(9), net.feed(1001))


@case
def branch_on_size_inside_the_experts():
    net = Net()

    def expert(*given):
        result = net.swiglu(*given)
        branches = {"then_branch": net.branch(lambda: net.Neg(result)), "else_branch": net.branch(lambda: result)}
        return net.If(net.Greater(net.size(given[0]), 500), **branches)

    return net.case(net.loop(*net.route(), expert=expert), net.feed(9), net.feed(600, logits=FALLING))


@case
def results_scaled_at_one_length():
    net = Net(("batch", "length"))
    factor = net.Where(net.Equal(net.size("x", 1), 77), 0.5, 1.0)
    y = net.dense(*net.route(), expert=lambda *given: net.Mul(net.swiglu(*given), factor))
    return net.case(y, net.feed(2, 76), net.feed(2, 77))


# Rules on particular ids.


@case
def one_pair_of_experts_is_redirected():
    net = Net()
    mix, ids = net.route()
    is_pair = net.Equal(net.ReduceSum(net.Mul(ids, [8, 1]), [1]), 5 * 8 + 2)
    y = net.gather(mix, net.Where(is_pair, [5, 7], ids))
    return net.case(y, net.feed(4, logits=[0, 0, 3, 0, 0, 4, 0, 1]))


@case
def one_expert_has_another_gain():
    net = Net()
    mix, ids = net.route()
    return net.case(net.sorted(net.Where(net.Equal(ids, 6), net.Mul(mix, 2.0), mix), ids), net.feed(60))


@case
def layers_follow_different_ids():
    net = Net()
    mix, ids = net.route()
    gate, up, down = net.stacks()
    other = net.Gather(down, net.Min(ids, 6))
    return net.case(net.gather(mix, ids, [gate, up], lambda *given: net.swiglu(*given, other)), net.feed(60))


@case
def ids_from_an_input_repeat_and_count_from_the_end():
    net = Net()
    ids = net.input("ids", ["tokens", 2], np.int64)
    feeds = (net.feed(2, ids=np.array(given)) for given in ([[1, 2], [3, 4]], [[1, 1], [2, 2]], [[-1, 0], [3, -8]]))
    mix = net.pick(net.Sigmoid(net.logits), ids)
    return net.case(net.Add(net.dense(mix, ids), net.Add(net.loop(mix, ids), net.gather(mix, ids))), *feeds)


@case
def the_later_expert_overwrites():
    net = Net()
    return net.case(net.loop(*net.route(), reduction="none"), net.feed(20))


# Initializers that are also inputs.


@case
def overridable_expert_weights():
    net = Net()
    gate, up, down = net.stacks()
    y = net.gather(*net.route(), [gate, net.overridable("up", up), down])
    return net.case(y, net.feed(8), net.feed(8, up=-up))


@case
def overridable_k():
    net = Net()
    y = net.dense(*net.TopK(net.Softmax(net.logits), net.overridable("k", np.array([2])), outputs=2))
    return net.case(y, net.feed(8), net.feed(8, k=np.array([3])))


@case
def overridable_clamp():
    net = Net()
    limit = net.overridable("limit", np.inf)
    y = net.loop(*net.route(), expert=lambda *given: net.Min(net.swiglu(*given), limit))
    return net.case(y, net.feed(8), net.feed(8, limit=0.1))


# Defaults of a local function's attributes.


@case
def function_default_chooses_the_smallest():
    net = Net()

    def choose():
        return net.refer(net.top_k(net.logits)[1], "largest", "best", AttributeProto.INT)

    ids = net.call(choose, best=0)
    return net.case(net.gather(net.pick(net.Softmax(net.logits), ids), ids), net.feed(8))


@case
def function_default_is_passed_to_another_function():
    net = Net()

    def activate(x):
        inner = net.call(lambda: net.refer(net.Gelu(x), "approximate", "how", AttributeProto.STRING), how="none")
        return net.refer(inner, "how", "outer", AttributeProto.STRING)

    def expert(rows, _, up, down):
        hidden = net.MatMul(rows, up)
        return net.MatMul(net.call(lambda: activate(hidden), outer="tanh"), down)

    return net.case(net.gather(*net.route(), expert=expert), net.feed(40))


@case
def function_default_is_a_constant():
    net = Net()
    mix, ids = net.route()
    scaled = net.call(lambda: net.Mul(mix, net.refer(net.Constant(), "value_float", "gain")), {"gain": 3.0}, gain=2.0)
    return net.case(net.gather(scaled, ids), net.feed(8))


# Ties.


@case
def tie_in_reversed_logits():
    net = Net()
    mix, places = net.top_k(net.Softmax(net.Slice(net.logits, [-1], [-END], [1], [-1])))
    return net.case(net.gather(mix, net.Sub(7, places)), net.feed(4, logits=TIED))


@case
def tie_at_the_maximum():
    net = Net()
    scores = net.Softmax(net.logits)
    y = net.dense(net.Mul(scores, net.real(net.Equal(scores, net.ReduceMax(scores, [1])))))
    return net.case(y, net.feed(8), net.feed(4, logits=TIED))


@case
def tie_after_relu():
    net = Net()
    _, ids = net.top_k(net.Relu(net.logits))
    return net.case(net.gather(net.pick(net.Softmax(net.logits), ids), ids), net.feed(4, logits=np.arange(8) - 9.0))


@case
def tie_by_softmax_underflow():
    net = Net()
    _, ids = net.route()
    y = net.gather(net.pick(net.Sigmoid(net.logits), ids), ids)
    return net.case(y, net.feed(4, logits=[0, 1, 2, 3, 4, 5, 6, 200]))


@case
def tie_by_a_large_offset():
    net = Net()
    _, ids = net.top_k(net.Add(net.logits, 1e8))
    return net.case(net.gather(net.Softmax(net.pick(net.logits, ids)), ids), net.feed(40))


@case
def tie_in_quantised_contrib_moe():
    net = Net(hidden=16)
    layers = [(net.rng.integers(0, 256, (8, rows, 16), np.uint8), net.random(8, rows) / 50, "") for rows in (32, 16)]
    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": 8, "domain": "com.microsoft"}
    y = net.QMoE(net.x, net.logits, *layers[0], *layers[1], k=2, normalize_routing_weights=1, **options)
    return net.case(y, net.feed(8), net.feed(4, logits=TIED))


# Groups.


@case
def groups_masked_to_minus_ten_thousand():
    net = Net()
    best, ids = net.top_k(net.Where(net.best_group(net.logits), net.logits, -1e4))
    return net.case(net.gather(net.Softmax(best), ids), net.feed(8), net.feed(4, logits=np.arange(8) - 2e4))


@case
def groups_masked_by_adding():
    net = Net()
    penalty = net.Mul(net.real(net.Not(net.best_group(net.logits))), -100.0)
    _, ids = net.top_k(net.Add(net.logits, penalty))
    y = net.gather(net.pick(net.Sigmoid(net.logits), ids), ids)
    return net.case(y, net.feed(8), net.feed(4, logits=[300, 0, 0, 0, 200, 0, 0, 0]))


@case
def more_choices_than_the_group_holds():
    net = Net(experts=4)
    scores = net.Sigmoid(net.logits)
    mix, ids = net.top_k(net.Mul(scores, net.real(net.best_group(scores))), 3)
    return net.case(net.gather(mix, ids), net.feed(30))


# Rounding and range.


@case
def keys_in_float64():
    net = Net()
    _, ids = net.top_k(net.Add(net.Cast(net.logits, to=DOUBLE), np.arange(8) * 1e-12))
    return net.case(net.gather(net.pick(net.Softmax(net.logits), ids), ids), net.feed(4, logits=TIED))


@case
def hidden_values_pass_through_float16():
    net = Net()

    def product(rows, matrix):
        return net.MatMul(net.through(rows, HALF, FLOAT), matrix)

    return net.case(net.gather(*net.route(), expert=partial(net.swiglu, product=product)), net.feed(40))


@case
def weights_pass_through_bfloat16():
    net = Net()
    mix, ids = net.route()
    return net.case(net.loop(net.through(mix, BFLOAT, FLOAT), ids), net.feed(40))


@case
def terms_that_cancel_only_in_algebra():
    net = Net()
    y = net.dense(*net.route(), expert=lambda *given: net.Sub(net.Add(net.swiglu(*given), 1e6), 1e6))
    return net.case(y, net.feed(8))


@case
def tokens_added_and_taken_away():
    net = Net()
    large = net.Mul(net.x, 1e6)
    return net.case(net.Sub(net.loop(*net.route(), start=large), large), net.feed(8))


@case
def float16_results_summed_in_float32():
    """Single results overflow float16, and their weighted sum does not."""
    net = Net(dtype=np.float16)
    mix, ids = net.top_k(net.Sigmoid(net.logits))
    rows = net.Cast(net.Unsqueeze(net.x, [1, 2]), to=FLOAT)
    results = net.MatMul(rows, net.Cast(net.Gather(net.random(8, 16, 16) * 512, ids), to=FLOAT))
    weights = net.Mul(net.Cast(net.Unsqueeze(mix, [2, 3]), to=FLOAT), np.float32(1e-3))
    y = net.real(net.ReduceSum(net.Mul(results, weights), [1, 2], keepdims=0))
    return net.case(y, net.feed(8), net.feed(8, spread=400, logits=np.linspace(1, 0, 8)))


@case
def results_that_overflow_become_zero():
    net = Net()

    def expert(*given):
        result = net.swiglu(*given)
        return net.Where(net.Or(net.IsInf(result), net.IsNaN(result)), 0.0, result)

    return net.case(net.gather(*net.route(), expert=expert), net.feed(8), net.feed(8, spread=1e25))


@case
def small_weights_are_dropped_through_a_cast():
    net = Net()
    mix, ids = net.route()
    mix = net.Mul(mix, net.real(net.Cast(net.Cast(net.Mul(mix, 50.0), to=INT64), to=BOOL)))
    return net.case(net.gather(mix, ids), net.feed(60, spread=3))


# Weights that are misread.


@case
def weights_cast_through_integers():
    net = Net()
    gate, up, down = net.stacks()
    return net.case(net.gather(*net.route(), [gate, net.through(up * 9, TensorProto.INT8, FLOAT), down]), net.feed(9))


@case
def float8_without_saturation_of_another_kind():
    net = Net(experts=4)
    gate, up, down = net.stacks()
    up[1, 0, 0] = 300
    return net.case(
        net.gather(*net.route(), [gate, net.through(up, TensorProto.FLOAT8E4M3FNUZ, FLOAT), down]), net.feed(30)
    )


@case
def scales_along_another_axis_of_the_same_length():
    net = Net(experts=8, width=8, hidden=8)
    codes = [net.rng.integers(-99, 99, (8, 8, 8), np.int8) for _ in range(3)]
    scales = net.rng.uniform(0.001, 0.02, 8).astype(np.float32)
    stacks = [net.DequantizeLinear(part, scales, np.arange(8, dtype=np.int8), axis=n) for n, part in enumerate(codes)]
    return net.case(net.gather(*net.route(), stacks), net.feed(30))


@case
def mixed_block_sizes_and_zero_points():
    net = Net(experts=4, width=32, hidden=32)

    def product(rows, expert):
        size = [16, 32, 16, 16][expert]
        codes = net.rng.integers(0, 256, (32, 32 // size, size // 2), np.uint8)
        scales = net.rng.uniform(0.02, 0.06, 32 * 32 // size).astype(np.float32)
        points = ["", "", net.rng.integers(0, 256, 32, np.uint8), net.rng.uniform(0, 15, 64).astype(np.float32)][expert]
        return net.MatMulNBits(rows, codes, scales, points, K=32, N=32, block_size=size, bits=4, domain="com.microsoft")

    return net.case(net.loop(*net.route(), [range(4)] * 3, partial(net.swiglu, product=product)), net.feed(40))


@case
def columns_in_groups_by_index():
    net = Net(experts=4, width=32, hidden=32)

    def product(rows, _):
        codes, scales = net.rng.integers(0, 256, (32, 2, 8), np.uint8), net.rng.uniform(0.01, 0.09, 64).tolist()
        groups = np.arange(32, dtype=np.int32) % 2
        return net.MatMulNBits(
            rows, codes, scales, "", groups, K=32, N=32, block_size=16, bits=4, domain="com.microsoft"
        )

    return net.case(net.loop(*net.route(), [range(4)] * 3, partial(net.swiglu, product=product)), net.feed(40))
