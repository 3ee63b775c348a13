"""Why a block, or a node of it, stays as it is."""

from moe_fuse.passes.graph import Node

# What NumPy and the rules raise on operands that onnxruntime would refuse too.
INVALID_OPERANDS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Declined(Exception):
    """`reason` is in a user's words. Code that does not know the node at fault leaves it to its caller."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.node = node


class Diagnosed(Declined):
    """The cause is established, and says more than that a node is not understood."""
