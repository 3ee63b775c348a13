import functools
import importlib.util
import os
import pickle

import pytest

from moe_fuse.cli import main

_HAS_EXTRA = all(importlib.util.find_spec(name) for name in ("torch", "transformers", "onnxscript", "accelerate"))


def pytest_pycollect_makemodule(module_path, parent):
    if _HAS_EXTRA or module_path.name == "test_extra.py":
        return None
    return _Skipped.from_parent(parent, path=module_path)


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip("needs the export extra")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives a family's tiny model, its exported folder and the export's result. Each is traced once for all workers."""
    from filelock import FileLock

    from moe_fuse.models.export.pipeline import export
    from tests.export.checkpoints import save_checkpoint, save_tokenizer

    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def export_once(family, static=None, ort_fusions=False):
        home = base / f"export-{family}-{static and static.context}-{ort_fusions}"
        with FileLock(f"{home}.lock"):
            if not (home / "result").exists():
                model = save_checkpoint(home / "checkpoint", family)
                save_tokenizer(home / "checkpoint")
                result = export(home / "checkpoint", home / "out", static=static, ort_fusions=ort_fusions)
                (home / "result").write_bytes(pickle.dumps((model, home / "out", result)))
        return pickle.loads((home / "result").read_bytes())

    return export_once


@pytest.fixture
def run_command(capsys):
    """Runs `moe-fuse`, and returns its exit status, output and errors."""

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, words)))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def run_export(run_command):
    return functools.partial(run_command, "export")
