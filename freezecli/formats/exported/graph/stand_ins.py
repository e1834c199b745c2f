"""While torch traces a program again, hide the operators whose free sizes it would fix.

A stand-in has the operator's arguments and the shapes of its results, and nothing that torch could take apart.
"""

import functools
import re
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.formats.exported.graph.nodes import all_calls, graph_modules
from freezecli.formats.exported.graph.shapes import BLANK_RESULTS
from freezecli.passes.effects import only_computes

NAMESPACE = "freezecli_stand_in"
_ORIGINALS: dict[Any, Any] = {}


def hide(module: fx.GraphModule) -> None:
    for node in all_calls(module):
        if node.target in BLANK_RESULTS and (schema := schema_of(node.target)) and only_computes(schema):
            node.target = _stand_in(node.target)
    _recompile(module)


def restore(module: fx.GraphModule) -> None:
    for node in all_calls(module):
        node.target = _ORIGINALS.get(node.target, node.target)
    _recompile(module)


def _recompile(module: fx.GraphModule) -> None:
    for each in graph_modules(module):
        each.recompile()


@functools.cache
def _stand_in(operator: Any) -> Any:
    name = str(operator).replace(".", "_")
    schema = str(schema_of(operator))
    # A size that is passed as an `int` is fixed on the way in.
    torch.library.define(f"{NAMESPACE}::{name}", re.sub(r"\bint\b", "SymInt", schema[schema.index("(") :]))
    torch.library.register_fake(f"{NAMESPACE}::{name}", BLANK_RESULTS[operator])
    stand_in = getattr(getattr(torch.ops, NAMESPACE), name).default
    _ORIGINALS[stand_in] = operator
    return stand_in
