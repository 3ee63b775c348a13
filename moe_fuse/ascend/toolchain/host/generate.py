#!/usr/bin/env python3
"""Continues a text on the NPU, always taking the likeliest token. The cache stays on the device.

This one file needs CANN's set_env.sh sourced and numpy, on Python 3.8 or later, and for text the `tokenizers` package.
`moe-fuse generate --backend om` adds chat templates and sampling.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, Iterator

from moe_fuse.ascend.toolchain.host.npu import NoDeviceError, NpuError, Pipeline, started

FOLDER = Path(__file__).absolute().parent


def stop_tokens() -> list[int]:
    for name in ("generation_config.json", "config.json"):
        settings = json.loads((FOLDER / name).read_bytes()) if (FOLDER / name).is_file() else {}
        for section in (settings.get("text_config") or {}, settings):
            ids = section.get("eos_token_id")
            if ids is not None:
                return ids if isinstance(ids, list) else [ids]
    return []


def greedy(model: Pipeline, prompt: list[int], count: int) -> Iterator[int]:
    context, stops, past, new = model.conversion["decoding"]["context"], stop_tokens(), 0, prompt
    for _ in range(count):
        if past + len(new) > context:
            raise NpuError(f"the context of {context} tokens is full; convert with a larger --context")
        token = int(model.extend(new, past).argmax())
        if token in stops:
            return
        yield token
        past, new = past + len(new), [token]


def write_text(model: Pipeline, tokenizer: Any, prompt: str, count: int) -> None:
    ids = tokenizer.encode(prompt).ids
    shown = len(tokenizer.decode(ids))
    for token in greedy(model, list(ids), count):
        ids.append(token)
        text = tokenizer.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")  # a character may span several tokens
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
    print()


def serve(model: Pipeline, descriptor: int) -> None:
    """For moe-fuse: a line of JSON asks for a call, and a line of JSON with the logits after it answers."""
    with os.fdopen(descriptor, "wb") as answers:
        for line in sys.stdin:
            call, ids, past = json.loads(line)
            logits = model.extend(ids, past).tobytes()
            answers.write(f"{json.dumps([call, len(logits)])}\n".encode() + logits)
            answers.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("prompt", nargs="?")
    given.add_argument("--ids", type=int, nargs="+", help="token ids instead of a text; prints ids")
    given.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--device", type=int, default=0, help="the NPU of the first stage (default: 0)")
    options = parser.parse_args()
    if options.prompt == "":
        parser.error("the prompt is empty")
    if options.prompt:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            parser.error("a text needs the package `tokenizers`; install it, or give --ids")
        tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    try:
        with started(FOLDER) as acl, contextlib.ExitStack() as held:
            model = Pipeline(acl, FOLDER, held, options.device)
            if options.prompt:
                write_text(model, tokenizer, options.prompt, options.max_tokens)
            elif options.ids:
                print(*greedy(model, options.ids, options.max_tokens))
            else:
                serve(model, options.serve)
    except NpuError as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, NoDeviceError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
