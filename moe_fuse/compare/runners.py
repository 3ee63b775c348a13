"""Moved to `moe_fuse.checking.sessions`."""

from moe_fuse.checking.sessions import OnnxRuntime as OnnxRuntime
from moe_fuse.checking.sessions import has_fused_nodes as has_fused_nodes
