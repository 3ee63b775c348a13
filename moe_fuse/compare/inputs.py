"""Moved to `moe_fuse.checking.inputs`."""

from moe_fuse.checking.inputs import InputMaker as InputMaker
