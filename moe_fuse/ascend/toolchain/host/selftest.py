#!/usr/bin/env python3
"""Runs the converted model on an NPU and compares it with onnxruntime's answers.

If they differ, it converts and runs a tiny model for each kernel and each form of a standard operator that the model
uses, and names those that fail. It needs CANN's set_env.sh sourced, and numpy, on Python 3.8 or later.

Exit status: 0 passed, 1 failed, 2 there is no NPU to test on.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Sequence

sys.dont_write_bytecode = True

import npu  # noqa: E402
import numpy as np  # noqa: E402

Array = Any

FOLDER = Path(__file__).absolute().parent
DATA = FOLDER / "selftest"
_HEADING = "moe-fuse self-test report"
_LOG_LINES = 30
_TIMED_RUNS = 20
_PARALLEL_CONVERSIONS = 4
_SPARE_BYTES = 16 << 20  # in an output of unbounded size, which may be one that passes between stages
_SMALLEST_ROW = 0.1  # a row that nearly cancels is measured against this share of the median row


class Report:
    """Written as it goes, so that a crash leaves the step that caused it at the end."""

    def __init__(self) -> None:
        names = (f"selftest-report{f'-{number}' if number else ''}.txt" for number in range(sys.maxsize))
        self.path = next(FOLDER / name for name in names if self._may_write(FOLDER / name))
        self.path.write_text(f"{_HEADING}\n")

    @staticmethod
    def _may_write(path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        return path.is_file() and not path.is_symlink() and path.read_bytes().startswith(_HEADING.encode())

    def note(self, *lines: str) -> None:
        with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in lines)

    def say(self, line: str) -> None:
        self.note(line)
        print(line.encode("ascii", "backslashreplace").decode(), flush=True)


def _tail(text: bytes) -> list[str]:
    return [f"    {line}" for line in text.decode(errors="replace").splitlines()[-_LOG_LINES:]]


def _output_of(command: Sequence[str], folder: Path = FOLDER) -> tuple[int, bytes]:
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        return 1, str(error).encode()
    return done.returncode, done.stdout


def describe_host(report: Report, plan: dict[str, Any], conversion: dict[str, Any]) -> None:
    toolkit = Path(os.environ.get("ASCEND_HOME_PATH", "unset")).resolve()
    report.note(
        f"moe-fuse {plan['version']}, Python {platform.python_version()}, numpy {np.__version__}",
        platform.platform(),
        f"CANN: {toolkit}",
        *(f"{key}: {json.dumps(conversion[key])}" for key in ("soc", "dtype", "shapes", "notes")),
    )
    for log in (toolkit / "compiler/version.info", *FOLDER.glob("**/atc.log")):
        if log.is_file():
            report.note(f"{log.name}:", *_tail(log.read_bytes()))
    report.note("npu-smi info:", *_tail(_output_of(["npu-smi", "info"])[1]), "")


def _rows(values: Array) -> Array:
    values = np.atleast_1d(values)
    return values.reshape(int(np.prod(values.shape[:-1])), values.shape[-1])


def row_errors(expected: Array, found: Array) -> Array:
    """Relative L2 errors. Integers must be equal, and what onnxruntime could not compute does not count."""
    if expected.dtype.kind != "f":
        return (expected != found).any(axis=1).astype(np.float64)
    ignored = np.isnan(expected) | (np.isinf(expected) & (expected == found))
    expected, found = (np.where(ignored, 0, values.astype(np.float64)) for values in (expected, found))
    with np.errstate(all="ignore"):
        sizes = np.linalg.norm(expected, axis=1)
        floor = _SMALLEST_ROW * np.median(sizes[sizes > 0]) if sizes.any() else 1
        errors = np.linalg.norm(found - expected, axis=1) / np.maximum(sizes, floor)
    return np.where(np.isnan(errors), np.inf, errors)


def judge(case: dict[str, Any], outputs: Sequence[Array]) -> tuple[bool, str]:
    """Of a large output only some rows are stored. In 16 bits the median row counts, as rounding reroutes some."""
    archive = DATA / f"{case['file']}.npz"
    if len(outputs) != len(case["outputs"]):
        return False, f"{len(outputs)} outputs instead of {len(case['outputs'])}"
    error, where = 0.0, ""
    stored = zip(npu.load_arrays(archive, "answer"), npu.load_arrays(archive, "rows"))
    for (name, shape), found, (expected, rows) in zip(case["outputs"], outputs, stored):
        if list(found.shape) != shape and (shape or found.size != 1):
            return False, f"output {name!r} has the shape {list(found.shape)} instead of {shape}"
        errors = row_errors(expected, _rows(found)[rows])
        if errors.size:
            own = np.median(errors) if case["by_median"] and np.isfinite(errors).all() else errors.max()
            error, where = max((error, where), (float(own), name))
    if error <= case["tolerance"]:
        return True, f"error {error:.1e}, within {case['tolerance']:.0e}"
    return False, f"output {where!r} is off by {error:.1e}, over {case['tolerance']:.0e}"


def run_case(case: dict[str, Any], model: npu.Model | npu.Pipeline) -> tuple[bool, str]:
    feeds = dict(zip(case["inputs"], npu.load_arrays(DATA / f"{case['file']}.npz", "input")))
    largest = max(int(np.prod(shape)) for _, shape in case["outputs"])
    return judge(case, model.run(feeds, output_bytes=16 * largest + _SPARE_BYTES))


def time_case(case: dict[str, Any], model: npu.Pipeline) -> str:
    times = []
    for _ in range(_TIMED_RUNS):
        run_case(case, model)
        times.append(1000 * model.seconds)
    return f"{np.median(times):.3f} ms a run, at best {min(times):.3f}, of {_TIMED_RUNS}"


def test_model(acl: npu.Acl, number: int, cases: list[dict[str, Any]], report: Report, timed: bool = False) -> bool:
    try:
        with contextlib.ExitStack() as held:
            model = npu.Pipeline(acl, FOLDER, held, number)
            verdicts = [(case["title"], *run_case(case, model)) for case in cases]
            if timed and all(passed for _, passed, _ in verdicts):  # no time is shown for a wrong answer
                verdicts = [
                    (*verdict[:2], f"{verdict[2]}; {time_case(case, model)}") for case, verdict in zip(cases, verdicts)
                ]
    except npu.NoDeviceError:
        raise
    except npu.NpuError as error:
        verdicts = [("the model", False, str(error))]
    for title, passed, detail in verdicts:
        report.say(f"{'ok    ' if passed else 'FAILED'}  {title}: {detail}")
    return all(passed for _, passed, _ in verdicts)


def convert(case: dict[str, Any], flags: Sequence[str], scratch: Path) -> tuple[Path | None, bytes]:
    """In a folder of its own and by relative names, since ATC allows few characters in a path."""
    folder, name = scratch / case["file"], f"{case['file']}.onnx"
    folder.mkdir()
    (folder / name).write_bytes((DATA / name).read_bytes())
    own = [f"--model={name}", "--output=model", f"--input_shape={case['input_shape']}"]
    status, log = _output_of(["atc", *own, *flags], folder)
    return None if status else npu.find_om(folder), log


def test_parts(acl: npu.Acl, number: int, plan: dict[str, Any], report: Report) -> list[str]:
    """Returns the parts that failed."""
    report.say(f"Converting and running {len(plan['parts'])} tiny models; ATC takes a while for each.")
    failed = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(_PARALLEL_CONVERSIONS) as pool:
        converted = pool.map(lambda case: convert(case, plan["atc_flags"], Path(scratch)), plan["parts"])
        for position, (case, (om, log)) in enumerate(zip(plan["parts"], converted), 1):
            report.note(f"[{position}] selftest/{case['file']}.onnx")
            passed, detail = False, "ATC did not convert it"
            try:
                if om is not None:
                    with npu.Device(acl, number) as device:  # afresh, since a fault can leave it unusable
                        passed, detail = run_case(case, npu.Model(device, om))
            except npu.NpuError as error:
                detail = str(error)
            if passed:
                report.note(f"ok      {case['title']}: {detail}")
                continue
            failed.append(case["title"])
            report.say(f"FAILED  {case['title']}: {detail} (nodes: {case['count']}, the first is {case['node']!r})")
            report.note(*(_tail(log) if om is None else ()))
    if plan["untested"]:
        report.say(f"There is no tiny model for {', '.join(plan['untested'])}.")
    return failed


def test(acl: npu.Acl, options: argparse.Namespace) -> bool:
    with npu.Device(acl, options.device):
        pass
    plan, conversion = json.loads((DATA / "plan.json").read_bytes()), npu.read_conversion(FOLDER)
    report = Report()
    describe_host(report, plan, conversion)
    matches = test_model(acl, options.device, plan["model"], report, options.time)
    if matches and not plan["model"]:
        report.say("The model loads. No inputs were stored for it, so only its parts can run.")
    failed = []
    if options.all or not (matches and plan["model"]):
        failed = test_parts(acl, options.device, plan, report)
    if matches and not failed:
        report.say("The self-test passed." if plan["model"] else "The self-test passed for the model's parts.")
        return True
    found = f"at fault: {'; '.join(failed)}" if failed else "each part is right alone, so it lies in how ATC joins them"
    report.say(f"The self-test failed; {found}. Please attach {report.path} to an issue.")
    return False


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=int, default=0, help="the NPU of the first stage (default: 0)")
    parser.add_argument("--all", action="store_true", help="run the tiny models even if the model is right")
    parser.add_argument("--time", action="store_true", help="also time the model, without copies to and from the NPU")
    parser.add_argument("--if-device", action="store_true", help="succeed if there is no NPU")
    options = parser.parse_args(arguments)
    try:
        with npu.started(FOLDER) as acl:
            return 0 if test(acl, options) else 1
    except npu.NoDeviceError as error:
        print(f"The self-test did not run: {error}.", file=sys.stdout if options.if_device else sys.stderr)
        return 0 if options.if_device else 2


if __name__ == "__main__":
    sys.exit(main())
