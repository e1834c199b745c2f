"""Read the source of a model's functions."""

import ast
import tokenize

# Calls that tell a person something, and change no result.
REPORTING = {"print", "warn", "debug", "info", "warning", "warning_once", "error", "log", "add_scalar"}


def parsed(file: str) -> ast.Module | None:
    """None for code that came from no file."""
    try:
        with tokenize.open(file) as source:
            return ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):
        return None


def called_name(call: ast.Call) -> str:
    """`append` for `self.log.append(x)`."""
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    if isinstance(call.func, ast.Name):
        return call.func.id
    return ""


def is_report(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return called_name(statement.value) in REPORTING
    return isinstance(statement, ast.Pass)
