"""`net.py:Net` and `pkg.mod:factory`: import the code, build the model, and find inputs for it."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from freezecli.base.errors import FreezeError, UsageError, cause_of, is_out_of_memory
from freezecli.base.names import did_you_mean
from freezecli.base.origins import CodeName
from freezecli.base.user_modules import importable
from freezecli.core.model import Argument, Hints, Source
from freezecli.formats.python.capture import Blueprint, place_of
from freezecli.formats.python.checkpoints import load_weights
from freezecli.formats.python.eager import EagerRunner, in_plain_containers
from freezecli.recipe.schema import Recipe
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs
from freezecli.verify.inputs.samples import Trial, missing_arguments

SCALAR_KINDS = ("int", "float", "bool", "str")


def code_blueprint(name: Path, code: CodeName, recipe: Recipe, *, for_onnx: bool) -> Blueprint:
    with importable(code.file.parent if code.file else recipe.folder):
        with _blaming(f"cannot import {code.where}"):
            module = _import_file(code.file) if code.file else importlib.import_module(code.where)
        model = _build(name, _member(module, code), recipe.args)
    if recipe.weights:
        load_weights(model, recipe.weights, trust=recipe.trust)
    model.eval()

    def load() -> nn.Module:
        with _blaming(f"cannot copy {name}"):
            own = copy.deepcopy(model)
        forward = own.forward
        own.forward = functools.wraps(forward)(
            lambda *args, **kwargs: in_plain_containers(forward(*args, **kwargs), keeps_fields=for_onnx)
        )
        return own

    files = [*([Path(module.__file__)] if module.__file__ else []), *filter(None, [recipe.weights])]
    is_untrained = (
        not recipe.weights and isinstance(_member(module, code), type) and any(map(torch.numel, model.parameters()))
    )
    warnings = [f"no --weights were given, so {code.what} has those that its code gives it"] if is_untrained else []
    return Blueprint(name, files, load, _find_inputs(name, load(), recipe), warnings=warnings)


@contextlib.contextmanager
def _blaming(problem: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, FreezeError) or is_out_of_memory(error):
            raise
        hint = "Mend that, or check --arg. Code that trains or reads the command line belongs under `__main__`."
        raise UsageError(f"{problem}: {type(error).__name__}: {cause_of(error)}{place_of(error)}", hint) from error


def _import_file(path: Path) -> types.ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}", "Name the model as path/to/net.py:Class.")
    module = types.ModuleType(path.stem)
    module.__file__ = str(path.resolve())
    # Dataclasses and pickles look the module up by its name, which must not hide an installed one for long.
    hidden, sys.modules[path.stem] = sys.modules.get(path.stem), module
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    finally:
        if hidden is not None:
            sys.modules[path.stem] = hidden
    return module


def _member(module: types.ModuleType, code: CodeName) -> Any:
    try:
        return functools.reduce(getattr, code.what.split("."), module)
    except AttributeError as error:
        known = [name for name, each in vars(module).items() if callable(each) and not name.startswith("_")]
        hint = f"{did_you_mean(code.what, known)}Name a class or a function that returns the model."
        raise UsageError(f"{code.where} has no '{code.what}'", hint) from error


def _build(name: Path, factory: Any, arguments: dict[str, Any]) -> nn.Module:
    if isinstance(factory, nn.Module) and not arguments:
        return copy.deepcopy(factory)
    with _blaming(f"cannot build {name}"), torch.random.fork_rng([]):
        _check_arguments(name, factory, arguments)
        torch.manual_seed(0)  # whatever the weights do not set is the same in each run
        model = factory(**arguments)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{name} gives a {type(model).__name__}", "It must give a torch.nn.Module.")
    return model


def _check_arguments(name: Path, factory: Callable[..., Any], arguments: dict[str, Any]) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        known = list(signature.parameters)
        nearest = "".join(did_you_mean(each, known) for each in arguments if each not in known)
        hint = f"{nearest}Give each as --arg NAME=VALUE. It takes: {', '.join(known) or 'none'}."
        raise UsageError(f"cannot build {name}: {error}", hint) from error


@dataclass
class _Uncaptured:
    """As much of a source as finding inputs needs."""

    arguments: list[Argument]

    def signature(self, method: str) -> list[Argument]:
        return self.arguments

    def hints(self, method: str) -> Hints:
        return Hints()


def _find_inputs(name: Path, model: nn.Module, recipe: Recipe) -> Hints:
    parameters = inspect.signature(model.forward).parameters.values()
    arguments = [_argument(each) for each in parameters if each.kind is not each.VAR_KEYWORD]
    if not (recipe.inputs or recipe.input_files) and missing_arguments(arguments, {}):
        raise UsageError(f"cannot capture {name} without inputs", flags_to_add(arguments))
    untyped = {each.name for each in parameters if each.annotation is each.empty}
    # What is not annotated may be given as a tensor, as a number, or in parts.
    arguments = [
        dataclasses.replace(each, kind="nested") if each.name in untyped and each.kind == "tensor" else each
        for each in arguments
    ]
    trial = Trial(EagerRunner(model, torch.device("cpu")), {"forward": arguments})
    inputs = resolve_inputs(cast(Source, _Uncaptured(arguments)), recipe, trial)
    return Hints(inputs.samples[0], inputs.free_axes) if inputs else Hints(free_axes={})


def _argument(parameter: inspect.Parameter) -> Argument:
    stated = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    text = getattr(stated, "__name__", str(stated))
    is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
    kind: Any = text if text in SCALAR_KINDS else "tensor"
    is_nested = parameter.kind is parameter.VAR_POSITIONAL or text.lower().startswith(("list", "tuple", "dict"))
    return Argument(parameter.name, "nested" if is_nested else kind, is_required)
