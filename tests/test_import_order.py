"""Imports run one way."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = {"moe_fuse": (), "passes": ("passes",), "models": ("models",)}
# Each part of the package may import those of earlier lines only.
ORDER = """
errors arrays
choices graph runtime
quantisation generating
operators
files
report remarks checking
dense for_cpu passes
calibration
conversion
fusion
ascend
compare models
__init__
cli
__main__
"""
LEVELS = {part: level for level, line in enumerate(ORDER.split("\n")) for part in line.split()}


def imported_parts(source):
    """Also from inside functions, where a cycle would otherwise hide."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        for package, _, rest in (name.partition(".") for name in names):
            if package == "moe_fuse":
                part = rest.partition(".")[0]
                yield part if part in LEVELS else "__init__"


def test_no_part_imports_a_later_one():
    upwards = []
    for folder, above in PACKAGES.items():
        for file in (ROOT / folder).rglob("*.py"):
            own, *_ = (*above, *file.relative_to(ROOT / folder).with_suffix("").parts)
            others = set(imported_parts(file.read_text())) - {own}
            upwards += [f"{file.relative_to(ROOT)} imports {part}" for part in others if LEVELS[part] >= LEVELS[own]]
    assert not upwards


def test_every_spelling_of_an_import_is_seen():
    source = "import moe_fuse.cli.fuse\nfrom moe_fuse import fuse, report\ndef f():\n from moe_fuse.files.data import x"
    assert list(imported_parts(source)) == ["cli", "__init__", "report", "files"]
