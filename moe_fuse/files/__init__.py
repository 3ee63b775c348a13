"""Model files: opened without loading their weights, and written whole or not at all. See docs/files.md."""

from moe_fuse.files.compatibility import runnable
from moe_fuse.files.reader import ModelFile, open_model
from moe_fuse.files.writer import ModelWriter

__all__ = ["ModelFile", "ModelWriter", "open_model", "runnable"]
