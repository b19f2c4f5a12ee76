"""Keeps Dynamo from compiling the worker's own code."""

from __future__ import annotations

from types import CodeType

from torch._C._dynamo import eval_frame


def never_compile(code: CodeType, nor_callees: bool = True) -> None:
    skip = eval_frame._FrameAction.SKIP
    callees = skip if nor_callees else eval_frame._FrameAction.DEFAULT
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, callees))
