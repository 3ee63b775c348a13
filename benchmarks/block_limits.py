"""Measures what the machine can do at best: bytes read, and operations, per second."""

import ctypes
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

_BYTES = 1 << 30  # far more than any cache
_LINE = 64


class Limits:
    def __init__(self, folder: Path, threads: int, avx2: bool) -> None:
        library, source = folder / "limits.so", Path(__file__).with_suffix(".cc")
        flags = ["-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-march=haswell" if avx2 else "-march=native"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        self._loops, self._threads = ctypes.CDLL(str(library)), threads
        self._memory = np.ones(_BYTES + _LINE, np.uint8)
        self._pool = ThreadPoolExecutor(threads)
        self.best: dict[str, float] = {}  # per second, for `read` and for each arithmetic

    def __str__(self) -> str:
        return ", ".join(f"{n} {rate / 1e9:.0f} {'GB/s' if n == 'read' else 'GOP/s'}" for n, rate in self.best.items())

    def measure(self) -> None:
        rates = {"read": self._read()} | {name: self._operations(name) for name in ("fp32", "bf16", "int8")}
        self.best = {name: max(rate, self.best.get(name, 0)) for name, rate in rates.items()}

    def _operations(self, name: str) -> float:
        loop = self._loops[name]
        loop.restype = ctypes.c_double
        return self._rate(lambda _: loop())

    def _read(self) -> float:
        loop = self._loops["read_streams"]
        loop.restype, loop.argtypes = ctypes.c_double, [ctypes.c_int64] * 2
        start, share = -(-self._memory.ctypes.data // _LINE) * _LINE, _BYTES // _LINE // self._threads * _LINE
        return self._rate(lambda thread: loop(start + thread * share, share))

    def _rate(self, work: Callable[[int], float]) -> float:
        cpus = sorted(os.sched_getaffinity(0))

        def apart(thread: int) -> float:  # threads that have just woken would often share a core
            os.sched_setaffinity(0, cpus[thread % len(cpus) :: self._threads])
            return work(thread)

        start = time.perf_counter()
        return sum(self._pool.map(apart, range(self._threads))) / (time.perf_counter() - start)
