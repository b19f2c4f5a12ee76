"""Why a validation, or a part of it, ends without a verdict."""

from __future__ import annotations

import traceback
from types import TracebackType

from shardlens.record import endings


class Limit(Exception):
    """shardlens cannot go on. It is never the script's fault."""

    def __init__(self, message: str, help: str = "") -> None:
        super().__init__(message, help)
        self.message = message
        self.help = help


class Incomparable(Exception):
    """The user's code does not run as a comparison needs it to. The argument says why, as a clause.

    The validation goes on without that comparison, so it must never stand for a fault of shardlens.
    """


class OwnCode:
    """Marks bookkeeping that the user's code calls into, and whose errors that code might catch."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if self._error is None and isinstance(error, Exception):
            self._error = error

    def check(self) -> None:
        """Raises if any such block has failed in this process."""
        if self._error:
            raise own_fault(self._error)


own_code = OwnCode()


def is_own_fault(error: BaseException) -> bool:
    """Stricter than for the script: of the worker's calls, only `f(*args)` may be made for it."""
    return endings.is_own_fault(error, passing_on=("CALL_FUNCTION_EX", "RAISE", "RERAISE"))


def own_fault(error: BaseException) -> Limit:
    if isinstance(error, Limit):
        return error
    traceback.print_exception(error)
    return Limit(
        f"shardlens failed while it validated: {type(error).__name__}: {first_line(error)}",
        "this is a fault of shardlens and not of the script: please report it",
    )


def first_line(error: BaseException) -> str:
    """The error without the C++ stack or the advice that torch appends."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
