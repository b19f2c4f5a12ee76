"""Compiles instrumented files, once for each text, and knows the sites that report from them."""

from __future__ import annotations

import array
import ast
import gc
import hashlib
import marshal
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from shardlens.guard import bytecode
from shardlens.script import instrument

_SITE_BITS = 24
_REWRITER = hashlib.blake2b(Path(instrument.__file__).read_bytes()).digest()
_WORTH_KEEPING = 512  # Characters. A shorter file is compiled as quickly as it is found.


class Site(NamedTuple):
    """A place in the user's code that reports to the run."""

    path: str
    line: int
    column: int
    end_line: int
    end_column: int
    variable: str  # The name being bound, if this is a target or a parameter.


class Sites(dict[int, Site]):
    """By the numbers that instrumented code passes to the builtins. Most are never asked for."""

    def __init__(self) -> None:
        self.files: dict[int, tuple[str, array.array[int], dict[int, str]]] = {}

    def __missing__(self, site: int) -> Site:
        path, places, variables = self.files[site >> _SITE_BITS]
        at = 4 * (site & ((1 << _SITE_BITS) - 1))
        line, column, end_line, end_column = places[at : at + 4]
        self[site] = Site(path, line, column, end_line, end_column, variables.get(site, ""))
        return self[site]


class Instrumenter:
    def __init__(self, see_values: bool) -> None:
        self.sites = Sites()
        self.branches: dict[int, list[int]] = {}
        """For the site of a loop, those of the branches inside it."""
        self.bound_late: set[str] = set()
        """The names that a loop's later iterations may be the first to bind."""
        self.diverge_at_once = False
        self.mark_branches = False
        self.report_entries = False
        self.see_values = see_values
        self.change: Callable[[ast.Module], None] | None = None
        """Edits each file's tree first."""

    def compile(
        self,
        source: str | bytes,
        filename: str,
        path: str,
        only_loops: bool = False,
        keep: bool = True,
    ) -> CodeType:
        """`path` is the real one of `filename`. A library's file gets `only_loops`."""
        wanted = (self.see_values, self.diverge_at_once, self.mark_branches, self.report_entries)
        options = (False, False, False, False) if only_loops else wanted
        name = f"{filename} {path} {options} {self.change and self.change.__name__}"
        text = source if isinstance(source, bytes) else source.encode(errors="surrogatepass")
        version = hashlib.blake2b(
            _REWRITER + name.encode(errors="surrogatepass") + text, digest_size=16
        ).digest()
        number = int.from_bytes(version[:4])

        def make() -> bytes:
            rewriter = instrument.Rewriter(number << _SITE_BITS, *options)
            tree = ast.parse(source, filename)
            if self.change:
                self.change(tree)
            tree = rewriter.rewrite(tree)
            code = compile(tree, filename, "exec", dont_inherit=True)
            tables = (rewriter.variables, rewriter.branches, rewriter.bound_late)
            return marshal.dumps((code, rewriter.places.tobytes(), *tables))

        # A tree is millions of objects and no garbage.
        collects = gc.isenabled()
        gc.disable()
        try:
            made = (
                bytecode.keep(name, version, make)
                if keep and len(text) >= _WORTH_KEEPING
                else make()
            )
            code, places, variables, branches, bound_late = marshal.loads(made)
        finally:
            if collects:
                gc.enable()
        self.sites.files[number] = (path, array.array("i", places), variables)
        self.branches |= branches
        self.bound_late |= bound_late
        return code
