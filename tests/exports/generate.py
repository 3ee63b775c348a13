"""Writes tiny MoE exports that the recogniser was not written for, with a manifest like the corpus's.

    python -m tests.exports.generate OUT modules        # plain PyTorch modules
    python -m tests.exports.generate OUT transformers   # the installed version's blocks and one-layer models
    python -m tests.exports.generate OUT tools          # optimised and quantised copies of the corpus and of OUT

For an older transformers, `pip install --target DIR transformers==VERSION` and put DIR on PYTHONPATH.
Each run adds to OUT/manifest.json. Besides the corpus's values, `expect` may be `fuse-experts`: the router is of no
known kind and may stay in the graph. The expectations are model-labelled, from the source that was exported.
"""

import argparse
import contextlib
import importlib
import io
import json
import logging
import re
import warnings
from pathlib import Path

import onnxruntime as ort
import torch


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("source", choices=["modules", "transformers", "tools"])
    parser.add_argument("--only", default="", help="a regular expression for the names to write")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    ort.set_default_logger_severity(4)
    torch.set_num_threads(1)

    manifest = args.folder / "manifest.json"
    rows = {row["name"]: row for row in json.loads(manifest.read_text())} if manifest.exists() else {}
    for case in importlib.import_module(f"tests.exports.generate_{args.source}").cases(args.folder):
        if not re.search(args.only, case.name):
            continue
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                row = case.write(args.folder)
        except Exception as error:  # many combinations of source, exporter and opset cannot be exported
            for path in args.folder.glob(f"{case.name}.*"):
                path.unlink()
            rows.pop(case.name, None)
            print(f"{case.name}: skipped, {' '.join(repr(error).split())[:160]}", flush=True)
        else:
            rows[case.name] = row
            print(f"{case.name}: {row['expect']} {row['check']}", flush=True)
        manifest.write_text(json.dumps(list(rows.values()), indent=1) + "\n")


if __name__ == "__main__":
    main()
