"""Words for figures and lists, which all parts of a report share."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from freezecli.report.data import OutputRecord, Report, TensorRecord

SAMENESS = {"passed": "SAME", "failed": "DIFFERENT", "skipped": "NOT COMPARED"}
VERDICTS = {"passed": "VERIFIED", "failed": "FAILED", "skipped": "NOT VERIFIED"}
STATES = {"passed": "passed", "failed": "FAILED", "not_run": "NOT RUN", "skipped": "NOT RUN"}
MOST_NAMED_COMPANIONS = 2
FEWEST_REPEATS = 3


def rounded(amount: float) -> str:
    """Three digits, or the whole number where it has more."""
    if amount >= 100:
        return f"{amount:,.0f}"
    return f"{amount:.3g}"


def percent(share: float) -> str:
    if 0 < share < 1e-4:
        return "under 0.01%"
    return f"{rounded(100 * share)}%"


def headline(report: Report) -> str:
    if report.targets:
        states = collections.Counter(target.status.replace("_", " ") for target in report.targets)
        counts = ", ".join(f"{count} {state}" for state, count in states.items())
        return f"{report.command}: {counts}"
    if report.part is not None:
        return f"part {report.part}"
    source = report.source.path if report.source else "no model"
    if report.output is None:
        return f"{report.command} {source}: nothing written"
    if report.pipeline:
        files = [str(Path(report.output.path).with_name(part.file)) for part in report.pipeline.parts]
        return f"{report.command} {source} -> {' + '.join(files)}"
    others = [file.path for file in report.output.companions]
    if len(others) > MOST_NAMED_COMPANIONS:
        others = [f"{len(others)} files beside it"]
    return f"{report.command} {source} -> {' + '.join([report.output.path, *others])}"


def outcome(target: Report) -> str:
    """What `build` did about a target, and why."""
    state = target.status.replace("_", " ")
    is_first_build = target.stale_reason == "not built yet" and target.status != "stale"
    if target.stale_reason is None or is_first_build or target.status == "failed":
        return state
    return f"{state} ({target.stale_reason})"


def error_of(output: OutputRecord) -> str:
    if output.mismatch:
        return output.mismatch
    if not (output.error or output.allowed):
        return "exactly equal"
    text = f"worst error {output.error:.1e} of {output.allowed:.1e} allowed"
    if output.allowed and output.severity > 1:
        text += f", {rounded(output.severity)} times the limit"
    return text


def speed(speedup: float, interval: Sequence[float], other: str) -> str:
    """Only the interval decides between faster and slower."""
    low, high = interval
    figures = f"{speedup:.2f}x ({low:.2f} to {high:.2f})"
    if low > 1:
        return f"{figures}, faster than {other}"
    if high < 1:
        return f"{figures}, slower than {other}"
    return f"{figures}, within the noise of {other}"


def tensor_text(tensor: TensorRecord) -> str:
    if tensor.shape is None:
        return f"{tensor.name}: {tensor.dtype}"
    sizes = ", ".join("?" if size is None else str(size) for size in tensor.shape)
    return f"{tensor.name}: {tensor.dtype}[{sizes}]"


def with_layers_joined(rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """One row for those that differ only in the numbers in their first column's path, as `blocks.N.fc (x12)`."""
    groups = collections.defaultdict(list)
    for name, *rest in rows:
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "N", name)
        groups[pattern, *rest].append(name)
    joined = []
    for (pattern, *rest), names in groups.items():
        label = f"{pattern} (x{len(names)})" if len(names) > 1 else names[0]
        joined.append((label, *rest))
    return joined


def without_repeats(texts: Iterable[str]) -> list[str]:
    """Those that differ only in a number in the input's name, as a cache's do, are shown once."""
    groups = collections.defaultdict(list)
    for text in texts:
        groups[re.sub(r"^([^:= ]*?\.)\d+(?=[.:])", r"\1N", text)].append(text)
    shown = []
    for pattern, members in groups.items():
        shown += members if len(members) < FEWEST_REPEATS else [pattern]
    return shown


def cut(lines: Sequence[str], most: int, rest: str) -> list[str]:
    """`rest` says where the others are."""
    if len(lines) <= most:
        return list(lines)
    return [*lines[:most], f"and {len(lines) - most} more; {rest}"]
