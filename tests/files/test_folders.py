import subprocess

import pytest

from moe_fuse.errors import MoeFuseError
from moe_fuse.files import staged_folder
from moe_fuse.files.folders import RECORD


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def publish(folder, files, protected=(), adopted=()):
    with staged_folder(folder, protected) as staged:
        staged.adopt(adopted)
        put(staged.path, files)
        put(staged.scratch, {"temporary": ""})
        staged.publish()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_a_rerun_replaces_our_files_and_keeps_the_users(tmp_path):
    publish(tmp_path, {"model": "1", "ops/a": "1", "old/b": "1", "edited": "1"})
    put(tmp_path, {"ops/mine": "mine", "edited": "mine"})
    publish(tmp_path, {"model": "2", "ops/c": "2"})
    assert contents(tmp_path) == {"model": "2", "ops/c": "2", "ops/mine": "mine", "edited": "mine"}
    assert not (tmp_path / "old").exists()
    subprocess.run(["sha256sum", "--check", "--quiet", RECORD], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["model", "new", "sub"])
def test_a_file_in_the_way_stops_everything(tmp_path, name):
    publish(tmp_path, {"a": "1", "model": "1"})
    put(tmp_path, {name: "mine"})
    before = contents(tmp_path)
    with pytest.raises(MoeFuseError, match=f"{name} was not written by moe-fuse"):
        publish(tmp_path, {"a": "2", "model": "2", "new": "2", "sub/file": "2"})
    assert contents(tmp_path) == before


def test_an_equal_file_of_the_users_stays_theirs(tmp_path):
    put(tmp_path, {"same": "1"})
    publish(tmp_path, {"same": "1"})
    publish(tmp_path, {})
    assert contents(tmp_path) == {"same": "1"}
    publish(tmp_path, {"same": "2"}, adopted=["same", "absent"])
    assert contents(tmp_path) == {"same": "2"}


def test_an_input_stays_though_we_wrote_it(tmp_path):
    publish(tmp_path, {"input": "1"})
    with pytest.raises(MoeFuseError, match="would overwrite the input"):
        publish(tmp_path, {"input": "2"}, [tmp_path / "input"])
    publish(tmp_path, {"other": "2"}, [tmp_path / "input"])
    assert contents(tmp_path) == {"input": "1", "other": "2"}


def test_nothing_beyond_a_link_or_the_folder_is_removed(tmp_path):
    folder = tmp_path / "out"
    publish(folder, {"ops/a": "1"})
    (folder / "ops").rename(tmp_path / "moved")
    (folder / "ops").symlink_to(tmp_path / "moved")
    line = (folder / RECORD).read_text()
    (folder / RECORD).write_text(
        line + line.replace("ops/", "../moved/") + line.replace("ops", str(tmp_path / "moved"))
    )
    publish(folder, {"b": "2"})
    assert contents(tmp_path / "moved") == {"a": "1"}


def test_weights_are_named_by_their_content(tmp_path):
    names = []
    for text in "121":
        with staged_folder(tmp_path) as staged:
            put(staged.path, {"weights/0.bin": text})
            names.append(staged.name_by_content("weights"))
            staged.publish()
        assert contents(tmp_path) == {f"{names[-1]}/0.bin": text}
    assert names[0] == names[2] != names[1]


def test_a_failed_run_leaves_nothing_and_a_second_run_waits(tmp_path):
    folder = tmp_path / "new" / "deeper"
    with staged_folder(folder) as staged:
        assert staged.is_empty()
        with pytest.raises(MoeFuseError, match="another run"):
            publish(folder, {})
    assert not list(tmp_path.iterdir())


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for folder in (tmp_path / "loop", tmp_path / "loop" / "inner"):
        with pytest.raises(MoeFuseError, match="cannot write"):
            publish(folder, {})
