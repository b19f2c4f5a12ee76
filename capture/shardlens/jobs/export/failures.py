"""Says why a capture path made no graph, and at which of the user's lines."""

from __future__ import annotations

import re
import traceback

from shardlens.jobs.export.places import Places
from shardlens.jobs.export.subject import Subject
from shardlens.patching import resolution
from shardlens.record.stacks import NONE

_LONGEST_MESSAGE = 400
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_USE_RECORDED = "the recorded graph (`--source recorded`) does not need an export"


class ExportFailure(Exception):
    def __init__(self, message: str, help: str = _USE_RECORDED, frame: int = NONE) -> None:
        super().__init__(message)
        self.message = message
        self.help = help
        self.frame = frame


def describe_failure(error: Exception, places: Places) -> ExportFailure:
    """Falls back on the line that calls the model, when the error names none inside it."""
    if isinstance(error, ExportFailure):
        frame = places.call_site if error.frame == NONE else error.frame
        return ExportFailure(error.message, error.help, frame)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Dynamo's first line is only a title.
    explanations = [line for line in lines if line.startswith("Explanation: ")]
    text = ". ".join([*lines[:1], *(line.removeprefix("Explanation: ") for line in explanations)])
    message = _ADDRESS.sub("", f"{type(error).__name__}: {text}")[:_LONGEST_MESSAGE]
    hints = [line.removeprefix("Hint: ") for line in lines if line.startswith("Hint: ")]
    # Dynamo does not run the user's code, but tells where in it it was.
    resolution.exists("torch._dynamo.exc:Unsupported.__init__/real_stack")
    stack = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    return ExportFailure(message, hints[0] if hints else _USE_RECORDED, places.of_summaries(stack))


def describe_missing_backward(subject: Subject) -> ExportFailure:
    if subject.needs_backward:
        message = f"this path lost the backward of {subject.name}, which has one when run eagerly"
        return ExportFailure(message, frame=subject.frame)
    return ExportFailure(
        f"{subject.name} has no backward here: none of its outputs needs a gradient",
        "call it with gradients enabled, or name another module as the target's `model`",
        subject.frame,
    )
