"""Rewrites the user's syntax trees so that a run can see values and leave loops.

Every original node keeps its position, so tracebacks and source ranges are those of the file.
"""

from __future__ import annotations

import array
import ast
import functools
import re
from typing import Any

SEE = "__shardlens_see__"
"""Builtin `(site, value) -> value`."""
ITERATE = "__shardlens_iterate__"
"""Builtin `(site, iterable) -> iterable`, around the subject of a `for`."""
ENTER_LOOP = "__shardlens_enter_loop__"
"""Builtin `(site)`, before a `while`."""
GO_ON = "__shardlens_go_on__"
"""Builtin `(site) -> bool`, before the condition of a `while`."""
ENTER_FUNCTION = "__shardlens_enter_function__"
"""Builtin `()`, the first statement of each function, before it can rebind its parameters."""
REACH = "__shardlens_reach__"
"""Builtin `(site)`, at the start of a function, and of each branch of an `if` inside a loop."""
DIVERGE = "__shardlens_diverge__"
"""Builtin `(after_imports) -> None`: after a file's imports, or before the use of a clock."""

_SEEN = {
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Call,
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.IfExp,
}
_BLOCKS = (ast.Module, ast.excepthandler, ast.match_case)
_LOAD = ast.Load()
_JUMPS = (ast.Break, ast.Continue, ast.Pass, ast.Raise)
# Fields that are not evaluated as ordinary expressions, or whose text is kept.
_UNTOUCHED = {"annotation", "returns", "pattern", "decorator_list", "bases", "type_params"}
_HOLD_NO_EXPRESSION = {"ctx", "op", "ops", "id", "attr", "arg", "name", "kind", "type_comment"}
# These differ from process to process. Libraries use them all the time, so no hook would do.
_UNSHARED = re.compile(
    r"((process_|thread_|clock_get)?time|perf_counter|monotonic)(_ns)?|default_timer|times"
    r"|now|utcnow|today|(strf|local|gm|c|asc)time|(get)?pid|get_native_id|uuid1"
)
_COMPILERS = re.compile(r"(numba|nb)\.|(\w+\.)*n?jit\b|(gu)?vectorize\b")


class Rewriter:
    """Rewrites one file. Its sites are numbered from `first_site` on."""

    def __init__(
        self,
        first_site: int,
        see_values: bool,
        diverge_at_once: bool,
        mark_branches: bool,
        report_entries: bool,
    ) -> None:
        self.places = array.array("i")
        """Four numbers for each site: its first line and column, and its last."""
        self.variables: dict[int, str] = {}
        """For a site that is a target or a parameter, the name being bound."""
        self.branches: dict[int, list[int]] = {}
        """For the site of a loop, those of the branches inside it."""
        self.bound_late: set[str] = set()
        """The names that a loop's later iterations may be the first to bind."""
        self._next_site = first_site
        self._see_values = see_values
        self._diverge_at_once = diverge_at_once
        self._mark_branches = mark_branches
        self._report_entries = report_entries
        self._modules: set[str] = set()
        self._unshared: set[str] = set()  # The names under which the file has imported such.
        self._imports_all = False
        self._loops: list[list[int]] = []  # The branches found so far in each enclosing loop.

    def rewrite(self, tree: ast.Module) -> ast.Module:
        self._modules = _imported_modules(tree)
        self.visit(tree)
        if self._see_values:
            _diverge_after_imports(tree)
        if self._diverge_at_once:
            _diverge_before_code(tree)
        return tree

    def visit(self, node: Any) -> Any:
        """Returns the node's replacement: for a statement, a list of statements."""
        kind = type(node)
        is_statement = isinstance(node, ast.stmt)
        if is_statement and (kind.__name__ == "TypeAlias" or _is_for_another_compiler(node)):
            return [node]
        if not (is_statement or self._see_values or self._loops or isinstance(node, _BLOCKS)):
            return node
        seen = self._see_values and kind in _SEEN and self._may_hold_tensor(node)
        if kind is ast.For or kind is ast.While:
            self._loops.append([])
        if self._loops or kind is ast.Global or kind is ast.Nonlocal:
            self.bound_late.update(_names_bound_by(node))
        fields = vars(node)
        for field in _visited(node._fields):
            child = fields.get(field)
            if type(child) is list:
                fields[field] = self._visit_all(child)
            elif isinstance(child, ast.AST):
                fields[field] = self.visit(child)
        if self._see_values and self._is_unshared(node):
            node = _at(node, ast.BoolOp(ast.Or(), [_divergence(node, False), node]))
        if seen:
            return self._call(SEE, node, node)
        return self._statement(node) if is_statement else node

    def _is_unshared(self, node: ast.AST) -> bool:
        if type(node) is ast.ImportFrom:
            names = (alias for alias in node.names if _UNSHARED.fullmatch(alias.name))
            self._unshared.update(alias.asname or alias.name for alias in names)
            self._imports_all |= node.names[0].name == "*"
        elif type(node) is ast.Name and type(node.ctx) is ast.Load:
            is_among_all = self._imports_all and _UNSHARED.fullmatch(node.id)
            return node.id in self._unshared or bool(is_among_all)
        elif type(node) is ast.Attribute:
            return type(node.ctx) is ast.Load and bool(_UNSHARED.fullmatch(node.attr))
        return False

    def _visit_all(self, children: list[Any]) -> list[Any]:
        if children and isinstance(children[0], ast.stmt):
            return [statement for child in children for statement in self.visit(child)]
        return [self.visit(child) if isinstance(child, ast.AST) else child for child in children]

    def _may_hold_tensor(self, node: ast.AST) -> bool:
        if type(getattr(node, "ctx", _LOAD)) is not ast.Load:
            return False
        if isinstance(node, ast.UnaryOp):
            return not isinstance(node.operand, ast.Constant)
        root: ast.AST = node
        while isinstance(root, ast.Attribute):
            root = root.value
        return not (isinstance(root, ast.Name) and root.id in self._modules)

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        before = self._control_loop(node) if isinstance(node, ast.For | ast.While) else []
        if isinstance(node, ast.If) and self._loops and self._mark_branches:
            self._mark_branch(node.body)
            self._mark_branch(node.orelse)
        after = self._see_bindings(node) if self._see_values else []
        if self._report_entries and isinstance(node, ast.FunctionDef):
            first = node.body[0]
            call = _at(first, ast.Call(_at(first, _load(ENTER_FUNCTION)), [], []))
            node.body.insert(_start_of_body(node), _at(first, ast.Expr(call)))
        return [*before, node, *after]

    def _control_loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        """Returns what must precede the loop."""
        branches = self._loops.pop()
        if _yields(node):
            return []
        self.branches[self._next_site] = branches
        if isinstance(node, ast.For):
            node.iter = self._call(ITERATE, node.iter, node.iter)
            return []
        enter = self._call(ENTER_LOOP, node.test)
        go_on = _at(node.test, ast.Call(_at(node.test, _load(GO_ON)), enter.args, []))
        node.test = _at(node.test, ast.BoolOp(ast.And(), [go_on, node.test]))
        return [_at(node, ast.Expr(enter))]

    def _mark_branch(self, block: list[ast.stmt]) -> None:
        if all(isinstance(statement, _JUMPS) for statement in block):
            return
        extent = _at(block[0], ast.Constant(None))
        extent.end_lineno = max(statement.end_lineno or 0 for statement in block)
        extent.end_col_offset = max(
            s.end_col_offset or 0 for s in block if s.end_lineno == extent.end_lineno
        )
        for branches in self._loops:
            branches.append(self._next_site)
        block.insert(0, _at(extent, ast.Expr(self._call(REACH, extent))))

    def _see_bindings(self, node: ast.stmt) -> list[ast.stmt]:
        """Reports the names that a statement binds; returns what must follow the statement."""
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            after: list[ast.stmt] = []
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name | ast.Attribute):
                    name = target.id if isinstance(target, ast.Name) else target.attr
                    node.value = self._call(SEE, target, node.value, name)
                else:
                    after += self._see_names(target)
            return after
        if isinstance(node, ast.AugAssign):
            return self._see_names(node.target)
        if isinstance(node, ast.For):
            node.body[:0] = self._see_names(node.target)
        elif isinstance(node, ast.FunctionDef):
            start = _start_of_body(node)
            entry = [
                _at(header := _header(node), ast.Expr(self._call(REACH, header)))
            ] * self._mark_branches
            node.body[start:start] = entry + self._see_parameters(node.args)
        return []

    def _see_parameters(self, args: ast.arguments) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg):
            if arg:
                name = _at(arg, _load(arg.arg))
                name.end_lineno = arg.lineno
                name.end_col_offset = arg.col_offset + len(arg.arg.encode())
                statements += self._see_names(name)
        return statements

    def _see_names(self, target: ast.expr) -> list[ast.stmt]:
        """Reads names back. Attributes are left alone: reading one can run the user's code."""
        if isinstance(target, ast.Name):
            call = self._call(SEE, target, _at(target, _load(target.id)), target.id)
            return [_at(target, ast.Expr(call))]
        if isinstance(target, ast.Starred):
            return self._see_names(target.value)
        if isinstance(target, ast.Tuple | ast.List):
            return [statement for item in target.elts for statement in self._see_names(item)]
        return []

    def _call(
        self, builtin: str, place: ast.expr, value: ast.expr | None = None, variable: str = ""
    ) -> ast.Call:
        end = (place.end_lineno or place.lineno, place.end_col_offset or 0)
        self.places.extend((place.lineno, place.col_offset, *end))
        if variable:
            self.variables[self._next_site] = variable
        site = _at(place, ast.Constant(self._next_site))
        self._next_site += 1
        args = [site, value] if value else [site]
        return _at(value or place, ast.Call(_at(place, _load(builtin)), args, []))


@functools.cache
def _visited(fields: tuple[str, ...]) -> list[str]:
    return [field for field in fields if field not in _UNTOUCHED | _HOLD_NO_EXPRESSION]


def _at(place: Any, node: Any) -> Any:
    """As `ast.copy_location`, which is three times slower."""
    node.lineno, node.col_offset = place.lineno, place.col_offset
    node.end_lineno, node.end_col_offset = place.end_lineno, place.end_col_offset
    return node


def _divergence(place: ast.AST, after_imports: bool) -> ast.expr:
    argument = _at(place, ast.Constant(after_imports))
    return _at(place, ast.Call(_at(place, _load(DIVERGE)), [argument], []))


def _diverge_after_imports(tree: ast.Module) -> None:
    for index, statement in reversed(list(enumerate(tree.body))):
        inside = statement.body if isinstance(statement, ast.Try) else [statement]
        if any(isinstance(each, ast.Import | ast.ImportFrom) for each in inside):
            tree.body.insert(index + 1, _at(statement, ast.Expr(_divergence(statement, True))))
            return


def _diverge_before_code(tree: ast.Module) -> None:
    """Only the imports with which a file starts are then shared, and nothing that it computes."""
    for index in range(_start_of_body(tree), len(tree.body)):
        if not isinstance(statement := tree.body[index], ast.Import | ast.ImportFrom):
            tree.body.insert(index, _at(statement, ast.Expr(_divergence(statement, False))))
            return


def _start_of_body(function: ast.FunctionDef | ast.Module) -> int:
    return 0 if ast.get_docstring(function, clean=False) is None else 1


def _header(function: ast.FunctionDef) -> ast.expr:
    """The place of its `def`."""
    place = _at(function, ast.Constant(None))
    place.end_lineno, place.end_col_offset = function.lineno, function.col_offset + len("def")
    return place


def _load(name: str) -> ast.Name:
    return ast.Name(name, _LOAD)


def _is_for_another_compiler(node: ast.AST) -> bool:
    """Numba and its like translate a function's bytecode, and know none of the run's builtins."""
    decorators = getattr(node, "decorator_list", ())
    return any(_COMPILERS.match(ast.unparse(decorator)) for decorator in decorators)


def _names_bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, ast.Store) else []
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    return node.names if isinstance(node, ast.Global | ast.Nonlocal) else []


def _yields(loop: ast.AST) -> bool:
    """A generator's loop feeds the training loop, and must go on for whoever reads from it next."""
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(loop))


def _imported_modules(tree: ast.Module) -> set[str]:
    return {
        alias.asname or alias.name.partition(".")[0]
        for node in tree.body
        if isinstance(node, ast.Import)
        for alias in node.names
    }
