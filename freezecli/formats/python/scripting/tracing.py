"""Trace a model that cannot be scripted whole, with those parts scripted that a trace would get wrong.

The tracer warns wherever Python reads a size or a value. Each such place must end up inside a scripted part.
"""

import contextlib
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from freezecli.base._torch import pytree
from freezecli.core.model import Sample
from freezecli.formats.python.eager import call_arguments, in_plain_containers
from freezecli.formats.python.recording.arms import check_at
from freezecli.formats.python.scripting import _torch
from freezecli.formats.python.scripting.compiling import CannotScript, explained, scripted

# The tracer says this of any `torch.tensor(...)`. It only matters if that is given tensors, which is checked apart.
HARMLESS_WARNING = "results are registered as constants"
ASSERTION = "def require(test):\n    assert bool(test), {message}\n    return test\n"


@dataclass(frozen=True)
class _Function:
    """A global function."""

    function: types.FunctionType

    @contextlib.contextmanager
    def scripted_in(self, _: nn.Module) -> Iterator[None]:
        with mock.patch.dict(self.function.__globals__, {self.function.__name__: scripted(self.function)}):
            yield


@dataclass(frozen=True)
class _Submodule:
    path: str

    @contextlib.contextmanager
    def scripted_in(self, model: nn.Module) -> Iterator[None]:
        parent, _, name = self.path.rpartition(".")
        model.get_submodule(parent).add_module(name, scripted(model.get_submodule(self.path)))
        yield


Part = _Function | _Submodule
# The parts that were running when Python read a size or a value, the innermost first.
Doubt = tuple[Part, ...]


def traced(load: Callable[[], nn.Module], sample: Sample) -> Any:
    """Its `forward` takes the sample's tensors in their order, and returns those of the results."""
    parts: list[Part] = []
    while True:
        module, doubts = _trace(load(), sample, parts)
        if not doubts:
            return module
        model = load()
        new = [part for doubt in doubts if (part := _innermost_scriptable(model, doubt)) not in parts]
        if not new:
            raise CannotScript("a function that needs scripting is called under another name")
        parts += dict.fromkeys(new)


def _innermost_scriptable(model: nn.Module, doubt: Doubt) -> Part:
    objections = []
    for part in doubt:
        try:
            with part.scripted_in(model):
                return part
        except CannotScript as objection:
            objections.append(objection)
    raise objections[0] if objections else CannotScript("")


def _trace(model: nn.Module, sample: Sample, parts: list[Part]) -> tuple[Any, list[Doubt]]:
    names = [name for name, value in sample.items() if isinstance(value, Tensor)]
    original = nn.Module()
    original.forward = model.forward

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = call_arguments(original, sample | dict(zip(names, tensors, strict=True)))
        results = in_plain_containers(original.forward(*args, **kwargs), keeps_fields=False)
        return tuple(leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, Tensor))

    model.forward = flat
    with contextlib.ExitStack() as stack:
        # The outermost last, so that the path to each is still there.
        for part in sorted(parts, key=lambda part: -len(getattr(part, "path", ""))):
            stack.enter_context(part.scripted_in(model))
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        watcher = _Watcher(model)
        with explained(), torch.no_grad(), watcher.watching():
            module = _torch.trace(model, tuple(sample[name].clone() for name in names))
    for buffer, before in buffers:  # tracing has run the model
        buffer.detach().copy_(before)
    return module, list(watcher.doubts)


class _Watcher:
    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules() if path}
        self.doubts: dict[Doubt, None] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", _torch.TracerWarning)
            warnings.showwarning = self._hear
            stack.enter_context(mock.patch.object(Tensor, "__bool__", _asserting(Tensor.__bool__)))
            for name in ("tensor", "as_tensor"):
                stack.enter_context(mock.patch.object(torch, name, self._doubting_lists(getattr(torch, name))))
            yield

    def _hear(self, message: Warning | str, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
        if HARMLESS_WARNING not in str(message) and not _is_a_layer_of_torch(filename):
            self._doubt()

    def _doubting_lists(self, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def make_tensor(data: Any, *args: Any, **kwargs: Any) -> Tensor:
            if isinstance(data, list | tuple) and any(isinstance(leaf, Tensor) for leaf in _numbers_in(data)):
                self._doubt()
            return make(data, *args, **kwargs)

        return make_tensor

    def _doubt(self) -> None:
        parts: list[Part] = []
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not _trace.__code__:
            code = frame.f_code
            function = frame.f_globals.get(code.co_name)
            if code.co_name == "forward" and id(frame.f_locals.get("self")) in self._paths:
                parts.append(_Submodule(self._paths[id(frame.f_locals["self"])]))
            elif isinstance(function, types.FunctionType) and function.__code__ is code and _is_the_models(frame):
                parts.append(_Function(function))
            frame = frame.f_back
        self.doubts[tuple(parts)] = None


def _numbers_in(data: Any) -> Iterator[Any]:
    if isinstance(data, list | tuple):
        for part in data:
            yield from _numbers_in(part)
    else:
        yield data


def _is_the_models(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "freezecli", "warnings")


def _is_a_layer_of_torch(file: str) -> bool:
    """They are written to be traced, and read sizes only to check what their operators check too."""
    return file.startswith(nn.__path__[0])


def _asserting(truth_of: Callable[[Tensor], bool]) -> Callable[[Tensor], bool]:
    """A test that can only raise goes into the trace as a scripted assertion."""

    def answer(value: Tensor) -> bool:
        frame = inspect.currentframe()
        assert frame is not None and frame.f_back is not None
        if _is_a_layer_of_torch(frame.f_back.f_code.co_filename):
            with warnings.catch_warnings(action="ignore"):
                return truth_of(value)
        check = check_at(frame.f_back)
        if check is None:
            return truth_of(value)
        if not check.passes_on:
            value = value.logical_not()
        _assertion(check.message)(value)
        return check.passes_on

    return answer


@functools.cache
def _assertion(message: str) -> Callable[[Tensor], Tensor]:
    """One function for each message, since the lifter names a check by the constant in its code."""
    source = ASSERTION.format(message=ascii(message))
    file = f"<assertion {len(linecache.cache)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": "checks"}
    exec(compile(source, file, "exec"), scope)
    require: Callable[[Tensor], Tensor] = scripted(scope["require"])
    return require
