"""Runs generated cases and counts their outcomes: python -m tests.soundness 20000 --seed 0"""

import argparse
import collections
import faulthandler
import sys
import tempfile
import traceback
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from tests.soundness import trial


def _run(seed, folder):
    faulthandler.enable()
    try:
        return trial.run(seed, folder)
    except Exception:  # counted as a failure, so that one fault does not hide the others
        return trial.Trial("raised", trial.mutant(seed)[-1], traceback.format_exc(-3))


def _story(seed):
    return trial.mutant(seed)[-1]


def _trials(seeds, folder):
    """In a process of their own, since onnxruntime aborts on a rare mutant before the pass has seen it."""
    pool = ProcessPoolExecutor(1)
    for seed in seeds:
        try:
            yield seed, pool.submit(_run, seed, folder).result()
        except BrokenProcessPool:
            with ProcessPoolExecutor(1) as alone:
                story = alone.submit(_story, seed)
            pool = ProcessPoolExecutor(1)
            if story.exception():
                yield seed, trial.Trial("unloadable", "", "")
            else:
                yield seed, trial.Trial("raised", story.result(), "the process died")
    pool.shutdown()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soundness", description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0, help="of the first case; the others follow it")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the last case's models there")
    parser.add_argument(
        "--reasons", action="store_true", help="also list the unchanged blocks that are not fused whole"
    )
    arguments = parser.parse_args()
    counts = collections.Counter(dict.fromkeys([*trial.OUTCOMES, "raised"], 0))
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for done, (seed, result) in enumerate(
            _trials(range(arguments.seed, arguments.seed + arguments.count), folder), 1
        ):
            counts[result.outcome] += 1
            is_left = arguments.reasons and seed % trial.FAMILY == 0 and result.outcome != "fused"
            if is_left or result.outcome in ("wrong", "raised"):
                print(f"seed {seed}: {result.outcome}: {result.finding}\n    {result.story}", flush=True)
            if done % 1000 == 0 or done == arguments.count:
                print(f"{done} cases:", ", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)
    return bool(counts["wrong"] or counts["raised"])


if __name__ == "__main__":
    sys.exit(main())
