"""Recognises what the first release wrote into a folder, since it kept no record of its files."""

import hashlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from moe_fuse.ascend import operators
from moe_fuse.ascend.toolchain import folder
from moe_fuse.files.folders import RECORD
from moe_fuse.graph import walk

# The start of the SHA-256 of each file in its ops/, and of its convert.sh after the settings.
_OPERATOR_FILES = """
0569ecf6 09370542 0f82829a 13d7966e 143b5a88 1c741672 1ebdea49 2a18d47f 2be429db 32edb4f5 38c59b05 4508201c
47ddb196 4cc30c0c 59b472f4 5f41a30f 64a9fb7b 6d5bf928 6ed4c029 7ab9e21b 7e895a61 862e87cc 87ba7895 8c65e3a3
909aeddc 9b667e31 ab15ed3a bd473000 be73cfd5 c1976af8 c8119926 cbc233ba d537c1fb d7aa00a4 d9ca01c6 dfe80295
f82c2d20 fc4746a5 fdd84f0e debb9182
"""
_SCRIPT = "b6ba474b"


def files_in(output: Path) -> list[str]:
    """Empty for any other folder. A file that the user added, or a source that they changed, is not listed."""
    script = output / folder.SCRIPT
    if (output / RECORD).exists() or not script.is_file():
        return []
    if _digest(script.read_bytes().rpartition(b"\nfail() {")[2]) != _SCRIPT:
        return []
    sources = (path for path in (output / folder.OPERATORS).rglob("*") if path.is_file())
    found = [path for path in sources if _digest(path.read_bytes()) in _OPERATOR_FILES.split()]
    if (log := output / "atc.log").is_file():  # ATC's last word comes after its .om
        made = (output / name for name in folder.OFFLINE_MODELS)
        found += [path for path in made if path.is_file() and path.stat().st_mtime <= log.stat().st_mtime]
    logs = ["atc.log", "build.log"] if (output / "opp/built-from").is_file() else []
    return [folder.SCRIPT, folder.SUMMARY, *_model_files(output), *logs, *(str(p.relative_to(output)) for p in found)]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[: len(_SCRIPT)]


def _model_files(output: Path) -> list[str]:
    try:
        graph = onnx.load(output / folder.MODEL, load_external_data=False).graph
    except (OSError, DecodeError):
        return []
    places = [entry.value for tensor in graph.initializer for entry in tensor.external_data if entry.key == "location"]
    is_ours = any(node.domain == operators.DOMAIN for node in walk.nodes(graph))
    return [folder.MODEL, *(place for place in places if place.startswith(folder.WEIGHTS))] if is_ours else []
