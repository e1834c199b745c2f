"""Questions about FX nodes, and small edits, that passes share."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.base.names import module_label
from freezecli.formats.exported._torch import expression_of
from freezecli.formats.exported.files.document import NO_MODULE

SCALARS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
# Key in a node's custom metadata: [call key, position, name] for each module call that it is an argument of.
ARGUMENT_OF = "argument_of"
# Likewise [call key, position] for each module call that returns it.
RESULT_OF = "result_of"
# Likewise the line of code of a branch or loop. It is for messages, and is never saved.
LINE = "line"
# Key in a program's metadata: it is written as a .pt2, whose callers may differentiate it, and pass any dtype or rank.
STAYS_IN_TORCH = "stays_in_torch"
# Key in a placeholder's metadata: the name that users know it by. Its own may have a suffix.
INPUT_NAME = "input_name"


class ModuleCall(NamedTuple):
    """One call of a module. A module that is called twice has two keys."""

    key: str
    path: str
    cls: str


def scope_of(node: fx.Node) -> tuple[ModuleCall, ...]:
    """The module calls that a node lies in, outermost first, without the top module."""
    return _scope(tuple((node.meta.get("nn_module_stack") or {}).items()))


@functools.lru_cache(maxsize=1 << 16)
def _scope(stack: tuple[tuple[str, tuple[str, str]], ...]) -> tuple[ModuleCall, ...]:
    return tuple(ModuleCall(key, path, cls) for key, (path, cls) in stack if path and path != NO_MODULE)


def module_path(node: fx.Node) -> str:
    scope = scope_of(node)
    return scope[-1].path if scope else ""


def place_of(node: fx.Node) -> str:
    line = node.meta.get("custom", {}).get(LINE)
    return module_label(module_path(node)) + (f", at `{line}`" if line else "")


def operator_name(node: fx.Node) -> str:
    """`aten::add` for any overload of it; a bare name for what has no schema."""
    schema = schema_of(node.target)
    return str(schema.name) if schema else getattr(node.target, "__name__", str(node.target))


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    defaults = _defaults(node.target)
    return defaults and defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


@functools.cache
def _defaults(target: Any) -> dict[str, Any]:
    schema = schema_of(target)
    return {each.name: each.default_value for each in schema.arguments} if schema else {}


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    arguments = arguments_of(node)
    position = list(arguments).index(name)
    if name in node.kwargs:
        node.update_kwarg(name, value)
    else:
        filled = list((arguments | {name: value}).values())[: max(position + 1, len(node.args))]
        node.args = tuple(filled)


def nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(value, found.append)
    return found


def is_scalar(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SCALARS)


def type_text(value: object) -> str:
    """Such as `float32[?, 4]`. Free sizes all look alike, since operators may invent new symbols for them."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(type_text, value))})"
    if not isinstance(value, torch.Tensor):
        return type(value).__name__.removeprefix("Sym").lower()
    sizes = [str(size) if isinstance(size, int) else "?" for size in map(expression_of, value.shape)]
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = arguments_of(node)
    return arguments.get("train") is not False and all(arguments.get(name) != 0 for name in ("dropout_p", "dropout"))


def fetch(module: torch.nn.Module, target: Any) -> Any:
    return functools.reduce(getattr, target.split("."), module)


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    """The graphs that a branch, loop or other higher-order operator runs."""
    owner = node.graph.owning_module
    values = [fetch(owner, each.target) for each in nodes_in(node.args) if each.op == "get_attr" and owner]
    return [value for value in values if isinstance(value, fx.GraphModule)]


def graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def all_calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Every operator, those in branch and loop bodies too. Nodes may be erased on the way."""
    for each in graph_modules(module):
        yield from [node for node in each.graph.nodes if node.op == "call_function"]


def replace(node: fx.Node, replacement: fx.Node) -> None:
    """Erase a node, handing its users and its place in module signatures to another."""
    for key in (ARGUMENT_OF, RESULT_OF):
        for role in node.meta.get("custom", {}).get(key, ()):
            add_role(replacement, key, role)
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def add_role(node: fx.Node, key: str, role: list[Any]) -> None:
    custom = node.meta.get("custom", {})
    node.meta["custom"] = custom | {key: [*custom.get(key, ()), role]}


def insert_call(like: fx.Node, target: Any, args: tuple[Any, ...], value: Any) -> fx.Node:
    """A new operator at the graph's insertion point, in the same module as `like`."""
    node = like.graph.call_function(target, args)
    node.meta.update(val=value, nn_module_stack=like.meta.get("nn_module_stack", {}))
    return node
