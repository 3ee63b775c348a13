"""Sound blocks at random: every form, router, kind of expert and storage, with tiny widths."""

import numpy as np

from tests.soundness.net import BOOL, END, FLOAT, Net

VOCABULARY = 12
FORMS = ("gather", "einsum", "multiply", "flat", "dense", "masks", "loop", "one_hot", "sorted", "contrib")
_ROUTERS = ("softmax", "softmax", "logits", "sigmoid", "groups", "groups", "argmax", "table", "input", "sequence")
_STEPS = ("LayerNormalization", "soft cap", "clamp", "LeakyRelu", "Softplus")


class Block(Net):
    """`traits` says what was drawn, and `result` is the block's output."""

    def __init__(self, seed):
        self.rng, self.traits = np.random.default_rng(seed), {}
        draw, rng = self.draw, self.rng
        self.form = draw("form", FORMS)
        self.storage = draw("storage", ["plain"] * 4 + ["turned", "int8", "float16", "nbits"])
        axes = draw("axes", [("tokens",), ("batch", "length")] * 4 + [(1,), (8,), (600,), (2, 5), (1, "length")])
        width = 16 if self.form == "contrib" or self.storage == "nbits" else 8
        hidden = 16 if width == 16 else draw("hidden", [8, 12])
        dtype = draw("dtype", ["float32"] * 4 + ["float16"])
        super().__init__(axes, draw("experts", [4, 4, 6, 8]), width, hidden, dtype, rng)
        self.k = draw("k", [1, 2, 2, 3])
        self.computing = self.experts  # the others pass their rows on as they are
        total = self.contrib() if self.form == "contrib" else self.routed()
        if draw("residual", [False, True]):
            total = self.Add(total, self.x)
        self.result = self.Reshape(total, self.Shape("x")) if draw("reshaped", [False, True]) else total

    def draw(self, trait, options):
        self.traits[trait] = options[self.rng.integers(len(options))]
        return self.traits[trait]

    def routed(self):
        self.activation = self.draw("activation", ["silu", "silu", "Relu", "Gelu", "Tanh", "relu2", "clamped"])
        self.gated = self.draw("gated", [True, False])
        self.step = self.draw("step", [None] * 12 + list(_STEPS))
        biased = self.draw("biases", [False, False, True])
        if self.form in ("masks", "loop", "one_hot") and self.draw("identity expert", [False] * 7 + [True]):
            self.computing -= 1
        up, down = (self.experts, self.width, self.hidden), (self.experts, self.hidden, self.width)
        shapes = {"gate": up, "up": up, "down": down}
        self.layers = {n: (self.random(*s), self.random(s[0], s[2]) if biased else None) for n, s in shapes.items()}
        mix, ids = getattr(self, f"by_{self.draw('router', _ROUTERS)}")()
        if self.draw("expert scale", [False] * 5 + [True]):
            mix = self.Mul(mix, self.Gather(self.random(1, self.experts)[0], ids))
        return getattr(self, f"as_{self.form}")(mix, ids)

    # Routers

    def scored(self, scoring):
        if self.draw("gate", ["plain"] * 7 + ["two layers"]) != "plain":
            self.logits = self.MatMul(self.Relu(self.logits), self.random(self.experts, self.experts) * 2)
        if self.dtype == np.float16 and self.draw("wide router", [False, True]):
            return self.node(scoring, self.Cast(self.logits, to=FLOAT)), np.float32
        return self.node(scoring, self.logits), self.dtype.type

    def weighed(self, mix, number):
        match self.draw("normalised", ["no", "yes", "yes", "epsilon", "floor"]):
            case "yes":
                mix = self.normalised(mix)
            case "epsilon":
                mix = self.Div(mix, self.Add(self.ReduceSum(mix, [-1]), number(1e-3)))
            case "floor":
                mix = self.Div(mix, self.Max(self.ReduceSum(mix, [-1]), number(0.25)))
        mix = self.Mul(mix, number(2.5)) if self.draw("scaled", [False, False, True]) else mix
        return mix if number is self.dtype.type else self.real(mix)

    def by_softmax(self):
        scores, number = self.scored("Softmax")
        mix, ids = self.top_k(scores, self.k)
        return self.weighed(mix, number), ids

    def by_logits(self):
        best, ids = self.top_k(self.logits, self.k)
        return self.node(self.draw("scoring", ["Softmax", "Softmax", "Sigmoid"]), best), ids

    def by_sigmoid(self, limit=lambda keys, number: keys):
        scores, number = self.scored(self.draw("scoring", ["Sigmoid", "Sigmoid", "Softmax"]))
        biased = self.draw("selection bias", [True, True, False])
        keys = self.Add(scores, self.rng.uniform(-0.2, 0.1, self.experts).astype(number)) if biased else scores
        _, ids = self.top_k(limit(keys, number), self.k)
        return self.weighed(self.pick(scores, ids), number), ids

    def by_groups(self):
        def limit(keys, number):
            size = self.experts // 2
            runs = self.Reshape(keys, [-1, 2, size])
            if self.draw("group score", ["best", "best two"]) == "best":
                ranks = self.ReduceMax(runs, [-1], keepdims=0)
            else:
                ranks = self.ReduceSum(self.top_k(runs, 2)[0], [-1], keepdims=0)
            _, best = self.top_k(ranks, 1)
            marks = self.ScatterElements(
                self.Expand(0, self.Shape(ranks)), best, self.Expand(1, self.Shape(best)), axis=1
            )
            marks = self.Reshape(self.Expand(self.Unsqueeze(marks, [2]), [1, 1, size]), [-1, self.experts])
            return self.Where(self.Cast(marks, to=BOOL), keys, number(self.draw("group mask", [0, -np.inf, -1e4])))

        self.k = self.traits["k"] = min(self.k, self.experts // 2)
        return self.by_sigmoid(limit)

    def by_argmax(self):
        self.k = self.traits["k"] = 1
        scores, _ = self.scored("Softmax")
        ids = self.ArgMax(scores, axis=1)
        return self.real(self.pick(scores, ids)), ids

    def by_table(self):
        table = self.rng.permuted(np.tile(np.arange(self.experts), (VOCABULARY, 1)), axis=1)[:, : self.k]
        ids = self.Gather(table, self.Reshape(self.input("words", self.axes, np.int64), [-1]))
        return self.pick(self.Softmax(self.logits), ids), ids

    def by_input(self):
        ids = self.Reshape(self.input("ids", [*self.axes, self.k], np.int64), [-1, self.k])
        return self.pick(self.Sigmoid(self.logits), ids), ids

    def by_sequence(self):
        logits = self.MatMul(self.ReduceMean("x", [-2]), np.eye(self.width, self.experts, dtype=self.dtype))
        shape = self.Concat(self.Shape("x", end=-1), [self.k], axis=0)
        return [
            self.Reshape(self.Expand(part, shape), [-1, self.k]) for part in self.top_k(self.Softmax(logits), self.k)
        ]

    # Experts

    def expert(self, rows, linear):
        """`linear(rows, weights, bias)` takes the stacks of one layer."""
        gate = linear(rows, *self.layers["gate"])
        up = linear(rows, *self.layers["up"]) if self.gated else None
        match self.activation:
            case "silu":
                hidden = self.Mul(gate, self.Sigmoid(gate))
            case "relu2":
                hidden = self.Pow(self.Relu(gate), 2.0)
            case "clamped":
                gate, up = self.Min(gate, 7.0), up and self.Add(self.Clip(up, -7.0, 7.0), 1.0)
                hidden = self.Mul(gate, self.Sigmoid(self.Mul(gate, 1.702)))
            case other:
                hidden = self.node(other, gate)
        return linear(self.stepped(self.Mul(hidden, up) if up else hidden), *self.layers["down"])

    def stepped(self, hidden):
        match self.step:
            case None:
                return hidden
            case "LayerNormalization":
                return self.LayerNormalization(hidden, *self.random(2, self.hidden))
            case "soft cap":
                return self.Mul(self.Tanh(self.Div(hidden, 5.0)), 5.0)
            case "clamp":
                return self.Clip(hidden, -30.0, 30.0)
        return self.node(self.step, hidden)

    def stored(self, weights):
        match self.storage:
            case "turned":
                order = [*range(weights.ndim - 2), weights.ndim - 1, weights.ndim - 2]
                return self.Transpose(weights.transpose(order), perm=order)
            case "int8":
                scales = self.rng.uniform(0.01, 0.02, weights.shape[-1]).astype(self.dtype)
                return self.DequantizeLinear((weights * 50).astype(np.int8), scales, axis=weights.ndim - 1)
            case "float16":
                return self.real(weights.astype(np.float16))
        return weights

    def one_expert(self, rows, number):
        def linear(rows, weights, bias):
            if self.storage == "nbits":
                codes = self.rng.integers(0, 256, (16, 1, 8), np.uint8)
                scales = self.rng.uniform(0.03, 0.06, 16).astype(self.dtype)
                product = self.MatMulNBits(
                    rows, codes, scales, K=16, N=16, block_size=16, bits=4, domain="com.microsoft"
                )
            elif bias is not None and self.storage == "plain":
                return self.Gemm(rows, weights[number].T, bias[number], transB=1)
            else:
                product = self.MatMul(rows, self.stored(weights[number]))
            return product if bias is None else self.Add(product, bias[number])

        return self.expert(rows, linear) if number < self.computing else rows

    def gathering(self, rows, ids, product, vector=lambda bias: bias):
        def linear(rows, weights, bias):
            result = product(rows, self.Gather(self.stored(weights), ids))
            return result if bias is None else self.Add(result, vector(self.Gather(bias, ids)))

        return self.expert(rows, linear)

    def each_slot(self):
        return self.Expand(self.Unsqueeze(self.x, [1]), [1, self.k, 1])

    def summed(self, results, mix):
        return self.ReduceSum(self.Mul(results, self.Unsqueeze(mix, [2])), [1], keepdims=0)

    # Forms

    def as_gather(self, mix, ids):
        results = self.gathering(
            self.Unsqueeze(self.x, [1, 2]), ids, self.MatMul, lambda bias: self.Unsqueeze(bias, [2])
        )
        return self.summed(self.Squeeze(results, [2]), mix)

    def as_einsum(self, mix, ids):
        results = self.gathering(self.each_slot(), ids, lambda *given: self.Einsum(*given, equation="tkh,tkhw->tkw"))
        return self.Einsum(results, mix, equation="tkh,tk->th")

    def as_multiply(self, mix, ids):
        def product(rows, matrices):
            return self.ReduceSum(self.Mul(self.Unsqueeze(rows, [3]), matrices), [2], keepdims=0)

        return self.summed(self.gathering(self.Unsqueeze(self.x, [1]), ids, product), mix)

    def as_flat(self, mix, ids):
        def product(rows, matrices):
            return self.Squeeze(self.MatMul(self.Unsqueeze(rows, [1]), matrices), [1])

        rows = self.Gather(self.x, self.Div(self.Range(0, self.Mul(self.count(), self.k), 1), self.k))
        results = self.Mul(self.gathering(rows, self.Reshape(ids, [-1]), product), self.Reshape(mix, [-1, 1]))
        return self.ReduceSum(self.Reshape(results, [-1, self.k, self.width]), [1], keepdims=0)

    def as_dense(self, mix, ids):
        def linear(rows, weights, bias):
            product = self.MatMul(rows, self.stored(weights))
            return product if bias is None else self.Add(product, bias[:, None])

        results = self.Transpose(self.expert(self.x, linear), perm=[1, 0, 2])
        if self.draw("picked", [False, False, True]):
            places = self.Expand(self.Unsqueeze(ids, [2]), [1, 1, self.width])
            return self.summed(self.GatherElements(results, places, axis=1), mix)
        return self.summed(results, self.table(mix, ids))

    def as_masks(self, mix, ids):
        table, total = self.table(mix, ids) if self.draw("sliced", [False, True]) else None, None
        for number in range(self.experts):
            if table:
                weight = self.Slice(table, [0, number], [END, number + 1], [0, 1])
            else:
                weight = self.ReduceSum(self.Mul(mix, self.real(self.Equal(ids, number))), [1])
            part = self.Mul(self.one_expert(self.x, number), weight)
            total = self.Add(total, part) if total else part
        return total

    def as_loop(self, mix, ids):
        total = self.x if self.draw("onto tokens", [False, False, True]) else self.Expand(0.0, self.Shape(self.x))
        for number in range(self.experts):
            choices = self.Transpose(self.NonZero(self.Equal(ids, number)))
            tokens = self.Slice(choices, [0], [1], [1])
            weight = self.Unsqueeze(self.GatherND(mix, choices), [1])
            total = self.added(total, tokens, self.Mul(self.one_expert(self.GatherND(self.x, tokens), number), weight))
        return total

    def added(self, total, tokens, rows):
        """onnxruntime's scatters do not add in float16."""
        if self.dtype == np.float16:
            return self.ScatterND(total, tokens, self.Add(self.GatherND(total, tokens), rows))
        if self.form == "loop":
            return self.ScatterND(total, tokens, rows, reduction="add")
        return self.ScatterElements(total, self.Expand(tokens, self.Shape(rows)), rows, reduction="add")

    def as_one_hot(self, mix, ids):
        masks = self.Transpose(self.OneHot(ids, self.experts, [0, 1]), perm=[2, 1, 0])
        total = self.Expand(0.0, self.Shape(self.x))
        for number in range(self.experts):
            choices = self.NonZero(self.Gather(masks, number))
            slots, tokens = self.Gather(choices, 0), self.Gather(choices, 1)
            weight = self.Gather(self.Reshape(mix, [-1, 1]), self.Add(self.Mul(tokens, self.k), slots))
            rows = self.Mul(self.one_expert(self.Gather(self.x, tokens), number), weight)
            total = self.added(total, self.Unsqueeze(tokens, [1]), rows)
        return total

    def as_sorted(self, mix, ids):
        flat = self.Reshape(ids, [-1])
        _, order = self.TopK(flat, self.Shape(flat), largest=0, outputs=2)
        rows = self.Gather(self.x, self.Div(order, self.k))
        if self.draw("counted by", ["comparison", "scatter"]) == "scatter":
            ones = self.Expand(1, self.Shape(flat))
            counts = self.ScatterElements(np.zeros(self.experts, int), flat, ones, reduction="add")
        else:
            counts = self.ReduceSum(self.one_hot(flat), [0], keepdims=0)
        if self.draw("cut by", ["Slice", "Slice", "Split"]) == "Split":
            parts = self.Split(rows, counts, outputs=self.experts)
        else:
            ends = self.CumSum(counts, 0)
            bounds = [[0], *(self.Gather(ends, [number]) for number in range(self.experts))]
            parts = [self.Slice(rows, *bounds[number : number + 2], [0]) for number in range(self.experts)]
        results = self.Concat(*map(self.one_expert, parts, range(self.experts)), axis=0)
        results = self.Mul(results, self.Gather(self.Reshape(mix, [-1, 1]), order))
        inverse = self.ScatterElements(self.Expand(0, self.Shape(order)), order, self.Range(0, self.size(order), 1))
        return self.ReduceSum(self.Reshape(self.Gather(results, inverse), [-1, self.k, self.width]), [1], keepdims=0)

    def contrib(self):
        bits = self.draw("bits", [0, 0, 4, 8])
        activation = "swiglu" if bits else self.draw("activation", ["relu", "silu", "gelu", "swiglu"])
        options = {"k": self.k, "activation_type": activation, "domain": "com.microsoft"}
        options["normalize_routing_weights"] = self.draw("normalised", [0, 1])
        if activation == "swiglu":
            options |= {"swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 7.0}
        biased, parts = self.draw("biases", [False, True]), []
        for rows in (self.hidden * (1 + (activation == "swiglu")), self.width):
            if bits:
                parts.append(self.rng.integers(0, 256, (self.experts, rows, 2 * bits), np.uint8))
                parts.append((self.rng.uniform(0.5, 1, (self.experts, rows)) / 2**bits).astype(self.dtype))
            else:
                parts.append(self.random(self.experts, rows, 16))
            parts.append(self.random(self.experts, rows) if biased else "")
        if bits:
            return self.QMoE(self.x, self.logits, *parts, expert_weight_bits=bits, **options)
        return self.MoE(self.x, self.logits, *parts, **options)
