"""Which operators have a form of ours."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import pytree, schema_of
from freezecli.formats.onnx.operators.tools import being_traced
from freezecli.formats.onnx.translating.zero_signs import stake_of

Form = Callable[..., Any]
# An operator may have a form in several. The first that does not decline is taken, so those for some dtypes lead.
FAMILIES = (
    *("complex_numbers", "promotion", "signed_zeros", "doubles", "integers"),
    *("arithmetic", "convolutions", "cumulative", "detection", "distances", "elementary", "fourier", "indexing"),
    *("layers", "linear_algebra", "making", "pooling", "quantization", "recurrent", "reductions", "resampling"),
    *("norms", "selection", "sorting", "special"),
)
# Each is keyed by an operator's name, for all its overloads, or by its name and one overload. `aten::` is left out.
TABLES: dict[str, dict[str, Form]] = {name: importlib.import_module(f"{__package__}.{name}").FORMS for name in FAMILIES}


@functools.cache
def _forms_of(target: Any) -> dict[str, Form]:
    """By family."""
    schema = schema_of(target)
    if schema is None or schema.is_mutable:
        return {}
    name = schema.name.removeprefix("aten::")
    overload = f"{name}.{schema.overload_name or 'default'}"
    return {family: form for family, table in TABLES.items() if (form := table.get(overload) or table.get(name))}


def may_have_form(node: fx.Node) -> bool:
    """The forms for some dtypes would decline a call in others, but setting up their trace takes long on free sizes."""
    families = set(_forms_of(node.target))
    values = pytree.tree_leaves(fx.node.map_arg((node, node.args, node.kwargs), lambda each: each.meta["val"]))
    dtypes = {each.dtype for each in values if isinstance(each, torch.Tensor)}
    if not any(dtype.is_complex for dtype in dtypes) and not any(isinstance(each, complex) for each in values):
        families.discard("complex_numbers")
    if len(dtypes) == 1 and torch.int32 not in dtypes:
        families.discard("promotion")
    if all(dtype.is_floating_point for dtype in dtypes):
        families.discard("integers")
    if torch.float64 not in dtypes:
        families.discard("doubles")
    if not stake_of(node):
        families.discard("signed_zeros")
    return bool(families)


def apply_form(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Trace an operator's form. NotImplemented if each declines, or is already being traced."""
    active = being_traced().active_forms
    for form in [form for form in _forms_of(target).values() if form not in active]:
        active.append(form)
        try:
            if (result := form(*args, **kwargs)) is not NotImplemented:
                return result
        finally:
            active.pop()
    return NotImplemented


def _overloads() -> list[Any]:
    names = {name.partition(".")[0] for table in TABLES.values() for name in table if "::" not in name}
    packets = [getattr(torch.ops.aten, name, None) for name in sorted(names)]
    return [getattr(packet, overload) for packet in packets if packet for overload in packet.overloads()]


# For the operators that other forms and torch's decompositions call.
OVERLOADS = {target: functools.partial(apply_form, target) for target in _overloads() if _forms_of(target)}
