"""Tell from the source of the functions that ran whether a variable can reach the results.

Runs cannot tell: a counter may have its first effect after a million calls. So its value is followed by name, through
assignments and the arms of branches. It is harmless if it only ever ends up in reports, or in other variables that are
harmless. Whatever is not understood counts as reaching the results.
"""

import ast
import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass

from freezecli.base.installed import is_installed
from freezecli.formats.python.syntax import called_name, is_report, parsed
from freezecli.formats.python.variables import names_in

# Methods that change their container. As a lambda's body, those that return a part of it give that part away.
ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "clear", "remove", "discard"}
REMOVING = {"pop", "popleft", "popitem", "setdefault"}
BY_TEXT = {"getattr", "hasattr"}
COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


@dataclass(frozen=True)
class Place:
    """Where a value is kept."""

    name: str
    is_attribute: bool
    # The function of which it is a local.
    function: ast.AST | None = None
    # If the value is only in one entry of a dictionary.
    key: str | None = None


class _ReachesResults(Exception):
    pass


@contextlib.contextmanager
def noting_functions(found: set[types.CodeType]) -> Iterator[None]:
    earlier = sys.getprofile()
    sys.setprofile(lambda frame, _event, _argument: found.add(frame.f_code))
    try:
        yield
    finally:
        sys.setprofile(earlier)


class Influence:
    def __init__(self, functions: set[types.CodeType]) -> None:
        self._functions = {code: _words_of(code) for code in functions if code.co_name not in COMPREHENSIONS}
        self._parsed = functools.cache(parsed)

    def reaches_results(self, start: Place) -> bool:
        reached = {start}
        pending = [start]
        try:
            while pending:
                place = pending.pop()
                for function in self._functions_that_may_read(place):
                    for statement in _readers(function, place):
                        further = set(_written_by(statement, function, reached)) - reached
                        reached |= further
                        pending += further
        except _ReachesResults:
            return True
        return False

    def _functions_that_may_read(self, place: Place) -> Iterator[ast.AST]:
        if place.function is not None:
            yield place.function
            return
        for code, words in self._functions.items():
            is_own = not is_installed(code.co_filename)
            if not place.is_attribute and not is_own and place.name in code.co_varnames:
                continue  # a library's local of the same name
            if any(_is_spelling(word, place.name) for word in words):
                yield from self._definitions(code)
            if is_own and place.is_attribute and words & {"getattr", "vars", "__dict__"}:
                for definition in self._definitions(code):
                    if any(map(_reads_any_attribute, ast.walk(definition))):
                        raise _ReachesResults

    def _definitions(self, code: types.CodeType) -> list[ast.AST]:
        found: list[ast.AST] = []
        for node in ast.walk(self._parsed(code.co_filename) or ast.Pass()):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
                if first == code.co_firstlineno:
                    found.append(node)
        if not found:
            raise _ReachesResults
        return found


def _words_of(code: types.CodeType) -> set[str]:
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]
    return {*names_in(code), *code.co_freevars, *code.co_cellvars, *code.co_varnames, *texts}


def _is_spelling(word: str, name: str) -> bool:
    """Python puts the class's name before `__count`."""
    return word == name or (word.startswith("__") and name.endswith(word)) or (name[:2] == "__" and word.endswith(name))


def _reads_any_attribute(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and called_name(node) == "getattr":
        return not isinstance(node.args[min(1, len(node.args) - 1)], ast.Constant)
    if isinstance(node, ast.Call):
        return called_name(node) == "vars"
    return isinstance(node, ast.Attribute) and node.attr == "__dict__"


def _readers(node: ast.AST, place: Place, statement: ast.AST | None = None) -> Iterator[ast.AST]:
    """The innermost statements that read a place. A lambda that stands alone counts as one."""
    if statement is None or isinstance(node, ast.stmt):
        statement = node
    for child in ast.iter_child_nodes(node):
        if _reads(child, node, place):
            yield statement
        yield from _readers(child, place, statement)


def _reads(node: ast.AST, parent: ast.AST, place: Place) -> bool:
    if isinstance(node, ast.Constant):
        return node.value == place.name and isinstance(parent, ast.Call) and called_name(parent) in BY_TEXT
    if isinstance(node, ast.Attribute):
        # A global is its module's attribute. `x.sum()` is no read of somebody's `sum`.
        is_a_method = isinstance(parent, ast.Call) and parent.func is node and ast.unparse(node.value) != "self"
        is_named = place.function is None and _is_spelling(node.attr, place.name) and not is_a_method
    elif isinstance(node, ast.Name):
        is_named = not place.is_attribute and node.id == place.name
    else:
        return False
    if not is_named or (isinstance(node.ctx, ast.Store) and not isinstance(parent, ast.AugAssign)):
        return False
    return place.key is None or _key_in(parent) in (None, place.key)


def _key_in(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    return None


def _written_by(statement: ast.AST, function: ast.AST, reached: set[Place]) -> Iterator[Place]:
    """The places that a statement may change, if that is all that it does."""
    if any(isinstance(node, ast.NamedExpr | ast.Yield) for node in ast.walk(statement)):
        raise _ReachesResults
    match statement:
        case _ if is_report(statement):
            pass
        case ast.Assign(targets=targets) | ast.Delete(targets=targets):
            for target in targets:
                yield from _assigned(target, function, reached)
        case ast.AnnAssign(target=target):
            yield from _assigned(target, function, reached)
        case ast.AugAssign(target=target):
            yield _changed_in_place(target, function, reached)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver, attr=method))):
            if not (method in ADDING | REMOVING or method.endswith("_")):
                raise _ReachesResults
            yield _changed_in_place(receiver, function, reached)
        case ast.Lambda(body=ast.Call(func=ast.Attribute(value=receiver, attr=method))) if method in ADDING:
            yield _changed_in_place(receiver, function, reached)
        case ast.If() | ast.While() | ast.For():
            if isinstance(statement, ast.For):
                yield from _assigned(statement.target, function, reached)
            for inner in [*statement.body, *statement.orelse]:
                yield from _written_by(inner, function, reached)
        case _:
            raise _ReachesResults


def _assigned(target: ast.expr, function: ast.AST, reached: set[Place]) -> Iterator[Place]:
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from _assigned(part, function, reached)
    elif isinstance(target, ast.Name):
        declarations = [node for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal)]
        if any(target.id in declaration.names for declaration in declarations):
            yield Place(target.id, is_attribute=False)
        else:
            yield Place(target.id, is_attribute=False, function=function)
    else:
        yield _changed_in_place(target, function, reached)


def _changed_in_place(target: ast.expr, function: ast.AST, reached: set[Place]) -> Place:
    key = None
    while isinstance(target, ast.Subscript) or (isinstance(target, ast.Attribute) and target.attr == "data"):
        key = _key_in(target)
        target = target.value
    if isinstance(target, ast.Attribute):
        return Place(target.attr, is_attribute=True, key=key)
    # Any other name may be one of several for its object.
    for place in reached:
        if isinstance(target, ast.Name) and place.name == target.id and place.function in (None, function):
            return Place(place.name, place.is_attribute, place.function, key)
    raise _ReachesResults
