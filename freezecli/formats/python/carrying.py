"""Turn the tensors that a model keeps in attributes into buffers, which a program carries as state.

For the time of a call, each attribute holds a copy of its buffer, and what it holds at the end is written back. So the
model may assign it, write to it, or return what it held before.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from freezecli.base._torch import pytree
from freezecli.base.names import unused
from freezecli.formats.python import _torch
from freezecli.formats.python.variables import Variable, Variables


def carry_as_buffers(model: nn.Module, package: str, labels: Sequence[str]) -> None:
    variables = Variables(model, package)
    loans = []
    for label in labels:
        variable = variables[label]
        holder = variable.holder
        if isinstance(holder, nn.Module) and isinstance(variable.value, Tensor):
            if not _torch.is_buffer(holder, variable.name):
                delattr(holder, variable.name)
                holder.register_buffer(variable.name, variable.value.detach().clone())
            loans.append(functools.partial(_lend_own_buffer, holder, variable.name))
        else:
            loans.append(functools.partial(_lend_buffers, model, _add_buffers(model, label, variable), variable))
    forward = model.forward

    @functools.wraps(forward)
    def lending(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for loan in loans:
                stack.enter_context(loan())
            return forward(*args, **kwargs)

    model.forward = lending


@contextlib.contextmanager
def _lend_own_buffer(module: nn.Module, name: str) -> Iterator[None]:
    with _torch.buffer_set_aside(module, name) as buffer:
        setattr(module, name, buffer.clone())
        yield
        buffer.copy_(vars(module).pop(name))


def _add_buffers(model: nn.Module, label: str, variable: Variable) -> dict[int, str]:
    """A container or a helper object cannot have buffers, so the model has them. Returns the name for each leaf."""
    names = {}
    for position, (path, leaf) in enumerate(pytree.tree_leaves_with_path(variable.value)):
        if isinstance(leaf, Tensor):
            name = re.sub(r"\W+", "_", label + pytree.keystr(path)).rstrip("_")
            names[position] = unused(name, dir(model))
            # State often starts as one tensor of zeros in several places.
            model.register_buffer(names[position], leaf.detach().clone())
    return names


@contextlib.contextmanager
def _lend_buffers(model: nn.Module, names: dict[int, str], variable: Variable) -> Iterator[None]:
    leaves, structure = pytree.tree_flatten(variable.value)
    for position, name in names.items():
        leaves[position] = getattr(model, name).clone()
    variable.assign(pytree.tree_unflatten(leaves, structure))
    yield
    returned = pytree.tree_leaves(getattr(variable.holder, variable.name))
    for position, name in names.items():
        getattr(model, name).copy_(returned[position])
    variable.assign(variable.value)
