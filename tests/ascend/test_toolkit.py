"""convert.sh against an installed CANN: its real msopgen, build.sh and installer. Only cmake and atc are stand-ins."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from moe_fuse.ascend.operators import KERNELS
from tests.ascend.helpers import SOC

TOOLKIT = os.environ.get("ASCEND_HOME_PATH")

pytestmark = pytest.mark.skipif(not TOOLKIT, reason="ASCEND_HOME_PATH names no CANN toolkit")

# Keeps the project that it was asked to build, and packs only the project's installer.
CMAKE = """
[[ $1 != --version ]] || exec echo "cmake version 3.22.0"
[[ $* == *--target*package* ]] || exit 0
cp -r . "$CALLS/project"
mkdir -p packages/vendors/moe_fuse/op_proto/lib
installer=scripts/install.sh # from CANN 8.5 on, the toolkit keeps it
[[ -f $installer ]] || installer=$ASCEND_HOME_PATH/tools/tikcpp/ascendc_kernel_cmake/fwk_modules/$installer
sed s/vendor_name=customize/vendor_name=moe_fuse/ "$installer" >install.sh
# Newer installers look for the libraries, which were not built.
echo 'exec bash install.sh "$@" --force' >build_out/custom_opp_any.run
"""


def sources(project):
    files = (path for suffix in ("cpp", "cc", "h") for path in project.rglob(f"*.{suffix}"))
    return {path.relative_to(project): path.read_bytes() for path in files if "cmake" not in path.parts}


def test_our_sources_replace_every_stub_of_the_real_msopgen(command, calls, fused_block, monkeypatch, tmp_path):
    packages, tools, output = Path(TOOLKIT, "python/site-packages"), tmp_path / "tools", tmp_path / "模型 out"
    tools.mkdir()
    # msopgen's first line names the Python of the machine on which it was installed.
    msopgen = f'exec {shlex.join([sys.executable, str(packages / "bin/msopgen")])} "$@"'
    for name, script in (("msopgen", msopgen), ("cmake", CMAKE)):
        (tools / name).write_text(f"#!/usr/bin/env bash\n{script}")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(packages))
    monkeypatch.setenv("ASCEND_HOME_PATH", TOOLKIT)

    outcome = command("ascend", fused_block, "-o", output, "--soc", SOC, "--no-check")
    assert outcome.status == 0, outcome.err + (output / "build.log").read_text()

    project, log = calls / "project", (output / "build.log").read_text()
    assert log.count("Generation completed") == len(KERNELS) and "[ERROR]" not in log
    assert sources(project) == sources(output / "ops")
    assert (project / "framework/onnx_plugin/CMakeLists.txt").exists()
    (preset,) = json.loads((project / "CMakePresets.json").read_text())["configurePresets"]
    assert preset["cacheVariables"]["ASCEND_COMPUTE_UNIT"]["value"] == "ascend910b"
    assert preset["cacheVariables"]["vendor_name"]["value"] == "moe_fuse"
    assert (Path((calls / "opp_path").read_text()) / "op_proto/lib").is_dir()
