"""Fuzzes the kernels and the emulator under AddressSanitizer and UBSan."""

import os
import sys

import pytest

from tests.ascend_kernels import builds


@pytest.mark.release
def test_fuzzing_finds_no_fault(tmp_path):
    flags = "-Og -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    builds.build(builds.SOURCES, tmp_path, "moe_fuse_emulator", flags)
    # Python is not built with the sanitizer, which has to load first and to see the C++ runtime that throws.
    runtimes = [builds.run("c++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    fuzz = (sys.executable, "-m", "tests.ascend_kernels.fuzz", tmp_path / "libmoe_fuse_emulator.so", "45")
    assert builds.run(*fuzz, env=environment, cwd=builds.ROOT).endswith("combine 44\n")
