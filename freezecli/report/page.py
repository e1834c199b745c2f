"""The report as one page, which needs no network and runs no script."""

import re

import jinja2
from markupsafe import Markup
from rich.filesize import decimal

from freezecli.base.names import printable
from freezecli.report import phrases
from freezecli.report.content import alerts, answers, builds, charts, evidence, modules, parts, tables
from freezecli.report.data import Report

# A browser would break these at the hyphen or the space.
FIGURE = re.compile(r"(\b\d[\d.]*e[-+]\d+\b|->|\b\d[\d.,]* (?:[kMG]B|ms)\b)")


def page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("freezecli.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_control_characters,
    )
    environment.filters["whole"] = _with_figures_whole
    return environment.get_template("report.html").render(
        report=report,
        alerts=alerts,
        answers=answers,
        builds=builds,
        charts=charts,
        evidence=evidence,
        modules=modules,
        parts=parts,
        phrases=phrases,
        tables=tables,
        decimal=decimal,
    )


def _without_control_characters(value: object) -> object:
    # A macro's result is a subclass of str, and has been through here already.
    return printable(value) if type(value) is str else value


def _with_figures_whole(text: str) -> Markup:
    marked = Markup()
    for position, piece in enumerate(FIGURE.split(printable(text))):
        is_figure = position % 2 == 1
        marked += Markup('<span class="whole">{}</span>').format(piece) if is_figure else piece
    return marked
