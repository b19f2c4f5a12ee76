"""Why a validation, or a part of it, ends without a verdict."""

from __future__ import annotations


class Limit(Exception):
    """shardlens cannot go on. It is never the script's fault."""

    def __init__(self, message: str, help: str = "") -> None:
        super().__init__(message, help)
        self.message = message
        self.help = help


class Incomparable(Exception):
    """A reference does not apply. The argument says why, as a clause for the summary."""


def first_line(error: BaseException) -> str:
    """The error without the C++ stack or the advice that torch appends."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
