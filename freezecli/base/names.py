"""Dotted names: matching them, suggesting them, and keeping them apart."""

import difflib
import fnmatch
from collections.abc import Container, Iterable, Sequence


def join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def is_within(name: str, parent: str) -> bool:
    """Whether `name` is `parent` or lies below it."""
    return not parent or name == parent or name.startswith(parent + ".")


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a glob matches. A name with brackets in it also matches itself."""
    return [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]


def ancestors(name: str) -> list[str]:
    """`a` and `a.b` for `a.b.c`."""
    return [name[:end] for end, character in enumerate(name) if character == "."]


def lies_in(path: str, patterns: Sequence[str]) -> bool:
    """Whether a glob matches the module, or one that holds it."""
    return any(matching(pattern, [*ancestors(path), path]) for pattern in patterns)


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the nearest name, with a space after it; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(names), n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'? " if nearest else ""


def unused(name: str, taken: Container[str | None] | Container[str]) -> str:
    """`name`, or else the first of `name_1`, `name_2`, ... that is free."""
    candidate, suffix = name, 0
    while candidate in taken:
        suffix += 1
        candidate = f"{name}_{suffix}"
    return candidate


def listing(names: Sequence[str], limit: int = 6) -> str:
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def module_label(path: str) -> str:
    return f"module '{path}'" if path else "the top module"


def printable(text: str) -> str:
    """Text from a model file, with its control characters spelt out so that a terminal or CI log does not obey them."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
