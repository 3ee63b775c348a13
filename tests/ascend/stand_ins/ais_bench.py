"""Stands in for the vendor's runner: the same flags and file names, on onnxruntime."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime as ort

parser = argparse.ArgumentParser()
for flag in ("model", "input", "output", "output_dirname", "outfmt", "dymDims", "dymShape", "outputSize"):
    parser.add_argument(f"--{flag}")
flags = parser.parse_args()
seen = vars(flags) | {"opp_path": os.environ["ASCEND_CUSTOM_OPP_PATH"]}
Path(os.environ["CALLS"], "ais_bench").write_text(json.dumps(seen))
if "NPU_IS_BUSY" in os.environ:
    raise SystemExit("acl open device 0 failed")

session = ort.InferenceSession(flags.model, providers=["CPUExecutionProvider"])
files = [Path(name) for name in flags.input.split(",")]
feeds = {slot.name: np.load(file) for slot, file in zip(session.get_inputs(), files, strict=True)}
results = Path(flags.output, flags.output_dirname)
results.mkdir()
for number, output in enumerate(session.run(None, feeds)):
    np.save(results / f"{files[0].stem}_{number}.npy", output * float(os.environ.get("NPU_SCALES_BY", 1)))
