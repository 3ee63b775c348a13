"""Results go to standard output, progress and errors to standard error. Text is never read as markup."""

import contextlib
import json
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from moe_fuse.compare.wording import printable

if TYPE_CHECKING:
    from moe_fuse.report import Progress

FAIL = "FAIL"  # a table cell that stands out
_STARTING = "starting"
_LOG_SECONDS = 30
_PIPE_WIDTH = 10_000  # a pipe gets every table row on one line


def _console(*, stderr: bool = False) -> Console:
    on_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=None if on_terminal else _PIPE_WIDTH)


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def say(line: str = "", style: str = "") -> None:
    """Prose wraps between words. Indented lines and commands stay whole, so that they can be copied."""
    _console().print(_text(line, style), soft_wrap=line.startswith(" ") or "moe-fuse " in line)


def complain(message: str) -> None:
    _console(stderr=True).print(Text.assemble(("error: ", "bold red"), _text(message)), soft_wrap=True)


def say_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(_text("-" if cell is None else str(cell), "bold red" if cell == FAIL else "") for cell in row))
    console = _console()
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())


def command_line(*words: object) -> str:
    """A moe-fuse command that is safe to paste into a shell."""
    spelt = (f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word) for word in words)
    return shlex.join(["moe-fuse", *spelt])


@contextlib.contextmanager
def progress(logged: bool = False) -> Iterator["Progress"]:
    """A callback that draws a bar on a terminal. A total of 0 means unknown.

    In a pipe it does nothing, unless the job is long enough to be `logged`: then each stage gets a line, and
    another with its count now and then.
    """
    started = last_line = time.monotonic()
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=_console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )

    def show(stage: str, done: int, total: int) -> None:
        nonlocal last_line
        is_new, now = not display.tasks or display.tasks[0].description != stage, time.monotonic()
        if is_new:
            for task in display.task_ids:
                display.remove_task(task)
            display.add_task(stage, total=None)
        if logged and display.disable and stage != _STARTING and (is_new or now - last_line > _LOG_SECONDS):
            count, last_line = f": {done} of {total}" if total and not is_new else "", now
            print(f"[{now - started:4.0f} s] {stage}{count}", file=sys.stderr, flush=True)
        display.update(display.task_ids[0], completed=done, total=total or None)

    with display:
        show(_STARTING, 0, 0)
        yield show
