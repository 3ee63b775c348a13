import pytest
from onnx import TensorProto, helper

from moe_fuse.ascend.toolchain.driver import atc_flags, shared_flags
from moe_fuse.ascend.toolchain.shapes import choose_shapes, left_free
from moe_fuse.errors import MoeFuseError

INPUTS = [
    helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "tokens"]),
    helper.make_tensor_value_info("cache:0", TensorProto.FLOAT, ["batch", 2, "past"]),
    helper.make_tensor_value_info("step", TensorProto.INT64, []),
]


@pytest.mark.parametrize(
    ("input_shape", "dynamic_dims", "kind", "flags"),
    [
        (None, None, "ranged", ["--input_shape=ids:-1,-1;cache:0:-1,2,-1;step:"]),
        ("ids:1,8;cache:0:1,2,4", None, "static", ["--input_shape=ids:1,8;cache:0:1,2,4;step:"]),
        ("ids:4, 1~512", None, "ranged", ["--input_shape=ids:4,1~512;cache:0:4,2,-1;step:"]),
        (
            "cache:0:1,2,-1;ids:1,-1",
            "64,1;1,128",
            "listed",
            ["--input_shape=cache:0:1,2,-1;ids:1,-1;step:", "--dynamic_dims=64,1;1,128"],
        ),
    ],
)
def test_shapes_are_completed_in_the_users_order(input_shape, dynamic_dims, kind, flags):
    shapes = choose_shapes(INPUTS, input_shape, dynamic_dims)
    assert (shapes.kind, shapes.atc_flags()) == (kind, flags)


@pytest.mark.parametrize(
    ("input_shape", "dynamic_dims", "complaint"),
    [
        ("tokens:1,8", None, "the model's inputs are"),
        ("ids:1x8", None, "cannot read"),
        ("1,8", None, "cannot read"),
        ("ids:1,8;ids:1,9", None, "twice"),
        ("ids:1,8;cache:0:1,2,0", None, "'cache:0' has a size of 0.*masked cache"),
        ("ids:1,-1;cache:0:1,2,0", "1;8", "size of 0"),
        ("ids:1,9~3", None, "is empty"),
        ("ids:8", None, r"the model's is \?,\?"),
        ("cache:0:1,3,1", None, r"the model's is \?,2,\?"),
        ("ids:1,1~8", "1;2", "cannot be combined"),
        ("ids:1,-1", "1,1", "2 to 100"),
        ("ids:1,-1", "1,0;2,x", "cannot read"),
        ("ids:1,-1", "1;2", "each of the 2 -1"),
    ],
)
def test_bad_shapes_are_explained(input_shape, dynamic_dims, complaint):
    with pytest.raises(MoeFuseError, match=complaint):
        choose_shapes(INPUTS, input_shape, dynamic_dims)


@pytest.mark.parametrize(("given", "free"), [(None, []), ("ids:1,8", ["cache:0"]), ("ids:1,8;cache:0:1,2,-1", [])])
def test_inputs_that_stay_free_unasked_are_named(given, free):
    assert left_free(choose_shapes(INPUTS, given, None), given) == free


def test_an_input_without_a_shape_needs_one():
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)]
    assert choose_shapes(inputs, "x:2,3", None).kind == "static"
    with pytest.raises(MoeFuseError, match="give it with --input-shape"):
        choose_shapes(inputs, None, None)


@pytest.mark.parametrize("flag", ["--precision_mode=allow_fp32_to_fp16", "--precision_mode_v2=fp16"])
def test_the_users_precision_replaces_ours(flag):
    flags = atc_flags("Ascend910B3", choose_shapes(INPUTS, None, None), [flag])
    assert [each for each in flags if "precision" in each] == [flag]


def test_a_flag_that_we_set_cannot_be_passed_through():
    with pytest.raises(MoeFuseError, match="use --soc"):
        atc_flags("Ascend910B3", choose_shapes(INPUTS, None, None), ["--soc_version", "Ascend310"])


def test_tiny_models_get_the_users_precision_and_no_flag_that_names_a_node():
    flags = atc_flags(
        "Ascend910B3", choose_shapes(INPUTS, None, None), ["--precision_mode", "force_fp16", "--out_nodes", "a:0"]
    )
    assert shared_flags(flags) == [
        "--framework=5",
        "--soc_version=Ascend910B3",
        "--input_format=ND",
        "--precision_mode",
        "force_fp16",
    ]
