"""Runs generated cases and counts their outcomes: python -m tests.soundness 20000 --seed 0"""

import argparse
import collections
import faulthandler
import sys
import tempfile
import traceback
from pathlib import Path

from tests.soundness import trial


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soundness", description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0, help="of the first case; the others follow it")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the last case's models there")
    parser.add_argument(
        "--reasons", action="store_true", help="also list the unchanged blocks that are not fused whole"
    )
    arguments = parser.parse_args()
    faulthandler.enable()
    counts = collections.Counter(dict.fromkeys([*trial.OUTCOMES, "raised"], 0))
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for done, seed in enumerate(range(arguments.seed, arguments.seed + arguments.count), 1):
            try:
                result = trial.run(seed, folder)
            except Exception:  # counted as a failure, so that one fault does not hide the others
                result = trial.Trial("raised", trial.mutant(seed)[-1], traceback.format_exc(-3))
            counts[result.outcome] += 1
            is_left = arguments.reasons and seed % trial.FAMILY == 0 and result.outcome != "fused"
            if is_left or result.outcome in ("wrong", "raised"):
                print(f"seed {seed}: {result.outcome}: {result.finding}\n    {result.story}", flush=True)
            if done % 1000 == 0 or done == arguments.count:
                print(f"{done} cases:", ", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)
    return bool(counts["wrong"] or counts["raised"])


sys.exit(main())
