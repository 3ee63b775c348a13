"""Moved to `moe_fuse.checking.measures`."""

from moe_fuse.checking.measures import token_errors as token_errors
