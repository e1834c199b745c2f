"""Settle a job's inputs: the user's first, then the file's own, then a guess."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import sympy
import torch

from freezecli.base.errors import UsageError
from freezecli.core.model import Argument, FreeAxes, Hints, Inputs, Sample, Source
from freezecli.recipe.input_spec import ScalarSpec, TensorSpec, parse_input_spec
from freezecli.recipe.schema import Recipe
from freezecli.verify.inputs import given, guess
from freezecli.verify.inputs.samples import Trial, axis_symbol, describe, dtype_name, missing_arguments

Spec = TensorSpec | ScalarSpec


def resolve_inputs(source: Source, recipe: Recipe, trial: Trial) -> Inputs | None:
    """Inputs that the source is known to accept, or None if there are none to be had."""
    entry = _entry(trial)
    hints = source.hints(entry)
    if recipe.inputs or recipe.input_files:
        return _from_user(recipe, hints, trial, entry)
    sample = guess.complete(hints.sample, hints, trial)
    if sample is None or missing_arguments(trial.signatures[entry], sample):
        return None
    origin = "generated from the file's shapes" if hints.candidates else "from the file"
    if hints.guessed:
        origin = "guessed"
    if hints.free_axes is not None:
        return Inputs([sample, *hints.further], hints.free_axes, hints.origin or origin, calibration=hints.calibration)
    return Inputs([sample], guess.probe_free_axes(sample, trial), origin, axes_are_guessed=True)


def why_no_inputs(source: Source, trial: Trial) -> str:
    """Why `resolve_inputs` found none, with the source's own error if it has one."""
    entry = _entry(trial)
    hints = source.hints(entry)
    sample = guess.likeliest(hints)
    objection = None if missing_arguments(trial.signatures[entry], sample) else trial.objection(sample)
    if objection is None:
        return "there are no inputs"
    inputs = " ".join(describe(sample, {}))
    if hints.guessed:
        return f"there are no inputs: the source fails on every guess, and on {inputs or 'none'} with: {objection}"
    origin = "inputs of the shapes that it records" if hints.candidates else "the inputs that it records"
    return f"the source fails on {origin} ({inputs}): {objection}"


def _entry(trial: Trial) -> str:
    """Without a forward, the method that needs most is the one that the inputs are for."""
    if "forward" in trial.signatures:
        return "forward"
    return max(trial.signatures, key=lambda method: len(trial.signatures[method]))


def with_fewer_free_axes(inputs: Inputs) -> Iterator[Inputs]:
    """The inputs, then fallbacks for guessed axes: only leading axes free, then none."""
    yield inputs
    if not (inputs.axes_are_guessed and inputs.free_axes):
        return
    leading = {name: {0: axes[0]} for name, axes in inputs.free_axes.items() if 0 in axes}
    if leading and leading != inputs.free_axes:
        yield dataclasses.replace(inputs, free_axes=leading)
    yield dataclasses.replace(inputs, free_axes={})


def flags_to_add(arguments: Sequence[Argument]) -> str:
    forms = {"tensor": "{}:SIZES", "nested": "{}.0:SIZES"}
    flags = [f"--input {forms.get(each.kind, '{}=VALUE').format(each.name)}" for each in arguments if each.required]
    return f"Add {' '.join(flags)} (SIZES as in batch=2,3,224,224), or --input-file with real inputs."


def _from_user(recipe: Recipe, hints: Hints, trial: Trial, entry: str) -> Inputs:
    arguments = [argument for signature in trial.signatures.values() for argument in signature]
    specs = _specs(recipe.inputs)
    from_specs = {
        name: given.value_for(spec, given.argument_named(name, arguments, "--input"), hints)
        for name, spec in specs.items()
    }
    samples = []
    paths: Sequence[Path | None] = recipe.input_files
    for path in paths or [None]:
        from_file = given.read_input_file(path, arguments) if path else {}
        for name, spec in specs.items():
            if path and name in from_file and isinstance(spec, TensorSpec):
                given.check_agrees(spec, from_file[name], path)
        own = {name: value for name, (value, _) in from_specs.items()} | from_file
        sample = hints.sample | (hints.complete(own) if hints.complete else own)
        given.check_against_file(sample, arguments)
        sample = _accepted(sample, hints, trial, entry)
        generated = [name for name, (_, is_made_up) in from_specs.items() if is_made_up and name not in from_file]
        samples.append(trial.with_fitting_values(sample, generated))
    free_axes = _free_axes(specs, samples, hints)
    for sample in samples:
        given.check_named_sizes(sample, free_axes)
    origin = "from " + ", ".join(map(str, recipe.input_files)) if recipe.input_files else "generated from --input"
    inputs = Inputs(samples, free_axes, origin, calibration=[] if recipe.input_files else hints.calibration)
    if hints.steps_after and recipe.verify:
        # Each step holds a whole cache, so a hundred files are not all followed.
        return dataclasses.replace(inputs, steps=hints.steps_after(samples[0]))
    return inputs


def _specs(texts: Sequence[str]) -> dict[str, Spec]:
    specs: dict[str, Spec] = {}
    for spec in map(parse_input_spec, texts):
        if specs.setdefault(spec.name, spec) is not spec:
            raise UsageError(f"input '{spec.name}' is given twice", "Give one --input per argument.")
    return specs


def _accepted(sample: Sample, hints: Hints, trial: Trial, entry: str) -> Sample:
    if missing_arguments(trial.signatures[entry], sample) and not hints.guessed:
        sample = guess.complete(sample, hints, trial) or sample
    missing = missing_arguments(trial.signatures[entry], sample)
    feeds_another = entry != "forward" and any(
        signature and not missing_arguments(signature, sample) for signature in trial.signatures.values()
    )
    if missing and not feeds_another:
        raise UsageError(f"no value was given for input '{missing[0].name}'", flags_to_add(missing))
    if objection := trial.objection(sample):
        raise UsageError(
            f"the model rejects the inputs {' '.join(describe(sample, {}))}: {objection}",
            _what_the_model_wants(hints) or "Check each input's shape and dtype.",
        )
    return sample


def _what_the_model_wants(hints: Hints) -> str:
    wanted = describe(hints.sample, hints.free_axes or {})
    for name, [(shape, dtype), *_] in hints.candidates.items():
        wanted.append(f"{name}:{','.join(map(str, shape))}:{dtype_name(dtype)}")
    lead = "Judging by its first layers, it wants inputs like" if hints.guessed else "It was saved with"
    return f"{lead} {' '.join(wanted)}." if wanted else ""


def _free_axes(specs: dict[str, Spec], samples: list[Sample], hints: Hints) -> FreeAxes:
    declared: FreeAxes = {
        name: {axis: sympy.Symbol(label) for axis, label in spec.free_axes.items()}
        for name, spec in specs.items()
        if isinstance(spec, TensorSpec) and spec.free_axes
    }
    if hints.free_axes is not None:
        return _renamed(hints.free_axes, declared)
    # An axis whose size differs between input files is free too, and axes that always agree are one.
    symbols: dict[tuple[int, ...], sympy.Symbol] = {}
    for name in samples[0]:
        shapes = [sample[name].shape for sample in samples if isinstance(sample.get(name), torch.Tensor)]
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1:
                declared.setdefault(name, {}).setdefault(axis, symbols.setdefault(sizes, axis_symbol(name, axis)))
    return declared


def _renamed(recorded: FreeAxes, declared: FreeAxes) -> FreeAxes:
    """The file decides which axes are free; --input can only name them."""
    names = {}
    for name, axes in declared.items():
        for axis, symbol in axes.items():
            if axis not in recorded.get(name, {}):
                raise UsageError(
                    f"axis {axis} ('{symbol}') of input '{name}' is fixed in the file, and cannot be made free",
                    "Export the model again with that axis in `dynamic_shapes`, or give its size without a name.",
                )
            names[recorded[name][axis]] = symbol
    return {name: {axis: size.xreplace(names) for axis, size in axes.items()} for name, axes in recorded.items()}
