"""One exception per exit code. Each gives a cause and a next step."""

import re
from typing import Any

from freezecli.base import limits

LONGEST_CAUSE = 300
OUT_OF_MEMORY = re.compile(
    r"CUDA (error: |failure 2: )?out of memory|can't allocate memory|Failed to allocate memory|_ALLOC_FAILED|bad_alloc"
)


class FreezeError(Exception):
    """A job wrote nothing. `report` holds what was learnt up to the failure, if the job had started."""

    exit_code: int

    def __init__(self, message: str, hint: str = "", *, place: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        # Where in the model. The message may name it too.
        self.place = place
        # What the job was doing. The job fills it in.
        self.step = ""
        self.report: Any = None

    def __str__(self) -> str:
        lines = [self.message]
        if self.step:
            lines.append(f"Step: {self.step}")
        if self.place not in self.message:
            lines.append(f"Place: {self.place}")
        if self.hint:
            lines += f"Next: {self.hint}".splitlines()
        return "\n  ".join(lines)


class VerificationError(FreezeError):
    """Verification or a gate failed."""

    exit_code = 1


class UsageError(FreezeError):
    """The command, recipe, inputs or file are at fault."""

    exit_code = 2


class UnsupportedError(FreezeError):
    """The model uses something that cannot be carried over rightly."""

    exit_code = 3


def check_nesting(module_path: str) -> None:
    if module_path.count(".") >= limits.MODULE_NESTING:
        outermost = ".".join(module_path.split(".")[:3])
        raise UnsupportedError(
            f"the modules under '{outermost}' are nested more than {limits.MODULE_NESTING} deep",
            "Put layers that follow each other side by side, as nn.Sequential does.",
        )


def root_of(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def cause_of(error: BaseException) -> str:
    """The one line of a library's exception that says what went wrong."""
    error = root_of(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    # TorchScript puts a traceback of its own first and the cause last.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    line = line.removeprefix("RuntimeError: ").removeprefix("builtins.")
    return line if len(line) <= LONGEST_CAUSE else line[:LONGEST_CAUSE] + "..."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. The text counts too: TorchScript and onnxruntime wrap the allocator's error."""
    root = root_of(error)
    has_the_type = isinstance(root, MemoryError) or type(root).__name__ == "OutOfMemoryError"
    return has_the_type or bool(OUT_OF_MEMORY.search(str(root)))
