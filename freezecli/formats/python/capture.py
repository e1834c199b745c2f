"""Record a module with torch.export, past its traps: axes that a size of 1 fixes, and axes that must agree.

Where that fails, or gives a program that takes fewer inputs than the model, the model is scripted and lifted.
"""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram

from freezecli.base._torch import pytree
from freezecli.base.errors import FreezeError, UnsupportedError, is_out_of_memory
from freezecli.base.reads import Reads
from freezecli.core.model import Decoder, FreeAxes, Hints, Sample
from freezecli.core.pipeline import Pipeline
from freezecli.formats.exported._torch import expression_of
from freezecli.formats.exported.conditions.formulas import is_long
from freezecli.formats.python._torch import dispatch_kept
from freezecli.formats.python.asked_types import Deciders, watch_for_questions
from freezecli.formats.python.eager import call_arguments
from freezecli.formats.python.eager_path import EagerPath
from freezecli.formats.python.failures import capture_error
from freezecli.formats.python.grad_mode import noting_grad_mode
from freezecli.formats.python.recording.conditions import branches_on_sizes
from freezecli.formats.python.recording.recorder import Recorder
from freezecli.formats.python.repeats._torch import shapes_remembered
from freezecli.formats.python.scripting.compiling import CannotScript
from freezecli.formats.python.scripting.lifting import Scripting
from freezecli.formats.python.weight_file import WeightFile
from freezecli.report.data import WeightsRecord
from freezecli.verify.inputs.samples import at_sizes, symbol_sizes

Export = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], ExportedProgram]


def export_module(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> ExportedProgram:
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)


@dataclass(frozen=True)
class Blueprint:
    """All that is known of a model before it is captured."""

    name: Path  # as the user gave it
    files: list[Path]
    # A new copy in eval mode, whose results are in plain containers.
    load: Callable[[], nn.Module]
    hints: Hints
    export: Export = export_module
    # The way to a program where torch.export falls short.
    scripting: Scripting | None = None
    # Which of a model's several files this is, as in model.encoder.onnx.
    part: str = ""
    # How it works together with the others.
    pipeline: Pipeline | None = None
    decoder: Decoder | None = None
    # Writes the files that go beside an output into a folder. It is given the output's name and its renamings.
    write_sidecars: Callable[[Path, str, Mapping[str, str]], None] | None = None
    warnings: list[str] = field(default_factory=list)
    # Free axes that nobody asked for. They are fixed if the model cannot be captured with them in good time.
    spare_axes: Collection[sympy.Symbol] = ()
    # What its code opened, beside `files`.
    reads: Reads = field(default_factory=Reads)
    # Where --weights led.
    weights: WeightsRecord | None = None
    # Refuses a program whose weights are not fit to be written.
    check_weights: Callable[[ExportedProgram], None] = lambda _: None
    # The values of inputs that the caller of an ONNX file may leave out.
    defaults: Sample = field(default_factory=dict)
    # Where its loads map their parameters from, if they do.
    weight_file: WeightFile | None = None


@dataclass(frozen=True)
class Capture:
    program: ExportedProgram
    input_names: list[str]
    # The inputs whose dtype or rank the code asked for.
    asked: Deciders
    warnings: list[str] = field(default_factory=list)
    # Whether the model takes sizes that the program does not, since it branches on them or has fixed a free axis.
    lacks_sizes: bool = False


def capture(blueprint: Blueprint, *, for_onnx: bool) -> Capture:
    """An axis that the model fixes comes out fixed."""
    if blueprint.scripting is None:
        return _exported(blueprint, for_onnx)
    try:
        exported = _exported(blueprint, for_onnx)
    except UnsupportedError as error:
        try:
            return _lifted(blueprint.scripting, for_onnx, may_trace=True)
        except CannotScript as objection:
            hint = f"{error.hint}\nTorchScript cannot take it either: {objection}"
            raise UnsupportedError(error.message, hint) from error
    if exported.lacks_sizes or _fixes_numbers(blueprint.hints.sample, for_onnx):
        with contextlib.suppress(CannotScript):
            return _lifted(blueprint.scripting, for_onnx, may_trace=exported.lacks_sizes)
    return exported


def _fixes_numbers(sample: Sample, for_onnx: bool) -> bool:
    """torch.export keeps the example's value of each number among the inputs. Of those, a .pt2 can vary integers."""
    kinds = (int, float, bool) if for_onnx else (int,)
    return any(type(value) in kinds for value in sample.values())


def _lifted(scripting: Scripting, for_onnx: bool, *, may_trace: bool) -> Capture:
    lifted = scripting.lifted(for_onnx=for_onnx, may_trace=may_trace)
    asked = Deciders()
    if lifted.is_traced:
        positions = range(len(lifted.input_names))
        asked = Deciders(set(positions), set(positions))
    return Capture(lifted.program, lifted.input_names, asked, lifted.warnings)


def _exported(blueprint: Blueprint, for_onnx: bool) -> Capture:
    eager_path = EagerPath()
    while True:
        try:
            with eager_path.kept():
                captured = _capture_with_most_axes(blueprint, for_onnx)
        except UnsupportedError:
            if not eager_path.concede():
                raise
        else:
            return dataclasses.replace(captured, warnings=eager_path.warnings())


def _capture_with_most_axes(blueprint: Blueprint, for_onnx: bool) -> Capture:
    free_axes = blueprint.hints.free_axes or {}
    needed: FreeAxes = {}
    for name, axes in free_axes.items():
        needed[name] = {axis: label for axis, label in axes.items() if label not in blueprint.spare_axes}
    if needed != free_axes:
        with contextlib.suppress(UnsupportedError):
            return _capture(blueprint, lambda: _stopping_at_long_sizes(blueprint.load()), free_axes, for_onnx)
    return _capture(blueprint, blueprint.load, needed, for_onnx)


def _stopping_at_long_sizes(module: nn.Module) -> nn.Module:
    """Each layer that pads to a multiple of its window nests the remainders of the one before."""

    def check(_: nn.Module, inputs: Any) -> None:
        for value in pytree.tree_leaves(inputs):
            sizes = map(expression_of, getattr(value, "shape", ()))
            if any(not isinstance(size, int) and is_long(size) for size in sizes):
                raise UnsupportedError("a free size has grown too intricate", "Give that axis a fixed size.")

    for submodule in module.modules():
        submodule.register_forward_pre_hook(check)
    return module


def _capture(blueprint: Blueprint, load: Callable[[], nn.Module], free_axes: FreeAxes, for_onnx: bool) -> Capture:
    """`len`, `int` and `float` fix a free size. Code that is seen to use them is given others, and recorded again."""
    scopes: dict[int, dict[str, Any]] = {}
    captured = None
    while True:
        # transformers slices only what it has made long enough, and its sizes are best kept plain.
        recorder = Recorder(scopes, frees_truncations=not blueprint.hints.is_stock)
        try:
            captured = _record(blueprint, load(), free_axes, recorder, for_onnx)
        except UnsupportedError:
            if captured is not None:
                return captured
            if recorder.decisions.wanting_numbers.keys() <= scopes.keys():
                raise
        wanting = recorder.decisions.wanting_numbers
        if captured is not None and (wanting.keys() <= scopes.keys() or blueprint.scripting is None):
            return captured
        scopes = scopes | wanting


def _record(
    blueprint: Blueprint, module: nn.Module, free_axes: FreeAxes, recorder: Recorder, for_onnx: bool
) -> Capture:
    example = _general_example(blueprint.hints.sample, free_axes)
    names = pytree.tree_leaves(call_arguments(module, {name: name for name in example}))
    args, kwargs = call_arguments(module, example)
    shapes = torch.export.ShapesCollection()
    for name, axes in free_axes.items():
        shapes[example[name]] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    asked = Deciders()
    if not for_onnx:  # whose signature fixes dtypes and ranks
        asked = watch_for_questions(module)
    _tie_axes(module, names, free_axes)
    try:
        # torch prints the graph so far when it fails.
        with (
            dispatch_kept(),
            noting_grad_mode(module),
            shapes_remembered(),
            recorder.around(module),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            program = blueprint.export(module, args, kwargs, shapes)
    except Exception as error:  # torch.export has no class of its own for what it cannot record
        if isinstance(error, FreezeError) or is_out_of_memory(error):
            raise
        raise capture_error(blueprint.name, error, has_free_axes=any(free_axes.values())) from error
    lacks_sizes = _has_fixed_an_axis(program, names, free_axes) or branches_on_sizes(program, recorder.decisions.made)
    recorder.finish(program, for_onnx=for_onnx)
    return Capture(program, names, asked, lacks_sizes=lacks_sizes)


def _has_fixed_an_axis(program: ExportedProgram, names: list[str], free_axes: FreeAxes) -> bool:
    # The weights come first.
    placeholders = program.graph.find_nodes(op="placeholder")
    inputs = dict(zip(reversed(names), reversed(placeholders), strict=False))
    for name, axes in free_axes.items():
        if any(isinstance(expression_of(inputs[name].meta["val"].shape[axis]), int) for axis in axes):
            return True
    return False


def _general_example(sample: Sample, free_axes: FreeAxes) -> Sample:
    """torch takes a size of 0 or 1 to be fixed. It would also take one tensor that is given twice for one input."""
    sizes = {symbol: max(size, 2) for symbol, size in symbol_sizes(sample, free_axes).items()}
    return pytree.tree_map_only(torch.Tensor, torch.clone, at_sizes(sample, free_axes, sizes))  # type: ignore[no-any-return]


def _tie_axes(module: nn.Module, names: list[str], free_axes: FreeAxes) -> None:
    """Have `forward` compare the axes that share a name, from which torch learns that they are one."""
    forward = module.forward

    @functools.wraps(forward)
    def tied(*args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(names, pytree.tree_leaves((args, kwargs)), strict=True))
        places = []
        for name, axes in free_axes.items():
            places += [(label, inputs[name].shape[axis]) for axis, label in axes.items()]
        sizes = dict(reversed(places))
        for label, size in places:
            if size != sum(sizes[term] for term in sympy.Add.make_args(label)):
                raise ValueError(f"the sizes of the axis '{label}' differ")
        return forward(*args, **kwargs)

    module.forward = tied
