"""Builds of the emulator that only tests need."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "kernels" / "ascend"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result.stdout


def build(project, folder, target, flags):
    run("cmake", "-S", project, "-B", folder, "-DCMAKE_BUILD_TYPE=", f"-DCMAKE_CXX_FLAGS={flags}")
    run("cmake", "--build", folder, "--target", target, "--parallel", "2")
