"""torch's private names for models that are Python code."""

import collections
import contextlib
import importlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import _symbolic_trace

# The dictionaries in which a module keeps what looks like its attributes.
REGISTRIES = ("_parameters", "_buffers", "_modules")


def is_torchscript(module: nn.Module) -> bool:
    return any(cls.__name__ == "ScriptModule" for cls in type(module).__mro__)


def versions_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a state dict records of each module, by its path."""
    return dict(getattr(state, "_metadata", None) or {})


def with_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    versioned = collections.OrderedDict(state)
    versioned._metadata = dict(versions)
    return versioned


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """With its parameters, buffers and submodules."""
    attributes = {name: value for name, value in vars(module).items() if name not in REGISTRIES}
    for registry in REGISTRIES:
        attributes.update(getattr(module, registry).items())
    return attributes


def is_buffer(holder: object, name: str) -> bool:
    return isinstance(holder, nn.Module) and name in holder._buffers


def with_own_buffers(module: nn.Module) -> nn.Module:
    """A stand-in whose attributes can be set, and whose buffers written to, without changing the module."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module))
    vars(stand_in)["_buffers"] = {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
    return stand_in


@contextlib.contextmanager
def buffer_set_aside(module: nn.Module, name: str) -> Iterator[Tensor]:
    """Free a buffer's name for a plain attribute, unseen by the hooks through which torch.export follows buffers."""
    buffers = dict(module._buffers)
    buffer = module._buffers.pop(name)
    assert buffer is not None
    try:
        yield buffer
    finally:
        vars(module).pop(name, None)
        # In their old order, which torch.export relies on.
        later = dict(module._buffers)
        module._buffers.clear()
        module._buffers.update(buffers | later)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run `torch.compile` and `torch.cond` as plain Python. Compiled code cannot be watched, nor run in float64."""

    def branch(test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any) -> Any:
        return if_true(*operands) if test else if_false(*operands)

    conditionals = importlib.import_module("torch._higher_order_ops.cond")
    with torch.compiler.set_stance("force_eager"), mock.patch.object(conditionals, "cond_op", branch):
        yield


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def hiding_the_capture(hides: Callable[[], bool]) -> Iterator[None]:
    """Have `is_compiling` and its kin say no whenever `hides` says yes.

    Their code is replaced, since `from torch.compiler import is_compiling` has bound the function itself.
    """
    with contextlib.ExitStack() as stack:
        for flag in (torch.compiler.is_compiling, torch.compiler.is_exporting, _symbolic_trace.is_fx_tracing):
            truth = types.FunctionType(flag.__code__, flag.__globals__)
            stack.callback(setattr, flag, "__code__", flag.__code__)
            stack.callback(setattr, flag, "__defaults__", flag.__defaults__)
            flag.__code__ = _answer.__code__
            flag.__defaults__ = (truth, hides)
        yield


def _answer(truth: Callable[[], bool], hides: Callable[[], bool]) -> bool:
    return truth() and not hides()


def is_hiding(frame: types.FrameType) -> bool:
    return frame.f_code is _answer.__code__


def exchange_memory(first: Tensor, second: Tensor) -> None:
    """For two whole buffers of one size. Every view of one then reads what was the other's. Older torch cannot."""
    storage = first.untyped_storage()
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(second.untyped_storage())


def dispatch_kept() -> contextlib.AbstractContextManager[Any]:
    """An export may leave functorch's dispatch switched off, after which a model's nested `vmap` fails."""
    return torch._C._PreserveDispatchKeyGuard()
