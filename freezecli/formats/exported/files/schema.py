"""Turn JSON into the dataclasses of torch's export schema. torch's converter reads the types anew at each value."""

import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

Converter = Callable[[Any], Any]


@functools.cache
def converter_for(annotation: Any) -> Converter:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        present = converter_for(parts[0])
        return lambda data: None if data is None else present(data)
    if origin is list:
        item = converter_for(parts[0])
        return lambda data: [item(each) for each in data]
    if origin is dict:
        value = converter_for(parts[1])
        return lambda data: {key: value(each) for key, each in data.items()}
    if dataclasses.is_dataclass(annotation):
        return _class_converter(annotation)
    # Infinity and NaN are written as text.
    return float if annotation is float else lambda data: data


def _class_converter(cls: Any) -> Converter:
    # Looked up at the first call, since the schema is recursive.
    @functools.cache
    def fields() -> dict[str, Converter]:
        hints = typing.get_type_hints(cls, vars(sys.modules[cls.__module__]))
        return {field.name: converter_for(hints[field.name]) for field in dataclasses.fields(cls)}

    def record(data: Any) -> Any:
        return cls(**{name: convert(data[name]) for name, convert in fields().items() if name in data})

    @functools.cache
    def blank(name: str) -> dict[str, Any]:
        return dict(vars(cls.create(**{name: None})))

    def union(data: Any) -> Any:
        [(name, value)] = data.items()
        made = object.__new__(cls)
        made.__dict__ = blank(name) | {name: fields()[name](value)}
        return made

    return union if hasattr(cls, "create") else record
