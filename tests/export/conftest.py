import importlib.util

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


@pytest.fixture
def run_export(capsys):
    """Runs `moe-fuse export`, and returns its exit status, output and errors."""

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["export", *map(str, words)])
        return stop.value.code, *capsys.readouterr()

    return run
