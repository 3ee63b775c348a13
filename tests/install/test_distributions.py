"""Each way to install, in a new environment outside the checkout. These need a package index."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tomllib

from tests.corpus import EXPORTS
from tests.install import run_fixtures

CHECKOUT = Path(__file__).parents[2]
DEPENDENCIES = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
OLDEST_FOR_THE_LIBRARY = "onnxruntime==1.22.0"


def run(folder, *command):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(python, *requirements):
    run(python.parent, sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)


def install_and_use(folder, *requirements):
    """Returns the new environment's Python."""
    python, command = (folder / "venv" / "bin" / name for name in ("python", "moe-fuse"))
    run(folder, sys.executable, "-m", "venv", "--without-pip", "venv")
    install(python, *requirements)
    run(folder, command, "demo")
    model = EXPORTS["mixtral_gather_dynamo"].path
    run(folder, command, "ascend", model, "-o", "ascend", "--soc", "Ascend910B3", "--emit-only")
    assert (folder / "ascend" / "model.atc.onnx").is_file()
    emitted = {path.name for path in (folder / "ascend" / "ops").rglob("*")}
    assert emitted >= {path.name for path in (CHECKOUT / "kernels" / "ascend" / "op_kernel").iterdir()}
    return python


def build(folder, *options):
    run(folder, sys.executable, "-m", "build", "--outdir", folder, *options, CHECKOUT)


@pytest.fixture
def from_scratch(monkeypatch):
    """The scripts name a folder of compiled objects, which only a build of the checkout itself may reuse."""
    monkeypatch.delenv("SKBUILD_BUILD_DIR", raising=False)


def test_the_wheel_works_with_the_oldest_dependencies(tmp_path):
    build(tmp_path, "--wheel")
    (wheel,) = tmp_path.glob("*.whl")
    files = [Path(name) for name in zipfile.ZipFile(wheel).namelist()]
    assert {file.parts[0] for file in files if not file.parts[0].endswith(".dist-info")} == {"moe_fuse"}
    assert not [file for file in files if file.suffix in (".onnx", ".npz", ".pyc")]

    python = install_and_use(tmp_path, wheel, *(requirement.replace(">=", "==") for requirement in DEPENDENCIES))

    # One binary, in this environment's onnxruntime and in the oldest.
    library = run(tmp_path, python, "-c", "import moe_fuse; print(moe_fuse.library_path())").strip()
    assert Path(library).is_relative_to(tmp_path)
    for interpreter in (sys.executable, python):
        assert run(tmp_path, interpreter, run_fixtures.__file__, library) == "kernels: ran\nbodies: ran\n"
    install(python, OLDEST_FOR_THE_LIBRARY)
    assert run(tmp_path, python, run_fixtures.__file__, library) == "kernels: ran\nbodies: refused\n"


@pytest.mark.release
def test_the_sdist_installs(tmp_path, from_scratch):
    build(tmp_path, "--sdist")
    install_and_use(tmp_path, *tmp_path.glob("*.tar.gz"))


@pytest.mark.release
def test_a_git_url_installs(tmp_path, from_scratch):
    install_and_use(tmp_path, f"git+{CHECKOUT.as_uri()}")
