"""Experts that arrive in FP8 or MXFP4, or as integers that plain nodes scale, keep their codes."""

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

import moe_fuse
from moe_fuse.conversion.blocks import FusedModel, Product
from moe_fuse.files import open_model
from tests.passes.running import assert_agree, fuse
from tests.soundness.net import FLOAT, HALF, Net

E, N, K = 4, 64, 64
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(net, *shape, dtype=float8_e4m3fn):
    return (net.rng.standard_normal(shape or (E, N, K)) * 64).clip(-448, 448).astype(dtype)


def scales(net, *shape):
    return np.asarray(net.rng.uniform(1, 2, shape) / 1024, net.dtype)


def nibbles(net):
    return net.rng.integers(0, 16, (E, N, K), np.uint8)


def exponents(net):
    return net.rng.integers(121, 124, (E, N, K // 32), np.uint8)


def paired(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def spread(blocks):
    """Scales [E,n,k] for each weight."""
    return blocks.astype(np.float32).repeat(N // blocks.shape[1], 1).repeat(K // blocks.shape[2], 2)


def weights(codes, blocks):
    return codes.astype(np.float32) * spread(blocks)


# Each gives a stack [E,N,K] in nodes, and its values.


def per_tensor(net, dtype=float8_e4m3fn):
    codes, scale = fp8(net, dtype=dtype), scales(net)
    return net.DequantizeLinear(codes, scale, np.zeros((), dtype)), weights(codes, scale.reshape(1, 1, 1))


def per_axis(net, axis=-2):
    codes, each = fp8(net), scales(net, N)
    return net.DequantizeLinear(codes, each, axis=axis), weights(codes, each.reshape(1, *((N, 1), (1, K))[axis]))


def blocked(net, shift=0):
    codes, blocks = fp8(net), scales(net, E, N, K // 16)
    zeros = np.full(blocks.shape, shift, float8_e4m3fn)
    return net.DequantizeLinear(codes, blocks, zeros, axis=2, block_size=16), weights(codes - zeros[..., :1], blocks)


def mxfp8(net):
    codes, blocks = fp8(net), (exponents(net) - 4).view(float8_e8m0fnu)
    return net.DequantizeLinear(codes, blocks, axis=2, block_size=32, output_dtype=FLOAT), weights(codes, blocks)


def mxfp4(net):
    codes, blocks = nibbles(net).view(float4_e2m1fn), exponents(net).view(float8_e8m0fnu)
    return net.DequantizeLinear(codes, blocks, axis=-1, block_size=32, output_dtype=FLOAT), weights(codes, blocks)


def nvfp4(net):
    codes, blocks, factor = nibbles(net).view(float4_e2m1fn), fp8(net, E, N, K // 16), scales(net)
    stack = net.DequantizeLinear(codes, net.DequantizeLinear(blocks, factor), axis=2, block_size=16)
    return stack, weights(codes, blocks.astype(np.float32) * factor)


def cast_mxfp4(net):
    codes, blocks = nibbles(net).view(float4_e2m1fn), exponents(net).view(float8_e8m0fnu)
    stack = net.Mul(net.real(blocks[..., None]), net.real(codes.reshape(E, N, -1, 32)))
    return net.Reshape(stack, [E, N, K]), weights(codes, blocks)


def reshaped_tiles(net):
    codes, tiles = fp8(net), scales(net, E, 2, 2)
    stack = net.Mul(net.Reshape(net.Cast(codes, to=FLOAT), [E, 2, 32, 2, 32]), tiles[:, :, None, :, None].astype("f4"))
    return net.real(net.Reshape(stack, [E, N, K])), weights(codes, tiles)


def expanded_tiles(net):
    """The last tiles are cut short."""
    codes, tiles = fp8(net), scales(net, E, 2, 2)
    whole = net.Reshape(net.Expand(tiles[:, :, None, :, None], [E, 2, 48, 2, 48]), [E, 96, 96])
    stack = net.Mul(net.real(codes), net.Slice(whole, [0, 0], [N, K], [1, 2]))
    return stack, codes.astype(np.float32) * tiles.repeat(48, 1).repeat(48, 2)[:, :N, :K]


def looked_up(net, table=E2M1):
    codes, powers = nibbles(net), exponents(net)
    bytes_ = net.value(paired(codes).reshape(E, N, -1, 16, 1))
    halves = net.BitwiseAnd(bytes_, np.uint8(15)), net.BitShift(bytes_, np.uint8(4), direction="RIGHT")
    values = net.Concat(*(net.Gather(table, net.Cast(half, to=onnx.TensorProto.INT64)) for half in halves), axis=-1)
    factors = net.Pow(2.0, net.Sub(net.real(powers[..., None, None]), 127.0))
    return net.Reshape(net.Mul(values, factors), [E, N, K]), weights(table[codes], 2.0 ** (powers - 127.0))


def looked_up_in_pairs(net):
    codes, blocks = nibbles(net), scales(net, E, N, 2)
    table = np.stack([np.tile(E2M1, 16), E2M1.repeat(16)], 1)
    values = net.Gather(table, net.Cast(paired(codes), to=onnx.TensorProto.INT32))
    stack = net.Mul(net.Reshape(values, [E, N, 2, 32]), blocks[..., None])
    return net.Reshape(stack, [E, N, K]), weights(E2M1[codes], blocks)


def widened_codes(net, stray=0):
    codes, blocks = E2M1[nibbles(net)], scales(net, E, N, 2)
    codes[-1, -1, -1] += stray
    return net.Reshape(net.Mul(codes.reshape(E, N, 2, 32), blocks[..., None]), [E, N, K]), weights(codes, blocks)


def shifted_integers(net, zero=8.0):
    codes, rows = nibbles(net), scales(net, E, N, 1) * 16
    return net.Mul(net.Sub(net.real(codes), zero), rows), weights(codes - np.float32(zero), rows)


def divided(net):
    codes, rows = fp8(net), 1 / scales(net, E, N, 1)
    return net.Div(net.real(codes), rows), codes.astype(np.float32) / rows


def rounded_on_the_way(net):
    stack, values = per_axis(net)
    return net.through(stack, HALF, FLOAT), values.astype(np.float16)


def integers_rounded_on_the_way(net):
    codes, rows = nibbles(net), (scales(net, N) * 8).astype(np.float16)
    return net.real(net.DequantizeLinear(codes, rows)), weights(codes, rows[None, :, None]).astype(np.float16)


def block(spelling, form="gather", dtype=np.float32):
    """The model, its twin that holds the values, and those values."""
    net, twin = (Net(experts=E, width=K, hidden=N, dtype=dtype) for _ in range(2))
    stacks, values = zip(*(spelling(net) for _ in range(3)), strict=True)
    models = []
    for each, given in ((net, stacks), (twin, [v.astype(dtype) for v in values])):
        turned = [each.Transpose(stack, perm=[0, 2, 1]) for stack in given]
        turned = [[each.Gather(stack, e) for e in range(E)] for stack in turned] if form == "loop" else turned
        models.append(each.model(getattr(each, form)(*each.route(), turned)))
        models[-1].opset_import[0].version, models[-1].ir_version = 24, 12
    return *models, [np.concatenate(values[:2], 1), values[2]]


def stored(path):
    model = FusedModel(open_model(path))
    return [Product(model, node, E) for node in model.blocks()[0].products]


def outcome(report):
    [entry] = report["blocks"]
    assert entry["status"] == "fused", entry["reason"]
    return entry["weights"], entry["lossy"]


SPELLINGS = {
    "per tensor": (per_tensor, "fp8", 64),
    "per output": (per_axis, "fp8", 64),
    "blocked": (blocked, "fp8", 16),
    "mxfp8": (mxfp8, "fp8", 32),
    "reshaped tiles": (reshaped_tiles, "fp8", 32),
    "expanded tiles": (expanded_tiles, "fp8", 48),
    "mxfp4": (mxfp4, "mxfp4", 32),
    "nvfp4": (nvfp4, "mxfp4", 16),
    "cast mxfp4": (cast_mxfp4, "mxfp4", 32),
    "table": (looked_up, "mxfp4", 32),
    "table in another order, doubled": (lambda net: looked_up(net, E2M1[::-1] * 2), "mxfp4", 32),
    "table of pairs": (looked_up_in_pairs, "mxfp4", 32),
    "widened codes": (widened_codes, "mxfp4", 32),
    "integers": (shifted_integers, "int4", 64),
    # These have no codes that give the same values.
    "per input": (lambda net: per_axis(net, -1), "float32", 0),
    "e5m2": (lambda net: per_tensor(net, float8_e5m2), "float32", 0),
    "another table": (lambda net: looked_up(net, E2M1 + np.float32(0.1)), "float32", 0),
    "half a step as the zero point": (lambda net: shifted_integers(net, 7.5), "float32", 0),
    "one weight that is no code": (lambda net: widened_codes(net, 0.25), "float32", 0),
    "divided": (divided, "float32", 0),
    "rounded on the way": (rounded_on_the_way, "float32", 0),
    "integers rounded on the way": (integers_rounded_on_the_way, "float32", 0),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_weight_is_kept_to_the_bit(name, tmp_path):
    spelling, storage, block_size = SPELLINGS[name]
    model, twin, values = block(spelling, ("gather", "dense", "loop")[list(SPELLINGS).index(name) % 3])
    report, fused = fuse(model, tmp_path)
    assert outcome(report) == (storage, False)
    for product, expected in zip(stored(report["output"]), values, strict=True):
        assert product.op.block_size == block_size
        np.testing.assert_array_equal([product[expert] for expert in range(E)], expected)
    assert_agree(twin, fused, [Net(width=K).feed(9)])


@pytest.mark.parametrize("spelling", [per_axis, reshaped_tiles])
def test_a_16_bit_model_keeps_its_codes(spelling, tmp_path):
    model, twin, _ = block(spelling, dtype=np.float16)
    report, fused = fuse(model, tmp_path)
    assert outcome(report) == ("fp8", False)
    assert_agree(twin, fused, [Net(width=K, dtype=np.float16).feed(9)], 1e-2)


def late_blocks(net, pick):
    codes, blocks = net.rng.integers(-128, 128, (E, N, K), np.int8), scales(net, E, N, K // 16)
    return net.DequantizeLinear(pick(codes), pick(blocks), axis=-1, block_size=16), weights(codes, blocks)


def late_scalars(net, pick):
    codes, each = fp8(net), scales(net, E)
    return net.Mul(pick(net.real(codes)), net.Unsqueeze(pick(each), [-1, -2])), weights(codes, each[:, None, None])


def late_tiles(net, pick):
    codes, tiles = fp8(net), scales(net, E, 2, 2)
    repeated = net.Tile(net.Reshape(pick(tiles), [-1, 2, 2, 1, 2, 1]), [1, 1, 1, 32, 1, 32])
    return net.Mul(pick(net.real(codes)), net.Reshape(repeated, [-1, 2, N, K])), weights(codes, tiles)


def late_table(net, pick):
    codes, powers = nibbles(net), exponents(net)
    bytes_ = net.Unsqueeze(pick(paired(codes).reshape(E, N, -1, 16)), [-1])
    halves = net.BitwiseAnd(bytes_, np.uint8(15)), net.BitShift(bytes_, np.uint8(4), direction="RIGHT")
    values = net.Concat(*(net.Gather(E2M1, net.Cast(half, to=onnx.TensorProto.INT64)) for half in halves), axis=-1)
    factors = net.Pow(2.0, net.Sub(net.real(net.Unsqueeze(pick(powers), [-1])), 127.0))
    stack = net.Mul(net.Reshape(values, [-1, 2, N, K // 32, 32]), factors)
    return net.Reshape(stack, [-1, 2, N, K]), weights(E2M1[codes], 2.0 ** (powers - 127.0))


def dequantised_late(spelling):
    net = Net(experts=E, width=K, hidden=N)
    mix, ids = net.route()
    matrices, values = zip(*(spelling(net, lambda stack: net.Gather(stack, ids)) for _ in range(3)), strict=True)
    results = net.swiglu(net.Unsqueeze(net.x, [1, 2]), *(net.Transpose(m, perm=[0, 1, 3, 2]) for m in matrices))
    return net.model(net.ReduceSum(net.Mul(results, net.Unsqueeze(mix, [2, 3])), [1, 2], keepdims=0)), values


@pytest.mark.parametrize(
    ("spelling", "storage"), [(late_blocks, "int8"), (late_scalars, "fp8"), (late_tiles, "fp8"), (late_table, "mxfp4")]
)
def test_experts_that_are_gathered_before_they_are_dequantised(spelling, storage, tmp_path):
    model, values = dequantised_late(spelling)
    report, fused = fuse(model, tmp_path)
    assert outcome(report) == (storage, False)
    np.testing.assert_array_equal(stored(report["output"])[1][3], values[2][3])
    assert_agree(model, fused, [Net(width=K).feed(9)])


def test_a_gather_of_fp8_which_pytorch_writes_and_onnx_lacks(tmp_path):
    model, _ = dequantised_late(lambda net, pick: (net.Mul(net.real(pick(fp8(net))), 0.001), None))
    report, _ = fuse(model, tmp_path)
    assert outcome(report) == ("fp8", False)
    assert "cannot run this Gather" in report["blocks"][0]["notes"][0]


@pytest.mark.parametrize("fault", ["the other slot's", "the slot's own"])
def test_scales_that_do_not_go_with_the_expert_are_not_folded(fault, tmp_path):
    def spelling(net, pick):
        codes, each = net.real(pick(nibbles(net))), pick(scales(net, E, N, 1))
        others = net.Gather(each, [1, 0], axis=1) if fault == "the other slot's" else scales(net, 2, 1, 1)
        return net.Mul(codes, others), None

    onnx.save(dequantised_late(spelling)[0], tmp_path / "model.onnx")
    assert moe_fuse.inspect(tmp_path / "model.onnx")["blocks"][0]["status"] == "declined"


def test_four_bit_floats_in_external_data(tmp_path):
    model, _, _ = block(mxfp4)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=256)
    report, fused = fuse(tmp_path / "model.onnx", tmp_path)
    assert outcome(report) == ("mxfp4", False)
    assert "cannot run this DequantizeLinear" in report["blocks"][0]["notes"][0]
    types = {tensor.name: tensor.data_type for tensor in fused.graph.initializer}
    products = [node for node in fused.graph.node if node.op_type.startswith("GroupedMatmul")]
    assert {types[node.input[6]] for node in products} == {onnx.TensorProto.UINT8}


def qmoe(kind, normalise=1, edit=lambda parts: parts, dtype=np.float32, **attributes):
    """The model, and a twin in standard nodes. The hidden size is twice the width."""
    net, twin = (Net(experts=E, width=32, hidden=K, dtype=own) for own in (dtype, np.float32))
    parts, factors, values = [], [], []
    for outputs, inputs in ((2 * K, 32), (32, K)):
        factor = scales(twin, E)
        if kind == "fp8":
            codes, tiles = fp8(net, E, outputs, inputs), scales(net, E, -(-outputs // 48), -(-inputs // 48))
            each = tiles.repeat(48, 1).repeat(48, 2)[:, :outputs, :inputs]
            parts += [codes, tiles if attributes else "", ""]
            values.append(codes.astype(np.float32) * (each if attributes else factor[:, None, None]))
        else:
            size, dtype = (32, float8_e8m0fnu) if kind == "fp4" else (16, float8_e4m3fn)
            codes = net.rng.integers(0, 16, (E, outputs, inputs), np.uint8)
            blocks = net.rng.uniform(8, 64, (E, outputs, inputs // size)).astype(dtype)
            factor = np.full(E, 2**-9, np.float32) if kind == "fp4" else factor
            bytes_ = paired(codes if attributes.get("weights_prepacked") else codes.swapaxes(1, 2))
            parts += [bytes_.reshape(E, inputs, outputs // 2), blocks, ""]
            values.append(E2M1[codes] * (blocks.astype(np.float32) * factor[:, None, None]).repeat(size, 2))
        factors.append("" if "block_size" in attributes else factor)
    attributes |= {"quant_type": kind, "expert_weight_bits": 8 if kind == "fp8" else 4, "swiglu_fusion": 1, "k": 2}
    attributes |= {"normalize_routing_weights": normalise, "activation_type": "swiglu", "domain": "com.microsoft"}
    model = net.model(net.QMoE("x", net.logits, *edit([*parts, *[""] * 7, *factors]), **attributes))
    model.opset_import[0].version = 14
    mix, ids = twin.route()
    stacks = [stack.swapaxes(1, 2) for stack in (values[0][:, ::2], values[0][:, 1::2], values[1])]
    return model, twin.model(twin.gather(twin.normalised(mix) if normalise else mix, ids, stacks))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("fp8", {}), ("fp8", {"block_size": 48}), ("fp4", {}), ("nvfp4", {}), ("nvfp4", {"weights_prepacked": 1})],
)
def test_qmoe(kind, options, tmp_path):
    model, twin = qmoe(kind, normalise=len(options), **options)
    report, fused = fuse(model, tmp_path)
    assert outcome(report) == ("fp8" if kind == "fp8" else "mxfp4", False)
    assert_agree(twin, fused, [Net(width=32).feed(9)])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_qmoe_in_16_bits(dtype, tmp_path):
    assert outcome(fuse(qmoe("fp4", dtype=dtype)[0], tmp_path)[0]) == ("mxfp4", False)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("wfp4afp8", {}, "quant_type=wfp4afp8"),
        ("fp4", {"weights_prepacked": 1}, "weights_prepacked=1"),
        ("fp4", {"edit": lambda parts: parts[:-1]}, "lacks the input fc2_global_scale"),
        ("fp4", {"edit": lambda parts: [parts[0].reshape(E, -1, 16), *parts[1:]]}, "is defined for uint8 [4, 32, 64]"),
        ("nvfp4", {"edit": lambda parts: [parts[0], parts[1].astype("f4"), *parts[2:]]}, "float8_e4m3fn scales"),
        ("fp8", {"block_size": 32}, "has scales of shape [4, 3, 1] where [4, 4, 1] is expected"),
    ],
)
def test_a_qmoe_without_a_definition_is_declined(kind, options, reason, tmp_path):
    onnx.save(qmoe(kind, **options)[0], tmp_path / "model.onnx")
    assert reason in moe_fuse.inspect(tmp_path / "model.onnx")["blocks"][0]["reason"]
