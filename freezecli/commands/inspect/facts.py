"""A model file's modules, classes, inputs and attributes. The fields are keys of `inspect --json`."""

import collections
from dataclasses import asdict, dataclass, field
from pathlib import Path

from freezecli.base.file_formats import Format
from freezecli.base.names import ancestors
from freezecli.report.data import Summary


@dataclass
class Input:
    name: str
    type: str
    required: bool = True


@dataclass
class Attribute:
    name: str
    kind: str
    type: str
    elements: int
    bytes: int


@dataclass
class ModuleClass:
    name: str
    qualified_name: str
    count: int
    worth_selecting: bool  # as a function: it repeats, and is more than one of torch's own layers


@dataclass
class Facts:
    path: Path
    format: Format
    summary: Summary
    methods: dict[str, list[Input]]
    modules: dict[str, str]  # each one's qualified class name by its path, or "" where the file does not say
    attributes: list[Attribute]
    functions: list[tuple[str, str]] = field(default_factory=list)  # name and domain
    # For a captured model, whose `path` is only a name: the files that it is made from.
    files: list[Path] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files or [self.path])

    def parameters_by_module(self) -> collections.Counter[str]:
        counts: collections.Counter[str] = collections.Counter()
        for attribute in self.attributes:
            if attribute.kind in ("parameter", "initializer"):
                counts.update(dict.fromkeys(["", *ancestors(attribute.name)], attribute.elements))
        return counts

    def classes(self) -> list[ModuleClass]:
        found = []
        for cls, count in collections.Counter(cls for path, cls in self.modules.items() if path and cls).most_common():
            is_basic_layer = cls.startswith("torch.nn.") and ".transformer." not in cls
            found.append(ModuleClass(cls.rpartition(".")[2], cls, count, count > 1 and not is_basic_layer))
        return found

    def as_dict(self) -> dict[str, object]:
        counts = self.parameters_by_module()
        return {
            "path": str(self.path),
            "format": str(self.format),
            "bytes": self.bytes,
            "parameters": self.summary.parameters,
            "nodes": self.summary.nodes,
            "operators": self.summary.operators,
            "methods": {method: [asdict(each) for each in inputs] for method, inputs in self.methods.items()},
            "modules": [{"path": path, "class": cls, "parameters": counts[path]} for path, cls in self.modules.items()],
            "classes": [asdict(each) for each in self.classes()],
            "attributes": [asdict(each) for each in self.attributes],
            "functions": [{"name": name, "domain": domain} for name, domain in self.functions],
        }
