"""`moe-fuse generate`: text from an exported folder."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moe_fuse.cli import terminal
from moe_fuse.cli.options import AsJson
from moe_fuse.errors import MoeFuseError

if TYPE_CHECKING:
    from moe_fuse.generating.model import Answer, LanguageModel

_RESET = "/reset"
_OWN = "the checkpoint's"
# What a model writes stays text: it cannot move the cursor or retitle the terminal.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - set(b"\t\n"))


def generate(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A folder that `moe-fuse export` wrote.")],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Without one, chat: a turn a line.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 1024,
    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest token.", show_default=_OWN)] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens that have this share.", show_default=_OWN)
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    threads: Annotated[int, typer.Option(min=0, max=1024, help="0 means one for each core.")] = 0,
    backend: Annotated[
        Literal["cpu", "ascend-sim", "om"], typer.Option(help="For a folder from `ascend`: the emulator, or an NPU.")
    ] = "cpu",
    as_json: AsJson = False,
) -> None:
    """Generate text, or chat. Needs no PyTorch.

    The text goes to standard output, and the speed to standard error.

    Example:

        moe-fuse generate granite "Why is the sky blue?"
        moe-fuse generate granite --temperature 0.7
    """
    if backend == "cpu":
        from moe_fuse.generating.model import load

        model = load(folder, threads)
    else:
        from moe_fuse.ascend import generation

        model = generation.load(folder, backend)

    def answer(words: str) -> None:
        pieces = model.generate(words, max_tokens, temperature=temperature, top_p=top_p, seed=seed, raw=raw)
        _show(model, pieces, as_json)

    if prompt is not None:
        answer(prompt)
    else:
        _chat(model, answer)


def _chat(model: "LanguageModel", answer: Callable[[str], None]) -> None:
    """At a terminal, an error or Ctrl-C ends only the answer."""
    typed = sys.stdin.isatty()
    if typed:
        _note(f"{_RESET} starts a new chat, Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        if typed:
            _note("> ", end="")
        if not (line := sys.stdin.readline()):
            return
        try:
            if line.strip() == _RESET:
                model.reset()
            elif line.strip():
                answer(line.rstrip("\r\n"))
        except (KeyboardInterrupt, MoeFuseError) as error:
            if not typed:
                raise
            if isinstance(error, MoeFuseError):
                terminal.complain(f"{error}; {_RESET} starts a new chat")


def _show(model: "LanguageModel", pieces: Iterator[str], as_json: bool) -> None:
    """An answer that is cut short is still finished off."""
    try:
        for piece in pieces:
            if not as_json:
                print(piece.translate(_CONTROLS) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        if (answer := model.answer) is not None and answer.prompt_seconds:
            if as_json:
                rates = {name: getattr(answer, name) for name in ("prompt_tokens_per_second", "tokens_per_second")}
                terminal.say_json(dataclasses.asdict(answer) | rates)
            else:
                print(flush=True)
                _note(_speed(answer))


def _speed(answer: "Answer") -> str:
    cached = f" ({answer.cached_tokens} more were cached)" if answer.cached_tokens else ""
    read = f"{answer.prompt_tokens - answer.cached_tokens} tokens at {answer.prompt_tokens_per_second:.1f} tokens/s"
    rate = f" at {answer.tokens_per_second:.1f} tokens/s" if answer.tokens_per_second else ""
    cut = "; --max-tokens ended it" if answer.finish == "length" else ""
    return f"Prompt: {read}{cached}. Answer: {len(answer.tokens)} tokens{rate}{cut}."


def _note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
