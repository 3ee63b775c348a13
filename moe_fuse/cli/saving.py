"""The earlier home of two functions of `moe_fuse.files`."""

from moe_fuse.files import check_destination, save_text

__all__ = ["check_destination", "save_text"]
