"""Each way to install, in a new environment outside the checkout. These need a package index."""

import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.corpus import EXPORTS
from tests.install import run_fixtures

CHECKOUT = Path(__file__).parents[2]
# All but what needs the `export` extra or an NPU host.
IMPORT_EVERYTHING = """
import importlib, pathlib, moe_fuse
root = pathlib.Path(moe_fuse.__file__).parent
for file in root.rglob("*.py"):
    parts = file.relative_to(root.parent).with_suffix("").parts
    if file.stem != "__main__" and {"ascend_sources", "export", "host"}.isdisjoint(parts[:-1]):
        importlib.import_module(".".join(parts).removesuffix(".__init__"))
"""


def run(folder, *command):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(python, *requirements):
    run(python.parent, sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)


def install_and_use(folder, *requirements, base=sys.executable):
    """Returns the new environment's Python."""
    python, command = (folder / "venv" / "bin" / name for name in ("python", "moe-fuse"))
    run(folder, base, "-m", "venv", "--without-pip", "venv")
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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build(folder, "--wheel")
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_works_with_the_oldest_dependencies(wheel, tmp_path):
    files = [Path(name) for name in zipfile.ZipFile(wheel).namelist()]
    assert {file.parts[0] for file in files if not file.parts[0].endswith(".dist-info")} == {"moe_fuse"}
    assert not [file for file in files if file.suffix in (".onnx", ".npz", ".pyc")]

    python = install_and_use(tmp_path, wheel, *oldest_dependencies(wheel)[1])

    # One binary, in this environment's onnxruntime and in the oldest, which reads no overloads.
    library = run(tmp_path, python, "-c", "import moe_fuse; print(moe_fuse.library_path())").strip()
    assert Path(library).is_relative_to(tmp_path)
    assert run(tmp_path, sys.executable, run_fixtures.__file__, library) == "kernels: ran\nbodies: ran\n"
    assert run(tmp_path, python, run_fixtures.__file__, library) == "kernels: ran\nbodies: refused\n"


def oldest_dependencies(wheel):
    """The oldest Python that the wheel admits, and a pin for each of its lower bounds."""
    with zipfile.ZipFile(wheel) as archive:
        fields = message_from_bytes(
            archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA")))
        )
    needs = [need for need in map(Requirement, fields.get_all("Requires-Dist")) if not need.marker]
    pins = [f"{need.name}=={bound.version}" for need in needs for bound in need.specifier if bound.operator == ">="]
    assert len(pins) == len(needs)
    return fields["Requires-Python"].removeprefix(">="), pins


@pytest.mark.release
def test_the_demo_runs_on_the_oldest_python_and_dependencies(wheel, tmp_path):
    version, pins = oldest_dependencies(wheel)
    base = shutil.which(f"python{version}")
    if not base:
        if not shutil.which("micromamba"):
            pytest.skip(f"needs python{version} or micromamba")
        run(
            tmp_path, "micromamba", "create", "-qy", "-p", tmp_path / "python", "-c", "conda-forge", f"python={version}"
        )
        base = tmp_path / "python" / "bin" / "python"
    python = install_and_use(tmp_path, wheel, *pins, base=base)
    run(tmp_path, python, "-c", IMPORT_EVERYTHING)


@pytest.mark.release
def test_the_sdist_installs(tmp_path, from_scratch):
    build(tmp_path, "--sdist")
    install_and_use(tmp_path, *tmp_path.glob("*.tar.gz"))


@pytest.mark.release
def test_a_git_url_installs(tmp_path, from_scratch):
    install_and_use(tmp_path, f"git+{CHECKOUT.as_uri()}")
