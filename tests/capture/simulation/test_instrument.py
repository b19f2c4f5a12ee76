"""Instrumented code must behave as the code that the user wrote."""

import importlib
import inspect
import textwrap

import pytest

from shardlens.script import instrument
from shardlens.script.instrumenter import Instrumenter

PROGRAM = """
    "A docstring."
    from __future__ import annotations
    import dataclasses

    class Base:
        def name(self): return "base"

    @dataclasses.dataclass
    class Derived(Base):
        size: Undefined = 3
        def name(self, *rest, **options):
            "Kept."
            self.__hidden = [super().name(), rest, options]
            return self.__hidden

    def count(limit):
        while (limit := limit - 1):
            yield limit

    first, *others = count(5)
    for index, (left, right) in enumerate(zip(others, others[::-1])):
        if left == right: continue
        elif left > 9: break
        first += left * right
    else:
        ended = True
    match Derived(4):
        case Derived(size=size) if size > 3: matched = f"{size=:>{first}}"
    table = {key: -key for key in others if key}
    del table[1]
    result = (__doc__, Derived.name.__doc__, Derived().name(1, a=2), first, ended, matched, table)
"""


def instrumented(source, name):
    instrumenter = Instrumenter(see_values=True)
    instrumenter.mark_branches = True
    return instrumenter.compile(source, name, name)


def test_results_stay_the_same():
    source = textwrap.dedent(PROGRAM)
    plain = {"__name__": __name__}
    rewritten = plain | {
        instrument.SEE: lambda _, value: value,
        instrument.DIVERGE: lambda _: None,
        instrument.ITERATE: lambda _, items: items,
        instrument.GO_ON: lambda _: True,
        instrument.ENTER_LOOP: lambda _: None,
        instrument.REACH: lambda _: None,
    }
    exec(source, plain)
    exec(instrumented(source, "program.py"), rewritten)
    assert rewritten["result"] == plain["result"]


@pytest.mark.parametrize("name", ["argparse", "asyncio.tasks", "dataclasses", "typing", "tomllib"])
def test_real_modules_compile_with_the_same_names(name):
    source = inspect.getsource(importlib.import_module(name))
    names = {found for found in instrumented(source, name).co_names if "shardlens" not in found}
    assert names == set(compile(source, name, "exec").co_names)


@pytest.mark.parametrize("decorator", ["njit", "numba.vectorize(['f8(f8)'])", "cuda.jit()"])
def test_a_function_for_another_compiler_keeps_its_bytecode(decorator):
    source = f"@{decorator}\ndef total(xs):\n    for x in xs: print(x)"
    assert instrumented(source, "kernel.py") == compile(source, "kernel.py", "exec")
