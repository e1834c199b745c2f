"""`freeze`, for both formats."""

from collections.abc import Iterator, Sequence

from freezecli.base.file_formats import Format
from freezecli.base.names import listing
from freezecli.core.steps import Context, Step
from freezecli.formats.exported.draft import ProgramDraft
from freezecli.formats.exported.passes.freeze import copy_returned_constants
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript.freeze.draft import ScriptDraft
from freezecli.formats.torchscript.freeze.selection import select
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.job import Job
from freezecli.jobs.programs import PROGRAM_SAFEGUARDS, SAFEGUARDING, freezing, reading
from freezecli.recipe.pass_table import Level
from freezecli.recipe.schema import Recipe


def freeze_script(source: ScriptSource, recipe: Recipe) -> Job:
    outline: list[Step | Level] = [
        Step("freeze_attributes", "freezing the attributes", _freeze_attributes),
        Level.TORCHSCRIPT,
    ]
    methods = select(source, recipe).callable
    warnings = list(_losses(source, methods))
    return Job(
        source,
        recipe,
        Format.TORCHSCRIPT,
        outline,
        methods=methods,
        records_on_inputs=False,
        may_tune=True,
        warnings=warnings,
    )


def _losses(source: ScriptSource, kept: Sequence[str]) -> Iterator[str]:
    """A method that a kept one calls is only a helper."""
    functions = _torch.methods(source.loaded.module)
    graphs = [function.graph for function in functions.values()]
    called = {node.s("name") for graph in graphs for node in graph.findAllNodes("prim::CallMethod")}
    if dropped := [name for name in functions if name not in {*kept, *called} and not name.startswith("_")]:
        yield f"methods that the output lacks: {listing(dropped)}. Keep one with --preserve"
    if source.archive.has_mobile_bytecode:
        yield "the output has no bytecode for the lite interpreter. Load it and save it for that again"


def freeze_exported(source: ExportedSource, recipe: Recipe) -> Job:
    outline: list[Step | Level] = [
        reading(source, for_onnx=False),
        freezing(recipe),
        Level.PROGRAM,
        SAFEGUARDING,
        Step("protect_constants", "copying the constants that are returned", _protect_constants),
    ]
    return Job(
        source,
        recipe,
        Format.EXPORTED,
        outline,
        records_on_inputs=False,
        may_tune=True,
        safeguard_kinds=PROGRAM_SAFEGUARDS,
    )


def _freeze_attributes(source: ScriptSource, context: Context) -> ScriptDraft:
    recipe = context.recipe
    source = source.for_passes(any(wanted.level is Level.TORCHSCRIPT for wanted in recipe.passes))
    draft = ScriptDraft(source, select(source, recipe), recipe, context.inputs.samples[0] if context.inputs else {})
    context.report.attributes = draft.fates.records()
    if any(_torch.hooks(source.loaded.module)):
        context.report.warn("the top module's hooks are now part of `forward`, also for callers that skipped them")
    return draft


def _protect_constants(draft: ProgramDraft, _: Context) -> ProgramDraft:
    copy_returned_constants(draft.program.module)
    return draft
