"""`export-onnx`, from a torch file or from a flat ONNX file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from freezecli.base.archives import as_text
from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.base.file_formats import Format
from freezecli.base.names import listing, matching
from freezecli.core.model import Draft, FreeAxes, Inputs, Observation, Runner
from freezecli.formats.exported import running
from freezecli.formats.exported.draft import ProgramDraft, program_of
from freezecli.formats.exported.freeze import freeze_weights
from freezecli.formats.exported.functional import make_functional
from freezecli.formats.exported.graph import all_calls, graph_modules, scope_of
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.onnx import files, flat
from freezecli.formats.onnx.functions.attributes import attached_values
from freezecli.formats.onnx.functions.extract import extract_functions
from freezecli.formats.onnx.functions.selection import Selection
from freezecli.formats.onnx.model import translate_program
from freezecli.formats.onnx.sizes import localize_sizes
from freezecli.formats.onnx.tidy import tidy
from freezecli.formats.torchscript.freeze.selection import select
from freezecli.formats.torchscript.lift.lifter import lift
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.base import Job
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Blame, Report, Summary
from freezecli.verify.blame import first_difference
from freezecli.verify.check import Reference, all_pass, differences
from freezecli.verify.compare import Tolerance

OLDEST_OPSET = 13


class OnnxJob(Job):
    output_format = Format.ONNX
    _selection: Selection

    def open(self, path: Path, report: Report) -> Runner:
        runner = files.OnnxRunner(path, self.source.device)
        if self.source.device.type == "cuda" and not runner.uses_cuda:
            report.warn("onnxruntime has no CUDA provider here, so the file was verified on the CPU")
        return runner

    def _finish(self, model: ir.Model, state: Mapping[str, Any], path: Path, report: Report) -> Summary:
        known, is_complete = self._module_values()
        own_values = attached_values(self._selection, known, is_complete, report.warn)
        report.functions = extract_functions(model, self._selection, own_values, report.warn)
        tidy(model)
        summary = files.summarize(model)
        files.write_model(model, state, path)
        files.check_model(path)
        return summary

    def _module_values(self) -> tuple[Mapping[str, Mapping[str, Any]], bool]:
        """The plain attributes of each module, and whether the file records them all."""
        return {}, False


class ExportOnnx(OnnxJob):
    source: ScriptSource | ExportedSource

    def __init__(self, source: ScriptSource | ExportedSource, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.source = source
        self.first_step = "lifting the TorchScript code" if isinstance(source, ScriptSource) else "freezing the weights"
        self._selection = Selection(recipe.functions, source.module_classes(), source.path)
        self._free_axes: FreeAxes = {}
        if recipe.dtype == "bfloat16":
            raise UsageError("ONNX files cannot be verified in bfloat16: onnxruntime lacks the kernels", "Use float16.")
        if not OLDEST_OPSET <= recipe.opset <= (newest := onnx.defs.onnx_opset_version()):
            raise UsageError(f"opset {recipe.opset} is not supported", f"Choose one from {OLDEST_OPSET} to {newest}.")

    def draft(self, inputs: Inputs | None, report: Report) -> Draft:
        assert inputs is not None
        self._free_axes = inputs.free_axes
        recipe = self.recipe
        if isinstance(self.source, ScriptSource):
            recipe = _for_lifted(self.source, recipe, report)
            program = lift(self.source.for_passes(recipe.has_custom_passes), inputs, report.warn, for_onnx=True)
        else:
            program = self.source.program(for_custom_passes=recipe.has_custom_passes)
        report.attributes = freeze_weights(program, recipe, self.source.path)
        # Passes leave the borders of functions where they are.
        for node in all_calls(program.module):
            node.meta["function"] = self._selection.within(scope_of(node))
        return ProgramDraft(program, self.source.device)

    def write(self, path: Path, report: Report) -> Summary:
        program = make_functional(program_of(self.latest))
        for module in graph_modules(program.module):
            localize_sizes(module.graph, lambda node: self._selection.within(scope_of(node)))
        translation = translate_program(program, self._free_axes, self.recipe.opset, report.warn)
        translation.model.metadata_props.update(as_text(self.source.extra_files()))
        return self._finish(translation.model, translation.state, path, report)

    def blame_writing(self, path: Path, reference: Reference, tolerance: Tolerance) -> Blame:
        """Translate again without functions, with each module's result as a further output."""
        program = make_functional(program_of(self.latest))
        translation = translate_program(program, self._free_axes, self.recipe.opset, lambda _: None)
        model, flat_path = translation.model, path.with_name("flat.onnx")
        tidy(model)
        files.write_model(model, translation.state, flat_path)
        if all_pass(differences(files.OnnxRunner(flat_path, self.source.device), reference, tolerance)):
            return Blame("extracting functions")
        last = {key: translation.values.get(node) for key, node in running.last_nodes(program.module).items()}
        watched = {key: value for key, value in last.items() if value and (made := value.producer()) and made.graph}
        model.graph.outputs.extend(value for value in dict.fromkeys(watched.values()) if not value.is_graph_output())
        files.write_model(model, translation.state, flat_path)
        sample = reference.calls[0].sample
        try:
            results = files.OnnxRunner(flat_path, self.source.device).call("forward", sample)
        except Exception:  # the file does not run at all, which the failure already says
            return Blame("translation to ONNX")
        after = Observation({key: results[value.name] for key, value in watched.items() if value.name in results})
        before = running.observe(program, self.source.device, [sample], outputs=True)
        return Blame("translation to ONNX", first_difference(before, after, tolerance))

    def _module_values(self) -> tuple[Mapping[str, Mapping[str, Any]], bool]:
        if not isinstance(self.source, ScriptSource):
            return super()._module_values()
        values = {
            path: holder.constants | {name: slot.value for name, slot in holder.slots.items()}
            for path, holder in self.source.root.modules()
        }
        return values, not self.source.is_traced


class ExtractFunctions(OnnxJob):
    source: flat.OnnxSource
    first_step = "extracting functions"

    def __init__(self, source: flat.OnnxSource, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.source = source
        if not recipe.functions:
            raise UsageError(f"{source.path} is ONNX already", "Add --functions to say which modules to extract.")
        self._selection = Selection(recipe.functions, source.module_classes(), source.path)

    @property
    def dtype(self) -> None:
        return None

    def source_files(self) -> Sequence[Path]:
        return self.source.files

    def draft(self, inputs: Inputs | None, report: Report) -> None:
        if ignored := {"dtype", "opset", "passes", "preserve", "preserve_parameters"} & self.recipe.model_fields_set:
            report.warn(f"{', '.join(sorted(ignored))}: not applied, since an ONNX source only has functions extracted")

    def write(self, path: Path, report: Report) -> Summary:
        model = self.source.load()
        flat.prepare(model)
        return self._finish(model, self.source.state, path, report)

    def blame_writing(self, path: Path, reference: Reference, tolerance: Tolerance) -> Blame:
        return Blame(self.first_step)


def _for_lifted(source: ScriptSource, recipe: Recipe, report: Report) -> Recipe:
    """One recipe may serve `freeze` too, and so preserve methods and plain values, which ONNX cannot hold."""
    slots = [slot for _, holder in source.root.modules() for slot in holder.slots.values()]
    interface = next((slot for slot in slots if slot.type.kind() == "InterfaceType"), None)
    if interface and not recipe.freeze_interfaces:
        hint = "Leave out --no-freeze-interfaces to inline the module that it holds."
        raise UnsupportedError(f"'{interface.path}' is a module interface", hint)
    select(source, recipe)  # a name that the model does not have is still a mistake
    names = [*source.module_classes(), *(slot.path for slot in slots if isinstance(slot.value, torch.Tensor))]
    if lost := [pattern for pattern in recipe.preserve if not matching(pattern, names)]:
        report.warn(f"not preserved, since ONNX keeps only tensors: {listing(lost)}")
    return recipe.model_copy(update={"preserve": [pattern for pattern in recipe.preserve if pattern not in lost]})
