"""A model file's modules, classes, inputs and attributes, as the plain data that `inspect --json` prints."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from freezecli.base.file_formats import Format

Facts = dict[str, Any]


def arrange_facts(
    path: Path,
    file_format: Format,
    parameter_count: int,
    operators: Mapping[str, int],
    methods: Mapping[str, list[Facts]],
    classes: Mapping[str, str],
    attributes: list[Facts],
    functions: Sequence[Facts] = (),
) -> Facts:
    parameters: collections.Counter[str] = collections.Counter()
    for attribute in (each for each in attributes if each["kind"] in ("parameter", "initializer")):
        parts = attribute["name"].split(".")
        parameters.update({".".join(parts[:length]): attribute["elements"] for length in range(len(parts))})
    return {
        "path": str(path),
        "format": str(file_format),
        "bytes": path.stat().st_size,
        "parameters": parameter_count,
        "nodes": sum(operators.values()),
        "operators": dict(sorted(operators.items())),
        "methods": dict(methods),
        "modules": [{"path": name, "class": cls, "parameters": parameters[name]} for name, cls in classes.items()],
        "classes": _classes(classes),
        "attributes": attributes,
        "functions": list(functions),
    }


def _classes(classes: Mapping[str, str]) -> list[Facts]:
    """A class is worth selecting as a function if it repeats and is more than one of torch's own layers."""
    counts = collections.Counter(cls for path, cls in classes.items() if path and cls)
    return [
        {
            "name": cls.rpartition(".")[2],
            "qualified_name": cls,
            "count": count,
            "worth_selecting": count > 1 and (not cls.startswith("torch.nn.") or ".transformer." in cls),
        }
        for cls, count in counts.most_common()
    ]
