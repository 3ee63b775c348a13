"""Why a block stays as it is."""

from moe_fuse.passes.graph import Node


class Declined(Exception):
    """`reason` is in a user's words. Code that does not know the node at fault leaves it to its caller."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.node = node


class OriginalFails(Declined):
    """The original graph itself cannot run on a probe."""
