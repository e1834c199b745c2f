"""Import the code that the user named, build the model, and give it its weights."""

import contextlib
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from freezecli.base.errors import FreezeError, UsageError, cause_of, is_out_of_memory
from freezecli.base.names import did_you_mean
from freezecli.base.origins import CodeName
from freezecli.formats.python.checkpoints import read_checkpoint
from freezecli.formats.python.eager import copy_of
from freezecli.formats.python.failures import place_of
from freezecli.formats.python.untrained import Draws, random_weights, seeded
from freezecli.formats.python.variables import Variables
from freezecli.formats.python.weight_choice import TOP, choose_weights
from freezecli.formats.python.weight_sets import Contents, WeightSet
from freezecli.recipe.schema import Recipe
from freezecli.recipe.values import RANDOM_WEIGHTS
from freezecli.report.data import WeightsRecord


@dataclass
class Built:
    model: nn.Module
    code: types.ModuleType
    # Those that the user named.
    files: list[Path]
    origin: WeightsRecord | None = None
    random_weights: dict[str, Tensor] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def package(self) -> str:
        return self.code.__name__.partition(".")[0]


def build_model(name: Path, code: CodeName, recipe: Recipe) -> Built:
    draws = Draws()
    # Whatever the weights do not set is the same in each run.
    with seeded(0), draws.followed(), blaming(f"cannot import {code.where}"):
        module = _import_file(code.file) if code.file else importlib.import_module(code.where)
    factory = _member(module, code)
    weights = None
    if recipe.weights_file:
        model, weights = _from_checkpoint(name, module, factory, recipe, draws)
    else:
        with seeded(0), draws.followed():
            model = _construct(name, factory, recipe.args)
    built = Built(model, module, [Path(file) for file in (module.__file__, recipe.weights_file) if file])
    if recipe.weights == RANDOM_WEIGHTS:
        built.origin = WeightsRecord("random")
        return built
    if weights:
        kind: Any = "state_dict" if weights.module is None else "module"
        built.origin = WeightsRecord(kind, str(recipe.weights_file), weights.key or TOP)
    if weights and weights.module is not None:
        if recipe.args:
            built.warnings.append(f"--arg: not applied, since the module in {recipe.weights} is itself the model")
        return built
    tensors = Variables(model, built.package).tensors()
    loaded: set[int] = set()
    if weights:
        loaded = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    twins = None
    if draws.has_trained:
        tensors = dict(model.named_parameters())
    elif any(id(tensor) not in loaded for tensor in tensors.values()):
        twins = _second_build(name, code, built, recipe, weights)
    built.random_weights = random_weights(tensors, twins)
    return built


def unpickle_model(path: Path, recipe: Recipe) -> Built:
    """The module that a checkpoint holds whole."""
    with seeded(0):
        contents = Contents(read_checkpoint(path, None, trust=recipe.trust))
    if not contents.modules:
        hint = f"Name the model's class, as in: freezecli export-onnx net.py:Net --weights {path} --input x:batch=2,8"
        raise UsageError(f"{path} is a state_dict or checkpoint from torch.save, with no module in it", hint)
    weights = choose_weights(contents, None, nn.Module, path, recipe.weights_key)
    model = weights.module
    assert model is not None
    code = sys.modules.get(type(model).__module__, nn)
    return Built(model, code, [path], WeightsRecord("module", str(path), weights.key or TOP))


def _from_checkpoint(
    name: Path, module: types.ModuleType, factory: Any, recipe: Recipe, draws: Draws
) -> tuple[nn.Module, WeightSet]:
    path = recipe.weights_file
    assert path is not None
    contents = Contents(read_checkpoint(path, module, trust=recipe.trust))
    model = None
    # A pickled module needs no constructor, and so none of its arguments.
    if not contents.modules or recipe.args or isinstance(factory, nn.Module) or _takes(factory, {}):
        with seeded(0), draws.followed():
            model = _construct(name, factory, recipe.args)
    cls = factory if isinstance(factory, type) else type(model)
    with blaming(f"cannot load {path}"):
        weights = choose_weights(contents, model, cls, path, recipe.weights_key)
        if weights.module is not None:
            return weights.module, weights
        assert model is not None
        with draws.followed():
            model.load_state_dict(weights.state)
    return model, weights


def _second_build(
    name: Path, code: CodeName, first: Built, recipe: Recipe, weights: WeightSet | None
) -> dict[str, Tensor] | None:
    """The model's tensors with another seed. None if its code cannot run twice, as when it registers an operator."""
    factory = _member(first.code, code)
    try:
        with seeded(1):
            if isinstance(factory, nn.Module):
                again = types.ModuleType(first.code.__name__)
                vars(again).update(__file__=first.code.__file__, __package__=first.code.__package__)
                with blaming(f"cannot import {code.where}"):
                    _run(again)
                factory = _member(again, code)
            model = _construct(name, factory, recipe.args)
    except UsageError:
        return None
    if weights:
        model.load_state_dict(weights.state)
    return Variables(model, first.package).tensors()


@contextlib.contextmanager
def blaming(problem: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # whatever the user's code raises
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
    hidden = sys.modules.get(path.stem)
    sys.modules[path.stem] = module
    try:
        _run(module)
    finally:
        if hidden is not None:
            sys.modules[path.stem] = hidden
    return module


def _run(module: types.ModuleType) -> None:
    file = str(module.__file__)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))


def _member(module: types.ModuleType, code: CodeName) -> Any:
    try:
        return functools.reduce(getattr, code.what.split("."), module)
    except AttributeError as error:
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        hint = f"{did_you_mean(code.what, known)}Name a class or a function that returns the model."
        raise UsageError(f"{code.where} has no '{code.what}'", hint) from error


def _construct(name: Path, factory: Any, arguments: dict[str, Any]) -> nn.Module:
    with blaming(f"cannot build {name}"):
        if isinstance(factory, nn.Module) and not arguments:
            return copy_of(factory)
        _check_arguments(name, factory, arguments)
        model = factory(**arguments)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{name} gives a {type(model).__name__}", "It must give a torch.nn.Module.")
    return model


def _takes(factory: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError:
        return False
    return True


def _check_arguments(name: Path, factory: Callable[..., Any], arguments: dict[str, Any]) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        known = list(signature.parameters)
        nearest = "".join(did_you_mean(given, known) for given in arguments if given not in known)
        hint = f"{nearest}Give each as --arg NAME=VALUE. It takes: {', '.join(known) or 'none'}."
        raise UsageError(f"cannot build {name}: {error}", hint) from error
