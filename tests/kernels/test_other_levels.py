"""The levels that the host may lack: the other architecture's on QEMU, and AVX-512's on SIMDe. Neither is hardware."""

import platform
import shutil
from pathlib import Path

import pytest

from tests.kernels import cases
from tests.kernels.drivers import Driver

# By host: the other architecture, and the levels that QEMU's best model of it has.
OTHER = {
    "x86_64": ("aarch64", ["neon_bf16", "neon_dot", "neon", "portable"]),
    "aarch64": ("x86_64", ["avx2", "portable"]),
}


def check_levels(driver, levels, computes):
    """A level named in `computes` differs from the one below it only in those kinds of arithmetic."""
    sound = cases.valid_cases(seed=3, repeats=1)
    for level in levels:
        own = [case for case in sound if level not in computes or case.attributes.get("compute") in computes[level]]
        assert own
        driver.check(own, level)


def test_the_other_architecture(tmp_path):
    machine, levels = OTHER[platform.machine()]
    compiler, emulator = f"{machine}-linux-gnu-g++", f"qemu-{machine}"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip(f"needs {compiler} and {emulator}")
    target = ["CMAKE_SYSTEM_NAME=Linux", f"CMAKE_SYSTEM_PROCESSOR={machine}", f"CMAKE_CXX_COMPILER={compiler}"]
    driver = Driver(tmp_path, None, *target, "CMAKE_EXE_LINKER_FLAGS=-static", launcher=(emulator, "-cpu", "max"))
    assert driver.levels == levels
    check_levels(driver, levels[:-1], {"neon_dot": ["int8"], "neon_bf16": ["bf16"]})

    if machine == "aarch64":  # an older core must be offered nothing that it cannot run
        driver.command[2] = "cortex-a53"
        driver.check(cases.extreme_cases(), level="")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not Path("/usr/include/simde").is_dir(), reason="needs x86-64 and libsimde-dev"
)
def test_avx512_on_simde(tmp_path):
    driver = Driver(tmp_path, "-Og", "MOE_FUSE_EMULATE_AVX512=ON")
    computes = {"avx512_vnni": ["int8", "bf16"], "avx512_bf16": ["bf16"]}
    check_levels(driver, ["avx512", *computes], computes)
