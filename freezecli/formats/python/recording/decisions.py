"""Note who asks about a free size while a model is recorded. The answer is the example's, and is fixed from then on."""

import contextlib
import enum
import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy

from freezecli.formats.python.recording import _torch
from freezecli.formats.python.recording.arms import check_at, only_chooses_a_layout
from freezecli.formats.python.recording.operators import Operators


class Asker(enum.Enum):
    # torch's Python functions and its indexing, which choose among operators.
    TORCH = enum.auto()
    # The model's code, which raises on the other answer.
    CHECK = enum.auto()
    # The model's code, which does something else on the other answer.
    BRANCH = enum.auto()
    # The model's code, which wants a plain number, as for `len`, `int` or `range`.
    NUMBER = enum.auto()


@dataclass(frozen=True)
class Decision:
    relation: sympy.Basic
    asker: Asker
    file: str


class Decisions:
    """What an operator's own rule for its shape asks is not among them."""

    def __init__(self, operators: Operators) -> None:
        self._operators = operators
        self.made: dict[Decision, None] = {}
        # The globals of the code that wanted plain numbers, by id.
        self.wanting_numbers: dict[int, dict[str, Any]] = {}

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        with _torch.hearing_answers(self._note):
            yield

    def _note(self, expression: sympy.Basic, answer: Any) -> None:
        if self._operators.is_inside_one:
            return
        frame, is_torchs_check = _asking_frame()
        module = _module_of(frame)
        is_a_test = isinstance(expression, sympy.logic.boolalg.Boolean) and not expression.is_Symbol
        if not is_a_test:
            relation = sympy.Eq(expression, answer, evaluate=False)
        elif answer:
            relation = expression
        else:
            relation = sympy.Not(expression)
        if module.partition(".")[0] == "torch" and not module.startswith(_torch.COMPILER):
            asker = Asker.TORCH
        elif not is_a_test:
            asker = Asker.NUMBER
            self.wanting_numbers[id(frame.f_globals)] = frame.f_globals
        elif is_torchs_check or module.startswith("freezecli.") or check_at(frame):
            asker = Asker.CHECK
        elif only_chooses_a_layout(frame):
            return  # torch's own guard remains, and is put to the test
        else:
            asker = Asker.BRANCH
        self.made[Decision(relation, asker, frame.f_code.co_filename)] = None


def _asking_frame() -> tuple[types.FrameType, bool]:
    """Also whether it asked through one of torch's functions that only check."""
    frame = inspect.currentframe()
    is_check = False
    while frame is not None and (_module_of(frame) in _torch.GO_BETWEENS or _module_of(frame).startswith(__package__)):
        is_check = is_check or frame.f_code is _torch.CHECK_FUNCTION
        frame = frame.f_back
    assert frame is not None
    return frame, is_check


def _module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
