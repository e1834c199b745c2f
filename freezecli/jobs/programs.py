"""The steps that lead to an exported program, which several jobs share, and `convert`, which is just one of them."""

import contextlib
import copy
import dataclasses
import weakref

from freezecli.base.errors import UnsupportedError
from freezecli.base.file_formats import Format
from freezecli.base.names import listing
from freezecli.core.model import Source
from freezecli.core.safeguards import NoNanInInput, NotEmpty
from freezecli.core.steps import Context, Step
from freezecli.formats.exported._torch import has_free_sizes, take_guards
from freezecli.formats.exported.conditions.input_types import drop_checks_before_casts
from freezecli.formats.exported.draft import ProgramDraft
from freezecli.formats.exported.graph.nodes import STAYS_IN_TORCH
from freezecli.formats.exported.graph.quantized import unify_quantization
from freezecli.formats.exported.graph.weights import weights_of
from freezecli.formats.exported.passes.fixing import fix_axes
from freezecli.formats.exported.passes.freeze import freeze_weights
from freezecli.formats.exported.passes.gradients import stop_gradients
from freezecli.formats.exported.passes.outputs import keep_outputs
from freezecli.formats.exported.program import Program
from freezecli.formats.exported.safeguards import add_safeguards
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.python.source import CapturedSource
from freezecli.formats.torchscript.lift.lifter import lift
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.examples import free_numbers, make_up_example, set_example
from freezecli.jobs.job import Job
from freezecli.recipe.pass_table import Level
from freezecli.recipe.schema import Recipe

_USED_SOURCES: weakref.WeakSet[ExportedSource] = weakref.WeakSet()
PROGRAM_SAFEGUARDS = (NotEmpty, NoNanInInput)


def _add_safeguards(draft: ProgramDraft, context: Context) -> ProgramDraft:
    add_safeguards(draft.program, context.safeguards, draft.free_axes)
    return draft


SAFEGUARDING = Step("add_safeguards", "adding safeguards", _add_safeguards)


def convert(source: ScriptSource | CapturedSource, recipe: Recipe) -> Job:
    warnings = []
    if recipe.dtype:
        warnings = [
            "dtype: not applied, since `convert` keeps the parameters as they are; freeze the result to apply it"
        ]
    first = lifting(for_onnx=False) if isinstance(source, ScriptSource) else reading(source, for_onnx=False)
    outline: list[Step | Level] = [first, Level.PROGRAM, SAFEGUARDING]
    return Job(
        source, recipe, Format.EXPORTED, outline, may_cast=False, warnings=warnings, safeguard_kinds=PROGRAM_SAFEGUARDS
    )


def lifting(*, for_onnx: bool) -> Step:
    def run(source: ScriptSource, context: Context) -> ProgramDraft:
        assert context.inputs is not None
        own = source.for_passes(context.recipe.has_custom_passes)
        program = lift(own, context.inputs, context.report.warn, for_onnx=for_onnx)
        if _would_hold_real_inputs(context, for_onnx):
            program = _lifted_without_real_inputs(program, own, context)
        program.module.meta[STAYS_IN_TORCH] = not for_onnx
        if context.recipe.keep_outputs:
            keep_outputs(program, context.recipe.keep_outputs)
        stop_gradients(program.module)
        if for_onnx:
            unify_quantization(program.module)
        for name, node in zip(program.input_names, program.placeholders, strict=True):
            if not for_onnx and isinstance(node.meta["val"], bool | int | float | str):
                context.report.warn(f"input '{name}' is fixed to {node.meta['val']}; the file rejects any other value")
        return ProgramDraft(program, source.device, source.extra_files(), free_axes=context.inputs.free_axes)

    return Step("lift", "lifting the TorchScript code", run)


def _would_hold_real_inputs(context: Context, for_onnx: bool) -> bool:
    """Of a program that was recorded on the job's inputs. A replay's file is never published."""
    return bool(context.recipe.input_files) and not for_onnx and not context.is_replay


def _lifted_without_real_inputs(program: Program, source: ScriptSource, context: Context) -> Program:
    """A file also notes the value that each free integer was recorded with, so those need a second recording."""
    assert context.inputs is not None
    example = make_up_example(program, context)
    set_example(program, example)
    numbers = free_numbers(program)
    if not numbers:
        return program
    first, *others = context.inputs.samples
    samples = [first | {name: example[name] for name in numbers}, *others]
    with contextlib.suppress(UnsupportedError):
        again = lift(source, dataclasses.replace(context.inputs, samples=samples), lambda _: None, for_onnx=False)
        if again.guards == program.guards and free_numbers(again) == numbers:
            set_example(again, example)
            return again
    context.report.warn(f"the file shows the given value of {listing(numbers)}, on which its recording depends")
    return program


def reading(source: Source, *, for_onnx: bool) -> Step:
    def run(source: ExportedSource, context: Context) -> ProgramDraft:
        may_write = context.recipe.has_custom_passes
        program = _unused(source).program(for_custom_passes=may_write, stays_in_torch=not for_onnx)
        if isinstance(source, CapturedSource):
            drop_checks_before_casts(program.module)  # the eager model has none
            if _would_hold_real_inputs(context, for_onnx):
                set_example(program, make_up_example(program, context))
        if context.recipe.inputs and context.inputs:
            fix_axes(program, context.inputs.samples[0], context.inputs.free_axes)
        if context.recipe.keep_outputs:
            keep_outputs(program, context.recipe.keep_outputs)
        take_guards(program.fake_mode)  # those of loading, which assume nothing
        if for_onnx:
            unify_quantization(program.module)
        free_axes = context.inputs.free_axes if context.inputs else source.hints("forward").free_axes
        return ProgramDraft(program, source.device, source.extra_files(), free_axes=free_axes or {})

    if isinstance(source, CapturedSource):
        return Step("capture", "capturing the model with torch.export", run)
    return Step("read_program", "reading the program", run)


def _unused(source: ExportedSource) -> ExportedSource:
    """The source with sizes of which no earlier job has assumed anything: torch never forgets a guard."""
    if source not in _USED_SOURCES:
        _USED_SOURCES.add(source)
        return source
    if not has_free_sizes(source.exported.graph):
        return source
    twin = copy.copy(source)
    twin.exported = source.archive.load()
    return twin


def freezing(recipe: Recipe) -> Step:
    """The step that makes weights constants, but for those that this recipe preserves."""

    def run(draft: ProgramDraft, context: Context) -> ProgramDraft:
        fates = context.report.attributes = freeze_weights(draft.program, recipe, context.source.path)
        live = {weight.name for weight in weights_of(draft.program.module).values() if weight.live}
        editable = [record.name for record in fates if record.fate == "preserved" and record.name in live]
        return dataclasses.replace(draft, editable=editable, is_frozen=True)

    return Step("freeze_weights", "freezing the weights", run)
