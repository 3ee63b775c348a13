import numpy as np
import onnx.parser

from moe_fuse.checking.inputs import InputMaker


def maker(inputs, body="y = Identity(x)", weights=""):
    return InputMaker(
        onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 18]> model ({inputs}) => (float[] y) <{weights}> {{ {body} }}'
        ),
        width=12,
    )


def test_a_decoder_gets_a_prompt_and_an_empty_cache():
    feed = maker(
        "int64[b,s] input_ids, int64[b,t] attention_mask, int32[b,s] position_ids, float16[b,4,p,8] past_key_0",
        "y = Gather(table, input_ids)",
        "float[5,1] table = {1,2,3,4,5}",
    ).make(100, seed=0, batch=2)
    assert feed["input_ids"].shape == (2, 50)
    assert set(feed["input_ids"].flat) == set(range(5))
    np.testing.assert_array_equal(feed["attention_mask"], np.ones((2, 50), np.int64), strict=True)
    np.testing.assert_array_equal(feed["position_ids"], np.tile(np.arange(50, dtype=np.int32), (2, 1)), strict=True)
    assert (feed["past_key_0"].shape, feed["past_key_0"].dtype) == ((2, 4, 0, 8), np.float16)


def test_an_additive_mask_is_causal():
    mask = maker("float[b,s,8] x, float[b,1,s,t] mask").make(3, seed=0)["mask"]
    np.testing.assert_array_equal(mask[0, 0] < 0, np.triu(np.ones((3, 3), bool), 1))


def test_fixed_sizes_win_over_the_wanted_count():
    for declared, shape in (("1,7,8", (1, 7, 8)), ("b,7,8", (3, 7, 8)), ("4,s,8", (4, 5, 8)), ("t,h", (20, 12))):
        assert maker(f"float[{declared}] x").make(20, seed=0)["x"].shape == shape


def test_the_seed_decides_the_values():
    first, again, other = (maker("float[t,8] x").make(4, seed)["x"] for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).all()


def test_an_input_with_only_the_batch_axis_gets_one_value_for_each_sequence():
    feed = maker("int64[b] dataset, float[b,s,8] x").make(20, seed=0, batch=2)
    assert (feed["dataset"].shape, feed["x"].shape) == ((2,), (2, 10, 8))
