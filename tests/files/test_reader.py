import itertools
import os
import random
import resource
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from moe_fuse.errors import MoeFuseError
from moe_fuse.files import open_model
from moe_fuse.graph import walk
from tests.files.samples import DATA, copy, edit, run, sample, save_external, set_entry


def refusal(path):
    with pytest.raises(MoeFuseError) as caught:
        open_model(path)
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(path), "PATH")


def graph_of(tensors):
    return helper.make_model(helper.make_graph([], "weights", [], [], tensors))


def test_tensors_are_found_everywhere_and_small_ones_come_inline(source):
    model = open_model(source)
    expected = {tensor.name: numpy_helper.to_array(tensor) for tensor, _ in walk.tensors(sample())}
    assert sorted(expected) == ["flag", "in_branch", "in_constant", "in_function", "shape", "weight"]
    for tensor, _ in walk.tensors(model.proto):
        np.testing.assert_array_equal(model.array(tensor), expected[tensor.name], strict=True)
        assert not model.array(tensor).flags.writeable
        assert bool(tensor.external_data) == (tensor.name not in ("flag", "shape"))


def test_external_data_is_mapped_not_copied(source):
    model = open_model(source)
    weight = model.proto.graph.initializer[0]
    assert np.shares_memory(model.array(weight), model.array(weight))


@pytest.mark.parametrize("kind", sorted(set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING}))
def test_every_element_type_reads_alike_typed_raw_and_external(tmp_path, output, kind):
    values = (np.arange(4099) % 2).astype(helper.tensor_dtype_to_np_dtype(kind))
    stored = [helper.make_tensor("typed", kind, values.shape, values), numpy_helper.from_array(values, "raw")]
    onnx.save(graph_of(stored), tmp_path / "model.onnx")
    copy(tmp_path / "model.onnx", output)
    model = open_model(output)
    for before, after in zip(stored, model.proto.graph.initializer, strict=True):
        assert after.external_data
        assert model.array(after).tobytes() == numpy_helper.to_array(before).tobytes()


def test_more_data_files_than_the_descriptor_limit(tmp_path):
    weights = [numpy_helper.from_array(np.full(256, number, np.float32), f"w{number}") for number in range(600)]
    path = save_external(graph_of(weights), tmp_path / "model.onnx", all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        model = open_model(path)
        arrays = [model.array(tensor) for tensor in model.proto.graph.initializer]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [array[0] for array in arrays] == list(range(600))


def test_a_folder_stands_for_its_one_model(source, tmp_path):
    shutil.copy(source, source.with_name("model.fused.onnx"))
    assert open_model(source.parent).path == source
    shutil.copy(source, source.with_name("other.onnx"))
    assert "2 models (model.onnx, other.onnx)" in refusal(source.parent)
    assert "no .onnx file" in refusal(tmp_path)
    (tmp_path / "config.json").touch()
    assert "moe-fuse export" in refusal(tmp_path)
    nested = save_external(sample(), tmp_path / "onnx" / "model.onnx")
    assert open_model(tmp_path).path == nested


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 123456\n"
FOREIGN = {
    "is empty": b"",
    "git lfs pull": LFS_POINTER,
    "safetensors": (64).to_bytes(8, "little") + b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'.ljust(68),
    "GGUF": b"GGUF\x03\0\0\0" + bytes(16),
    "PyTorch file": b"PK\x03\x04" + bytes(26) + b"model/data.pkl",
    "torch.onnx.export": b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.",
    "archive": b"\x1f\x8b\x08" + bytes(16),
    ".ort format": b"\x14\0\0\0ORTM",
    "web page": b"\n<!DOCTYPE html><html>",
    "not an ONNX model": b"Just some words.\n",
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_foreign_files_are_named(tmp_path, cause):
    (tmp_path / "model.onnx").write_bytes(FOREIGN[cause])
    assert cause in refusal(tmp_path / "model.onnx")


def test_paths_that_hold_no_model(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent.onnx")
    assert "not a regular file" in refusal(Path("/dev/null"))
    assert "File name too long" in refusal(tmp_path / ("x" * 300))
    with (tmp_path / "weights.data").open("wb") as file:
        file.truncate(2**31)
    assert "2 GiB" in refusal(tmp_path / "weights.data")


def test_a_file_cut_at_any_byte_is_refused(source):
    model = onnx.load(source, load_external_data=False)
    # Whole fields after the first opset are optional, so their loss cannot be seen.
    del model.opset_import[1:], model.functions[:]
    whole = model.SerializeToString()
    for length in range(1, len(whole)):
        source.write_bytes(whole[:length])
        assert "cut short" in refusal(source), length


def test_missing_short_and_unfetched_data(source):
    data = source.with_name(DATA)
    data.write_bytes(data.read_bytes()[:-1])
    assert "cut short" in refusal(source)
    data.write_bytes(LFS_POINTER)
    assert "git lfs pull" in refusal(source)
    data.unlink()
    assert f"{DATA!r} is missing" in refusal(source)


def test_data_outside_the_folder_is_refused_though_it_exists(source, tmp_path):
    outside = Path(shutil.copy(source.with_name(DATA), tmp_path))
    source.with_name("link").symlink_to(outside)
    source.with_name("up").symlink_to(tmp_path)
    escapes = dict.fromkeys([f"../{DATA}", f"../source/{DATA}", f"a/../../{DATA}", "link", f"up/{DATA}"], "outside")
    for location, cause in (escapes | {outside: "absolute", source.with_name(DATA): "absolute"}).items():
        edit(source, lambda tensor, location=location: set_entry(tensor, "location", location))
        assert cause in refusal(source), location


DAMAGE = {
    "holds 4092 bytes but its shape [32, 32] needs 4096": lambda tensor: set_entry(tensor, "length", 4092),
    "shape [32, 32, 2] needs 8192": lambda tensor: tensor.dims.append(2),
    "impossible shape [32, 32, -1, -1]": lambda tensor: tensor.dims.extend([-1, -1]),
    "impossible shape [32, 32, 0,": lambda tensor: tensor.dims.extend([0, 2**62]),
    "42 dimensions": lambda tensor: tensor.dims.extend([1] * 40),
    "not a number": lambda tensor: set_entry(tensor, "offset", "ten"),
    "negative data offset": lambda tensor: set_entry(tensor, "offset", -4),
    "cut short": lambda tensor: set_entry(tensor, "offset", 2**70),
    "invalid data location": lambda tensor: set_entry(tensor, "location", ""),
    "element type 200": lambda tensor: setattr(tensor, "data_type", 200),
    "strings as raw bytes": lambda tensor: setattr(tensor, "data_type", TensorProto.STRING),
    "holds 0 values": lambda tensor: tensor.ClearField("data_location"),
    "holds 3 bytes": lambda tensor: tensor.CopyFrom(TensorProto(data_type=1, dims=[1], raw_data=b"abc")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_tensors_are_named(source, cause):
    edit(source, DAMAGE[cause])
    assert cause in refusal(source)


@pytest.mark.parametrize("name", [b"first", b"Reshape", b"then_branch", b"rows", b"local"])
def test_names_must_be_text(source, name):
    source.write_bytes(source.read_bytes().replace(name, "专家".encode("gbk") + name[4:]))
    assert "is not UTF-8" in refusal(source)


@pytest.mark.parametrize("value", [helper.make_attribute("value", 1.5), {"name": "value", "type": "TENSOR"}])
def test_attributes_must_have_their_operators_type(source, value):
    model = onnx.load(source, load_external_data=False)
    model.graph.node.append(onnx.NodeProto(name="odd", op_type="Constant", output=["odd"], attribute=[value]))
    source.write_bytes(model.SerializeToString())
    assert "attribute 'value' of node 'odd' has the wrong type" in refusal(source)


def test_corrupted_bytes_give_a_model_or_a_refusal(source, output):
    whole, rng, refused = source.read_bytes(), random.Random(0), 0
    for _ in range(400):
        corrupted = bytearray(whole)
        corrupted[rng.randrange(len(whole))] = rng.randrange(256)
        source.write_bytes(corrupted)
        try:
            copy(source, output, external=False)
        except MoeFuseError:
            refused += 1
    assert 0 < refused < 400


@pytest.mark.parametrize("shared", [(), (DATA,), ("model.onnx",), ("model.onnx", DATA)])
def test_a_hub_cache_opens_whichever_blobs_are_shared(source, output, tmp_path, shared):
    hub = tmp_path / "hub"
    snapshot = hub / "models--a--b" / "snapshots" / "0" / "onnx"
    for number, name in enumerate(["model.onnx", DATA]):
        places = [snapshot / name, hub / "models--a--b" / "blobs" / name, hub / "blobs" / f"0{number}" / name]
        places = places[: 3 if name in shared else 2]
        for place in places:
            place.parent.mkdir(parents=True, exist_ok=True)
        for link, target in itertools.pairwise(places):
            link.symlink_to(os.path.relpath(target, link.parent))
        source.with_name(name).rename(places[-1])
    (hub / "blobs").mkdir(exist_ok=True)
    (hub / "blobs" / ".huggingface-shared-blobs").touch()
    copy(snapshot.parent, output)
    np.testing.assert_array_equal(run(output), run(sample()))

    for name in ("model.onnx", DATA):
        source.with_name(name).symlink_to(snapshot / name)
    assert open_model(source).files[1] == (snapshot / DATA).resolve()

    (snapshot / DATA).resolve().rename(hub / "token")
    (snapshot / DATA).unlink()
    (snapshot / DATA).symlink_to(hub / "token")
    assert "outside the folder" in refusal(snapshot)


def test_a_length_of_zero_means_the_tensors_size(source, output):
    edit(source, lambda tensor: set_entry(tensor, "length", 0))
    copy(source, output)
    np.testing.assert_array_equal(run(output), run(sample()))


@pytest.mark.parametrize("name", ["model.onnx", DATA])
def test_a_loop_of_links_is_named(source, name):
    source.with_name(name).unlink()
    source.with_name(name).symlink_to(name)
    assert "is a link that leads" in refusal(source)


@pytest.mark.parametrize("name", ["\udcff.onnx", "n" * 250 + ".onnx", "专" * 80, "a\nb"], ids=range(4))
def test_any_file_name_can_be_the_output(source, output, name):
    for _ in range(2):
        copy(source, output.with_name(name))
    assert len(open_model(output.with_name(name)).files) == len(list(output.parent.iterdir())) == 2
