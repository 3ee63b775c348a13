"""Builds native/driver.cc, and runs cases on it."""

import io
import math
import os
import subprocess
from pathlib import Path

import numpy as np
from onnx import helper

NATIVE = Path(__file__).parent / "native"


class Driver:
    def __init__(self, folder, flags, *definitions, launcher=()):
        """`flags` replace the optimisation flags, unless they are None."""
        options = ["-DCMAKE_COMPILE_WARNING_AS_ERROR=ON", *(f"-D{definition}" for definition in definitions)]
        if flags is not None:
            options.append(f"-DCMAKE_CXX_FLAGS_RELEASE={flags}")
        subprocess.run(
            ["cmake", "-S", NATIVE, "-B", folder, "-GNinja", "-DCMAKE_BUILD_TYPE=Release", *options], check=True
        )
        subprocess.run(["cmake", "--build", folder], check=True)
        self.command = [*launcher, folder / "driver"]
        self.levels = subprocess.check_output(self.command, text=True).split()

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
