import contextlib
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from moe_fuse.cli import COMMANDS

PROGRAM = [sys.executable, "-m", "moe_fuse"]


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_every_help_has_an_example_with_real_options(run, command):
    status, out, _ = run(*command, "--help")
    assert status == 0
    example = out.partition("Example:\n")[2].partition("\n\n")[0].splitlines()
    assert example
    for program, *words in map(shlex.split, example):
        assert program == "moe-fuse"
        assert run(words[0], "--help", *words[1:]).status == 0  # an unknown option would be refused first


def test_help_does_not_wait_for_the_heavy_libraries():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, moe_fuse.cli; print(*sys.modules)"], text=True)
    assert {"numpy", "onnx", "onnxruntime", "torch"}.isdisjoint(loaded.split())


def test_progress_shows_on_a_terminal_and_stays_out_of_the_results(run):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*PROGRAM, "model.onnx"], stdout=subprocess.PIPE, stderr=terminal, env=environment) as child:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as stream, contextlib.suppress(OSError):  # how a terminal ends
            while chunk := stream.read(4096):
                shown += chunk
        results = child.stdout.read().decode()
    assert b"Fusing blocks" in shown
    assert results == run("model.onnx").out


def test_a_pipe_gets_no_progress_even_in_an_encoding_that_lacks_the_name(run):
    Path("model.onnx").rename("专家.onnx")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*PROGRAM, "专家.onnx"], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"Fused 3 of 3" in done.stdout
    assert b"\x1b" not in done.stdout
