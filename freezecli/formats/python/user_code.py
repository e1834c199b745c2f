"""`net.py:Net`, `pkg.mod:factory` or a pickled module as a blueprint: the model, its inputs and its state."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.export import ExportedProgram

from freezecli.base._torch import pytree
from freezecli.base.errors import UsageError
from freezecli.base.origins import CodeName
from freezecli.base.reads import noting_reads
from freezecli.base.user_modules import importable, with_earlier_reads
from freezecli.core.model import Argument, Hints, Source
from freezecli.formats.python.building import Built, blaming, build_model, unpickle_model
from freezecli.formats.python.capture import Blueprint, export_module
from freezecli.formats.python.carrying import carry_as_buffers
from freezecli.formats.python.eager import EagerRunner, copy_of, in_plain_containers
from freezecli.formats.python.parts.cutting import Whole, cut_named
from freezecli.formats.python.scripting.lifting import Scripting
from freezecli.formats.python.state import StateFinder, UncarriedState
from freezecli.formats.python.untrained import refuse_random_weights
from freezecli.formats.python.variables import Variables
from freezecli.recipe.schema import Recipe
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs
from freezecli.verify.inputs.samples import Trial, missing_arguments

SCALAR_KINDS = ("int", "float", "bool", "str")
HALF_DTYPES = (torch.float16, torch.bfloat16)


def code_blueprints(name: Path, code: CodeName | None, recipe: Recipe, *, for_onnx: bool) -> list[Blueprint]:
    """One, or one for each --part. Without `code`, `name` is a file that holds a pickled module."""
    file = code.file if code else None
    folder = file.parent if file else recipe.folder
    with importable(folder), noting_reads() as reads:
        built = build_model(name, code, recipe) if code else unpickle_model(name, recipe)
        blueprints = _Code(name, built, recipe, for_onnx).blueprints()
    # The recipe's own files are known, and are this job's alone.
    for path in filter(None, [name, recipe.weights_file, *recipe.input_files]):
        reads.files.pop(path.absolute(), None)
    reads = with_earlier_reads(reads, but=file.resolve() if file else None)
    # Native code may open these unheard.
    for value in pytree.tree_leaves(recipe.args):
        if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113 (Path's raises on a long text)
            reads.note(Path(value))
    return [dataclasses.replace(blueprint, reads=reads) for blueprint in blueprints]


class _Code:
    def __init__(self, name: Path, built: Built, recipe: Recipe, for_onnx: bool) -> None:
        self._name = name
        self._built = built
        self._recipe = recipe
        self._for_onnx = for_onnx
        built.model.eval()
        self._at_start = Variables(built.model, built.package)

    def blueprints(self) -> list[Blueprint]:
        hints = self._find_inputs()
        if not self._recipe.parts:
            return [self._blueprint(self._load_as_built, Hints(hints.sample, hints.free_axes))]
        whole = Whole(self._name, lambda: self._with_plain_results(self._load_as_built()), hints)
        cuts, pipeline = cut_named(whole, self._recipe.parts)
        blueprints = []
        for cut in cuts:
            blueprint = self._blueprint(functools.partial(self._load_part, cut.take), cut.hints)
            blueprints.append(
                dataclasses.replace(
                    blueprint,
                    part=cut.name,
                    pipeline=pipeline,
                    # TorchScript reads a class's own `forward`.
                    scripting=blueprint.scripting if cut.is_plain else None,
                    warnings=[*blueprint.warnings, *cut.warnings],
                )
            )
        return blueprints

    def _load_as_built(self) -> nn.Module:
        # Copies share their classes and globals.
        self._at_start.restore()
        with blaming(f"cannot copy {self._name}"):
            return copy_of(self._built.model)

    def _load_part(self, take: Callable[[nn.Module], nn.Module]) -> nn.Module:
        return take(self._load_as_built())

    def _with_plain_results(self, model: nn.Module) -> nn.Module:
        forward = model.forward
        model.forward = functools.wraps(forward)(
            lambda *args, **kwargs: in_plain_containers(forward(*args, **kwargs), keeps_fields=self._for_onnx)
        )
        return model

    def _find_inputs(self) -> Hints:
        built = self._built
        try:
            return find_inputs(self._name, self._with_plain_results(self._load_as_built()), self._recipe)
        except UsageError:
            if not _is_pickled_in_half_precision(built):
                raise
        built.model.float()
        self._at_start = Variables(built.model, built.package)
        built.warnings.append(f"the module in {built.files[-1]} was cast to float32, as its inputs need")
        return find_inputs(self._name, self._with_plain_results(self._load_as_built()), self._recipe)

    def _blueprint(self, load_as_built: Callable[[], nn.Module], hints: Hints) -> Blueprint:
        built = self._built

        def load() -> nn.Module:
            return self._with_plain_results(load_as_built())

        check = functools.partial(
            refuse_random_weights, weights=built.random_weights, has_checkpoint=bool(self._recipe.weights_file)
        )
        uncarried = None
        try:
            state = StateFinder(self._name, load, built.package, hints).state_to_carry()
        except UncarriedState as error:
            # TorchScript may yet carry it, as it does a counter.
            uncarried = error
            state = error.labels

        def export(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> ExportedProgram:
            if uncarried:
                raise uncarried
            try:
                if state:
                    carry_as_buffers(module, built.package, state)
                return export_module(module, args, kwargs, shapes)
            finally:
                # A cache that copies share would keep tensors without values.
                self._at_start.restore()

        return Blueprint(
            self._name,
            built.files,
            load,
            hints,
            export,
            Scripting(load_as_built, load, hints, state),
            warnings=built.warnings,
            weights=built.origin,
            check_weights=check,
        )


def _is_pickled_in_half_precision(built: Built) -> bool:
    """Training scripts halve a module to keep its file small."""
    is_pickled = built.origin is not None and built.origin.kind == "module"
    return is_pickled and any(parameter.dtype in HALF_DTYPES for parameter in built.model.parameters())


@dataclass
class _Uncaptured:
    """As much of a source as finding inputs needs."""

    arguments: list[Argument]

    def signature(self, method: str) -> list[Argument]:
        return self.arguments

    def hints(self, method: str) -> Hints:
        return Hints()


def find_inputs(name: Path, model: nn.Module, recipe: Recipe) -> Hints:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    arguments = list(map(_argument, named))
    if not (recipe.inputs or recipe.input_files) and missing_arguments(arguments, {}):
        raise UsageError(f"cannot capture {name} without inputs", flags_to_add(arguments))
    for position, parameter in enumerate(named):
        # What is not annotated may be given as a tensor, as a number, or in parts.
        if parameter.annotation is parameter.empty and arguments[position].kind == "tensor":
            arguments[position] = dataclasses.replace(arguments[position], kind="nested")
    trial = Trial(EagerRunner(model, torch.device("cpu")), {"forward": arguments})
    inputs = resolve_inputs(cast(Source, _Uncaptured(arguments)), recipe, trial)
    if inputs is None:
        return Hints(free_axes={})
    return Hints(inputs.samples[0], inputs.free_axes, further=inputs.samples[1:], origin=inputs.origin)


def _argument(parameter: inspect.Parameter) -> Argument:
    stated = parameter.annotation
    if stated is parameter.empty:
        stated = type(parameter.default)
    text = getattr(stated, "__name__", str(stated))
    is_starred = parameter.kind is parameter.VAR_POSITIONAL
    kind: Any = "tensor"
    if is_starred or text.lower().startswith(("list", "tuple", "dict")):
        kind = "nested"
    elif text in SCALAR_KINDS:
        kind = text
    return Argument(parameter.name, kind, required=parameter.default is parameter.empty and not is_starred)
