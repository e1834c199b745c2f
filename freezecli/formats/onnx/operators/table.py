"""Which operators have a form of ours."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from freezecli.base._torch import schema_of
from freezecli.formats.onnx.operators import (
    arithmetic,
    complex_numbers,
    elementary,
    indexing,
    layers,
    making,
    pooling,
    reductions,
    resampling,
)
from freezecli.formats.onnx.operators.tools import being_traced

# By the name of an operator of `aten`, for all its overloads, or by its name and one overload.
FAMILIES: list[Any] = [
    arithmetic,
    complex_numbers,
    elementary,
    indexing,
    layers,
    making,
    pooling,
    reductions,
    resampling,
]
FORMS: dict[str, Callable[..., Any]] = {name: form for family in FAMILIES for name, form in family.FORMS.items()}


def form_of(target: Any) -> Callable[..., Any] | None:
    schema = schema_of(target)
    if schema is None or not schema.name.startswith("aten::") or schema.is_mutable:
        return None
    name = schema.name.removeprefix("aten::")
    return FORMS.get(f"{name}.{schema.overload_name or 'default'}") or FORMS.get(name)


def apply_form(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace an operator's form. NotImplemented if it declines, or is already being traced."""
    form, active = form_of(target), being_traced().active_forms
    if form is None or form in active:
        return NotImplemented
    active.append(form)
    try:
        return form(*args, **kwargs)
    finally:
        active.pop()


def _overloads() -> list[Any]:
    packets = [getattr(torch.ops.aten, name.partition(".")[0], None) for name in FORMS]
    return [getattr(packet, overload) for packet in packets if packet for overload in packet.overloads()]


# For the operators that other forms and torch's decompositions call.
OVERLOADS = {target: functools.partial(apply_form, target) for target in _overloads() if form_of(target)}
