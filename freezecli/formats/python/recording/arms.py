"""Tell where running code will go with the truth value that it is asking for.

This reads bytecode: in `if not ok or bad.any(): raise`, the source does not say which term is being asked.
"""

import ast
import dis
import functools
import re
import types
from collections.abc import Callable
from dataclasses import dataclass

from freezecli.formats.python.syntax import is_report, parsed

# They may come between the question and the jump on its answer.
CONVERSIONS = {"TO_BOOL", "EXTENDED_ARG"}
LEAVING = {"RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "RERAISE"}
JUMPS = {*dis.hasjrel, *dis.hasjabs}


@dataclass(frozen=True)
class Check:
    """A test with an arm that can only raise."""

    # The answer with which the code goes on.
    passes_on: bool
    # The words that its author gave the exception, with `{}` for what is filled in. They may be empty.
    message: str


@dataclass(frozen=True)
class _Fork:
    # Positions in the list of instructions, by the answer that leads there.
    arms: dict[bool, int]
    # Whether the answer is that of the asked value itself, rather than of a function such as `any` that asked.
    is_direct: bool


def check_at(frame: types.FrameType) -> Check | None:
    fork = _fork_at(frame.f_code, frame.f_lasti)
    if fork is None:
        return None
    raising = [answer for answer, start in fork.arms.items() if _must_raise(frame.f_code, start)]
    if len(raising) != 1:
        return None
    return Check(not raising[0], _message(frame.f_code, fork.arms[raising[0]]))


def answer_that_skips_a_report(frame: types.FrameType) -> bool | None:
    """For a test that only decides whether something is printed or logged. None for any other."""
    fork = _fork_at(frame.f_code, frame.f_lasti)
    if fork is None or not fork.is_direct:
        return None
    if not _has_only(frame, is_report):
        return None
    return max(fork.arms, key=fork.arms.__getitem__)


def only_chooses_a_layout(frame: types.FrameType) -> bool:
    """Whether the test only decides on `x = x.contiguous()`, which changes no value."""
    fork = _fork_at(frame.f_code, frame.f_lasti)
    return fork is not None and fork.is_direct and _has_only(frame, _is_made_contiguous)


def _has_only(frame: types.FrameType, is_of_kind: Callable[[ast.stmt], bool]) -> bool:
    """Whether both arms of the `if` at this line hold only such statements."""
    tests = []
    for node in ast.walk(parsed(frame.f_code.co_filename) or ast.Pass()):
        if isinstance(node, ast.If) and node.test.lineno <= frame.f_lineno <= (node.test.end_lineno or 0):
            tests.append(node)
    return len(tests) == 1 and all(map(is_of_kind, [*tests[0].body, *tests[0].orelse]))


def _is_made_contiguous(statement: ast.stmt) -> bool:
    return re.fullmatch(r"(\w+) = \1\.contiguous\(\)", ast.unparse(statement)) is not None


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _position(code: types.CodeType, offset: int) -> int:
    return sum(instruction.offset <= offset for instruction in _instructions(code)) - 1


def _fork_at(code: types.CodeType, offset: int) -> _Fork | None:
    instructions = _instructions(code)
    position = _position(code, offset)
    is_direct = "CALL" not in instructions[position].opname
    if not is_direct:
        position += 1 + (instructions[position].opname == "PRECALL")
    while instructions[position].opname in CONVERSIONS:
        position += 1
    jump = instructions[position]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return None
    jumps_on = jump.opname.endswith("TRUE")
    return _Fork({jumps_on: _position(code, jump.argval), not jumps_on: position + 1}, is_direct)


def _must_raise(code: types.CodeType, start: int) -> bool:
    instructions = _instructions(code)
    pending = [start]
    seen = set()
    while pending:
        position = pending.pop()
        if position in seen:
            continue
        seen.add(position)
        instruction = instructions[position]
        if instruction.opname in LEAVING:
            return False
        if instruction.opname == "RAISE_VARARGS":
            continue
        if instruction.opcode in JUMPS:
            target = _position(code, instruction.argval)
            if target < start:
                return False  # a loop that gives up after its last turn is no check
            pending.append(target)
        if instruction.opcode not in JUMPS or "_IF_" in instruction.opname or instruction.opname == "FOR_ITER":
            pending.append(position + 1)
    return True


def _message(code: types.CodeType, start: int) -> str:
    words = []
    for instruction in _instructions(code)[start:]:
        if instruction.opname == "RAISE_VARARGS":
            break
        if instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str):
            words.append(instruction.argval)
        elif instruction.opname.startswith("FORMAT_"):
            words.append("{}")
    return " ".join("".join(words).split())
