"""The modules' own values that a recipe attaches to their calls, for consumers that swap in a kernel."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean, listing
from freezecli.formats.onnx.functions.selection import Selection


def attached_values(
    selection: Selection, known: Mapping[str, Mapping[str, Any]], is_complete: bool, warn: Callable[[str], None]
) -> dict[str, dict[str, ir.Attr]]:
    """The attributes to attach, by module path. `known` has those that the file records: all, if `is_complete`."""
    attached: dict[str, dict[str, ir.Attr]] = {}
    for path, rules in selection.rules.items():
        values = known.get(path, {})
        family = selection.families[path].name
        attached[path] = {}
        for name in (name for rule in rules for name in rule.attributes):
            if name not in values and is_complete:
                hint = f"{did_you_mean(name, values)}Its attributes: {listing(list(values), 12)}."
                raise UsageError(f"module '{path}' has no attribute '{name}' to attach to its calls", hint)
            if name not in values:
                reason = "the file has lost it; only scripted files keep plain values"
                warn(f"'{name}' is not attached to {family}: {reason}")
            elif values[name] is not None:
                attached[path][name] = _attribute(path, name, values[name])
    return attached


def _attribute(path: str, name: str, value: Any) -> ir.Attr:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float | str) for item in items):
        hint = "Only numbers, strings and lists of them can be attached. Weights are inputs already."
        raise UsageError(f"'{path}.{name}' cannot be an attribute of a function", hint)
    if not isinstance(value, list | tuple):
        return ir.convenience.convert_attribute(name, int(value) if isinstance(value, bool) else value)
    return ir.convenience.convert_attribute(name, items) if items else ir.AttrInt64s(name, [])
