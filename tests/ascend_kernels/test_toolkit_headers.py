"""Compiles the operator package's sources against the headers of an installed CANN toolkit."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from moe_fuse.arrays import BFLOAT16, FLOAT16, FLOAT32
from moe_fuse.ascend.operators import KERNELS
from tests.ascend_kernels.builds import SOURCES

TOOLKIT = os.environ.get("ASCEND_HOME_PATH")
pytestmark = pytest.mark.skipif(not TOOLKIT, reason="ASCEND_HOME_PATH does not name a CANN toolkit")

C_TYPES = {
    FLOAT16: "half",
    BFLOAT16: "bfloat16_t",
    FLOAT32: "float",
    np.dtype(np.int8): "int8_t",
    np.dtype(np.int32): "int32_t",
}

# Those of the toolkit's CPU build of a kernel, for Atlas A2.
KERNEL_FLAGS = (
    *("-std=c++17", "-Wno-unused-parameter", "-DASCENDC_CPU_DEBUG=1", "-D__CCE_KT_TEST__=1", "-DASCENDC_DEBUG=1"),
    *("-D__CCE_AICORE__=220", "-D__DAV_C220__", "-D__NPU_ARCH__=2201"),
)
KERNEL_INCLUDES = (
    "tools/tikicpulib/lib/include",
    "include",
    "compiler/tikcpp/tikcfw",
    "compiler/tikcpp/tikcfw/impl",
    "compiler/tikcpp/tikcfw/interface",
    # From CANN 8.5 on.
    "asc",
    "asc/include",
    "asc/include/basic_api",
    "asc/include/adv_api",
    "asc/impl",
    "asc/impl/basic_api",
)

# What the toolkit's build generates from a tiling header.
PRELUDE = """
#include "kernel_operator.h"
#include "kernel_tiling/kernel_tiling.h"
struct {name} {{ {fields} }};
#define GET_TILING_DATA(name, address) const {name} name = *reinterpret_cast<{name}*>(address)
"""


def compiler_errors(source, flags, includes):
    folders = [flag for folder in includes for flag in ("-isystem", Path(TOOLKIT, folder))]
    command = ["g++", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-D_GLIBCXX_USE_CXX11_ABI=0", *flags, *folders]
    result = subprocess.run([*command, source], capture_output=True, text=True)
    return result.stderr if result.returncode else None


def kernel_errors(source, kernel, signature, folder):
    header = (SOURCES / "op_host" / f"{kernel.stem()}_tiling.h").read_text()
    fields = "".join(f"{kind} {name};" for kind, name in re.findall(r"FIELD_DEF\w*\((\w+), (\w+)\)", header))
    prelude = folder / "prelude.h"
    prelude.write_text(PRELUDE.format(name=f"{kernel.__name__}Tiling", fields=fields))
    tensors = zip(kernel.inputs + kernel.outputs, signature, strict=True)
    types = [f"-DDTYPE_{name.upper()}={C_TYPES[dtype]}" for name, dtype in tensors]
    return compiler_errors(source, [*KERNEL_FLAGS, *types, "-include", prelude], KERNEL_INCLUDES)


@pytest.mark.parametrize(
    ("kernel", "signature"),
    [
        pytest.param(kernel, signature, id=f"{name}-{signature[0]}-{signature[-1]}")
        for name, kernel in KERNELS.items()
        for signature in kernel.signatures
    ],
)
def test_kernel_compiles(kernel, signature, tmp_path):
    errors = kernel_errors(SOURCES / "op_kernel" / f"{kernel.stem()}.cpp", kernel, signature, tmp_path)
    assert errors is None, errors


def test_kernel_with_a_call_that_does_not_exist_is_refused(tmp_path):
    source = tmp_path / "wrong.cpp"
    source.write_text("void Wrong(AscendC::LocalTensor<float> x) { AscendC::Sort32(x, x, 1); }")
    kernel = KERNELS["MoeFuseDispatch"]
    assert "Sort32" in kernel_errors(source, kernel, kernel.signatures[0], tmp_path)


def test_the_plugin_for_built_in_operators_compiles():
    errors = compiler_errors(SOURCES / "framework/cann_plugin/moe_fuse_cann_plugin.cc", ["-std=c++11"], ["include"])
    assert errors is None, errors


@pytest.mark.parametrize("path", ["op_host/{}.cpp", "framework/onnx_plugin/{}_plugin.cc"])
@pytest.mark.parametrize("kernel", KERNELS.values())
def test_host_code_compiles(kernel, path):
    errors = compiler_errors(SOURCES / path.format(kernel.stem()), ["-std=c++11"], ["include"])
    assert errors is None, errors
