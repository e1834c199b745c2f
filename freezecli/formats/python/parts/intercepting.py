"""Step in between a model and one of its submodules."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

# The arguments of one call, by the names of the parameters. They may be nested.
Arguments = dict[str, Any]
Function = Callable[..., Any]
# Is given what the caller meant to call, and its arguments. Returns what the caller gets.
Handler = Callable[[Function, Arguments], Any]


@dataclass(frozen=True)
class Part:
    """A method of a submodule. A subclass adapts one whose arguments or results a file cannot have as they are."""

    name: str
    path: str
    method: str = "forward"

    def arguments_for_file(self, given: Arguments) -> Arguments:
        return given

    def compute(self, module: nn.Module, function: Function, arguments: Arguments) -> Any:
        """What the file is to give, as tensors in containers. `function` is the module's own method."""
        return call_by_name(function, inspect.signature(getattr(type(module), self.method).__get__(module)), arguments)

    def for_caller(self, module: nn.Module, computed: Any, given: Arguments) -> Any:
        return computed


def by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """With the defaults, so that two ways to write one call are alike."""
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments.update(value)
        elif kind is not inspect.Parameter.VAR_POSITIONAL or value:
            arguments[name] = value
    return arguments


def call_by_name(function: Function, signature: inspect.Signature, arguments: Arguments) -> Any:
    """By position up to the first default, as models call their modules, and as hooks expect."""
    named = dict(arguments)
    positional: list[Any] = []
    parameters = signature.parameters.values()
    has_starred = any(each.kind is each.VAR_POSITIONAL and each.name in named for each in parameters)
    for parameter in parameters:
        if parameter.name not in named or parameter.kind is parameter.KEYWORD_ONLY:
            break
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional.extend(named.pop(parameter.name))
        elif has_starred or parameter.kind is parameter.POSITIONAL_ONLY or parameter.default is parameter.empty:
            positional.append(named.pop(parameter.name))
        else:
            break
    return function(*positional, **named)


def intercept(module: nn.Module, method: str, handle: Handler) -> None:
    """For good: the module belongs to a copy of the model. Its hooks count as its own, and so are passed over too."""
    own_class = type(module)
    own_method = getattr(module, method)
    signature = inspect.signature(own_method)
    is_inside = False

    def handled(function: Function, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        nonlocal is_inside
        if is_inside:
            return function(*args, **kwargs)
        is_inside = True
        try:
            return handle(function, by_name(signature, args, kwargs))
        finally:
            is_inside = False

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return handled(own_method, args, kwargs)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return handled(own_class.__call__.__get__(self), args, kwargs)

    stand_in.__signature__ = signature  # type: ignore[attr-defined]
    setattr(module, method, stand_in)
    if method == "forward":
        module.__class__ = type(
            own_class.__name__, (own_class,), {"__call__": call, "__module__": own_class.__module__}
        )


def rebuilt(template: Any, values: Iterator[Any]) -> Any:
    """The containers of an earlier result, in their own classes, around new values."""
    if template is None:
        return None
    if hasattr(template, "_asdict"):
        return type(template)(*[rebuilt(part, values) for part in template])
    if isinstance(template, Mapping):
        mapping: Any = copy.copy(template)
        for key, part in template.items():
            mapping[key] = rebuilt(part, values)
        return mapping
    if dataclasses.is_dataclass(template):
        instance = copy.copy(template)
        for field in dataclasses.fields(template):
            object.__setattr__(instance, field.name, rebuilt(getattr(template, field.name), values))
        return instance
    if isinstance(template, list | tuple):
        return type(template)([rebuilt(part, values) for part in template])
    value = next(values)
    if isinstance(value, Tensor) and not isinstance(template, Tensor):
        return value.item()  # ONNX returns a number as a tensor
    return value
