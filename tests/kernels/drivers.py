"""Builds native/driver.cc, and runs cases on it."""

import io
import math
import os
import platform
import subprocess
from pathlib import Path

import numpy as np
from onnx import helper

from moe_fuse import runtime

NATIVE = Path(__file__).parent / "native"

# Each level needs all that those before it do.
LADDERS = {
    "x86_64": ["portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16"],
    "aarch64": ["portable", "neon", "neon_dot", "neon_bf16"],
}
# The levels whose code one shares.
BASES = {"avx2_vnni": ["avx2"], "avx512_vnni": ["avx512"], "avx512_bf16": ["avx512_vnni", "avx512"]}
BASES |= {"neon_dot": ["neon"], "neon_bf16": ["neon_dot", "neon"]}


def host_levels():
    ladder = LADDERS[platform.machine()]
    if "avx_vnni" in Path("/proc/cpuinfo").read_text().split():  # the one level that is no rung
        ladder = [*ladder[:2], "avx2_vnni", *ladder[2:]]
    return ladder[: ladder.index(runtime.cpu_level()) + 1]


class Driver:
    def __init__(self, folder, levels, flags, *definitions, launcher=()):
        """`flags` replace the optimisation flags, unless they are None."""
        built = ";".join(needed for level in levels for needed in (level, *BASES.get(level, ())))
        definitions += ("CMAKE_BUILD_TYPE=Release", "CMAKE_COMPILE_WARNING_AS_ERROR=ON", f"LEVELS={built}")
        options = [f"-D{definition}" for definition in definitions]
        if flags is not None:
            options.append(f"-DCMAKE_CXX_FLAGS_RELEASE={flags}")
        subprocess.run(["cmake", "-S", NATIVE, "-B", folder, "-GNinja", *options], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
        self.command = [*launcher, folder / "driver"]
        self.levels = levels

    def offered_levels(self):
        """Those that the CPU, real or emulated, is found to have; worst first."""
        return subprocess.check_output(self.command, text=True).split()[::-1]

    def run(self, cases, level, threads=2, callers=1):
        """For each case, its outputs or the text of its error."""
        done = subprocess.run(
            [*self.command, str(threads), str(callers)],
            input=b"".join(map(_encode, cases)),
            env=os.environ | {"MOE_FUSE_CPU": level},
            capture_output=True,
        )
        assert (done.returncode, done.stderr.decode()) == (0, ""), done.stderr.decode()
        results = io.BytesIO(done.stdout)
        return [_decode(results) for _ in cases]

    def check(self, cases, level, **options):
        for case, outputs in zip(cases, self.run(cases, level, **options), strict=True):
            case.verify(outputs)


def _words(*words):
    return " ".join(map(str, words)).encode() + b"\n"


def _encode(case):
    parts = [_words(case.kind.__name__, len(case.attributes))]
    parts += [_words(name, type(value).__name__, value) for name, value in case.attributes.items()]
    parts.append(_words(len(case.inputs)))
    for name, array in case.inputs.items():
        index, data_type = case.kind.inputs.index(name), helper.np_dtype_to_tensor_dtype(array.dtype)
        parts += [_words(index, data_type, array.ndim, *array.shape), array.tobytes()]
    return b"".join(parts)


def _decode(results):
    head = results.readline().decode()
    if head.startswith("error"):
        return head
    outputs = []
    for _ in range(int(head)):
        data_type, *shape = map(int, results.readline().split())
        dtype = helper.tensor_dtype_to_np_dtype(data_type)
        outputs.append(np.frombuffer(results.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape))
    return outputs
