"""Runs the examples of the READMEs and of the command pages, unless `<!-- not tested: reason -->` precedes one."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("README*.md")), ROOT / "docs/commands.md", ROOT / "docs/diff.md"]
BLOCK = re.compile(r"(<!-- not tested: [^\n]+ -->\s*)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(text):
    """Each `moe-fuse` line as a list of arguments, and each Python block as a string."""
    for skipped, language, code in BLOCK.findall(text):
        if language == "python" and not skipped:
            yield code
        elif language == "sh" and not skipped:
            lines = code.replace("\\\n", " ").splitlines()
            yield from (shlex.split(line, comments=True)[1:] for line in lines if line.startswith("moe-fuse "))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(run, page):
    found, names = list(examples(page.read_text(encoding="utf-8"))), {}
    assert found
    for example in found:
        if isinstance(example, str):
            exec(compile(example, page.name, "exec"), names)
        else:
            outcome = run(*example)
            assert outcome.status == 0, (example, outcome)


def test_only_marked_blocks_are_left_out():
    text = (
        "```sh\npip install .\nmoe-fuse a \\\n  -o b  # why\n```\n"
        "<!-- not tested: needs an NPU -->\n```sh\nmoe-fuse c\n```\n"
        "```text\nmoe-fuse d\n```\n```python\nx = 1\n```\n"
    )
    assert list(examples(text)) == [["a", "-o", "b"], "x = 1\n"]
