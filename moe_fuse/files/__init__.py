"""Model files: opened without loading their weights, and written whole or not at all. See docs/files.md."""

from moe_fuse.files.compatibility import runnable
from moe_fuse.files.folders import StagedFolder, staged_folder
from moe_fuse.files.reader import ModelFile, copy_model, open_model
from moe_fuse.files.staging import check_destination, save_text
from moe_fuse.files.writer import ModelWriter

__all__ = [
    "ModelFile",
    "ModelWriter",
    "StagedFolder",
    "check_destination",
    "copy_model",
    "open_model",
    "runnable",
    "save_text",
    "staged_folder",
]
