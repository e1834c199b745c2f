"""`export-onnx`, from a torch file or from a flat ONNX file."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import onnx
import torch

from freezecli.base.archives import as_text
from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.base.file_formats import Format
from freezecli.base.names import listing, matching
from freezecli.core.model import Source
from freezecli.core.steps import Context, Step
from freezecli.formats.exported.draft import ProgramDraft
from freezecli.formats.exported.functional import make_functional
from freezecli.formats.exported.graph import all_calls, graph_modules, scope_of
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.exported.strides import flatten_strided_operands
from freezecli.formats.exported.wrappers import marked_classes
from freezecli.formats.onnx import flat
from freezecli.formats.onnx.checking.check import Checker, WrongForm
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.functions.attributes import attached_values
from freezecli.formats.onnx.functions.extract import extract_functions
from freezecli.formats.onnx.functions.selection import Selection
from freezecli.formats.onnx.model import translate_program
from freezecli.formats.onnx.sizes import localize_sizes
from freezecli.formats.torchscript.freeze.selection import select
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.job import Job
from freezecli.jobs.programs import freezing, lifting, reading
from freezecli.recipe.pass_table import Level
from freezecli.recipe.schema import FunctionRule, Recipe
from freezecli.report.data import Blame

OLDEST_OPSET = 13


def from_torch(source: ScriptSource | ExportedSource, recipe: Recipe) -> Job:
    rules = recipe.functions
    if isinstance(source, ExportedSource) and "functions" not in recipe.model_fields_set:
        rules = [FunctionRule(module=cls) for cls in marked_classes(source.exported.graph_module)]
    selection = Selection(rules, source.module_classes(), source.path)
    if recipe.dtype == "bfloat16":
        raise UsageError("ONNX files cannot be verified in bfloat16: onnxruntime lacks the kernels", "Use float16.")
    if not OLDEST_OPSET <= recipe.opset <= (newest := onnx.defs.onnx_opset_version()):
        raise UsageError(f"opset {recipe.opset} is not supported", f"Choose one from {OLDEST_OPSET} to {newest}.")
    first, lost = reading(for_onnx=True), []
    if isinstance(source, ScriptSource):
        _refuse_interfaces(source, recipe)
        first, lost = lifting(for_onnx=True), _patterns_without_tensors(source, recipe)
    preserved = [pattern for pattern in recipe.preserve if pattern not in lost]
    outline: list[Step | Level] = [
        first,
        freezing(recipe.model_copy(update={"preserve": preserved})),
        Step("mark_functions", "marking the borders of functions", partial(_mark_functions, selection)),
        Level.PROGRAM,
        Step("translate", "translation to ONNX", partial(_translate, selection)),
        Step("check_operators", "verifying each operator", _check_operators),
        Level.ONNX,  # before functions: a border would hide a pattern
        _extracting(selection),
    ]
    warnings = [f"not preserved, since ONNX keeps only tensors: {listing(lost)}"] if lost else []
    return Job(source, recipe, Format.ONNX, outline, warnings=warnings)


def from_onnx(source: flat.OnnxSource, recipe: Recipe) -> Job:
    has_own_passes = any(wanted.level is Level.ONNX for wanted in recipe.passes)
    if not (recipe.functions or has_own_passes):
        raise UsageError(f"{source.path} is ONNX already", "Add --functions to say which modules to extract.")
    outline: list[Step | Level] = [
        Step("read_onnx", "reading the graph", _read_onnx),
        Level.ONNX,
        _extracting(Selection(recipe.functions, source.module_classes(), source.path)),
    ]
    ignored = {"dtype", "opset", "passes", "preserve", "preserve_parameters"} & recipe.model_fields_set
    if has_own_passes:
        ignored.discard("passes")
    warning = f"{', '.join(sorted(ignored))}: not applied, since an ONNX source only has functions extracted"
    return Job(source, recipe, Format.ONNX, outline, may_cast=False, warnings=[warning] if ignored else [])


def _read_onnx(source: flat.OnnxSource, context: Context) -> OnnxDraft:
    model = source.load()
    flat.prepare(model)
    return OnnxDraft(model, source.state, source.device, context.scratch)


def _mark_functions(selection: Selection, draft: ProgramDraft, _: Context) -> ProgramDraft:
    """Passes leave the borders of functions where they are."""
    for node in all_calls(draft.program.module):
        node.meta["function"] = selection.within(scope_of(node))
    return draft


def _translate(selection: Selection, draft: ProgramDraft, context: Context) -> OnnxDraft:
    assert context.inputs is not None
    program = make_functional(draft.program)
    flatten_strided_operands(program.module, program.fake_mode)
    for module in graph_modules(program.module):
        localize_sizes(module.graph, lambda node: selection.within(scope_of(node)))
    translation = translate_program(program, context.inputs.free_axes, context.recipe.opset, context.report.warn)
    translation.model.metadata_props.update(as_text(draft.extra_files))
    return OnnxDraft(
        translation.model,
        translation.state,
        draft.device,
        context.scratch,
        translation.module_results,
        translation.conditions,
        translation.turning_points,
        translation.lowering,
    )


def _check_operators(draft: OnnxDraft, context: Context) -> OnnxDraft:
    """Part of verification, so it changes nothing in the file."""
    if not context.recipe.verify or context.is_replay:
        return draft
    assert draft.lowering is not None
    checker, verification = Checker(draft.lowering), context.report.verification
    verification.operators = checker.record
    try:
        checker.check_all()
    except WrongForm as error:
        verification.status, verification.reason = "failed", error.message
        verification.blame = Blame("translation to ONNX", error.module, name="translate")
        raise
    draft.conditions += checker.conditions()
    return draft


def _extracting(selection: Selection) -> Step:
    def run(draft: OnnxDraft, context: Context) -> OnnxDraft:
        source, report = context.source, context.report
        records_all = isinstance(source, ScriptSource) and not source.is_traced
        own_values = attached_values(selection, _plain_attributes(source), records_all, report.warn)
        report.functions = extract_functions(draft.model, selection, own_values, report.warn)
        return draft

    return Step("extract_functions", "extracting functions", run)


def _plain_attributes(source: Source) -> Mapping[str, Mapping[str, Any]]:
    """By module path. Only TorchScript keeps them."""
    if not isinstance(source, ScriptSource):
        return {}
    return {
        path: holder.constants | {name: slot.value for name, slot in holder.slots.items()}
        for path, holder in source.root.modules()
    }


def _refuse_interfaces(source: ScriptSource, recipe: Recipe) -> None:
    for _, holder in source.root.modules():
        for slot in holder.slots.values():
            if slot.type.kind() == "InterfaceType" and not recipe.freeze_interfaces:
                hint = "Leave out --no-freeze-interfaces to inline the module that it holds."
                raise UnsupportedError(f"'{slot.path}' is a module interface", hint)


def _patterns_without_tensors(source: ScriptSource, recipe: Recipe) -> list[str]:
    """One recipe may serve `freeze` too, and so preserve methods and plain values, which ONNX cannot hold."""
    select(source, recipe)  # a name that the model does not have is still a mistake
    tensors = [slot.path for _, slot in source.root.attributes() if isinstance(slot.value, torch.Tensor)]
    names = [*source.module_classes(), *tensors]
    return [pattern for pattern in recipe.preserve if not matching(pattern, names)]
