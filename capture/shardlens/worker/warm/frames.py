"""Gives Python's frames one large block of memory."""

from collections.abc import Callable

_WORDS = 1 << 17


def with_room_for_frames(function: Callable[[], None]) -> None:
    """Calls the function.

    CPython keeps frames in blocks of 16 KiB, and maps or unmaps one whenever a call crosses their
    border: 300,000 times while Dynamo traces a transformers model. A frame that is larger gets a
    block of the next power of two, whose other half is left for the frames that it calls.
    """
    function()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=_WORDS)
