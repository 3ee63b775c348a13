"""Cases for Chain: its own steps, and values that pass from one to the next."""

import numpy as np

from tests.kernels.cases import Case, assert_within, pick


class Chain:
    inputs = ("x", "other", "shape", "gate")
    outputs = ("product", "flat")


def _steps(*steps):
    attributes = {"input_count": len(Chain.inputs), "output_count": len(Chain.outputs), "steps": len(steps)}
    for number, (op, inputs, outputs, own) in enumerate(steps):
        lists = {"inputs": inputs, "outputs": outputs}
        own = own | {"op": op} | {role: "".join(f"{value:+}" for value in values) for role, values in lists.items()}
        attributes |= {f"{number}.{name}": value for name, value in own.items()}
    return attributes


def chain_case(rng):
    """A slot is overwritten while a Reshape still views its buffer, and an output is read again."""
    batch, tokens, width = pick(rng, (1, 3)), pick(rng, (1, 2, 700)), pick(rng, (1, 16, 37))
    x, gate = rng.standard_normal((batch, tokens, width), np.float32), rng.standard_normal((1, 5, width), np.float32)
    shapes = [(), (1,), (width,), (tokens, 1), (batch, 1, width), x.shape, (2, 1, 1, 1)]
    other = np.asarray(rng.standard_normal(pick(rng, shapes), np.float32))
    attributes = _steps(
        (first := pick(rng, ("Add", "Mul")), pick(rng, ([0, 1], [1, 0])), [6], {}),
        ("Reshape", [6, 2], [7], {}),
        ("RmsNorm", [6], [6], {"epsilon": 0.25}),
        ("Mul", [6, 0], [6], {}),
        ("Reshape", [6, 2], [5], {}),
        ("Add", [5, 7], [6], {}),
        ("DenseMatmul", [6, 3], [4], {"in_features": width, "out_features": 5, "weight_layout": "plain"}),
    )

    def check(outputs):
        mixed = x.astype(np.float64) + other if first == "Add" else x.astype(np.float64) * other
        flat = (mixed / np.sqrt((mixed**2).mean(-1, keepdims=True) + 0.25) * x).reshape(len(mixed), -1, width)
        assert_within(outputs[1], flat, np.abs(flat) * 2.0**-21)
        parts = flat, mixed.reshape(flat.shape)
        assert_within(outputs[0], sum(parts) @ gate[0].T, sum(map(np.abs, parts)) @ np.abs(gate[0].T) * 2.0**-20)

    inputs = {"x": x, "other": other, "shape": np.array([0, -1, width]), "gate": gate}
    return Case(Chain, attributes, inputs, 2 * [np.float32], check)
