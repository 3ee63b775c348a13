"""The errors that a user can act on. Each message is one line: the cause, then what to do."""


class MoeFuseError(Exception):
    """Bad usage, unreadable input or a missing tool."""

    exit_status = 2


class CheckError(MoeFuseError):
    """The work was attempted and did not pass its check."""

    exit_status = 1
