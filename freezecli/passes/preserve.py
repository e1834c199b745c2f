"""Turn --preserve patterns into names, and word the reasons for an attribute's fate."""

from collections.abc import Collection, Sequence
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean, matching

FOLDED = "a constant: nothing writes to it"
UNUSED = "no kept method reads it"
ALL_PARAMETERS = "--preserve-parameters"


def resolve_patterns(patterns: Sequence[str], names: Collection[str], source: Path, note: str = "") -> dict[str, str]:
    """Each name that a pattern matches, with the reason to give for preserving it."""
    reasons: dict[str, str] = {}
    for pattern in patterns:
        matches = matching(pattern, names)
        if not matches:
            raise UsageError(
                f"{source} has no attribute '{pattern}'",
                f"{did_you_mean(pattern, names)}`freezecli inspect {source}` lists them all.\n{note}",
            )
        reasons = dict.fromkeys(matches, f"--preserve {pattern}") | reasons
    return reasons


def written_in_place(operator: str, place: str) -> str:
    return f"written in place by `{operator.rpartition('::')[2]}` in `{place}`"


def shares_memory(other: str) -> str:
    return f"shares memory with `{other}`"
