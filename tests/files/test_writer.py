import itertools
import os
import resource
import signal
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from moe_fuse.arrays import BFLOAT16, FLOAT32
from moe_fuse.errors import MoeFuseError
from moe_fuse.files import ModelWriter, open_model, tensors
from moe_fuse.files.writer import SINGLE_FILE_BYTES
from moe_fuse.graph import walk
from tests.files.samples import DATA, SIZE, copy, listing, run, sample, save_external


def data_of(path):
    _, data = open_model(path).files
    return data


def test_a_small_model_becomes_one_file(source, output):
    size = copy(source, output, external=False)
    assert listing(output.parent) == ["new.onnx"]
    assert size == output.stat().st_size
    assert onnx.load(output) == sample()


@pytest.mark.parametrize("inline_source", [False, True])
def test_weights_move_to_one_aligned_data_file(source, output, inline_source):
    if inline_source:
        onnx.save(sample(), source)
    assert copy(source, output) == open_model(output).size
    assert listing(output.parent) == ["new.onnx", data_of(output).name]
    stored = [tensor for tensor, _ in walk.tensors(onnx.load(output, load_external_data=False))]
    assert [tensors.extent_of(tensor).offset % 4096 for tensor in stored if tensor.external_data] == [0] * 4
    onnx.checker.check_model(output, full_check=True)
    np.testing.assert_array_equal(run(output), run(sample()))


def test_tied_weights_are_written_once(source, output):
    model = open_model(source)
    twin = model.proto.graph.initializer.add()
    twin.CopyFrom(model.proto.graph.initializer[0])
    twin.name = "twin"
    with ModelWriter(output, model, external=True) as writer:
        writer.publish(model.proto)
    assert data_of(output).stat().st_size == 4 * SIZE * SIZE * 4


@pytest.mark.parametrize("external", [False, True])
def test_reserved_tensors_are_filled_read_discarded_and_published(source, output, external):
    model = open_model(source)
    values = np.arange(3 * 40 * 50).reshape(3, 50, 40).astype(BFLOAT16).swapaxes(1, 2)
    with ModelWriter(output, model, external=external) as writer:
        writer.discard([writer.reserve("declined", FLOAT32, (1000, 1000)) for _ in range(2)])
        kept = writer.reserve("kept", BFLOAT16, values.shape)
        for index in (2, 0, 1):
            writer.fill(kept, index, values[index])
        np.testing.assert_array_equal(writer.array(kept), values)
        with pytest.raises(ValueError, match="is not part 0"):
            writer.fill(kept, 0, values[0].T)
        model.proto.graph.initializer.append(kept)
        assert writer.publish(model.proto) < 40_000
    written = open_model(output)
    np.testing.assert_array_equal(written.array(written.proto.graph.initializer[-1]), values)
    np.testing.assert_array_equal(run(output), run(sample()))


def test_offsets_beyond_4_gib(source, output):
    part = np.arange(2**18, dtype=np.float32)
    with ModelWriter(output, open_model(source)) as writer:
        huge = writer.reserve("huge", FLOAT32, (5000, len(part)))
        writer.fill(huge, 4999, part)
        np.testing.assert_array_equal(writer.array(huge)[4999], part)
        assert not writer.array(huge)[4999 - 4096].any()


def test_large_weights_are_streamed(source, output):
    size = 4 * SINGLE_FILE_BYTES
    with source.with_name("large").open("wb") as file:
        file.truncate(size)
    proto = onnx.load(source, load_external_data=False)
    large = proto.graph.initializer.add(name="large", data_type=TensorProto.UINT8, dims=[size])
    tensors.set_extent(large, tensors.Extent("large", 0, size))
    source.write_bytes(proto.SerializeToString())
    tracemalloc.start()
    copy(source, output, external=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert data_of(output).stat().st_size > size > 50 * peak


def test_an_unpublished_writer_leaves_nothing(source, tmp_path):
    with ModelWriter(tmp_path / "new" / "deeper" / "model.onnx", open_model(source)) as writer:
        writer.fill(writer.reserve("w", FLOAT32, (1, 8)), 0, np.ones(8, np.float32))
    assert listing(tmp_path) == ["source"]


def test_a_copy_of_a_model_never_finds_other_weights(source, output, tmp_path):
    copy(source, output)
    kept = output.with_name("kept.onnx")
    kept.write_bytes(output.read_bytes())
    for seed in (8, 9):
        copy(save_external(sample(seed=seed), tmp_path / str(seed) / "model.onnx"), output)
        assert listing(output.parent) == ["kept.onnx", "new.onnx", data_of(output).name]
        with pytest.raises(MoeFuseError, match="is missing"):
            open_model(kept)
    copy(source, output)
    assert kept.read_bytes() == output.read_bytes()


def test_a_rerun_removes_only_data_that_we_wrote(source, output):
    onnx.save(sample(seed=9), output, save_as_external_data=True, location="new.onnx.data")
    copy(source, output)
    changed = data_of(output)
    changed.write_text("the user's")
    output.unlink()
    for external in (True, True, False):
        copy(source, output, external)
        np.testing.assert_array_equal(run(output), run(sample()))
    assert listing(output.parent) == ["new.onnx", changed.name, "new.onnx.data"]
    assert changed.read_text() == "the user's"


def test_data_that_the_source_shares_with_the_earlier_output_stays(source, output):
    copy(source, output)
    twin = output.with_name("twin.onnx")
    twin.write_bytes(output.read_bytes())
    copy(twin, output)
    np.testing.assert_array_equal(run(twin), run(output))


def test_the_source_cannot_be_the_output(source, output):
    output.with_name("symbolic").symlink_to(source)
    output.with_name("hard").hardlink_to(source.with_name(DATA))
    aliases = [source, source.with_name(DATA), output.parent / "../source/model.onnx", *output.parent.iterdir()]
    for alias in [*aliases, source.parent / "absent/../model.onnx"]:
        with pytest.raises(MoeFuseError, match="would overwrite the input"):
            copy(source, alias)
    assert listing(source.parent) == ["model.onnx", DATA]


def test_outputs_that_cannot_be_files(source, output):
    os.mkfifo(output)
    for path, cause in [(output.parent, "folder"), (output, "device"), (source / "new.onnx", "cannot write")]:
        with pytest.raises(MoeFuseError, match=cause):
            copy(source, path)


def test_a_second_run_to_the_same_output_is_refused(source, output):
    model = open_model(source)
    with ModelWriter(output, model, external=True) as writer:
        with pytest.raises(MoeFuseError, match="another run"):
            copy(source, output)
        writer.publish(model.proto)
    np.testing.assert_array_equal(run(output), run(sample()))


@pytest.mark.parametrize("external", [False, True])
def test_a_failed_write_keeps_the_earlier_output(source, output, tmp_path, external):
    copy(save_external(sample(seed=9), tmp_path / "earlier" / "model.onnx"), output)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        with pytest.raises(MoeFuseError, match="cannot write"):
            copy(source, output, external)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listing(output.parent) == ["new.onnx", data_of(output).name]
    np.testing.assert_array_equal(run(output), run(sample(seed=9)))


FILE_CHANGES = {"open", "flock", "truncate", "pwrite", "write", "flush", "fsync", "rename", "replace", "unlink"}


def stopped_copy(source, output, step, signal_number):
    """Copies in a child that signals itself after its `step`th call into the system. Returns whether it got so far."""
    child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] != 0
    calls = itertools.count()

    def count(frame, event, function):
        changes_files = event == "c_return" and function.__name__ in FILE_CHANGES
        if changes_files and next(calls) == step:
            signal.raise_signal(signal_number)

    status = 1
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.setprofile(count)
        copy(source, output)
        status = 0
    finally:
        os._exit(status)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_stop_at_any_step_leaves_one_whole_version(source, output, tmp_path, signal_number):
    earlier = save_external(sample(seed=9), tmp_path / "earlier" / "model.onnx")
    versions = [run(sample(seed=9)).tobytes(), run(sample()).tobytes()]
    seen = []
    copy(earlier, output)
    while stopped_copy(source, output, len(seen), signal_number):
        seen.append(versions.index(run(output).tobytes()))
        copy(earlier, output)
        assert listing(output.parent) == [path.name for path in open_model(output).files], len(seen)
    assert seen == sorted(seen)
    assert set(seen) == {0, 1}
