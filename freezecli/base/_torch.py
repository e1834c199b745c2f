"""torch's private names that every format needs. Each format's package has a `_torch.py` for its own."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "DECOMPOSED_QUANTIZATION",
    "Interceptor",
    "Operator",
    "Schema",
    "TreeSpec",
    "has_kernel",
    "pytree",
    "schema_of",
    "scoped_library",
    "undecomposed",
    "unoptimized",
]

Operator: TypeAlias = torch._ops.OpOverload
Schema: TypeAlias = Any
TreeSpec: TypeAlias = pytree.TreeSpec
# The module that registers the operators of `quantized_decomposed`.
DECOMPOSED_QUANTIZATION = "torch.ao.quantization.fx._decomposed"


def schema_of(target: object) -> Schema | None:
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def scoped_library(namespace: str) -> contextlib.AbstractContextManager[torch.library.Library]:
    """What is defined in it is gone on leaving."""
    return torch.library._scoped_library(namespace, "FRAGMENT")


@functools.cache
def _has_kernel(name: str) -> bool:
    return torch._C._dispatch_has_kernel(name)


def has_kernel(schema: Schema) -> bool:
    """Whether this is a tensor operator, and not one of TorchScript's built-ins for lists, strings or numbers."""
    return _has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))


@contextlib.contextmanager
def unoptimized() -> Iterator[None]:
    """Run TorchScript as written. It would otherwise profile and compile again for each new shape."""
    before = torch._C._get_graph_executor_optimize()
    torch._C._set_graph_executor_optimize(False)
    try:
        yield
    finally:
        torch._C._set_graph_executor_optimize(before)


@contextlib.contextmanager
def undecomposed() -> Iterator[None]:
    """Let an `Interceptor` see operators such as `conv1d` whole, before they check their operands and call others."""
    with torch._C._AutoDispatchBelowAutograd():
        yield


class Interceptor(TorchDispatchMode):
    """While it is entered, each operator call goes to `run`, also from TorchScript and inside branches and loops."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and to be skipped by the compiler takes a second of importing it."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload):
            return self.run(func, args, kwargs or {})
        if func.name() == "cond":
            with self:
                return (args[1] if args[0] else args[2])(*args[3])
        if func.name() == "while_loop":
            condition, body, carried, operands = args
            with self:
                while pytree.tree_leaves(condition(*carried, *operands))[0]:
                    carried = body(*carried, *operands)
            return tuple(carried)
        return func(*args, **(kwargs or {}))


def allow_cudnn_tf32(is_allowed: bool) -> None:
    """The public flag refuses to be set once a program has called `disable_global_flags`, as test helpers do."""
    torch._C._set_cudnn_allow_tf32(is_allowed)


def is_users_function(step: Any) -> bool:
    """Whether a step of a backward pass runs the `backward` of an `autograd.Function` that is not one of torch's."""
    function = getattr(step, "_forward_cls", None)
    return function is not None and function.__module__.partition(".")[0] != "torch"


def outside_any_trace() -> contextlib.AbstractContextManager[object]:
    """For work on other tensors while a function is being traced, which must not be recorded with it."""
    return torch.utils._python_dispatch._disable_current_modes()
