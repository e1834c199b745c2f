"""docs/architectures.md."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

import transformers

from sweep.trial import CLASS_NAMES, Architecture, Outcome, Verdict

MOST_DETAIL = 170
INTRODUCTION = """\
# Architectures

Look up the `model_type` of your model's `config.json` here, to see whether it can be [exported](hub.md).

`make architectures` wrote this page, with transformers {transformers} and torch {torch}. It saves a tiny model of each
architecture with random weights, and runs `export-onnx` on the folder with no flags. transformers then generates five
tokens, from two texts of which one is padded, or from a text with a picture or a sound. Those go through its
own image processor or feature extractor, of which many need torchvision. The files are given the same tokens in
onnxruntime, and each step's scores must agree to a thousandth. No published weights or tokenizers are tried, and a file
may have conditions, such as a longest text, which its report lists.

| Verdict | Means |
| --- | --- |
| right | the files generate as the model does |
| wrong | they answer, and differ |
| refused | freezecli writes nothing, and says why |
| crashed, too slow | it fails without a reason, or runs out of its time |
| not judged | it writes files, which the script cannot feed |
| no tiny model | the script lacks a tiny configuration or inputs that generate, so nothing was exported |
| not run | it was not tried |
"""


def tallies(outcomes: Mapping[Architecture, Outcome]) -> list[str]:
    lines = [_row(["Kind", "All", *Verdict]), _row(["---"] * (len(Verdict) + 2))]
    for kind in CLASS_NAMES:
        counts = Counter(outcome.verdict for architecture, outcome in outcomes.items() if architecture.kind == kind)
        cells = {verdict: str(counts[verdict]) for verdict in Verdict}
        cells[Verdict.RIGHT] += f" ({100 * counts[Verdict.RIGHT] // counts.total()}%)"
        lines.append(_row([kind, str(counts.total()), *cells.values()]))
    return lines


def page(outcomes: Mapping[Architecture, Outcome]) -> str:
    releases = sorted({outcome.torch_release for outcome in outcomes.values()})
    versions = {"transformers": transformers.__version__, "torch": " or ".join(releases)}
    lines = [INTRODUCTION.format(**versions), *tallies(outcomes)]
    for kind in CLASS_NAMES:
        own = {key.model_type: outcome for key, outcome in outcomes.items() if key.kind == kind}
        lines += ["", f"## {kind.capitalize()}"]
        for verdict in (Verdict.RIGHT, Verdict.NO_MODEL, Verdict.NOT_RUN):
            if names := [name for name, outcome in own.items() if outcome.verdict is verdict]:
                text = f"**{verdict.capitalize()}:** {', '.join(names)}."
                lines += ["", textwrap.fill(text, 120, break_on_hyphens=False)]
            own = {name: outcome for name, outcome in own.items() if outcome.verdict is not verdict}
        if own:
            lines += ["", _row(["Architecture", "Verdict", "Why"]), _row(["---"] * 3)]
        for name, outcome in own.items():
            detail = textwrap.shorten(outcome.detail, MOST_DETAIL, placeholder=" ...")
            lines.append(_row([name, outcome.verdict, detail.replace("|", "\\|")]))
    return "\n".join(lines) + "\n"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
