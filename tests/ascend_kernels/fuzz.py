"""Runs random cases on one build of the emulator: python -m tests.ascend_kernels.fuzz LIBRARY SEEDS"""

import sys
from pathlib import Path

import numpy as np

from moe_fuse.ascend.limits import CHIPS
from tests.ascend_kernels import cases


def fuzz(library, seeds):
    for seed in range(seeds):
        for case in cases.CASES:
            print(case.__name__, seed, flush=True)  # the last line names a case that crashes
            rng = np.random.default_rng([1, seed])
            case(rng, cases.runner(cases.pick(rng, list(CHIPS)), library), hostile=seed % 3 > 0)


if __name__ == "__main__":
    fuzz(Path(sys.argv[1]), int(sys.argv[2]))
