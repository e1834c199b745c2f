"""`export-onnx`, from a torch file or from a flat ONNX file."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import torch

from freezecli.base.archives import as_text
from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.base.file_formats import Format
from freezecli.base.names import lies_in, listing, matching
from freezecli.core.model import Source
from freezecli.core.safeguards import ExactSigmoid, NoNanInInput, NotEmpty, OtherForm, OtherRoute
from freezecli.core.steps import Context, Step
from freezecli.formats.exported.draft import ProgramDraft
from freezecli.formats.exported.functional.rewriting import make_functional
from freezecli.formats.exported.functional.strides import flatten_strided_operands
from freezecli.formats.exported.graph.nodes import all_calls, graph_modules, scope_of
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.exported.wrappers import marked_classes
from freezecli.formats.onnx import flat, shaping
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.functions.attributes import attached_values
from freezecli.formats.onnx.functions.extract import extract_functions
from freezecli.formats.onnx.functions.scopes import assign_scopes
from freezecli.formats.onnx.functions.selection import Selection
from freezecli.formats.onnx.passes.editing import CONDITIONS, IS_DECODER, RUNTIME
from freezecli.formats.onnx.passes.reading import opset_of
from freezecli.formats.onnx.passes.target import TARGET, Target
from freezecli.formats.onnx.portable.branches import use_plain_branches
from freezecli.formats.onnx.portable.checks import hold_checks_everywhere, hold_checks_in_onnxruntime
from freezecli.formats.onnx.portable.forms import use_forms
from freezecli.formats.onnx.portable.plain import use_plain_attributes, use_plain_nodes
from freezecli.formats.onnx.running.sessions import runs_opset
from freezecli.formats.onnx.safeguards import add_safeguards
from freezecli.formats.onnx.translating.bfloat16 import compute_in_float32
from freezecli.formats.onnx.translating.finite import plan_checks
from freezecli.formats.onnx.translating.model import IS_LIVE, NEXT_STATE, STATE, Translation, translate_program
from freezecli.formats.onnx.translating.sizes import localize_sizes
from freezecli.formats.python.source import CapturedSource
from freezecli.formats.torchscript.freeze.selection import select
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.job import Job
from freezecli.jobs.programs import freezing, lifting, reading
from freezecli.recipe.pass_table import Level
from freezecli.recipe.runtime_table import ONNXRUNTIME
from freezecli.recipe.schema import PassStep, Recipe
from freezecli.recipe.values import FunctionRule
from freezecli.runtimes.table import check_runtimes_named, further_runtime

OLDEST_OPSET = 13
INT4_OPSET = 21
SAFEGUARDS = (NotEmpty, NoNanInInput, ExactSigmoid)


def from_torch(source: ScriptSource | ExportedSource, recipe: Recipe) -> Job:
    rules = recipe.functions
    if isinstance(source, ExportedSource) and "functions" not in recipe.model_fields_set:
        rules = [FunctionRule(module=cls) for cls in marked_classes(source.exported.graph_module)]
    selection = Selection(rules, source.module_classes(), source.path)
    if recipe.quantize == "int4" and not recipe.is_for_onnxruntime_alone and "opset" not in recipe.model_fields_set:
        recipe = recipe.model_copy(update={"opset": INT4_OPSET})
    check_runtimes_named(recipe.further_runtimes, has_functions=bool(rules))
    _check_quantizing(recipe, recipe.opset)
    if recipe.dtype == "bfloat16":
        raise UsageError("ONNX files cannot be verified in bfloat16: onnxruntime lacks the kernels", "Use float16.")
    if recipe.opset < OLDEST_OPSET or not runs_opset(recipe.opset):
        newest = next(filter(runs_opset, range(onnx.defs.onnx_opset_version(), 0, -1)))
        hint = f"Choose one from {OLDEST_OPSET} to {newest}, which is the newest that this onnxruntime runs."
        raise UsageError(f"opset {recipe.opset} is not supported", hint)
    first = reading(source, for_onnx=True)
    lost = []
    if isinstance(source, ScriptSource):
        _refuse_interfaces(source, recipe)
        first = lifting(for_onnx=True)
        lost = _patterns_without_tensors(source, recipe)
    preserved = [pattern for pattern in recipe.preserve if pattern not in lost]
    outline: list[Step | Level] = [
        first,
        freezing(recipe.model_copy(update={"preserve": preserved})),
        Step("mark_functions", "marking the borders of functions", partial(_mark_functions, selection)),
        Level.PROGRAM,
        Step("translate", "translation to ONNX", partial(_translate, selection)),
        _safeguarding(selection),
        Level.ONNX,  # before functions: a border would hide a pattern
    ]
    warnings = [f"not preserved, since ONNX keeps only tensors: {listing(lost)}"] if lost else []
    return Job(
        source,
        _with_fastest_norms(recipe),
        Format.ONNX,
        outline,
        _finishing(selection),
        may_tune=True,
        warnings=warnings,
        safeguard_kinds=SAFEGUARDS,
    )


def from_onnx(source: flat.OnnxSource, recipe: Recipe) -> Job:
    selection = Selection(recipe.functions, source.module_classes(), source.path)
    outline: list[Step | Level] = [
        Step("read_onnx", "reading the graph", partial(_read_onnx, selection)),
        _safeguarding(selection),
        Level.ONNX,
    ]
    check_runtimes_named(recipe.further_runtimes, has_functions=bool(recipe.functions))
    _check_quantizing(recipe, opset_of(source.model))
    ignored = {"dtype", "opset"} & recipe.model_fields_set
    warning = f"{', '.join(sorted(ignored))}: not applied, since an ONNX source is not translated"
    warnings = [warning] if ignored else []
    return Job(
        source,
        _with_fastest_norms(recipe),
        Format.ONNX,
        outline,
        _finishing(selection),
        may_tune=True,
        may_cast=False,
        warnings=warnings,
        safeguard_kinds=SAFEGUARDS,
    )


def _with_fastest_norms(recipe: Recipe) -> Recipe:
    """On a CPU, onnxruntime's SkipLayerNormalization takes several times as long as a sum and a norm.

    Other files keep their `Add`, which more runtimes and accelerators know than `Sum`.
    """
    is_chosen_otherwise = recipe.tune or "passes" in recipe.model_fields_set
    if is_chosen_otherwise or recipe.is_for_gpu or not recipe.is_for_onnxruntime_alone:
        return recipe
    passes = list(recipe.passes)
    fusing = [wanted.name for wanted in passes].index("fuse_skip_norm")
    passes.insert(fusing, PassStep(name="avoid_skip_norm"))
    return recipe.model_copy(update={"passes": passes})


def _check_quantizing(recipe: Recipe, opset: int) -> None:
    if not recipe.quantize:
        return
    if recipe.dtype not in (None, "float32"):
        raise UsageError(f"--quantize cannot go with --dtype {recipe.dtype}", "Choose one of them.")
    if recipe.quantize == "int4" and (names := _runtimes_that_only_dequantize(recipe)):
        message = f"--quantize int4 cannot go with --runtime {names[0]}, which takes no blocks with zero points"
        raise UsageError(message, "Use int8 or int8-static.")
    if opset < OLDEST_OPSET:
        raise UsageError(
            f"--quantize needs opset {OLDEST_OPSET}, and the file has {opset}", "Export it again with that."
        )
    if recipe.quantize == "int4" and not recipe.is_for_onnxruntime_alone and opset < INT4_OPSET:
        hint = "Export with that --opset, or allow onnxruntime's own operator with --runtime onnxruntime."
        raise UsageError(f"standard int4 operators need opset {INT4_OPSET}, and this file has {opset}", hint)


def _read_onnx(selection: Selection, source: flat.OnnxSource, context: Context) -> OnnxDraft:
    model = source.load()
    recipe = context.recipe
    if recipe.keep_outputs:
        shaping.keep_outputs(model, recipe.keep_outputs, may_lose_checks=recipe.no_checks)
    if recipe.inputs and context.inputs:
        shaping.fix_axes(model, context.inputs.samples[0], context.inputs.free_axes)
    flat.prepare(model)
    for name, value in model.graph.initializers.items():
        is_preserved = recipe.preserve_parameters or lies_in(name, recipe.preserve)
        value.meta[IS_LIVE] = is_preserved and not flat.is_literal(value)
    _ready_for_passes(model, selection, recipe)
    return OnnxDraft(model, source.state, source.device, context.scratch)


def _ready_for_passes(model: ir.Model, selection: Selection, recipe: Recipe) -> None:
    """Passes need to know where functions will be cut, and which operators they may use."""
    assign_scopes(model.graph, selection)
    model.meta[RUNTIME] = ONNXRUNTIME if recipe.is_for_onnxruntime_alone else None
    model.meta[TARGET] = Target(recipe.is_for_gpu, bool(_runtimes_that_only_dequantize(recipe)))


def _runtimes_that_only_dequantize(recipe: Recipe) -> list[str]:
    return [name for name in recipe.further_runtimes if further_runtime(name).only_dequantizes]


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
    plan_checks(program, context.safeguards)
    routes = [safeguard for safeguard in context.safeguards if isinstance(safeguard, OtherRoute)]
    translation = translate_program(
        program, context.inputs.free_axes, context.recipe.opset, context.report.warn, routes
    )
    translation.model.metadata_props.update(as_text(draft.extra_files))
    _widen_bfloat16(translation, context.recipe)
    _ready_for_passes(translation.model, selection, context.recipe)
    decoder = context.source.decoder
    translation.model.meta[IS_DECODER] = decoder is not None and decoder.is_causal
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


def _widen_bfloat16(translation: Translation, recipe: Recipe) -> None:
    """State is widened for good, since a .npz cannot hold bfloat16, and so are weights that are to be quantized."""
    state = translation.state
    widened = {*state, *(NEXT_STATE + name.removeprefix(STATE) for name in state)}
    if recipe.quantize:
        widened.update(translation.model.graph.initializers)
    compute_in_float32(translation.model, widened)
    state |= {name: tensor.float() for name, tensor in state.items() if tensor.dtype is torch.bfloat16}


def _safeguarding(selection: Selection) -> Step:
    def run(draft: OnnxDraft, context: Context) -> OnnxDraft:
        if context.safeguards:
            assert context.inputs is not None
            draft.conditions += add_safeguards(draft.model, context.safeguards, context.inputs.free_axes)
            assign_scopes(draft.model.graph, selection)
        return draft

    return Step("add_safeguards", "adding safeguards", run)


def _finishing(selection: Selection) -> list[Step]:
    return [Step("make_portable", "writing the nodes plainly", _make_portable), _extracting(selection)]


def _make_portable(draft: OnnxDraft, context: Context) -> OnnxDraft:
    recipe = context.recipe
    decoder = context.source.decoder
    cache_outputs = decoder.cache_outputs if decoder else frozenset()
    if not recipe.is_for_onnxruntime_alone:
        use_plain_branches(draft.model)
    # On a GPU, onnxruntime too answers an index out of range.
    checks_raise = recipe.is_for_onnxruntime_alone and not recipe.is_for_gpu
    if checks_raise:
        hold_checks_in_onnxruntime(draft.model)
    elif not recipe.no_checks:
        hold_checks_everywhere(draft.model, cache_outputs)
    use_plain_nodes(draft.model)
    forms = [safeguard for safeguard in context.safeguards if isinstance(safeguard, OtherForm)]
    use_forms(draft.model, forms, cache_outputs)
    return draft


def _extracting(selection: Selection) -> Step:
    def run(draft: OnnxDraft, context: Context) -> OnnxDraft:
        source = context.source
        report = context.report
        records_all = isinstance(source, ScriptSource) and not source.is_traced
        own_values = attached_values(selection, _plain_attributes(source), records_all, report.warn)
        report.functions = extract_functions(draft.model, selection, own_values, report.warn)
        use_plain_attributes(draft.model)
        draft.conditions = [*draft.conditions, *draft.model.meta.get(CONDITIONS, ())]
        draft.rename(context.recipe.rename)
        # Other runtimes take an input that has a default for a constant.
        if isinstance(source, CapturedSource) and not context.recipe.further_runtimes:
            draft.make_optional(source.blueprint.defaults)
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
