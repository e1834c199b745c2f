"""Which operators have a form of ours."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from freezecli.base._torch import schema_of
from freezecli.formats.onnx.operators.tools import being_traced

Form = Callable[..., Any]
# An operator may have a form in several. The first that does not decline is taken, so those for one dtype lead.
FAMILIES = (
    *("complex_numbers", "doubles"),
    *("arithmetic", "cumulative", "detection", "distances", "elementary", "fourier", "indexing", "layers"),
    *("linear_algebra", "making", "pooling", "quantization", "recurrent", "reductions", "resampling", "selection"),
    *("sorting", "special"),
)
# Each is keyed by an operator's name, for all its overloads, or by its name and one overload. `aten::` is left out.
TABLES: list[dict[str, Form]] = [importlib.import_module(f"{__package__}.{family}").FORMS for family in FAMILIES]


@functools.cache
def forms_of(target: Any) -> list[Form]:
    schema = schema_of(target)
    if schema is None or schema.is_mutable:
        return []
    name = schema.name.removeprefix("aten::")
    found = (table.get(f"{name}.{schema.overload_name or 'default'}") or table.get(name) for table in TABLES)
    return [form for form in found if form]


def apply_form(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace an operator's form. NotImplemented if each declines, or is already being traced."""
    active = being_traced().active_forms
    for form in [form for form in forms_of(target) if form not in active]:
        active.append(form)
        try:
            if (result := form(*args, **kwargs)) is not NotImplemented:
                return result
        finally:
            active.pop()
    return NotImplemented


def _overloads() -> list[Any]:
    names = {name.partition(".")[0] for table in TABLES for name in table if "::" not in name}
    packets = [getattr(torch.ops.aten, name, None) for name in sorted(names)]
    return [getattr(packet, overload) for packet in packets if packet for overload in packet.overloads()]


# For the operators that other forms and torch's decompositions call.
OVERLOADS = {target: functools.partial(apply_form, target) for target in _overloads() if forms_of(target)}
