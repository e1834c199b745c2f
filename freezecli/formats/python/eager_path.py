"""Keep a model on the path that it takes in eager mode, though it asks `is_compiling()` or `is_exporting()`."""

import ast
import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from freezecli.base.installed import is_installed
from freezecli.formats.python import _torch
from freezecli.formats.python.syntax import called_name, is_report, parsed

# These cannot be recorded unless they know of it.
TOLD_THE_TRUTH = {"torch", "transformers", "freezecli"}
# The names of functions that only pass the question on.
PASSES_IT_ON = re.compile(r"_*(is|in)_\w+|_*(exporting|compiling|tracing)")


@dataclass(frozen=True)
class Question:
    file: str
    line: int


class EagerPath:
    """Answers no to each question, but for those that had to be conceded."""

    def __init__(self) -> None:
        self._asked: list[Question] = []
        self._conceded: list[Question] = []

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        self._asked.clear()
        with _torch.hiding_the_capture(self._hides):
            yield

    def _hides(self) -> bool:
        frame = inspect.currentframe()
        while frame and (_torch.is_hiding(frame) or frame.f_globals is globals()):
            frame = frame.f_back
        while frame and PASSES_IT_ON.fullmatch(frame.f_code.co_name):
            frame = frame.f_back
        if frame is None or str(frame.f_globals.get("__name__")).partition(".")[0] in TOLD_THE_TRUTH:
            return False
        question = Question(frame.f_code.co_filename, frame.f_lineno)
        if question in self._conceded:
            return False
        self._asked.append(question)
        return True

    def concede(self) -> bool:
        """After a capture has failed, tell the truth to the last question that leads to a way around. False if none."""
        for question in dict.fromkeys(reversed(self._asked)):
            if is_installed(question.file) or not _skips_work(question):
                self._conceded.append(question)
                return True
        return False

    def warnings(self) -> list[str]:
        places = [f"{Path(question.file).name}:{question.line}" for question in self._conceded]
        return [
            f"the eager path at {place} cannot be captured, so the file takes the one for export" for place in places
        ]


def _skips_work(question: Question) -> bool:
    """Whether export leaves out a step that changes results, and has nothing in its place."""
    for node in ast.walk(parsed(question.file) or ast.Pass()):
        if not isinstance(node, ast.If | ast.IfExp):
            continue
        if not node.test.lineno <= question.line <= (node.test.end_lineno or node.test.lineno):
            continue
        terms = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
        # Such as `not is_exporting() and x.max() > 1`: eager mode takes either arm, and export only one.
        has_other_terms = not all(map(_is_a_flag, terms))
        if isinstance(node, ast.IfExp):
            return has_other_terms
        if all(map(_only_checks, [*node.body, *node.orelse])):
            return False
        is_for_eager = any(isinstance(term, ast.UnaryOp) for term in terms)
        has_two_arms = bool(node.orelse) or isinstance(node.body[-1], ast.Return)
        return has_other_terms or (is_for_eager and not has_two_arms)
    return False


def _is_a_flag(term: ast.expr) -> bool:
    calls = [node for node in ast.walk(term) if isinstance(node, ast.Call)]
    return all(PASSES_IT_ON.fullmatch(called_name(call)) for call in calls)


def _only_checks(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If | ast.For):
        return all(map(_only_checks, [*statement.body, *statement.orelse]))
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return is_report(statement) or bool(re.search("check|assert|valid|verif", called_name(statement.value)))
    return isinstance(statement, ast.Raise | ast.Assert | ast.Pass)
