"""Holds each model in a process of its own, so that its memory is counted apart and is given back."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from typing_extensions import Self

Model = TypeVar("Model")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_held: Any = None  # in a worker's process, its model


class Worker(Generic[Model]):
    def __init__(self, opener: Callable[..., Model], *arguments: object) -> None:
        self._pool = _one_process()
        self.opening_seconds = self._pool.submit(_open, opener, *arguments).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def run(
        self, job: Callable[Concatenate[Model, Arguments], Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        result: Result = self._pool.submit(_run, job, args, kwargs).result()
        return result

    def peak_bytes(self) -> int:
        """The largest resident set so far, mapped weights included."""
        return self._pool.submit(_peak_bytes).result()


def in_process(job: Callable[Arguments, None], *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
    with _one_process() as pool:
        pool.submit(job, *args, **kwargs).result()


def _one_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _open(opener: Callable[..., object], *arguments: object) -> float:
    global _held
    start = time.perf_counter()
    _held = opener(*arguments)
    return time.perf_counter() - start


def _run(job: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    return job(_held, *args, **kwargs)


def _peak_bytes() -> int:
    # getrusage would report the parent's peak if that is larger.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024
