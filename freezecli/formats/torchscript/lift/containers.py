"""Lists, tuples and dictionaries, which the interpreter holds as Python's own."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from freezecli.formats.torchscript.lift import growing, numbers
from freezecli.formats.torchscript.lift.builder import Builder, aten
from freezecli.formats.torchscript.lift.values import Appended, CannotLift, Raised, is_tensor, leaves


def _then_self(action: Callable[..., Any]) -> Callable[..., Any]:
    def act(container: Any, *arguments: Any) -> Any:
        action(container, *arguments)
        return container

    return act


def _sort(items: list[Any], reverse: bool) -> None:
    items.sort(reverse=reverse)


# By TorchScript's name. The first argument is the container.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "len": len,
    "Bool": bool,
    "__getitem__": operator.getitem,
    "TupleIndex": operator.getitem,
    "slice": lambda items, start, end, step: items[start:end:step],
    "add": operator.add,
    "mul": operator.mul,
    "list": list,
    "dict": dict,
    "copy": lambda container: container.copy(),
    "keys": list,
    "values": lambda mapping: list(mapping.values()),
    "items": lambda mapping: list(mapping.items()),
    "get": dict.get,
    "append": _then_self(list.append),
    "add_": _then_self(list.extend),
    "mul_": operator.imul,
    "_set_item": _then_self(operator.setitem),
    "Delete": operator.delitem,
    "extend": list.extend,
    "insert": list.insert,
    "reverse": list.reverse,
    "update": dict.update,
    "setdefault": dict.setdefault,
    "pop": lambda container, *arguments: container.pop(*arguments),
    "popitem": dict.popitem,
    "clear": lambda container: container.clear(),
}
# These compare the elements, so those must be constants.
CONSTANT_OPERATIONS: dict[str, Callable[..., Any]] = {
    "remove": list.remove,
    "sort": _sort,
}
# These need not know how many elements there are.
ADDING = {"append", "add", "add_", "extend", "copy", "clear"}
# The arguments after the container that are stored, not used as an index or key.
STORED_ARGUMENTS = {"append": 0, "_set_item": 1, "insert": 1, "setdefault": 1, "get": 1}


def operate(builder: Builder, name: str, container: Any, arguments: list[Any]) -> Any:
    """Do an operation on a container. NotImplemented for those that TorchScript's own built-in can do on constants."""
    has_symbols = any(isinstance(leaf, fx.Node) for _, leaf in leaves([container, arguments]))
    if name == "__contains__" and isinstance(container, dict) and not isinstance(arguments[0], fx.Node):
        return arguments[0] in container
    if name not in ADDING and any(isinstance(each, Appended) for each in container):
        makes_a_tensor = name in ("tensor", "as_tensor")
        return NotImplemented if makes_a_tensor else growing.operate(builder, name, container, arguments)
    if has_symbols and name in SYMBOLIC:
        return SYMBOLIC[name](builder, container, *arguments)
    operation = OPERATIONS.get(name)
    if operation is None and not has_symbols:
        operation = CONSTANT_OPERATIONS.get(name)
    if operation is None:
        return NotImplemented
    keys = [each for position, each in enumerate(arguments) if position != STORED_ARGUMENTS.get(name)]
    if any(isinstance(each, fx.Node) for each in keys):
        return _pick(builder, name, container, arguments[0])
    try:
        return operation(container, *arguments)
    except (LookupError, ValueError) as error:
        raise Raised(f"{type(error).__name__}: {error}", f"no container raises {type(error).__name__}") from error


def _pick(builder: Builder, name: str, items: Any, index: fx.Node) -> Any:
    """Index by a value that depends on the input. That can pick among tensors of one shape, or among numbers."""
    is_flat_list = isinstance(items, list) and not any(isinstance(each, list | tuple | str) for each in items)
    if name != "__getitem__" or not is_flat_list:
        raise CannotLift(f"`{name}` on a list or dictionary has an argument that depends on the input")
    tensors = [builder.as_tensor(each) for each in items]
    picked = builder.call(aten.index.Tensor, builder.call(aten.stack.default, tensors), [builder.tensor_of(index)])
    return picked if is_tensor(items[0]) else builder.number_in(picked)


def _equal(builder: Builder, left: Any, right: Any) -> Any:
    if len(left) != len(right):
        return False
    if any(map(is_tensor, [*left, *right])):
        raise CannotLift("lists of tensors are compared")
    tests = [builder.call(operator.eq, *pair) for pair in zip(left, right, strict=True)]
    return functools.reduce(functools.partial(numbers.both, builder), tests, True)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda builder, items: functools.reduce(functools.partial(builder.call, function), items)


# Operations on lists of numbers, some of which depend on the input.
SYMBOLIC: dict[str, Callable[..., Any]] = {
    "eq": _equal,
    "ne": lambda builder, left, right: numbers.negation(builder, _equal(builder, left, right)),
    "__contains__": lambda builder, items, item: functools.reduce(
        functools.partial(numbers.either, builder), [_equal(builder, [each], [item]) for each in items], False
    ),
    "sum": _reduction(operator.add),
    "min": _reduction(numbers.OPERATORS["min"]),
    "max": _reduction(numbers.OPERATORS["max"]),
    "all": lambda builder, items: functools.reduce(functools.partial(numbers.both, builder), items),
    "any": lambda builder, items: functools.reduce(functools.partial(numbers.either, builder), items),
}
