"""Tells whether an edit of a file touches nothing but the bodies of its functions and methods."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Iterator
from typing import NamedTuple


class Function(NamedTuple):
    """Its lines in one text, counted from 1."""

    name: str
    first: int
    """Of its first decorator, as in a code object."""
    header: int
    body: int
    """The first after its signature."""
    last: int


class Edit(NamedTuple):
    functions: list[tuple[Function, Function]]
    """Each edited one, before and after."""
    lines: dict[int, int]
    """Where the lines that stayed have gone."""
    excerpt: str
    """The new text with only its imports and the edited statements, at their lines."""


def compare(old: str, new: str) -> Edit | None:
    """None if anything else has changed, or a text is no Python."""
    try:
        trees = ast.parse(old), ast.parse(new)
    except (SyntaxError, ValueError, RecursionError):
        return None
    before, after = (list(_functions(tree)) for tree in trees)
    old_lines, new_lines = (text.replace("\r\n", "\n").split("\n") for text in (old, new))
    if [node.name for node in before] != [node.name for node in after]:
        return None
    pairs = [(_lines_of(a), _lines_of(b)) for a, b in zip(before, after, strict=True)]
    edited = [
        (a, b) for a, b in pairs if old_lines[a.body - 1 : a.last] != new_lines[b.body - 1 : b.last]
    ]
    for node in (*before, *after):
        node.body = []
    if ast.dump(trees[0]) != ast.dump(trees[1]):
        return None
    kept = [""] * len(new_lines)
    for statement in trees[1].body:
        first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        last = statement.end_lineno or first
        is_edited = any(first <= function.header <= last for _, function in edited)
        if is_edited or isinstance(statement, ast.Import | ast.ImportFrom):
            kept[first - 1 : last] = new_lines[first - 1 : last]
    blocks = difflib.SequenceMatcher(None, old_lines, new_lines).get_matching_blocks()
    lines = {a + 1 + step: b + 1 + step for a, b, size in blocks for step in range(size)}
    return Edit(edited, lines, "\n".join(kept))


def _functions(scope: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef]:
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            yield node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node)


def _lines_of(node: ast.FunctionDef) -> Function:
    first, body = (
        min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        for statement in (node, node.body[0])
    )
    return Function(node.name, first, node.lineno, body, node.end_lineno or body)
