"""Settle a job's inputs: the user's first, then the file's own, then a guess."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import sympy
import torch

from freezecli.base.errors import UsageError
from freezecli.core.model import Argument, FreeAxes, Hints, Inputs, Sample, Source
from freezecli.recipe.input_spec import ScalarSpec, TensorSpec, parse_input_spec
from freezecli.recipe.schema import Recipe
from freezecli.verify.inputs import given, guess, stacks
from freezecli.verify.inputs.samples import (
    Trial,
    at_sizes,
    axis_symbol,
    describe,
    dtype_name,
    fits,
    missing_arguments,
    solved,
)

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
    if hints.guessed:
        origin = "guessed"
    elif hints.candidates:
        origin = "generated from the file's shapes"
    else:
        origin = "from the file"
    if hints.free_axes is not None:
        return Inputs([sample, *hints.further], hints.free_axes, hints.origin or origin)
    return Inputs([sample], guess.probe_free_axes(sample, trial), origin, axes_are_guessed=True)


def why_no_inputs(source: Source, trial: Trial) -> str:
    """Why `resolve_inputs` found none, with the source's own error if it has one."""
    entry = _entry(trial)
    hints = source.hints(entry)
    sample = guess.likeliest(hints)
    objection = None
    if not missing_arguments(trial.signatures[entry], sample):
        objection = trial.objection(sample)
    if objection is None:
        return "there are no inputs"
    inputs = " ".join(describe(sample, {}))
    if hints.guessed:
        return f"there are no inputs: the source fails on every guess, and on {inputs or 'none'} with: {objection}"
    if hints.candidates:
        return f"the source fails on inputs of the shapes that it records ({inputs}): {objection}"
    return f"the source fails on the inputs that it records ({inputs}): {objection}"


def _entry(trial: Trial) -> str:
    """The method that the inputs are for: `forward`, or else the one with most arguments."""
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
    """A hint with the --input options that would give these arguments."""
    flags = [_flag_for(argument) for argument in arguments if argument.required]
    return f"Add {' '.join(flags)} (SIZES as in batch=2,3,224,224), or --input-file with real inputs."


def _flag_for(argument: Argument) -> str:
    if argument.kind == "tensor":
        return f"--input {argument.name}:SIZES"
    if argument.kind == "nested":
        return f"--input {argument.name}.0:SIZES"
    return f"--input {argument.name}=VALUE"


def _from_user(recipe: Recipe, hints: Hints, trial: Trial, entry: str) -> Inputs:
    """One sample for each input file, or a single one from --input alone."""
    arguments: list[Argument] = []
    for signature in trial.signatures.values():
        arguments += signature
    specs = _specs(recipe.inputs)
    from_specs: Sample = {}
    made_up = []
    for name, spec in specs.items():
        found = given.value_for(spec, given.argument_named(name, arguments, "--input"), hints)
        from_specs[name] = found.value
        if found.is_made_up:
            made_up.append(name)

    def completed(from_file: Sample) -> Sample:
        own = from_specs | from_file
        if hints.complete:
            own = hints.complete(own)
        return _at_sizes_of(own, hints) | own

    samples = []
    for from_file in _read_files(recipe, specs, arguments, lambda own: not trial.objection(completed(own))):
        sample = completed(from_file)
        given.check_against_file(sample, arguments)
        sample = _accepted(sample, hints, trial, entry)
        generated = [name for name in made_up if name not in from_file]
        samples.append(trial.with_fitting_values(sample, generated))

    free_axes = _free_axes(specs, samples, hints)
    for sample in samples:
        given.check_named_sizes(sample, free_axes)
    if recipe.input_files:
        inputs = Inputs(samples, free_axes, "from " + ", ".join(map(str, recipe.input_files)))
    else:
        inputs = Inputs(samples, free_axes, "generated from --input")
    if hints.steps_after and recipe.verify:
        # Each step holds a whole cache, so a hundred files are not all followed.
        steps = [step for step in hints.steps_after(samples[0]) if fits(step, samples[0], free_axes)]
        return dataclasses.replace(inputs, steps=steps)
    return inputs


def _at_sizes_of(own: Sample, hints: Hints) -> Sample:
    """The file's example, with the sizes that the user's inputs give to its free axes."""
    axes = []
    for name, free in (hints.free_axes or {}).items():
        shape = getattr(own.get(name), "shape", ())
        axes += [(size, shape[axis]) for axis, size in free.items() if axis < len(shape)]
    left = {name: value for name, value in hints.sample.items() if name not in own}
    return hints.sample | at_sizes(left, hints.free_axes or {}, solved(axes))


def _read_files(
    recipe: Recipe, specs: dict[str, Spec], arguments: Sequence[Argument], accepts: Callable[[Sample], bool]
) -> Iterator[Sample]:
    """What each input file holds. Without files, one empty sample."""
    if not recipe.input_files:
        yield {}
    for path in recipe.input_files:
        sample = given.read_input_file(path, arguments)
        if any(path.is_relative_to(data) for data in recipe.data):
            sample = stacks.first_examples(sample, specs, arguments, accepts)
        for name, spec in specs.items():
            if name in sample and isinstance(spec, TensorSpec):
                given.check_agrees(spec, sample[name], path)
        yield sample


def _specs(texts: Sequence[str]) -> dict[str, Spec]:
    specs: dict[str, Spec] = {}
    for text in texts:
        spec = parse_input_spec(text)
        if spec.name in specs:
            raise UsageError(f"input '{spec.name}' is given twice", "Give one --input per argument.")
        specs[spec.name] = spec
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
    for name, candidates in hints.candidates.items():
        shape, dtype = candidates[0]
        wanted.append(f"{name}:{','.join(map(str, shape))}:{dtype_name(dtype)}")
    if not wanted:
        return ""
    if hints.guessed:
        return f"Judging by its first layers, it wants inputs like {' '.join(wanted)}."
    return f"It was saved with {' '.join(wanted)}."


def _free_axes(specs: dict[str, Spec], samples: list[Sample], hints: Hints) -> FreeAxes:
    declared: FreeAxes = {}
    for name, spec in specs.items():
        if isinstance(spec, TensorSpec) and spec.free_axes:
            declared[name] = {axis: sympy.Symbol(label) for axis, label in spec.free_axes.items()}
    if hints.free_axes is not None:
        return _renamed(_without_fixed(hints.free_axes, specs), declared)
    # An axis whose size differs between input files is free too, and axes that always agree are one.
    symbols: dict[tuple[int, ...], sympy.Symbol] = {}
    for name in samples[0]:
        shapes = [sample[name].shape for sample in samples if isinstance(sample.get(name), torch.Tensor)]
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1:
                symbol = symbols.setdefault(sizes, axis_symbol(name, axis))
                declared.setdefault(name, {}).setdefault(axis, symbol)
    return declared


def _without_fixed(recorded: FreeAxes, specs: dict[str, Spec]) -> FreeAxes:
    """A plain number in --input fixes an axis, and with it those that the file ties to it."""
    plain: list[tuple[sympy.Expr, int]] = []
    named: dict[str, sympy.Expr] = {}
    for name, spec in specs.items():
        if not isinstance(spec, TensorSpec):
            continue
        for axis, expression in recorded.get(name, {}).items():
            if axis in spec.free_axes:
                named[f"axis {axis} ('{spec.free_axes[axis]}') of input '{name}'"] = expression
            else:
                plain.append((expression, spec.sizes[axis]))
    sizes = solved(plain)
    hint = "Give such axes all a name, or all a plain number."
    for axis_label, expression in named.items():
        if expression.free_symbols <= sizes.keys():
            raise UsageError(f"{axis_label} is to be free, but follows from an axis that --input fixes", hint)
    for expression, size in plain:
        if not expression.free_symbols <= sizes.keys():
            raise UsageError(f"--input fixes an axis at {size} that is {expression}, and not its parts", hint)
    still_free: FreeAxes = {}
    for name, axes in recorded.items():
        left = {axis: size.subs(sizes) for axis, size in axes.items() if not size.free_symbols <= sizes.keys()}
        if left:
            still_free[name] = left
    return still_free


def _renamed(recorded: FreeAxes, declared: FreeAxes) -> FreeAxes:
    """The file's free axes under the user's names. --input cannot free any other."""
    names = {}
    for name, axes in declared.items():
        for axis, symbol in axes.items():
            if axis not in recorded.get(name, {}):
                raise UsageError(
                    f"axis {axis} ('{symbol}') of input '{name}' is fixed in the file, and cannot be made free",
                    "Export the model again with that axis in `dynamic_shapes`, or give its size without a name.",
                )
            names[recorded[name][axis]] = symbol
    renamed: FreeAxes = {}
    for name, axes in recorded.items():
        renamed[name] = {axis: size.xreplace(names) for axis, size in axes.items()}
    return renamed
