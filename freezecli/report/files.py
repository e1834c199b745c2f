"""The report as a file: JSON for programs, Markdown for a pull request, or a page."""

import json
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.base.staging import write_text
from freezecli.report.data import Report
from freezecli.report.markdown import markdown


def check_report_path(path: Path) -> Path:
    if path.suffix.lower() not in (".json", ".md", ".html"):
        raise UsageError(f"cannot tell which kind of report {path} should be", "End its name with .json, .md or .html.")
    return path


def write_report(report: Report, path: Path) -> None:
    if path.suffix.lower() == ".html":
        from freezecli.report.page import page

        write_text(path, page(report))
    else:
        write_text(path, markdown(report) if is_markdown(path) else json.dumps(report.as_dict(), indent=2) + "\n")


def is_markdown(path: Path) -> bool:
    return path.suffix.lower() == ".md"
