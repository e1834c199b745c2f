"""`init`: write a recipe for a model, and try each of its targets so that it works as it stands."""

import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import sympy

from freezecli.base.destination import DEFAULT_SUFFIXES, relative_path
from freezecli.base.errors import FreezeError
from freezecli.base.file_formats import Format, detect_format
from freezecli.base.names import ancestors, printable
from freezecli.base.origins import default_stem, is_a_place
from freezecli.commands.inspect.facts import Facts
from freezecli.commands.inspect.loaded import gather_facts
from freezecli.core.model import FreeAxes, Inputs
from freezecli.jobs.choose import shared_sources
from freezecli.jobs.runs import Run
from freezecli.recipe.schema import Recipe
from freezecli.recipe.values import RANDOM_WEIGHTS
from freezecli.report.data import Report
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs, with_fewer_free_axes
from freezecli.verify.inputs.samples import Trial, describe

TRIED_KEYS = ("input_files", "trust", "imports", "args", "weights", "weights_key", "task")
OPTIONAL_KEYS = """\
# dtype: float16              # compute convolutions and matrix products in half precision
# device: cuda
# gates: {max_size: 500MB, forbid_operators: [Loop], require_verification: true}
"""


@dataclass
class Starter:
    model: Path
    facts: Facts
    given: Recipe  # the flags: inputs, --trust, and --no-verify to leave the targets untried
    inputs: list[str]
    preserve: list[str]
    functions: list[str]
    inputs_note: str = ""
    has_inputs: bool = False
    # Each target's output, and why it does not work if it does not.
    targets: dict[str, str | None] = field(default_factory=dict)


def plan_recipe(model: Path, given: Recipe, run: Run) -> Starter:
    run.enter(f"loading {model}")
    source_format, stem = detect_format(model, trust=given.trust), default_stem(model).name
    source = shared_sources(model, source_format, given, run.sources)[0]
    source.check_mode(lambda _: None)
    facts = gather_facts(source)
    methods = ["forward"] if "forward" in facts.methods else list(facts.methods)
    preserve = [method for method in methods if method != "forward"]
    starter = Starter(model, facts, given, given.inputs, preserve, _repeated_classes(facts))
    run.enter("finding inputs")
    inputs = resolve_inputs(source, given, Trial.of(source, methods)) if methods else None
    onnx = stem + DEFAULT_SUFFIXES["export-onnx", source.format]
    onnx_problem: str | None = "it needs inputs"
    if inputs:
        starter.has_inputs = True
        starter.inputs_note = f"Inputs {inputs.origin}."
        onnx_problem = _try_onnx(onnx, inputs, starter, run)
    else:
        missing = flags_to_add(source.signature(methods[0]) or []) if methods else ""
        starter.inputs_note = f"No inputs were found. To `freezecli init`: {missing}"
    if suffix := DEFAULT_SUFFIXES.get(("freeze", source.format)):
        starter.targets[stem + suffix] = _why_not("freeze", stem + suffix, starter, run)
    starter.targets[onnx] = onnx_problem
    return starter


def _try_onnx(name: str, inputs: Inputs, starter: Starter, run: Run) -> str | None:
    """Settle on the inputs with the most free axes that export. If none do, say why and keep every axis free."""
    given = starter.given
    if given.inputs or given.input_files or detect_format(starter.model, trust=given.trust) is Format.HUB:
        return _why_not("export-onnx", name, starter, run)
    for attempt in with_fewer_free_axes(inputs):
        starter.inputs = _specs(attempt)
        if (problem := _why_not("export-onnx", name, starter, run)) is None:
            return None
    starter.inputs = _specs(inputs)
    return problem


def _why_not(command: str, name: str, starter: Starter, run: Run) -> str | None:
    if not starter.given.verify:
        return None
    flags = {key: getattr(starter.given, key) for key in TRIED_KEYS}
    keys = flags | {"inputs": starter.inputs, "preserve": starter.preserve, "functions": starter.functions}
    with tempfile.TemporaryDirectory() as folder:
        try:
            with run.guarded():
                run.job(Recipe.model_validate(keys | {"output": Path(folder, name)}), starter.model, Report(command))
        except FreezeError as error:
            return error.message
    return None


def _repeated_classes(facts: Facts) -> list[str]:
    """The outermost classes that repeat: a layer, not also its attention. Path globs, where there are no classes."""
    worthy = {each.qualified_name: each.name for each in facts.classes() if each.worth_selecting}
    if not facts.classes():
        return [f"{match[1]}*" for path in facts.modules if (match := re.fullmatch(r"((?:\D[^.]*\.)+)1", path))]
    repeated = {path: worthy[cls] for path, cls in facts.modules.items() if path and cls in worthy}
    return list(dict.fromkeys(name for path, name in repeated.items() if repeated.keys().isdisjoint(ancestors(path))))


def _specs(inputs: Inputs) -> list[str]:
    """The inputs as --input texts. A size that follows from another is written as a number: the file keeps it free."""
    axes = {
        name: {axis: size for axis, size in own.items() if size.is_Symbol and str(size).isidentifier()}
        for name, own in inputs.free_axes.items()
    }
    leading = next((own[0] for own in axes.values() if 0 in own), None)
    taken = {str(size) for own in axes.values() for size in own.values()}
    names = {}
    if str(leading).endswith("_dim0") and "batch" not in taken:
        names[leading] = sympy.Symbol("batch")
    named: FreeAxes = {name: {axis: names.get(size, size) for axis, size in own.items()} for name, own in axes.items()}
    return describe(inputs.samples[0], named)


def recipe_text(starter: Starter, folder: Path) -> str:
    parameters = [each.name for each in starter.facts.attributes if each.kind == "parameter"]
    worthy = [each.name for each in starter.facts.classes() if each.worth_selecting]
    functions_note = "Modules that become ONNX functions."
    if others := [name for name in worthy if name not in starter.functions]:
        functions_note += f" Also repeated: {', '.join(others)}."
    lines = [
        _comment("`freezecli build` writes the targets. Paths are relative to this file, and flags override its keys."),
        *_source_lines(starter, folder),
        "",
        _comment(f"{starter.inputs_note} A named axis stays free, and its number is an example size."),
        *_listed("inputs", starter.inputs, "x:batch=2,3:float32"),
        _comment("Real inputs are better evidence than generated ones."),
        *_listed("input_files", [relative_path(path, folder) for path in starter.given.input_files], "samples.npz"),
        "",
        _comment("What stays live in a frozen file: parameters, buffers, submodules and methods."),
        *_listed("preserve", starter.preserve, parameters[-1] if parameters else "head.*"),
        "",
        _comment(functions_note),
        *_listed("functions", starter.functions, "Block"),
        "",
    ]
    if starter.given.trust:
        lines.append("trust: true")
    if imports := starter.given.imports:
        from_folder = [relative_path(Path(name), folder) if Path(name).is_file() else name for name in imports]
        lines += _listed("imports", from_folder, "")
    lines += [OPTIONAL_KEYS, "targets:"]
    for name, problem in starter.targets.items():
        line = f"- output: {_quoted(f'dist/{name}')}"
        if problem is not None:
            lines.append(f"  {_comment(f'Left out: {problem}')}")
            line = f"# {line}"
        lines.append(f"  {line}")
    return "\n".join(lines) + "\n"


def _source_lines(starter: Starter, folder: Path) -> list[str]:
    model, given = starter.model, starter.given
    lines = [f"model: {_quoted(relative_path(model, folder) if is_a_place(model) else model.as_posix())}"]
    if given.args:
        lines.append(f"args: {json.dumps(given.args)}")
    if given.weights_file:
        path = relative_path(given.weights_file, folder)
        if path == RANDOM_WEIGHTS:
            path = f"./{path}"
        lines.append(f"weights: {_quoted(path)}")
    elif given.weights:
        lines.append(f"weights: {RANDOM_WEIGHTS}")
    if given.weights_key:
        lines.append(f"weights_key: {_quoted(given.weights_key)}")
    if given.task:
        lines.append(f"task: {_quoted(given.task)}")
    return lines


def _listed(key: str, values: list[str], example: str) -> list[str]:
    return [f"{key}:", *(f"  - {_quoted(value)}" for value in values)] if values else [f"# {key}: [{_quoted(example)}]"]


def _quoted(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def _comment(text: str) -> str:
    return "# " + printable(" ".join(text.split()))
