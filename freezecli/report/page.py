"""The report as one page, which needs no network and runs no script."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import jinja2
from rich.filesize import decimal

from freezecli.base.names import ancestors, printable
from freezecli.report import phrases
from freezecli.report.data import ModuleRecord, Report

# An error's bar is logarithmic, over this many powers of ten up to the largest.
DECADES = 4


@dataclass
class Branch:
    module: ModuleRecord
    fates: str
    function: str
    children: list["Branch"] = field(default_factory=list)


@dataclass(frozen=True)
class Bar:
    label: str
    percent: float
    text: str
    is_bad: bool = False


def page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("freezecli.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    helpers = {each.__name__: each for each in (module_tree, output_bars, layer_bars, speed_bars, step_bars, decimal)}
    jobs = [each for target in report.targets or [report] for each in [*target.parts, target]]
    return environment.get_template("report.html").render(report=report, jobs=jobs, phrases=phrases, **helpers)


def module_tree(report: Report) -> list[Branch]:
    fates: dict[str, set[str]] = collections.defaultdict(set)
    for attribute in report.attributes:
        for path in {"", *ancestors(attribute.name)}:
            fates[path].add(attribute.fate)
    functions = {path: each.name for each in report.functions for path in each.modules}
    branches = {
        each.path: Branch(each, ", ".join(sorted(fates[each.path])), functions.get(each.path, ""))
        for each in report.modules
    }
    roots: list[Branch] = []
    for path, branch in branches.items():
        parents = [each for each in {"", *ancestors(path)} if each in branches and each != path]
        (branches[max(parents, key=len)].children if parents else roots).append(branch)
    return roots


def output_bars(report: Report) -> list[Bar]:
    """A full bar is the limit."""
    outputs = sorted(report.verification.outputs, key=lambda each: -each.severity)
    return [
        Bar(
            each.name,
            100 * min(each.severity, 1),
            each.mismatch or f"{each.error:.1e} of {each.allowed:.1e}",
            each.severity > 1,
        )
        for each in outputs
    ]


def layer_bars(report: Report) -> list[Bar]:
    largest = max((each.error for each in report.layer_errors), default=0)
    blamed = report.verification.blame.module if report.verification.blame else None

    def percent(error: float) -> float:
        return max(100 * (1 + math.log10(error / largest) / DECADES), 0) if error else 0

    return [
        Bar(each.module or "the top module", percent(each.error), f"{each.error:.1e}", each.module == blamed)
        for each in report.layer_errors
    ]


def speed_bars(report: Report) -> list[Bar]:
    times: list[tuple[str, float | None]] = []
    if own := report.latency:
        times += [("source", own.source_milliseconds), ("baseline", own.baseline_milliseconds)]
        times += [("output", own.output_milliseconds)]
    if lossy := report.quantization:
        times += [("without quantization", lossy.float_milliseconds), ("quantized", lossy.milliseconds)]
    for each in report.tuning.candidates if report.tuning else ():
        times += [(f"{' + '.join(each.passes)}: {each.reason}", each.milliseconds_after)]
    return _in_proportion(times, "ms")


def step_bars(report: Report) -> list[Bar]:
    return _in_proportion(((each.name, each.seconds) for each in report.steps), "s")


def _in_proportion(amounts: Iterable[tuple[str, float | None]], unit: str) -> list[Bar]:
    known = [(label, amount) for label, amount in amounts if amount]
    largest = max((amount for _, amount in known), default=0)
    return [Bar(label, 100 * amount / largest, f"{phrases.rounded(amount)} {unit}") for label, amount in known]
