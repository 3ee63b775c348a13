"""Compiles every kernel as device code, in clang's CUDA mode, since g++ lets device code call the host's.

The emulator's API counts as callable on both sides, and the standard library as the host's. This stands in for the
device compiler's rules on calls, and says nothing about its code generation.
"""

import re
import shutil
import subprocess

import pytest

from moe_fuse.ascend.operators import KERNELS
from tests.ascend_kernels.builds import SOURCES, run
from tests.ascend_kernels.test_toolkit_headers import C_TYPES

CLANG = shutil.which("clang++-19") or shutil.which("clang++")
pytestmark = [pytest.mark.release, pytest.mark.skipif(not CLANG, reason="it needs clang 19")]

FLAGS = (
    *("-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_70", "-nocudainc", "-nocudalib", "-fsyntax-only"),
    *("-std=c++17", "-Xclang", "-fno-cuda-host-device-constexpr", "-ferror-limit=0", "-nobuiltininc"),
)
# An entry is inline so that it is never emitted: clang would then object to the emulator's own use of the host.
PRELUDE = """
{standard_headers}
#pragma clang force_cuda_host_device begin
#include "lib/matmul_intf.h"
{tilings}
#pragma clang force_cuda_host_device end
#undef __aicore__
#undef __global__
#define __aicore__ __attribute__((device))
#define __global__ inline
#pragma GCC poison double
using namespace optiling;
"""
FAULTS = {
    "a helper without __aicore__": "inline int Helper() { return 1; } __aicore__ inline int F() { return Helper(); }",
    "the standard library": "__aicore__ inline int F(int a, int b) { return std::min(a, b); }",
    "a container": "__aicore__ inline void F() { std::vector<int> values(4); }",
    "the maths library": "__aicore__ inline float F(float x) { return expf(x); }",
    "a host variable": "int count; __aicore__ inline int F() { return count; }",
    "an exception": "__aicore__ inline void F() { throw 1; }",
    "double precision": "__aicore__ inline void F() { double x = 0; }",
    "a template": "template <class T> __aicore__ T G(T x) { return std::abs(x); } __aicore__ int F() { return G(1); }",
}


def errors_in(code):
    headers = "".join(path.read_text() for path in (SOURCES / "emulator").rglob("*.h"))
    prelude = PRELUDE.format(
        standard_headers="\n".join(sorted(set(re.findall("#include <.*>", headers)))),
        tilings="\n".join(f'#include "{path.name}"' for path in (SOURCES / "op_host").glob("*_tiling.h")),
    )
    includes = [f"-I{SOURCES / folder}" for folder in ("emulator", "emulator/include", "op_host", ".")]
    # clang's own headers, without those that make the standard library callable on a device.
    includes += ["-isystem", f"{run(CLANG, '-print-resource-dir').strip()}/include"]
    done = subprocess.run([CLANG, *FLAGS, *includes, "-"], input=prelude + code, capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if "error: " in line]
    assert bool(errors) == bool(done.returncode), done.stderr
    return errors


def variant(kernel, number, signature):
    macros = {"TILING_TYPE": f"{kernel.__name__}Tiling", kernel.stem(): f"{kernel.stem()}_{number}"}
    for name, dtype in zip(kernel.inputs + kernel.outputs, signature, strict=True):
        macros[f"DTYPE_{name.upper()}"] = C_TYPES[dtype]
    defines = [f"#define {name} {value}\n" for name, value in macros.items()]
    return "".join([*defines, f'#include "op_kernel/{kernel.stem()}.cpp"\n', *(f"#undef {name}\n" for name in macros)])


def test_every_variant_calls_only_device_code():
    variants = [variant(kernel, *entry) for kernel in KERNELS.values() for entry in enumerate(kernel.signatures)]
    assert errors_in("".join(variants)) == []


def test_planted_faults_are_caught():
    code = (f'#line 1 "{name}"\nnamespace fault{number} {{ {FAULTS[name]} }}\n' for number, name in enumerate(FAULTS))
    assert {line.partition(":")[0] for line in errors_in("".join(code))} == set(FAULTS)
