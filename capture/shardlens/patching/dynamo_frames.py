"""Keeps Dynamo from compiling code that is not the model, and recognises the code that it makes."""

from __future__ import annotations

import re
from types import CodeType
from typing import Any

from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX

from shardlens.patching import resolution
from shardlens.patching.patches import Function, Patches

_RESUMED = re.compile(rf"{TORCH_DYNAMO_RESUME_IN_PREFIX}_(\w+)_at_\d+$")


def resumes(code: CodeType) -> bool:
    """Whether this is the rest of a function after a graph break, which the part before calls."""
    return bool(_RESUMED.match(code.co_name))


def function_name(code: CodeType) -> str:
    return _RESUMED.sub(r"\1", code.co_qualname)


# It compiles a function of its own, and fails if that runs eagerly under Dynamo.
_NEEDS_DYNAMO = "flex_attention.py"


def never_compile(code: CodeType) -> None:
    """Neither this function nor anything that it calls is offered to Dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


def renew_rules() -> None:
    """Dynamo's rules hold functions by identity: from now on, the patched ones.

    `init_process_group` does the same, but not every script calls it.
    """
    if resolution.exists("torch._dynamo.trace_rules:clear_lru_cache"):
        trace_rules.clear_lru_cache()


def hide_from_dynamo(patches: Patches, folder: str) -> None:
    """The folder's functions are never compiled on their own. Dynamo may still inline them."""

    def convert(original: Function, wrapper: Any, frame: Any, /, *args: Any, **kwargs: Any) -> Any:
        file = frame.f_code.co_filename
        if file.startswith(folder) and not file.endswith(_NEEDS_DYNAMO):
            return convert_frame.ConvertFrameReturn()
        return original(wrapper, frame, *args, **kwargs)

    patches.wrap("torch._dynamo.convert_frame:CatchErrorsWrapper.__call__", convert)
