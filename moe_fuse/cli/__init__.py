"""The command line. Each command has a file, and imports the heavy libraries only when it runs."""

import difflib
import functools
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from inspect import cleandoc
from typing import Annotated, Any, NoReturn

import typer

from moe_fuse.cli import terminal
from moe_fuse.errors import MoeFuseError

COMMANDS = ("fuse", "inspect", "convert", "diff", "bench", "ascend", "export", "generate", "demo")
_INTERRUPTED = 130  # what a shell reports after Ctrl-C

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks
    words = list(sys.argv[1:] if arguments is None else arguments)
    app(["fuse", *words] if words and _starts_default_command(words[0]) else words, prog_name="moe-fuse")


def _starts_default_command(word: str) -> bool:
    if word in (*COMMANDS, "-h", "--help", "--version"):
        return False
    misspelt_command = word.isalpha() and difflib.get_close_matches(word, COMMANDS) and not os.path.lexists(word)
    return not misspelt_command


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.say(f"moe-fuse {metadata.version('moe-fuse')}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fuses the Mixture-of-Experts blocks of ONNX models, for CPUs and Ascend NPUs.

    `moe-fuse MODEL` is short for `moe-fuse fuse MODEL`.

    Exit status: 0 done, 1 a check failed, 2 bad usage or input, 3 nothing was fused.

    \b
    Example:
        moe-fuse model.onnx
        moe-fuse diff model.onnx model.fused.onnx
    """


def _with_one_line_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        try:
            command(**options)
        except MoeFuseError as error:
            _stop(str(error), error.exit_status)
        except BrokenPipeError:
            raise  # the reader of a pipe has left, and typer ends quietly
        except OSError as error:
            _stop(f"{error}; check the path, its permissions and the free space", MoeFuseError.exit_status)
        except MemoryError:
            _stop("out of memory; close other programs, or use fewer tokens", MoeFuseError.exit_status)
        except KeyboardInterrupt:
            _stop("interrupted; run the command again to start over", _INTERRUPTED)

    return guarded


def _stop(message: str, status: int) -> NoReturn:
    terminal.complain(message)
    raise typer.Exit(status)


def _register(command: Callable[..., None]) -> None:
    """The docstring is the help. A line of \\b keeps the example that follows from being re-wrapped."""
    description, _, example = cleandoc(command.__doc__ or "").partition("Example:\n\n")
    summary = description.partition(".\n")[0].partition(". ")[0]
    app.command(help=f"{description}\b\nExample:\n{example}", short_help=f"{summary}.")(_with_one_line_errors(command))


for _name in COMMANDS:
    _register(getattr(importlib.import_module(f"{__name__}.{_name}"), _name))
