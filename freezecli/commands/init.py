"""`init`: write a recipe for a model, and try each of its targets so that it works as it stands."""

import json
import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sympy

from freezecli.base.errors import FreezeError
from freezecli.base.file_formats import Format, detect_format
from freezecli.base.names import printable
from freezecli.commands.inspect.facts import Facts
from freezecli.commands.inspect.loaded import gather_facts
from freezecli.core.model import FreeAxes, Inputs
from freezecli.jobs.choose import shared_source
from freezecli.jobs.runs import Run
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs, with_fewer_free_axes
from freezecli.verify.inputs.samples import Trial, describe

FROZEN_SUFFIXES = {Format.TORCHSCRIPT: ".frozen.pt", Format.EXPORTED: ".frozen.pt2"}
OPTIONAL_KEYS = """\
# dtype: float16              # compute convolutions and matrix products in half precision
# device: cuda
# gates: {max_size: 500MB, forbid_operators: [Loop], require_verification: true}
"""


@dataclass
class Starter:
    model: Path
    facts: Facts
    settings: dict[str, Any]
    inputs_note: str
    has_inputs: bool
    # Each target's output, and why it does not work if it does not.
    targets: dict[str, str | None] = field(default_factory=dict)


def plan_recipe(model: Path, given: Recipe, run: Run) -> Starter:
    """`given` has the flags: inputs, --trust, and --no-verify to leave the targets untried."""
    run.enter(f"loading {model}")
    source = shared_source(model, detect_format(model), given, run.sources)
    source.check_mode(lambda _: None)
    facts = gather_facts(source)
    methods = ["forward"] if "forward" in facts["methods"] else list(facts["methods"])
    run.enter("finding inputs")
    inputs = resolve_inputs(source, given, Trial.of(source, methods)) if methods else None
    missing = flags_to_add(source.signature(methods[0]) or []) if methods else ""
    settings = {
        "inputs": given.inputs,
        "input_files": given.input_files,
        "preserve": [] if methods == ["forward"] else methods,
        "functions": _repeated_classes(facts),
        "trust": given.trust,
    }
    note = f"Inputs {inputs.origin}." if inputs else f"No inputs were found. To `freezecli init`: {missing}"
    starter = Starter(model, facts, settings, note, has_inputs=inputs is not None)
    frozen = FROZEN_SUFFIXES.get(source.format)
    onnx = model.stem + (".onnx" if frozen else ".functions.onnx")
    starter.targets = {model.stem + frozen: None, onnx: "it needs inputs"} if frozen else {onnx: "it needs inputs"}
    is_given = given.inputs or given.input_files
    for attempt in with_fewer_free_axes(inputs) if inputs else ():
        settings["inputs"] = given.inputs if is_given else _specs(attempt)
        starter.targets[onnx] = _why_not("export-onnx", onnx, starter, given, run)
        if starter.targets[onnx] is None:
            break
    else:
        settings["inputs"] = given.inputs if is_given or not inputs else _specs(inputs)
    if frozen:
        starter.targets[model.stem + frozen] = _why_not("freeze", model.stem + frozen, starter, given, run)
    return starter


def _why_not(command: str, name: str, starter: Starter, given: Recipe, run: Run) -> str | None:
    if not given.verify:
        return None
    with tempfile.TemporaryDirectory() as folder:
        try:
            with run.guarded():
                recipe = Recipe.model_validate(starter.settings | {"output": Path(folder, name)})
                run.job(recipe, starter.model, Report(command))
        except FreezeError as error:
            return error.message
    return None


def _repeated_classes(facts: Facts) -> list[str]:
    """The outermost ones: a layer, not also the attention inside it. Paths, where there are no classes."""
    worthy = {each["qualified_name"]: each["name"] for each in facts["classes"] if each["worth_selecting"]}
    classes = {module["path"]: module["class"] for module in facts["modules"] if module["path"]}
    if not any(classes.values()):
        lists = [match[1] for path in classes if (match := re.fullmatch(r"((?:\D[^.]*\.)+)1", path))]
        return [f"{prefix}*" for prefix in lists]
    outermost = [
        cls
        for path, cls in classes.items()
        if cls in worthy and not any(classes.get(path[:end]) in worthy for end, mark in enumerate(path) if mark == ".")
    ]
    return list(dict.fromkeys(worthy[cls] for cls in outermost))


def _specs(inputs: Inputs) -> list[str]:
    """A size that follows from another is written as a number: the file keeps it free."""
    axes = {
        name: {axis: size for axis, size in own.items() if size.is_Symbol and str(size).isidentifier()}
        for name, own in inputs.free_axes.items()
    }
    leading = next((own[0] for own in axes.values() if 0 in own), None)
    is_unnamed = str(leading).endswith("_dim0") and "batch" not in {
        str(size) for own in axes.values() for size in own.values()
    }
    names = {leading: sympy.Symbol("batch")} if is_unnamed else {}
    named: FreeAxes = {name: {axis: names.get(size, size) for axis, size in own.items()} for name, own in axes.items()}
    return describe(inputs.samples[0], named)


def recipe_text(starter: Starter, folder: Path) -> str:
    settings = starter.settings
    parameters = [each["name"] for each in starter.facts["attributes"] if each["kind"] == "parameter"]
    others = [each["name"] for each in starter.facts["classes"] if each["worth_selecting"]]
    others = [name for name in others if name not in settings["functions"]]
    lines = [
        _comment("`freezecli build` writes the targets. Paths are relative to this file, and flags override its keys."),
        f"model: {_quoted(_relative(starter.model, folder))}",
        "",
        _comment(f"{starter.inputs_note} A named axis stays free, and its number is an example size."),
        *_listed("inputs", settings["inputs"], "x:batch=2,3:float32"),
        _comment("Real inputs are better evidence than generated ones."),
        *_listed("input_files", [_relative(path, folder) for path in settings["input_files"]], "samples.npz"),
        "",
        _comment("What stays live in a frozen file: parameters, buffers, submodules and methods."),
        *_listed("preserve", settings["preserve"], parameters[-1] if parameters else "head.*"),
        "",
        _comment("Modules that become ONNX functions." + (f" Also repeated: {', '.join(others)}." if others else "")),
        *_listed("functions", settings["functions"], "Block"),
        "",
        *(["trust: true"] if settings["trust"] else []),
        OPTIONAL_KEYS,
        "targets:",
    ]
    for name, problem in starter.targets.items():
        line = f"- output: {_quoted(f'dist/{name}')}"
        lines += [f"  {line}"] if problem is None else [f"  {_comment(f'Left out: {problem}')}", f"  # {line}"]
    return "\n".join(lines) + "\n"


def _listed(key: str, values: list[str], example: str) -> list[str]:
    return [f"{key}:", *(f"  - {_quoted(value)}" for value in values)] if values else [f"# {key}: [{_quoted(example)}]"]


def _quoted(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def _comment(text: str) -> str:
    return "# " + printable(" ".join(text.split()))


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
