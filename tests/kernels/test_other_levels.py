"""Levels that the host may lack: the other architecture's on QEMU, and newer ones on SIMDe. Neither is hardware."""

import platform
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.kernels import cases, model_cases
from tests.kernels.drivers import LADDERS, Driver, host_levels

# By host: the other architecture, and how many of its levels each of QEMU's models has.
OTHER = {
    "x86_64": ("aarch64", {"max": 4, "neoverse-n1": 3, "cortex-a53": 2}),
    "aarch64": ("x86_64", {"max": 2, "Nehalem": 1}),
}
# These levels differ from the one before them only in some kinds of arithmetic.
NEW_ARITHMETIC = {"neon_dot": ["int8"], "neon_bf16": ["bf16"], "avx512_bf16": ["bf16"]}
NEW_ARITHMETIC |= dict.fromkeys(["avx2_vnni", "avx512_vnni"], ("int8", "bf16"))


def check_levels(driver):
    sound = cases.valid_cases(seed=3, repeats=1) + model_cases.random_cases(np.random.default_rng(3), repeats=1)
    for level in driver.levels:
        computes = NEW_ARITHMETIC.get(level)
        own = [case for case in sound if not computes or case.attributes.get("compute") in computes]
        assert own
        driver.check(own, level)


@pytest.mark.release
def test_the_other_architecture(tmp_path):
    machine, models = OTHER[platform.machine()]
    compiler, emulator, ladder = f"{machine}-linux-gnu-g++", f"qemu-{machine}", LADDERS[machine]
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip(f"needs {compiler} and {emulator}")
    target = ["CMAKE_SYSTEM_NAME=Linux", f"CMAKE_SYSTEM_PROCESSOR={machine}", f"CMAKE_CXX_COMPILER={compiler}"]
    target.append("CMAKE_EXE_LINKER_FLAGS=-static")
    driver = Driver(tmp_path, ladder[1 : models["max"]], None, *target, launcher=(emulator, "-cpu", "max"))
    check_levels(driver)

    for model, count in models.items():  # an older core is offered nothing that it cannot run
        driver.command[2] = model
        assert driver.offered_levels() == ladder[:count]
        if count > 1:
            driver.check(cases.extreme_cases(), ladder[count - 1])


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not Path("/usr/include/simde").is_dir(), reason="needs x86-64 and libsimde-dev"
)
@pytest.mark.release
def test_newer_x86_levels_on_simde(tmp_path):
    lacking = [level for level in [*LADDERS["x86_64"], "avx2_vnni"] if level not in host_levels()]
    if not lacking or "avx2" in lacking:
        pytest.skip("this CPU has every level, or too few to emulate the rest")
    check_levels(Driver(tmp_path, lacking, "-Og", "MOE_FUSE_EMULATE_AVX512=ON"))
