"""Run a model, record what its parts are given, and make a pipeline of them."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import nn

from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.names import did_you_mean, is_within, listing
from freezecli.core.model import Hints, Runner, Sample
from freezecli.core.pipeline import Pipeline
from freezecli.core.results import fresh_copy, named_leaves
from freezecli.formats.python.eager import EagerRunner, in_plain_containers
from freezecli.formats.python.parts.axes import RunShapes, free_axes_of
from freezecli.formats.python.parts.forms import CallForm, FlatCall, Outline
from freezecli.formats.python.parts.intercepting import Arguments, Function, Part, intercept, rebuilt
from freezecli.verify.calling import repeatable
from freezecli.verify.inputs.samples import at_sizes, symbol_sizes
from freezecli.verify.rejection import Rejection, as_rejection

CPU = torch.device("cpu")
# Of each run, a part is verified on so many of its first calls, and on its last.
FIRST_CALLS = 2

# Other examples, for each axis of the whole that they change.
Variants = Mapping[sympy.Symbol, Sequence[Sample]]


@dataclass(frozen=True)
class Whole:
    """A model that parts are cut from."""

    name: Path
    load: Callable[[], nn.Module]
    hints: Hints
    action: str = "a call of the whole model"


@dataclass(frozen=True)
class Cut:
    """A part, ready to be captured."""

    name: str
    hints: Hints
    # Takes the part out of a new load of the whole.
    take: Callable[[nn.Module], nn.Module]
    # Whether that is the module as its author wrote it, with its own `forward`.
    is_plain: bool
    warnings: list[str]


def named_parts(name: Path, model: nn.Module, paths: Sequence[str]) -> list[Part]:
    """The submodules that --part names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    known = [path for path in modules if path]
    paths = list(dict.fromkeys(paths))
    for position, path in enumerate(paths):
        if path not in known:
            children = [path for path in known if "." not in path]
            hint = f"{did_you_mean(path, known)}Its outermost modules: {listing(children, 12) or 'none'}."
            raise UsageError(f"--part: {name} has no module '{path}'", hint)
        for other in paths[:position]:
            if is_within(path, other) or is_within(other, path) or modules[path] is modules[other]:
                raise UsageError(f"--part: '{path}' and '{other}' overlap", "Name only one of them.")
    return [Part(path, path) for path in paths]


def at_other_sizes(hints: Hints) -> Variants:
    """One more finds what is tied by chance. Twice and half find what only changes in strides."""
    free_axes = hints.free_axes or {}
    sizes = symbol_sizes(hints.sample, free_axes)
    variants = {}
    for symbol, size in sizes.items():
        others = dict.fromkeys([size + 1, 2 * size, max(size // 2, 1)])
        variants[symbol] = [at_sizes(hints.sample, free_axes, sizes | {symbol: n}) for n in others if n != size]
    return variants


@dataclass
class _Run:
    """What one part was given in one run of the whole."""

    varied: sympy.Symbol | None
    outlines: list[FlatCall] = field(default_factory=list)
    kept: list[FlatCall] = field(default_factory=list)

    def add(self, call: FlatCall) -> None:
        self.outlines.append(call.outlined())
        if self.varied is None:
            del self.kept[FIRST_CALLS:]
            self.kept.append(FlatCall(fresh_copy(call.leaves, CPU), call.structure))

    def shapes(self) -> RunShapes:
        calls = []
        for call in self.outlines:
            calls.append({name: leaf.shape for name, leaf in call.leaves.items() if isinstance(leaf, Outline)})
        return RunShapes(calls, self.varied)


class Cutting:
    """Runs the whole on its examples at once. `vary` adds runs at other sizes."""

    def __init__(self, whole: Whole, parts: Sequence[Part]) -> None:
        self._whole = whole
        self._parts = list(parts)
        self._runs: list[dict[str, _Run]] = []
        self._resized: list[Sample] = []
        # A result of each part, whose containers the files' results are put in.
        self._templates: dict[str, Any] = {}
        self._signatures: dict[str, inspect.Signature] = {}
        model = whole.load()
        for part in parts:
            module = model.get_submodule(part.path)
            self._signatures[part.name] = inspect.signature(getattr(module, part.method))
            intercept(module, part.method, functools.partial(self._record, part, module))
        self._runner = self._runner_of(model)
        try:
            results = [self._run(sample, None) for sample in [whole.hints.sample, *whole.hints.further]]
        except Rejection as rejection:
            message = f"{whole.name} fails on its example: {cause_of(rejection)}"
            raise UsageError(message, "Check that it runs as it is.") from rejection
        self.first_results = results[0]

    def _runner_of(self, model: nn.Module) -> Runner:
        numbers = [name for name, value in self._whole.hints.sample.items() if isinstance(value, int | float)]
        return EagerRunner(model, CPU, numbers)

    def _record(self, part: Part, module: nn.Module, function: Function, given: Arguments) -> Any:
        arguments = part.arguments_for_file(given)
        self._runs[-1][part.name].add(FlatCall.of(arguments))
        computed = part.compute(module, function, arguments)
        if part.name not in self._templates:
            # The caller may take its containers apart.
            leaves = named_leaves(in_plain_containers(computed, keeps_fields=False))
            self._templates[part.name] = rebuilt(computed, (value for _, value in leaves if value is not None))
        return part.for_caller(module, computed, given)

    def _run(self, sample: Sample, varied: sympy.Symbol | None) -> dict[str, Any]:
        self._runs.append({part.name: _Run(varied) for part in self._parts})
        try:
            with repeatable(0), as_rejection():
                return self._runner.call("forward", sample).values
        except Rejection as rejection:
            del self._runs[-1]
            if is_out_of_memory(rejection):
                raise rejection.error from None
            raise

    def vary(self, variants: Variants, *, tries_all: bool = True) -> None:
        """Without `tries_all`, each axis gets only the first of its variants that the model takes."""
        for symbol, samples in variants.items():
            accepted = self._accepted(symbol, samples)
            if (first := next(accepted, None)) is not None:
                self._resized.append(first)
            if tries_all:
                list(accepted)

    def _accepted(self, symbol: sympy.Symbol, samples: Sequence[Sample]) -> Iterator[Sample]:
        for sample in samples:
            with contextlib.suppress(Rejection):
                self._run(sample, symbol)
                yield sample

    def uncalled(self) -> list[str]:
        given = [run for run in self._runs if run[self._parts[0].name].varied is None]
        return [part.name for part in self._parts if not any(run[part.name].outlines for run in given)]

    def finish(self) -> tuple[list[Cut], Pipeline]:
        """For the parts that were called."""
        parts = [part for part in self._parts if part.name not in self.uncalled()]
        forms = {}
        cuts = []
        for part in parts:
            calls = [call for run in self._runs for call in run[part.name].outlines]
            keeps_numbers = not self._whole.hints.is_stock
            forms[part.name] = CallForm.of(part.name, calls, self._signatures[part.name], keeps_numbers=keeps_numbers)
            cuts.append(self._cut(part, forms[part.name]))
        del self._runner
        whole = self._whole

        def chained(runners: Mapping[str, Runner]) -> Runner:
            model = whole.load()
            for part in parts:
                module = model.get_submodule(part.path)
                answer = functools.partial(self._answer, part, module, forms[part.name], runners[part.name])
                intercept(module, part.method, answer)
            return self._runner_of(model)

        def reference() -> Runner:
            return self._runner_of(whole.load())

        return cuts, Pipeline(whole.action, whole.hints, reference, chained, resized=self._resized)

    def _answer(
        self, part: Part, module: nn.Module, form: CallForm, runner: Runner, _: Function, given: Arguments
    ) -> Any:
        results = runner.call("forward", form.sample_of(FlatCall.of(part.arguments_for_file(given))))
        return part.for_caller(module, rebuilt(self._templates[part.name], iter(results.values.values())), given)

    def _cut(self, part: Part, form: CallForm) -> Cut:
        runs = [run[part.name] for run in self._runs]
        first, *further = [form.sample_of(call) for run in runs for call in run.kept]
        is_stock = self._whole.hints.is_stock
        hints = dataclasses.replace(
            Hints(first, free_axes_of([run.shapes() for run in runs]), further=further),
            origin=f"recorded in {self._whole.action}",
            is_stock=is_stock,
        )
        is_plain = form.is_plain and type(part) is Part and not is_stock
        warnings = []
        if form.constants and not is_stock:
            fixed = [f"{name}={value!r}" for name, value in form.constants.items()]
            warnings.append(f"'{part.name}' is written for {listing(fixed)}, as the model calls it")

        def take(model: nn.Module) -> nn.Module:
            module = model.get_submodule(part.path)
            if not is_plain:
                _take_inputs_by_name(module, part, form)
            return module

        return Cut(part.name, hints, take, is_plain, warnings)


def _take_inputs_by_name(module: nn.Module, part: Part, form: CallForm) -> None:
    function = getattr(module, part.method)

    def forward(**inputs: Any) -> Any:
        return in_plain_containers(part.compute(module, function, form.arguments_of(inputs)), keeps_fields=True)

    names = dict.fromkeys(name.partition(".")[0] for name in form.inputs)
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.forward = forward


def cut_named(whole: Whole, paths: Sequence[str]) -> tuple[list[Cut], Pipeline]:
    """For --part."""
    cutting = Cutting(whole, named_parts(whole.name, whole.load(), paths))
    if uncalled := cutting.uncalled():
        hint = "Name a module that the model calls as a whole, or give an input that reaches it."
        raise UsageError(f"--part: {whole.name} never calls {listing(uncalled)}", hint)
    cutting.vary(at_other_sizes(whole.hints))
    return cutting.finish()
